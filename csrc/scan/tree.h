// A pairwise sum tree over a row's masses.
//
// Every sum is of positive terms and about log2(K) roundings deep, so float32 is accurate from both
// ends (docs/maths.md). Each node is exactly the rounded sum of its halves, so quantiles never
// cross. Only every second layer of the binary tree is stored: a node has four children, added as
// (a + b) + (c + d).
#pragma once

#include "device/quads.h"
#include "device/row_layout.h"
#include "grid/grid.h"
#include "math/exp_log.h"

namespace bardist::BARDIST_TARGET {

// A collective that calls `work(part, height)` for the heights [first, last), where `part` is the
// team or one of its warps. A block's barriers cost more than the few nodes near the root, so one
// warp takes the heights with up to kMaxParents parents.
template <int kMaxParents, AnyTeam Team, class Work>
BARDIST_FN void each_height(const Team& team, const TreeShape& shape, int first, int last,
                            Work work) {
  if constexpr (Team::kIsBlock) {
    BARDIST_NO_UNROLL
    for (; first < last && shape.count[first + 1] > kMaxParents; ++first) work(team, first);
  }
  team.run_on_one_warp([&](const auto& warp) {
    BARDIST_NO_UNROLL
    for (int height = first; height < last; ++height) work(warp, height);
  });
}

template <class T>
struct SumTree {
  const RowLayout& shape;
  T* nodes;

  BARDIST_FN T* at_height(int height) const { return nodes + shape.start[height]; }

  // A collective that fills the parents of the given height, in this tree and those that follow it.
  template <AnyTeam Team>
  BARDIST_FN void sum_height(const Team& team, int height, int trees = 1) const {
    const T* const children = at_height(height);
    T* const parents = at_height(height + 1);
    const auto sum_vector = [=](int offset, auto first) {
      sum_quads(children + offset + 4 * first, parents + offset + first);
    };
    const int count = shape.count[height + 1], size = shape.size();
    if (trees == 1) return team.each_vector(count, [=](auto first) { sum_vector(0, first); });
    team.each_vector(count, [=](auto first) {
      for (int tree = 0; tree < trees; ++tree) sum_vector(tree * size, first);
    });
  }

  // The sum over a range of leaves, from at most six nodes of each height.
  BARDIST_FN T sum(Range range) const {
    T total = 0;
    BARDIST_NO_UNROLL
    for (int height = 0; range.first < range.last; ++height) {
      const T* node = at_height(height);
      BARDIST_NO_UNROLL
      while (range.first < range.last && range.first & 3) total += node[range.first++];
      BARDIST_NO_UNROLL
      while (range.first < range.last && range.last & 3) total += node[--range.last];
      range = {range.first >> 2, range.last >> 2};
    }
    return total;
  }

  // Finds the leaves at which the mass counted from below, or from above where `from_above` is 1,
  // reaches each target, and reduces the targets to what lies inside those leaves. A leaf without
  // mass is never chosen, and a tie goes to the left. The i-th search is in the tree that lies
  // `i * stride` nodes on, whose root must be positive.
  template <int N>
  BARDIST_FN void search(T (&target)[N], const int (&from_above)[N], int (&k)[N], int count,
                         int stride) const {
    for (int i = 0; i < count; ++i) k[i] = 0;
    BARDIST_NO_UNROLL
    for (int height = shape.depth - 1; height >= 0; --height) {
      const T* node = at_height(height);
      const Quads<T, N> quads(count, [&](int i) { return node + i * stride + 4 * k[i]; });
      for (int i = 0; i < count; ++i) {
        const T a = quads.child[0][i], b = quads.child[1][i];
        const T c = quads.child[2][i], d = quads.child[3][i];
        T remainder = target[i];
        const int half = choose(a + b, c + d, from_above[i], remainder);
        k[i] = 4 * k[i] + 2 * half + choose(half ? c : a, half ? d : b, from_above[i], remainder);
        target[i] = remainder;
      }
    }
  }

  template <int N>
  static BARDIST_FN void store_sums(const Quads<T, N>& children, T* parent) {
    const auto& [a, b, c, d] = children.child;
    BARDIST_ONE_VECTOR
    for (int i = 0; i < N; ++i) parent[i] = sum_of(a[i], b[i], c[i], d[i]);
  }

  static BARDIST_FN T sum_of(T a, T b, T c, T d) { return (a + b) + (c + d); }

 private:
  // 1 if the target lies in the right half, 0 if in the left. Passing a half subtracts its mass.
  static BARDIST_FN int choose(T left, T right, int from_above, T& target) {
    const T near = from_above ? right : left, far = from_above ? left : right;
    const int passes =
        ((target > near) | ((target == near) & from_above) | (near == 0)) & (far > 0);
    target -= passes ? near : 0;
    return passes ^ from_above;
  }
};

}  // namespace bardist::BARDIST_TARGET
