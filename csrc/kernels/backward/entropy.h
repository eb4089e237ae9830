// The gradient of the entropy: p * (surprisal - the mean surprisal).
#pragma once

#include "kernels/backward/store.h"
#include "kernels/forward/entropy.h"

namespace bardist::BARDIST_TARGET {

// Unless kStoresMasses, it computes the masses twice and needs no second array.
template <class T, bool kStoresMasses>
struct EntropyBackward : Entropy<T> {
  Scratch<T> masses;

  EntropyBackward(const Call& call, Layout& layout)
      : Entropy<T>(call, layout),
        masses(layout.scratch<T>(kStoresMasses * this->reader.shape.size())) {}

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    T* const stored = team[masses];
    const auto [total, sum] = this->template sum_row<kStoresMasses>(team, row, stored);
    const bool is_constant = total > 0 ? sum == -kInf : get_tempered_weight(row, 0) == 0;
    const T average = T(sum / total);
    const Scale<T> scale(get_tempered_weight(row, 0), 1 / total);
    const Exponents<T> exponents = this->reader.get_exponents(row);
    store_gradient(team, row, [=, entropy = team[this->entropies.table]](int k) {
      const T mass = kStoresMasses ? stored[k] : exponents.mass(k);
      const T term =
          scale.times(mass * (Entropy<T>::surprisal(exponents, k, entropy[k]) - average));
      return ((mass == 0) | is_constant) ? 0 : term;
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
