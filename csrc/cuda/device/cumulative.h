// The probability on one side of a point; see cpu/device/cumulative.h. Each thread descends the
// tree.
#pragma once

#include "scan/cumulative.h"

namespace bardist::BARDIST_TARGET {

template <class T>
BARDIST_FN double probability_beside(const Row<T>& row, Side side, int bucket, double fraction) {
  double out[1];
  descend_to_probabilities(row, side, {bucket}, {fraction}, out, 1);
  return out[0];
}

template <class T>
struct Cumulative {
  Side side;

  Cumulative(Side side, const RowLayout&, int64_t, Layout&) : side(side) {}

  template <AnyTeam Team>
  BARDIST_FN void build(const Team&, const Row<T>&) const {}

  template <AnyTeam Team>
  BARDIST_FN double beside(const Team&, const Row<T>& row, int k, double fraction) const {
    return probability_beside(row, side, k, fraction);
  }

  template <AnyTeam Team>
  BARDIST_FN void beside(const Team&, const Row<T>& row, const int (&k)[1],
                         const double (&fraction)[1], double (&out)[1], int count) const {
    descend_to_probabilities(row, side, k, fraction, out, count);
  }
};

}  // namespace bardist::BARDIST_TARGET
