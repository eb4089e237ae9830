// A bucket table for a vector of short rows.
#pragma once

#include "cpu/short_rows/grids.h"
#include "cpu/team.h"
#include "grid/bucket_table.h"

namespace bardist::BARDIST_TARGET {

// Calls `callback(entry)`, where `entry(i, k)` is that of bucket k in the row `first + i`. With
// per-row borders it first fills the table, across the lanes.
template <class Entry, class Callback>
BARDIST_FN void dispatch_lane_entries(const BucketTable<Entry>& table, const Team& team,
                                      const Call& call, int64_t first, int rows,
                                      Callback callback) {
  using Item = typename BucketTable<Entry>::Item;
  Item* const items = team[table.table];
  if (call.borders.row_stride == 0) return callback([=](int, int k) { return items[k]; });
  const auto entry = [=](int i, int k) -> Item& { return lanes::Lane<Item>{items + i}[k]; };
  LaneGrids(call, first, rows).each_bucket([=](int i, int k, const Bucket& bucket) {
    entry(i, k) = Entry::of(bucket);
  });
  callback(entry);
}

}  // namespace bardist::BARDIST_TARGET
