// The mean alone on a CPU, for float32 borders and masses: without a centre or a sum tree.
//
// A double has 29 bits more than the result, so sums in it cancel too little to show. Elsewhere,
// and on a GPU, where doubles may be slow, kernels/forward/moments.h sums about the median.
#pragma once

#include "core/kernel.h"
#include "cpu/short_rows/bucket_table.h"
#include "scan/prefixes.h"

namespace bardist::BARDIST_TARGET {

struct Mean : Kernel<float, ScratchContents::masses> {
  struct BucketMean {
    static BARDIST_FN double of(const Bucket& bucket) { return bucket.mean_from(0); }
  };
  BucketTable<BucketMean> means;

  static bool supports(const Call& call) {
    return call.quantity == Quantity::mean && call.borders.dtype == Dtype::float32 &&
           call.logits.dtype != Dtype::float64 && !call.grad_logits;
  }

  Mean(const Call& call, Layout& layout)
      : Kernel(call, layout, {choose_order(call)}),
        means(call, reader.has_lane_grids() ? kLanes : 1, layout) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    if (!reader.has_lane_grids()) means.prepare(team, Grid(reader.call, row));
  }

  template <AnyTeam Team, class Group>
  BARDIST_FN bool run_group(const Team& team, const Group& rows, int count) const {
    if (!rows.shape.in_lanes()) return false;
    for (int first = 0; first < count; first += kLanes) {
      const int size = min(kLanes, count - first);
      dispatch_lane_entries(means, team, rows.call, rows.first + first, size,
                            [&](auto mean) { sum_lanes(rows, first, size, mean); });
    }
    return true;
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<float>& row, Columns) const {
    const auto [total, sum] = team.template sum_pairs<double>(
        count_padded_buckets(row.call.buckets),
        [mass = row.masses.nodes, mean = team[means.table]](int k, Pair<double> sums) {
          return add_bucket(mass[k], mean[k], sums);
        });
    store(row.call.result, row.index, 0, sum / total);
  }

 private:
  static BARDIST_FN Pair<double> add_bucket(double mass, double mean, Pair<double> sums) {
    return {sums.first + mass, multiply_add(mass, mean, sums.second)};
  }

  // Apart from its caller, the loop has the registers to itself.
  template <class Group, class MeanOf>
  static BARDIST_NOINLINE void sum_lanes(const Group& rows, int first, int size, MeanOf mean) {
    Pairs<double, kLanes> sums;
    lanes::each([&](int i) { sums.set(i, {0, 0}); });
    lanes::each(rows.call.buckets, [&, masses = rows[first].masses.nodes](int i, int k) {
      sums.set(i, add_bucket(lanes::Lane<float>{masses + i}[k], mean(i, k), sums.get(i)));
    });
    float results[kLanes];
    lanes::each([&](int i) { results[i] = float(sums.second[i] / sums.first[i]); });
    store_row(rows.call.result, rows.first + first, 0, size, [&](int i) { return results[i]; });
  }
};

}  // namespace bardist::BARDIST_TARGET
