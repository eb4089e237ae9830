// The steps of kernels/forward/moment_sums.h and kernels/backward/moments.h for a CPU's group of
// rows, in loops that vectorise across them.
#pragma once

#include "cpu/passes.h"
#include "cpu/short_rows/grids.h"
#include "grid/locations.h"
#include "kernels/backward/moments.h"

namespace bardist::BARDIST_TARGET::moments {

template <int N>
struct GroupSums {
  Pairs<double, N> centres, sums;
  double units[N];
  double middles[N];  // of short rows: the centres, as `fill_lanes` measures borders

  BARDIST_FN Centre centre(int i) const { return {centres.first[i], centres.second[i]}; }
};

// The inner borders of up to a vector of short rows, in length units and across the lanes.
template <class Border>
BARDIST_CPU_NOINLINE void fill_lanes(const Call& call, int64_t first, int rows, Border* out) {
  const LaneGrids grids(call, first, rows);
  const int low = grids.first.lower_tail, high = call.buckets - grids.first.upper_tail;
  for (int k = 0; k <= call.buckets; ++k, out += kLanes) {
    const double* const border = grids.borders[clamp(k, low, high)];
    lanes::each([&](int i) { out[i] = Border(border[i] * grids.inv_unit[i]); });
  }
}

// `sum_uniform` for short rows, about the middle of each one's bucket. With per-row borders, it
// fills `borders` itself.
template <class T, int N, class Border>
BARDIST_NOINLINE void sum_across_lanes(const RowGroup<T>& rows, Border* borders,
                                       const int (&buckets)[N], int count, GroupSums<N>& group) {
  const Call& call = rows.call;
  Pairs<double, N>&centres = group.centres, &sums = group.sums;
  for (int first = 0; first < count; first += kLanes) {
    if (has_per_row_borders(call)) fill_lanes(call, rows.first + first, count - first, borders);
    Border middle[kLanes];
    T low[kLanes];
    lanes::each([&](int i) {
      const int at = buckets[first + i] * kLanes + i;
      middle[i] = (borders[at] + borders[at + kLanes]) / 2;
      centres.second[first + i] = double(middle[i]) - borders[at];
      low[i] = T(borders[i] - middle[i]);
    });
    const T* const masses = rows[first].masses.nodes;
    lanes::Sum<T> one, other;
    const auto add = [&](int i, int k) {
      const T a = low[i], b = low[i] = T(lanes::Lane<Border>{borders + i}[k + 1] - middle[i]);
      const T mass = lanes::Lane<const T>{masses + i}[k];
      const Pair<T> both = add_uniform(mass, a, b, {one.block[i], other.block[i]});
      one.block[i] = both.first, other.block[i] = both.second;
    };
    lanes::scan(call.buckets, add, one, other);
    lanes::each([&](int i) {
      sums.set(first + i, {one[i], other[i]}), group.middles[first + i] = middle[i];
    });
  }
  double above[N];
  const int lowest = rows[0].grid().lower_tail;
  load_buckets(
      call, get_cells(rows, 0), count, [&](int i) { return max(buckets[i], lowest); },
      centres.first, above);
}

// Completes the sums for `make_summary`.
template <class Group, int N>
BARDIST_NOINLINE void add_tails(const Group& rows, int count, GroupSums<N>& group) {
  const Call& call = rows.call;
  const Grid grid = rows[0].grid();
  Pairs<double, N>& sums = group.sums;
  double low[N], high[N], masses[N];
  load_length_units(rows, count, group.units);
  for (int i = 0; i < count; ++i) sums.set(i, from_uniform(sums.get(i)));
  for (int end = 0; end < 2; ++end) {
    const Side side = Side(end);
    const int k = grid.outermost(side);
    if (!grid.may_be_tail(k)) continue;
    for (int i = 0; i < count; ++i) masses[i] = get_mass(rows, i, k);
    const auto add = [&](auto get_bucket, auto get_unit) {
      for (int i = 0; i < count; ++i) {
        const Bucket outer = get_bucket(i);
        const Tail tail(outer, group.centre(i), inverse_of_unit(get_unit(i)));
        sums.set(i, tail.add_to(sums.get(i), zero_unless(outer.high > outer.low, masses[i])));
      }
    };
    if (has_per_row_borders(call)) {
      load_buckets(call, get_cells(rows, 0), count, [=](int) { return k; }, low, high);
      add([&](int i) { return Bucket{low[i], high[i], true, side}; },
          [&](int i) { return group.units[i]; });
    } else {
      const Bucket shared{grid.border(k), grid.border(k + 1), true, side};
      add([=](int) { return shared; }, [unit = group.units[0]](int) { return unit; });
    }
  }
}

template <class Group, int N>
BARDIST_FN void store_results(const Group& rows, int count, const GroupSums<N>& group) {
  const Call& call = rows.call;
  Pairs<double, N> results;
  const auto find_all = [&](Quantity quantity) {
    for (int i = 0; i < count; ++i) {
      const Summary summary = make_summary(group.sums.get(i), rows[i].inv_total);
      results.set(i, make_result(quantity, summary, group.centre(i), group.units[i]));
    }
  };
  call.quantity == Quantity::stddev ? find_all(Quantity::stddev) : find_all(Quantity::mean);
  if (call.columns == 1) {
    const double* const result =
        call.quantity == Quantity::variance ? results.second : results.first;
    return store_row(call.result, rows.first, 0, count, [=](int i) { return result[i]; });
  }
  for (int i = 0; i < count; ++i) store_result(rows[i], results.get(i));
}

template <class T, int N, class Border>
BARDIST_NOINLINE void differentiate_across_lanes(const Team& team, const RowGroup<T>& rows,
                                                 Border* borders, int count,
                                                 const GroupSums<N>& group) {
  const Call& call = rows.call;
  for (int first = 0; first < count; first += kLanes) {
    const int size = min(kLanes, count - first);
    if (has_per_row_borders(call) && count > kLanes)
      fill_lanes(call, rows.first + first, size, borders);
    Summary summaries[kLanes];
    Pair<double> weights[kLanes];
    Scales<T, kLanes> scales = {};
    T linear[kLanes] = {}, square[kLanes] = {}, mean[kLanes] = {}, variance[kLanes] = {};
    for (int i = 0; i < size; ++i) {
      const Row<T> row = rows[first + i];
      summaries[i] = make_summary(group.sums.get(first + i), row.inv_total);
      weights[i] = get_weights(row, summaries[i].variance, group.units[first + i]);
      const auto local = UniformGradient<T>::of(summaries[i], weights[i], row.inv_total);
      scales.set(i, local.scale), linear[i] = local.linear, square[i] = local.square;
      mean[i] = local.mean, variance[i] = local.variance;
    }
    Border middles[kLanes];
    lanes::each([&](int i) { middles[i] = Border(group.middles[first + i]); });
    const AcrossLanes<T> passes{rows[first].masses.nodes, first, size, call.buckets};
    dispatch_mean_only(call, [&](auto is_mean_only) {
      passes.store(get_gradient(team, rows[0]), [&, passes, borders](int i) {
        const UniformGradient<T> uniform{scales[i], linear[i], square[i], mean[i], variance[i]};
        const lanes::Lane<const Border> border{borders + i};
        return [=, mass = passes.masses(i), middle = middles[i]](int k) {
          return uniform.at(decltype(is_mean_only)::value, mass[k], T(border[k] - middle),
                            T(border[k + 1] - middle));
        };
      });
    });
    for (int i = 0; i < size; ++i) {
      store_tail_gradients(team, rows[first + i], group.centre(first + i), summaries[i],
                           weights[i]);
    }
  }
}

}  // namespace bardist::BARDIST_TARGET::moments
