// The gradients of the probabilities and of their logarithms.
#pragma once

#include "kernels/backward/store.h"
#include "kernels/forward/reweight.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct ProbsBackward : Kernel<T, ScratchContents::masses> {
  using Kernel<T, ScratchContents::masses>::Kernel;
  static constexpr bool kClearsInvalidRows = true;

  template <AnyTeam Team>
  static BARDIST_CPU_NOINLINE void run(const Team& team, const Row<T>& row, Columns) {
    const T *const mass = row.masses.nodes, *const weight = get_result_row<T>(row.call, row.index);
    // The factor goes on the mass first: on the weight, it could overflow.
    const auto grad_log_p = [=, factor = Probs<T>::get_factor(row),
                             inv_temperature = T(row.inv_temperature)](int k) {
      const T term = mass[k] * factor * weight[k] * inv_temperature;
      return mass[k] == 0 ? 0 : term;
    };
    store_log_softmax_gradient(team, row, grad_log_p, team.sum(row.call.buckets, grad_log_p));
  }
};

template <class T>
struct LogProbsBackward : Kernel<T, ScratchContents::total> {
  using Kernel<T, ScratchContents::total>::Kernel;
  static constexpr bool kClearsInvalidRows = true;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const Exponents<T> exponents = this->reader.get_exponents(row);
    const T* const weights = get_result_row<T>(row.call, row.index);
    const auto grad_log_p = [=, inv_temperature = T(row.inv_temperature)](int k) {
      const T weight = weights[k] * inv_temperature;
      return exponents.log2_mass(k) == T(-kInf) ? 0 : weight;
    };
    const Scale<T> normaliser(team.sum(row.call.buckets, grad_log_p), row.inv_total);
    this->reader.dispatch_masses(row, [&](auto mass) {
      store_gradient(team, row, [=](int k) { return grad_log_p(k) - normaliser.times(mass(k)); });
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
