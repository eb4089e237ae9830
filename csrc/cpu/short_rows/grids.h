// The grids of the short rows in one vector (cpu/short_rows/lanes.h), for filling their tables.
#pragma once

#include "cpu/short_rows/lanes.h"
#include "grid/grid.h"

namespace bardist::BARDIST_TARGET {

struct LaneGrids {
  Grid first;
  alignas(64) double borders[lanes::kMaxLaneBuckets + 1][kLanes];
  double inv_unit[kLanes];

  BARDIST_CPU_NOINLINE LaneGrids(const Call& call, int64_t row, int rows) : first(call, row) {
    const int buckets = first.buckets;
    // A CPU does not foresee the loads of the next vector's borders, which jump from row to row.
    if (call.borders.row_stride == buckets + 1 && row + 2 * kLanes <= call.rows) {
      const int count = kLanes * (buckets + 1), step = 64 / get_item_size(call.borders.dtype);
      for (int k = count; k < 2 * count; k += step) first.prefetch(k);
    }
    dispatch_wide_type(first.borders, [&](const auto* data) {
      lanes::load(data, call.borders.row_stride, rows, buckets + 1,
                  [&](int i, int k, double border) { borders[k][i] = border; });
    });
    lanes::each([&](int i) {
      inv_unit[i] = inverse_of_unit(length_unit_between(borders[0][i], borders[buckets][i]));
    });
  }

  // Calls `callback(i, k, bucket)` for bucket k of row i.
  template <class Callback>
  BARDIST_FN void each_bucket(Callback callback) const {
    for (int k = 0; k < first.buckets; ++k) {
      const auto take = [&](bool may_be_tail) {
        lanes::each([&](int i) {
          const Bucket local = first.bucket(k, borders[k][i], borders[k + 1][i]);
          callback(i, k,
                   Bucket{local.low, local.high, bool(may_be_tail & local.is_tail), local.outward});
        });
      };
      // The loop for the inner buckets then has no maths of tails.
      first.may_be_tail(k) ? take(true) : take(false);
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
