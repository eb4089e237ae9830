// The last steps of every backward kernel.
#pragma once

#include "core/passes.h"
#include "math/scale.h"

namespace bardist::BARDIST_TARGET {

// The gradient of a result's column. Divided by the temperature, as here, it turns gradients in the
// tempered logits into gradients in the logits.
template <class T>
BARDIST_FN double get_tempered_weight(const Row<T>& row, int column) {
  return load(row.call.result, row.index, column) * row.inv_temperature;
}

// The output for the gradient of this row, and of those after it in its group.
template <AnyTeam Team, class T>
BARDIST_FN auto get_gradient(const Team& team, const Row<T>& row) {
  return team.template get_gradient<T>(row.call, row.index);
}

// A collective that stores `gradient(k)` for each bucket.
template <AnyTeam Team, class T, class Gradient>
BARDIST_FN void store_gradient(const Team& team, const Row<T>& row, Gradient gradient) {
  team.generate(row.call.buckets, get_gradient(team, row), gradient);
}

// The backward of log-softmax: stores g - p * sum(g), given g = `grad_log_p(k)` and its sum.
template <AnyTeam Team, class T, class Gradient>
BARDIST_FN void store_log_softmax_gradient(const Team& team, const Row<T>& row, Gradient grad_log_p,
                                           double sum) {
  const T* const mass = row.masses.nodes;
  const Scale<T> normaliser(-sum, row.inv_total);
  store_gradient(team, row, [=](int k) { return normaliser.add_to(grad_log_p(k), mass[k]); });
}

// A collective that follows every backward kernel on an invalid row. If none of its results has a
// weight, as when a loss leaves it out, its gradient is zero instead of NaN.
template <AnyTeam Team, class T>
BARDIST_CPU_NOINLINE void clear_if_unweighted(const Team& team, const Row<T>& row) {
  const Call& call = row.call;
  if (call.fills_result) return;
  const int first_weighted = team.best(int(min<int64_t>(call.columns, INT32_MAX)), [&](int column) {
    return load(call.result, row.index, column) != 0 ? 0 : -kInf;
  });
  if (first_weighted >= 0) return;
  T* const grad_log_q =
      call.quantity == Quantity::divergence ? static_cast<T*>(call.grad_argument) : nullptr;
  team.each(call.buckets, [&](int k) {
    if (call.grad_logits) get_gradient(team, row)[k] = T(0);
    if (grad_log_q) grad_log_q[row.index * call.buckets + k] = 0;
  });
}

}  // namespace bardist::BARDIST_TARGET
