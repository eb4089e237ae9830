// A table with one number for each bucket, which depends on that bucket alone.
#pragma once

#include "grid/grid.h"

namespace bardist::BARDIST_TARGET {

// `Entry::of(bucket)` gives the numbers.
template <class Entry>
struct BucketTable {
  using Item = decltype(Entry::of(Bucket()));

  Table<Item> table;  // padded with zeros

  BucketTable(const Call& call, int row_count, Layout& layout)
      : table(layout.table<Item>(count_padded_buckets(call.buckets) * row_count)) {}

  // A collective that fills it for one row.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void prepare(const Team& team, const Grid& grid) const {
    Item* const out = team[table];
    grid.each_bucket(team, [=](int k, const Bucket& bucket) { out[k] = Entry::of(bucket); });
    team.each(count_padded_buckets(grid.buckets) - grid.buckets,
              [padding = out + grid.buckets](int i) { padding[i] = 0; });
  }
};

}  // namespace bardist::BARDIST_TARGET
