// Prefix sums (scan/prefixes.h) for many points on one row.
#pragma once

#include "cpu/short_rows/lanes.h"
#include "cpu/team.h"
#include "scan/prefixes.h"

namespace bardist::BARDIST_TARGET {

// A CPU thread with many points on a row takes the same steps once for every node, and then looks
// the points up. A GPU's threads descend side by side instead, which saves shared memory.
template <class T>
struct Prefixes {
  bool tabulated;
  Scratch<Pair<T>> table;

  Prefixes(const RowLayout& shape, int64_t points, Layout& layout)
      : tabulated(!shape.in_lanes() && points >= 16 + shape.count[0] / 16),
        table(layout.scratch<Pair<T>>(tabulated ? shape.size() : 0)) {}

  template <class Scan>
  BARDIST_FN void build(const Team& team, const TreeShape& shape, const Scan& scan) const {
    if (tabulated) tabulate(team, shape, scan, team[table]);
  }

  template <int N, class Scan>
  BARDIST_FN void find(const Team& team, const TreeShape& shape, const Scan& scan,
                       const int (&k)[N], Pairs<T, N>& out, int count) const {
    if (!tabulated) return descend(shape, scan, k, out, count);
    const Pair<T>* const leaves = team[table];
    // Each load takes the next leaf's pair too, so that they fill vectors with few shuffles.
    const Quads<T, N, false> loaded(count, [&](int i) { return &leaves[k[i]].first; });
    for (int i = 0; i < count; ++i) out.set(i, {loaded.child[0][i], loaded.child[1][i]});
  }

 private:
  template <class Scan>
  static BARDIST_CPU_NOINLINE void tabulate(const Team& team, const TreeShape& shape,
                                            const Scan scan, Pair<T>* nodes) {
    nodes[shape.root] = scan.root(0);
    for (int height = shape.depth - 1; height >= 0; --height) {
      const int start = shape.start[height];
      const Pair<T>* const parents = nodes + shape.start[height + 1];
      scan.dispatch_height(height, [&](auto load_children) {
        team.each_vector(shape.count[height + 1], [=](auto first) {
          const auto first_child = [=](int i) { return start + 4 * (first + i); };
          const auto children = load_children(Batch<kLanes>(), kLanes, first_child);
          alignas(64) T of_child[4][2][kLanes];
          BARDIST_ONE_VECTOR
          for (int i = 0; i < kLanes; ++i) {
            const Pair<T> parent{parents[first + i].first, parents[first + i].second};
            const auto enter = [&](int position) {
              const Pair<T> local = children.enter(i, position, parent);
              auto& out = of_child[position ^ Scan::kMirror];
              out[0][i] = local.first, out[1][i] = local.second;
            };
            enter(0), enter(1), enter(2), enter(3);
          }
          lanes::store(&of_child[0][0][0], kLanes, 8, &nodes[first_child(0)].first, 8);
        });
      });
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
