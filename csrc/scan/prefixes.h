// Prefix sums at a leaf: what lies in all the buckets on one side of it.
//
// They come from the down-sweep of a tree scan (Blelloch, "Prefix sums and their applications",
// 1990). Going from the root to the leaf, each step adds the siblings on that side of the child it
// enters. A scan carries a pair of numbers down, and has
//   root(i)                   the pair at the root, for the i-th item of a batch
//   kMirror                   0 or 3: `child ^ kMirror` is a child's position, from that side
//   dispatch_height(height, callback)  calls `callback(load_children)`
// `load_children(batch, count, first_child)` loads the children of a batch of nodes. The result's
// `enter(i, position, pair)` takes the i-th node's pair to that of its child at that position.
#pragma once

#include "scan/tree.h"

namespace bardist::BARDIST_TARGET {

template <class T, int N>
struct Pairs {
  T first[N], second[N];

  BARDIST_FN Pair<T> get(int i) const { return {first[i], second[i]}; }
  BARDIST_FN void set(int i, Pair<T> pair) { first[i] = pair.first, second[i] = pair.second; }
};

// The scan's pairs at the leaves k.
template <class Scan, class T, int N>
BARDIST_CPU_NOINLINE void descend(const TreeShape& shape, const Scan scan, const int (&k)[N],
                                  Pairs<T, N>& out, int count) {
  assume_batch_size<N>(count);
  for (int i = 0; i < count; ++i) out.set(i, scan.root(i));
  BARDIST_NO_UNROLL
  for (int height = shape.depth - 1; height >= 0; --height) {
    scan.dispatch_height(height, [&](auto load_children) {
      const int shift = 2 * height, start = shape.start[height];
      const auto children =
          load_children(Batch<N>(), count, [&](int i) { return start + (k[i] >> shift & ~3); });
      BARDIST_INDEPENDENT
      for (int i = 0; i < count; ++i) {
        out.set(i, children.enter(i, (k[i] >> shift & 3) ^ Scan::kMirror, out.get(i)));
      }
    });
  }
}

}  // namespace bardist::BARDIST_TARGET
