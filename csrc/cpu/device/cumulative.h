// The probability on one side of a point: from a sum tree, or from a short row's running sums.
#pragma once

#include "cpu/prefix_table.h"
#include "cpu/short_rows/running_sums.h"
#include "scan/cumulative.h"

namespace bardist::BARDIST_TARGET {

template <class T>
BARDIST_FN double probability_beside(const RunningSums<T>& sums, int offset, Side side, int bucket,
                                     double fraction) {
  return probability_between(sums.edges(offset, side, bucket), fraction, sums.total(offset, side));
}

// For a point that has `fraction` of its bucket on that side.
template <class T>
BARDIST_FN double probability_beside(const Row<T>& row, Side side, int bucket, double fraction) {
  if (row.masses.shape.in_lanes()) {
    return probability_beside(RunningSums<T>(row.masses), 0, side, bucket, fraction);
  }
  double out[1];
  descend_to_probabilities(row, side, {bucket}, {fraction}, out, 1);
  return out[0];
}

// The same for batches of points.
template <class T>
struct Cumulative {
  Side side;
  Prefixes<T> prefixes;

  Cumulative(Side side, const RowLayout& shape, int64_t points, Layout& layout)
      : side(side), prefixes(shape, points, layout) {}

  // A collective that runs once for each row, unless it has only a few points.
  BARDIST_FN void build(const Team& team, const Row<T>& row) const {
    dispatch_mass_scan(row, side,
                       [&](const auto& scan) { prefixes.build(team, row.masses.shape, scan); });
  }

  BARDIST_FN double beside(const Team& team, const Row<T>& row, int k, double fraction) const {
    if (!prefixes.tabulated) return probability_beside(row, side, k, fraction);
    return probability_between(team[prefixes.table][k], fraction, row.total);
  }

  template <int N, class Rows>
  BARDIST_NOINLINE void beside(const Team& team, const Rows& rows, const int (&k)[N],
                               const double (&fraction)[N], double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    if (rows[0].masses.shape.in_lanes()) {
      const RunningSums<T> sums(rows[0].masses);
      const Side from = side;
      BARDIST_INDEPENDENT
      for (int i = 0; i < count; ++i) {
        out[i] = probability_beside(sums, offset_from_first(rows, i), from, k[i], fraction[i]);
      }
    } else if (count == 1 && !prefixes.tabulated) {
      out[0] = probability_beside(rows[0], side, k[0], fraction[0]);
    } else {
      Pairs<T, N> edges;
      dispatch_mass_scan(rows, side, [&](const auto& scan) {
        prefixes.find(team, rows[0].masses.shape, scan, k, edges, count);
      });
      for (int i = 0; i < count; ++i) {
        out[i] = probability_between(edges.get(i), fraction[i], rows[i].total);
      }
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
