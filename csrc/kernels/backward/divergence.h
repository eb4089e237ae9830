// The gradients of the divergence: p * (log ratio - divergence) in the logits, and -p in log q.
#pragma once

#include "kernels/backward/store.h"
#include "kernels/forward/divergence.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct DivergenceBackward : Divergence<T> {
  using Divergence<T>::Divergence;
  static constexpr bool kClearsInvalidRows = true;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const Call& call = row.call;
    this->reader.dispatch_masses(row, [&](auto get_mass) {
      if (T* const grad_log_q = static_cast<T*>(call.grad_argument)) {
        const Scale<T> scale(-load(call.result, row.index, 0), row.inv_total);
        team.generate(call.buckets, grad_log_q + row.index * call.buckets,
                      [=](int k) { return scale.times(get_mass(k)); });
      }
      if (!call.grad_logits) return;
      const auto log_ratio = this->make_log_ratio(row);
      const T sum = T(this->sum_row(team, row, get_mass, log_ratio));
      const Scale<T> scale(get_tempered_weight(row, 0), row.inv_total);
      store_gradient(team, row, [=](int k) {
        const T mass = get_mass(k), gradient = scale.times(mass) * (log_ratio(k) - sum);
        return zero_unless((mass != 0) & (sum != T(kInf)), gradient);
      });
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
