// The probabilities and their logarithms: softmax and log-softmax, with temperature and weights.
#pragma once

#include "core/kernel.h"
#include "core/passes.h"

namespace bardist::BARDIST_TARGET {

template <class T>
BARDIST_FN T* get_result_row(const Call& call, int64_t index) {
  return static_cast<T*>(call.result.data) + index * call.result.row_stride;
}

// Writes `mass(column) * factor` to some columns of a row of the result, or adds it there.
template <class Loop, class T, class Mass>
BARDIST_FN void store_masses(const Loop& team, int count, T* out, bool accumulate, T factor,
                             Mass mass) {
  if (accumulate) {
    team.update(count, out, [=](int column, T old) { return old + mass(column) * factor; });
  } else {
    team.generate(count, out, [=](int column) { return mass(column) * factor; });
  }
}

// The probabilities times the call's scale.
template <class T>
struct Probs : Kernel<T, ScratchContents::masses> {
  using Kernel<T, ScratchContents::masses>::Kernel;

  static BARDIST_FN T get_factor(const Row<T>& row) { return T(row.call.scale * row.inv_total); }

  template <AnyTeam Team>
  static BARDIST_CPU_NOINLINE void run(const Team& team, const Row<T>& row, Columns) {
    const Call& call = row.call;
    store_masses(team, call.buckets, get_result_row<T>(call, row.index), call.accumulate,
                 get_factor(row), [mass = row.masses.nodes](int k) { return mass[k]; });
  }
};

template <class T>
struct LogProbs : Kernel<T, ScratchContents::total> {
  using Kernel<T, ScratchContents::total>::Kernel;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    store_logs<1>(team, row, 1);
  }

 protected:
  template <int N, AnyTeam Team, class Rows>
  BARDIST_FN void store_logs(const Team& team, const Rows& rows, int count) const {
    T normalisers[N] = {}, maxima[N] = {};
    // In one loop, the logarithms would not vectorise.
    for (int i = 0; i < count; ++i) normalisers[i] = T(rows[i].log_normaliser());
    for (int i = 0; i < count; ++i) maxima[i] = this->reader.get_exponents(rows[i]).maximum;
    for_each_pass(team, rows, count, [&, rate = this->reader.rate](const auto& pass) {
      pass.store(get_result_row<T>(rows.call, rows[0].index), [&](int i) {
        const int r = pass.first + i;
        const Exponents<T, decltype(pass.exponents(i))> row{pass.exponents(i), maxima[r], rate, 0};
        return
            [=, normaliser = normalisers[r]](int k) { return row.log_probability(k, normaliser); };
      });
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
