// The sums behind a row's mean and variance.
//
// The sums are taken about the median's bucket. The mean lies within one standard deviation of the
// median, so the variance barely cancels. A uniform bucket with borders a and b, measured from that
// centre, has the moments (a + b) / 2 and (a^2 + ab + b^2) / 3. The tails are added apart.
#pragma once

#include "core/row.h"
#include "grid/offsets.h"
#include "scan/segment.h"

namespace bardist::BARDIST_TARGET::moments {

// In length units; the mean is measured from the centre.
struct Summary {
  double mean, variance;
};

// Its inner border is measured from the centre, and its mean lies `beyond` that. In length units.
struct Tail {
  double inner, beyond, variance;

  BARDIST_FN Tail(const Bucket& outer, Centre centre, double inv_unit)
      : inner((outer.anchor() - centre.border) * inv_unit - centre.remainder),
        beyond(outer.offset() * inv_unit),
        variance(outer.variance_in(inv_unit)) {}

  // The sums have it as a point mass at its inner border.
  BARDIST_FN Pair<double> add_to(Pair<double> sums, double mass) const {
    return sums + Pair<double>{mass * beyond, mass * (beyond * (2 * inner + beyond) + variance)};
  }
};

// Calls `callback(k, tail)` for each tail.
template <class Callback>
BARDIST_FN void each_tail(const Grid& grid, Centre centre, Callback callback) {
  const auto take = [&, inv_unit = grid.inv_length_unit()](int k) {
    if (const Bucket outer = grid.bucket(k); outer.is_tail)
      callback(k, Tail(outer, centre, inv_unit));
  };
  take(0), take(grid.buckets - 1);
}

template <class T>
BARDIST_FN Pair<T> add_uniform(T mass, T a, T b, Pair<T> sums) {
  return {multiply_add(mass, a + b, sums.first),
          multiply_add(mass, thrice_mean_square(a, b), sums.second)};
}

// The sums of mass * (a + b) and of mass * (a^2 + ab + b^2).
template <class T, AnyTeam Team, class Offset>
BARDIST_FN Pair<double> sum_uniform(const Team& team, const Row<T>& row, Offset offset) {
  const T* const mass = row.masses.nodes;
  if (row.call.quantity == Quantity::mean) {
    const auto term = [=](int k) { return mass[k] * (offset(k) + offset(k + 1)); };
    return {team.sum(row.call.buckets, term), 0};
  }
  return team.template sum_pairs<T>(row.call.buckets, [=](int k, Pair<T> sums) {
    return add_uniform(mass[k], offset(k), offset(k + 1), sums);
  });
}

// The sums of mass * distance and of mass * distance^2, from those above.
BARDIST_FN Pair<double> from_uniform(Pair<double> sums) {
  return {sums.first * 0.5, sums.second * (1. / 3)};
}

BARDIST_FN Summary make_summary(Pair<double> sums, double inv_total) {
  const double mean = sums.first * inv_total;
  return {mean, max(sums.second * inv_total - mean * mean, 0.0)};
}

template <class T>
BARDIST_FN Summary summarize(const Row<T>& row, Centre centre, Pair<double> sums) {
  sums = from_uniform(sums);
  each_tail(row.grid(), centre,
            [&](int k, const Tail& tail) { sums = tail.add_to(sums, row.mass(k)); });
  return make_summary(sums, row.inv_total);
}

// The first column's result, and the variance.
BARDIST_FN Pair<double> make_result(Quantity quantity, const Summary& summary, Centre centre,
                                    double unit) {
  const double mean = centre.border + (centre.remainder + summary.mean) * unit;
  const double variance = summary.variance * unit * unit;
  return {quantity == Quantity::variance ? variance
          : quantity == Quantity::stddev ? sqrt(summary.variance) * unit
                                         : mean,
          variance};
}

template <class T>
BARDIST_FN void store_result(const Row<T>& row, Pair<double> result) {
  store(row.call.result, row.index, 0, result.first);
  if (row.call.columns == 2) store(row.call.result, row.index, 1, result.second);
}

}  // namespace bardist::BARDIST_TARGET::moments
