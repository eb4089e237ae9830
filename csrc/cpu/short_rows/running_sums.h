// What a short row across the lanes (cpu/short_rows/lanes.h) has in place of a sum tree: the
// running sums of its masses from each end. A point looks them up, and a level bisects them.
#pragma once

#include "cpu/short_rows/lanes.h"
#include "scan/tree.h"

namespace bardist::BARDIST_TARGET {

// Of the rows of a group, each of which is given by its `RowLayout::offset`.
template <class T>
struct RunningSums {
  const T* masses;
  int buckets, array_size;

  BARDIST_FN explicit RunningSums(const SumTree<T>& first_row)
      : masses(first_row.nodes),
        buckets(first_row.shape.count[0]),
        array_size(first_row.shape.array_size) {}

  // Where the mass of the `rank` buckets nearest a side lies.
  BARDIST_FN int index(int offset, Side side, int rank) const {
    return offset + (1 + int(side)) * array_size + rank * kLanes;
  }

  // The mass on that side of bucket k: without it, and with it.
  BARDIST_FN Pair<T> edges(int offset, Side side, int k) const {
    const int at = index(offset, side, rank_from(side, k, buckets));
    return {masses[at], masses[at + kLanes]};
  }

  // The two sides round their totals apart. Each probability is of its own, so that it ends at 1.
  BARDIST_FN T total(int offset, Side side) const { return masses[index(offset, side, buckets)]; }

  // As `SumTree::search`, for targets up to half the total. The i-th is in the row `offset(i)`.
  template <int N, class Offset>
  BARDIST_FN void search(T (&target)[N], const int (&from_above)[N], int (&k)[N], int count,
                         Offset offset) const {
    using Bits = typename Precision<T>::Bits;
    int at[N];
    T passed[N];  // the highest sum that lies before the target's bucket
    for (int i = 0; i < count; ++i) {
      const T local = target[i], just_below = bit_cast<T>(bit_cast<Bits>(local) - 1);
      passed[i] = local > 0 ? from_above[i] ? local : just_below : 0;
      k[i] = at[i] = index(offset(i), Side(from_above[i]), 0);
    }
    for (int size = buckets; size > 1; size -= size / 2) {
      const int half = size / 2 * kLanes;
      const T* const middle = masses + half;
      for (int i = 0; i < count; ++i) at[i] += half & -int(middle[at[i]] <= passed[i]);
    }
    for (int i = 0; i < count; ++i) target[i] -= masses[at[i]];
    for (int i = 0; i < count; ++i) {
      k[i] = rank_from(Side(from_above[i]), int(unsigned(at[i] - k[i]) / kLanes), buckets);
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
