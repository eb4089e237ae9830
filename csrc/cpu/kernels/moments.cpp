// The CPU kernels of the mean and the variance.
#include "cpu/short_rows/moments.h"
#include "cpu/launch.h"
#include "cpu/mean.h"

namespace bardist::BARDIST_TARGET {

namespace {

// Adds the tables of short rows to `Moments` or `MomentsBackward`.
template <class Base>
struct GroupMomentsBase : Base {
  using T = typename Base::Sum;
  using GroupSums = moments::GroupSums<Team::kMaxRows>;

  Table<char> lane_borders;  // see `moments::fill_lanes`

  GroupMomentsBase(const Call& call, Layout& layout)
      : Base(call, layout, {.order = choose_order(call), .sums_from_above = false},
             choose_order(call) == Order::row_by_row),
        lane_borders(
            layout.table<char>(in_lanes() * kLanes * (call.buckets + 1) * sizeof(double))) {}

  BARDIST_FN bool in_lanes() const { return this->reader.shape.in_lanes(); }

  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    const Call& call = this->reader.call;
    if (!in_lanes()) return Base::prepare(team, row);
    if (has_per_row_borders(call)) return;
    dispatch_lane_borders(team, [&](auto* borders) { moments::fill_lanes(call, 0, 1, borders); });
  }

  // Calls `callback(borders)`. They are a T if that holds them exactly, which saves conversions.
  template <class Callback>
  BARDIST_FN void dispatch_lane_borders(const Team& team, Callback callback) const {
    if (this->offsets.is_exact) return callback(reinterpret_cast<T*>(team[lane_borders]));
    callback(reinterpret_cast<double*>(team[lane_borders]));
  }

  // Returns false for a group that is better taken row by row.
  BARDIST_FN bool find_group_medians(const RowGroup<T>& rows, int count,
                                     int (&medians)[Team::kMaxRows]) const {
    if (!in_lanes() && (count == 1 || !rows.are_valid(count))) return false;
    for (int& median : medians) median = 0;
    this->find_medians(rows, medians, count);
    return true;
  }

  // All of a group's uniform sums come first, so that the rows' results do not wait for them.
  BARDIST_FN void sum_group(const Team& team, const RowGroup<T>& rows, int count,
                            const int (&medians)[Team::kMaxRows], GroupSums& group) const {
    if (in_lanes()) {
      dispatch_lane_borders(team, [&](auto* borders) {
        moments::sum_across_lanes(rows, borders, medians, count, group);
      });
    } else {
      for (int i = 0; i < count; ++i) {
        const auto [centre, sums] = this->sum_about(team, rows[i], medians[i]);
        group.centres.set(i, {centre.border, centre.remainder}), group.sums.set(i, sums);
      }
    }
    moments::add_tails(rows, count, group);
  }
};

template <class T>
struct GroupMoments : GroupMomentsBase<Moments<T>> {
  using GroupMomentsBase<Moments<T>>::GroupMomentsBase;

  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    int medians[Team::kMaxRows];
    if (!this->find_group_medians(rows, count, medians)) return false;
    typename GroupMoments::GroupSums group;
    this->sum_group(team, rows, count, medians, group);
    moments::store_results(rows, count, group);
    return true;
  }
};

template <class T>
struct GroupMomentsBackward : GroupMomentsBase<MomentsBackward<T>> {
  using GroupMomentsBase<MomentsBackward<T>>::GroupMomentsBase;

  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    int medians[Team::kMaxRows];
    if (!this->find_group_medians(rows, count, medians)) return false;
    if (!this->in_lanes()) {
      for (int i = 0; i < count; ++i) this->differentiate(team, rows[i], medians[i]);
      return true;
    }
    typename GroupMomentsBackward::GroupSums group;
    this->sum_group(team, rows, count, medians, group);
    this->dispatch_lane_borders(team, [&](auto* borders) {
      moments::differentiate_across_lanes(team, rows, borders, count, group);
    });
    return true;
  }
};

}  // namespace

void run_moments(const Call& call, const Launch& launch) {
  if (Mean::supports(call)) return launch_kernel<Mean>(call, launch);
  dispatch_direction<GroupMoments, GroupMomentsBackward>(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
