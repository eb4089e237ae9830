// The chunks in which a backward pass adds up its queries' c, in O(buckets + queries).
//
// A query's c (queries/derivative.h) is added bucket by bucket only within the query's own chunk.
// In all chunks beyond that it is one straight line, so its coefficients go into the chunk's slot,
// and a prefix sum over the slots then gives each chunk the sum of its lines. One warp adds the
// queries in order, so there are no atomics and results repeat.
#pragma once

#include "grid/grid.h"

namespace bardist::BARDIST_TARGET {

struct Chunks {
  static constexpr int kSize = 32;

  int buckets, count;

  explicit Chunks(int buckets) : buckets(buckets), count(ceil_div(buckets, kSize)) {}

  int padded() const { return count * kSize; }

  static BARDIST_FN int of(int bucket) { return int(unsigned(bucket) / kSize); }

  BARDIST_FN Range operator[](int chunk) const {
    return {chunk * kSize, min((chunk + 1) * kSize, buckets)};
  }

  // Converts between a chunk's number and its position when chunks are counted toward a side.
  BARDIST_FN int toward(Side side, int chunk) const {
    return side == Side::above ? chunk : count - 1 - chunk;
  }

  // A line's x is a bucket's mean minus this origin.
  static BARDIST_FN double origin(const Grid& grid) { return grid.border(grid.buckets / 2); }
};

// Two arrays with a slot for each chunk. Its methods are collectives.
struct Slots {
  int count, stride;
  Scratch<double> both;

  Slots(const Chunks& chunks, Layout& layout)
      : count(chunks.count),
        stride(ceil_div(count, 8) * 8),
        both(layout.scratch<double>(2 * stride)) {}

  template <AnyTeam Team>
  BARDIST_FN void clear(const Team& team) const {
    team.generate(2 * stride, team[both], [](int) { return 0.0; });
  }

  // Replaces each slot by the sum of those before it.
  template <AnyTeam Team>
  BARDIST_FN void carry(const Team& team) const {
    BARDIST_NO_UNROLL
    for (int array = 0; array < 2 && count > 0; ++array) {
      double* const slot = team[both] + array * stride;
      team.exclusive_sums(count, slot, [=](int i) { return slot[i]; });
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
