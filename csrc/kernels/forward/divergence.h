// The Kullback-Leibler divergence: the sum of p[k] * (log p[k] - log q[k]). The call's argument is
// log q, in the type of the sums. log p is rounded as `LogProbs` rounds it, so that a row's
// divergence from itself is exactly 0.
#pragma once

#include "core/kernel.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct Divergence : Kernel<T, ScratchContents::total> {
  using Kernel<T, ScratchContents::total>::Kernel;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    this->reader.dispatch_masses(row, [&](auto get_mass) {
      const double sum = sum_row(team, row, get_mass, make_log_ratio(row));
      team.once([&] { store(row.call.result, row.index, 0, sum); });
    });
  }

 protected:
  // The function from k to log p[k] - log q[k].
  BARDIST_FN auto make_log_ratio(const Row<T>& row) const {
    return [exponents = this->reader.get_exponents(row), log_q = get_log_q(row),
            normaliser = T(row.log_normaliser())](int k) {
      return exponents.log_probability(k, normaliser) - log_q[k];
    };
  }

  template <AnyTeam Team, class GetMass, class LogRatio>
  static BARDIST_CPU_NOINLINE double sum_row(const Team& team, const Row<T>& row, GetMass get_mass,
                                             LogRatio log_ratio) {
    return team.sum(row.call.buckets, [=, inv_total = T(row.inv_total)](int k) {
      return get_term(get_mass(k) * inv_total, log_ratio(k));
    });
  }

  static BARDIST_FN const T* get_log_q(const Row<T>& row) {
    const Matrix& other = row.call.argument;
    return static_cast<const T*>(other.data) + row.index * other.row_stride;
  }

  // A bucket that only q lacks counts even if its mass underflows. One that p lacks adds nothing.
  static BARDIST_FN T get_term(T p, T log_ratio) {
    return zero_unless(p != 0, p * log_ratio) + zero_unless(log_ratio == T(kInf), log_ratio);
  }
};

}  // namespace bardist::BARDIST_TARGET
