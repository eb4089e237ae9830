// Where the nodes of a sum tree (scan/tree.h) lie in one array.
#pragma once

#include "core/memory.h"
#include "math/bucket.h"

namespace bardist::BARDIST_TARGET {

// The leaves have height 0 and the root `depth`. Each height is padded with zeros, so that loops
// over it can take whole vectors of parents.
struct TreeShape {
  static constexpr int kMaxDepth = 10;
  static_assert(1 << 2 * kMaxDepth == kMaxBuckets);

  int depth = 0, root = 0, total = 0;
  int count[kMaxDepth + 1] = {}, start[kMaxDepth + 1] = {};

  // Without parents, there are only the leaves.
  TreeShape(int leaves, bool has_parents) {
    for (count[0] = leaves;; ++depth) {
      root = start[depth] = total;
      // The leaves also fill their last chunk (kernels/backward/chunks.h).
      const int multiple = depth == 0 ? max(4 * kLanes, 32) : 4 * kLanes;
      total += ceil_div(count[depth], multiple) * multiple;
      if (!has_parents || (depth > 0 && count[depth] == 1)) break;
      count[depth + 1] = ceil_div(count[depth], 4);
    }
  }

  BARDIST_FN int size() const { return total; }
};

// Up to so many queries on a row share no work, other than the row's integrals.
constexpr int kFewQueries = 7;

// A bucket's number counted from a side, or the reverse.
BARDIST_FN int rank_from(Side side, int k, int buckets) {
  return side == Side::below ? k : buckets - 1 - k;
}

}  // namespace bardist::BARDIST_TARGET
