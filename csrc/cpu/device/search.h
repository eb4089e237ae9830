// Looks up and searches the masses of a batch's rows, in either layout.
#pragma once

#include "core/row.h"
#include "cpu/short_rows/running_sums.h"

namespace bardist::BARDIST_TARGET {

// The mass of bucket k[i] in the i-th row. The loop vectorises only with a constant step.
template <class Rows, class T, int N>
BARDIST_FN void load_masses(const Rows& rows, const int (&k)[N], T (&out)[N], int count) {
  const auto load = [&, nodes = rows[0].masses.nodes](int step) {
    for (int i = 0; i < count; ++i) out[i] = nodes[offset_from_first(rows, i) + k[i] * step];
  };
  rows[0].masses.shape.in_lanes() ? load(kLanes) : load(1);
}

// `SumTree::search` in each target's own row.
template <class Rows, class T, int N>
BARDIST_FN void search_masses(const Rows& rows, T (&target)[N], const int (&from_above)[N],
                              int (&k)[N], int count) {
  const SumTree<T> first = rows[0].masses;
  if (first.shape.in_lanes()) {
    return RunningSums<T>(first).search(target, from_above, k, count,
                                        [&](int i) { return offset_from_first(rows, i); });
  }
  first.search(target, from_above, k, count, Rows::kRowStep * first.shape.size());
}

}  // namespace bardist::BARDIST_TARGET
