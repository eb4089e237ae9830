// The differential entropy: the sum of p[k] * (the entropy of bucket k alone - log p[k]).
#pragma once

#include "core/kernel.h"
#include "grid/bucket_table.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct Entropy : Kernel<T, ScratchContents::exponents> {
  // Of a bucket alone: -inf for a point mass.
  struct BucketEntropy {
    static BARDIST_FN T of(const Bucket& bucket) {
      return log_as<T>(bucket.unit()) + T(bucket.entropy_over_log_unit());
    }
  };

  BucketTable<BucketEntropy> entropies;

  Entropy(const Call& call, Layout& layout, const ReadOptions& options = {})
      : Kernel<T, ScratchContents::exponents>(call, layout, options),
        entropies(call, this->reader.shape.step(), layout) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    entropies.prepare(team, Grid(this->reader.call, row));
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const Pair<double> sums = sum_row<false>(team, row, nullptr);
    team.once([&] { store(row.call.result, row.index, 0, to_entropy(sums)); });
  }

 protected:
  // The entropy of bucket k alone - log(mass[k] / kMaxMass). The log normaliser is added last.
  template <class Array>
  static BARDIST_FN T surprisal(const Exponents<T, Array>& exponents, int k, T entropy) {
    return multiply_add(exponents.log2_mass(k), T(-kLn2), entropy);
  }

  // A point mass counts even if its mass underflows. If it is masked, its surprisal is NaN.
  static BARDIST_FN T get_term(T mass, T surprisal) {
    const T term = mass * surprisal;
    return mass > 0 ? term : surprisal == T(-kInf) ? surprisal : 0;
  }

  // A collective: the sums of the masses, and of each times its surprisal.
  template <bool kStoresMasses, AnyTeam Team>
  BARDIST_CPU_NOINLINE Pair<double> sum_row(const Team& team, const Row<T>& row, T* masses) const {
    const auto add = [exponents = this->reader.get_exponents(row), entropy = team[entropies.table],
                      masses](int k, Pair<T> sums) {
      const T mass = exponents.mass(k);
      if (kStoresMasses) masses[k] = mass;
      return sums + Pair<T>{mass, get_term(mass, surprisal(exponents, k, entropy[k]))};
    };
    return team.template sum_pairs<T>(this->reader.count_exponents(), add,
                                      this->reader.get_prefetch_targets(row.index));
  }

  static BARDIST_FN double to_entropy(Pair<double> sums) {
    return sums.second / sums.first + log_of_total<T>(sums.first);
  }
};

}  // namespace bardist::BARDIST_TARGET
