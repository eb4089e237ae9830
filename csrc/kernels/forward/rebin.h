// Moves a row's mass onto other borders, whose buckets are called targets here.
//
// Each target sums its overlaps with the row's buckets. All terms are positive, where differences
// of the cdf would cancel and leave light targets empty.
#pragma once

#include "grid/overlaps.h"
#include "kernels/forward/reweight.h"

namespace bardist::BARDIST_TARGET {

// The tables that both directions need. The forward loop is each device's own, since a CPU needs
// whole vectors of targets and a GPU little traffic: see cpu/kernels/ and cuda/kernels/.
template <class T>
struct RebinBase : Kernel<T> {
  using Overlap = overlaps::Overlap<T>;
  using Overlaps = overlaps::Overlaps<T>;
  static constexpr bool kHasTwoStages = true;

  Table<int> firsts;
  Table<T> first_fractions, last_fractions;
  Table<int> same_borders;  // if set, the other tables are not filled

  RebinBase(const Call& call, Layout& layout, const ReadOptions& options = {})
      : Kernel<T>(call, layout, options),
        firsts(layout.table<int>(call.columns + 1)),
        first_fractions(layout.table<T>(call.columns)),
        last_fractions(layout.table<T>(call.columns)),
        same_borders(layout.table<int>(1)) {}

  // Returns whether the borders are the same.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE bool prepare(const Team& team, int64_t row) const {
    const Grid source(this->reader.call, row), target = get_target(row);
    // Point masses at one position all move to the first of their buckets, so borders that have any
    // never count as the same.
    const int middle = source.buckets / 2;
    const bool same =
        source.buckets == target.buckets && source.border(middle) == target.border(middle) &&
        source.border(1) == target.border(1) && team.reduce_max(source.buckets, [=](int k) {
          const double low = source.border(k), high = source.border(k + 1);
          return T((low != target.border(k)) | (high != target.border(k + 1)) | (low == high));
        }) == 0;
    team.once([&] { *team[same_borders] = same; });
    if (same) return true;

    // A target starts left of the point masses on its lower edge, unless an earlier one took them.
    overlaps::find_each(
        team, source, target.buckets + 1, [&](int t) { return overlaps::edge(target, t); },
        [&, first = team[firsts]](int t, int k, double y) {
          first[t] = overlaps::follows_point_mass(target, t) ? k : source.left_of_border(k, y);
        });
    return false;
  }

  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void finish_tables(const Team& team, int64_t row) const {
    if (*team[same_borders]) return;
    const Grid source(this->reader.call, row), target = get_target(row);
    team.each_batch(0, target.buckets, [&](int64_t start, int count) {
      overlaps::fill_fractions<Team::kBatch>(source, target, get_overlaps(team), int(start), count);
    });
  }

 protected:
  BARDIST_FN Grid get_target(int64_t row) const {
    const Call& call = this->reader.call;
    return {get_row(call.argument, row), int(call.columns), false, false};
  }

  template <AnyTeam Team>
  BARDIST_FN Overlaps get_overlaps(const Team& team) const {
    return {team[firsts], team[first_fractions], team[last_fractions]};
  }

  // What turns mass * fraction into a result.
  static BARDIST_FN double get_factor(const Row<T>& row) {
    return row.call.scale * (row.inv_total / Overlap::kFullFraction);
  }
};

}  // namespace bardist::BARDIST_TARGET
