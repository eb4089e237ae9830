// The probability on one side of a point.
#pragma once

#include "core/row.h"
#include "scan/prefixes.h"

namespace bardist::BARDIST_TARGET {

// A scan (scan/prefixes.h) of the mass on one side of a node: without the node, and with it. A
// child's pair stays within its parent's, so rounding cannot make the cdf decrease, and the pair of
// an empty child is equal.
template <class Rows, Side kSide>
struct MassScan {
  using T = decltype(std::declval<Rows>()[0].mass(0));
  static constexpr int kMirror = kSide == Side::below ? 0 : 3;

  const Rows& rows;

  template <int N>
  struct Children {
    Quads<T, N> mass;

    BARDIST_FN Pair<T> enter(int i, int position, Pair<T> parent) const {
      const auto at = [&](int position) { return mass.child[position ^ kMirror][i]; };
      const T one = at(0), two = one + at(1), three = two + at(2), all = two + (at(2) + at(3));
      const auto edge = [&](T sum) {
        const T edge_mass = min(parent.first + sum, parent.second);
        return sum < all ? edge_mass : parent.second;
      };
      return {edge(select<N>(position, T(0), one, two, three)),
              edge(select<N>(position, one, two, three, all))};
    }
  };

  BARDIST_FN Pair<T> root(int i) const { return {0, T(rows[i].total)}; }

  template <class Callback>
  BARDIST_FN void dispatch_height(int, Callback callback) const {
    callback([this](auto batch, int count, auto first_child) {
      return Children<decltype(batch)::value>{
          {count, [&](int i) { return rows[i].masses.nodes + first_child(i); }}};
    });
  }
};

template <class Rows, class Callback>
BARDIST_FN void dispatch_mass_scan(const Rows& rows, Side side, Callback callback) {
  if (side == Side::below) return callback(MassScan<Rows, Side::below>{rows});
  callback(MassScan<Rows, Side::above>{rows});
}

// Interpolates between a bucket's pair of masses, for a point with `fraction` of the bucket on that
// side. This step is in double, because a tail's fraction may go far below the range of T.
template <class T>
BARDIST_FN double probability_between(Pair<T> edges, double fraction, double total) {
  const double low = edges.first, high = edges.second;
  const double inside = min(multiply_add(high - low, fraction, low), high);
  return (fraction == 1 ? high : inside) / total;
}

// The same for points in the buckets k, by a descent of each point's sum tree.
template <int N, class Rows>
BARDIST_FN void descend_to_probabilities(const Rows& rows, Side side, const int (&k)[N],
                                         const double (&fraction)[N], double (&out)[N], int count) {
  Pairs<decltype(rows[0].mass(0)), N> edges;
  dispatch_mass_scan(
      rows, side, [&](const auto& scan) { descend(rows[0].masses.shape, scan, k, edges, count); });
  for (int i = 0; i < count; ++i) {
    out[i] = probability_between(edges.get(i), fraction[i], rows[i].total);
  }
}

}  // namespace bardist::BARDIST_TARGET
