// The CRPS's gradient (kernels/backward/spread.h) for short rows across the lanes.
#pragma once

#include "cpu/passes.h"
#include "cpu/short_rows/grids.h"
#include "kernels/backward/spread.h"

namespace bardist::BARDIST_TARGET {

// Fills the tables for a vector of rows, of which there are `row_count` from `first_row` on.
template <class T>
BARDIST_NOINLINE void fill_spread_lanes(const SpreadGradient<T>& spread, const Team& team,
                                        const Call& call, int64_t first_row, int row_count) {
  T *const gap = team[spread.gaps], *const half_distance = team[spread.half_distances];
  const LaneGrids grids(call, first_row, row_count);
  const int buckets = call.buckets;
  for (int k = 0; k < buckets; ++k) {
    const auto fill = [&](bool may_have_tails) {
      lanes::each([&](int i) {
        const auto get_bucket = [&](int j) {
          const Bucket bucket =
              grids.first.bucket(j, grids.borders[j][i], grids.borders[min(j + 1, buckets)][i]);
          return Bucket{bucket.low, bucket.high, bool(may_have_tails & bucket.is_tail),
                        bucket.outward};
        };
        set_spread_entries(get_bucket(k), get_bucket(k + 1), grids.inv_unit[i],
                           lanes::Lane<T>{gap + i}[k], lanes::Lane<T>{half_distance + i}[k]);
      });
    };
    k == 0 || k + 2 >= buckets ? fill(true) : fill(false);
  }
}

// Across the lanes, the steps make one loop.
template <class T, int N>
BARDIST_NOINLINE auto find_spread_terms(const SpreadGradient<T>& spread, const Team& team,
                                        const RowGroup<T>& group, const AcrossLanes<T>& rows,
                                        const Ramps<T, N>& ramps, T (&means)[N]) {
  if (group.call.borders.row_stride != 0) {
    fill_spread_lanes(spread, team, group.call, group.first + rows.first, rows.count);
  }
  const T *const gap = team[spread.gaps], *const half_distance = team[spread.half_distances];
  const T* const mass = rows.items;
  T* const work = team[spread.work];
  const int first = rows.first;
  Ramps<T, kLanes> in_registers;
  lanes::each([&](int i) { in_registers.set(i, ramps[first + i]); });
  lanes::Sum<T> up_to, below, sum;
  const auto add = [&](int i, int k) {
    const Ramp<T> ramp = in_registers[i];
    const int64_t at = int64_t{k} * kLanes + i;
    const T term = ramp.term(k, mass[at], below[i], half_distance[at]);
    up_to.add(i, mass[at]), below.add(i, ramp.rise(k, up_to[i], gap[at]));
    work[at] = term, sum.add(i, term);
  };
  lanes::scan(spread.buckets, add, up_to, below, sum);
  lanes::each([&](int i) { means[first + i] = sum[i] * ramps.inv_total[first + i]; });
  return [work = static_cast<const T*>(work)](int i) { return lanes::Lane<const T>{work + i}; };
}

}  // namespace bardist::BARDIST_TARGET
