// The part of the CRPS's gradient that does not depend on the point.
//
// With x[k] the mean of bucket k, the CRPS at y has, up to a constant (docs/maths.md),
//   c[k] = 2 E[max(X_k - y, 0)] - 2 A[k] - p[k] E|X_k - X_k'|,
//   A[k] = the sum over i < k of p[i] (x[k] - x[i]).
// The first term is a ramp. This file adds the other two, once for all of a row's points. A takes
// two prefix sums: A[k + 1] = A[k] + (p[0] + ... + p[k]) (x[k + 1] - x[k]).
#pragma once

#include "device/reader.h"
#include "kernels/backward/store.h"
#include "queries/derivative.h"

namespace bardist::BARDIST_TARGET {

// A[k] + p[k] E|X_k - X_k'| / 2, given the second prefix sum at k.
template <class T>
BARDIST_FN T get_spread(T below, T mass, T half_distance, T inv_total) {
  return multiply_add(mass, half_distance, below) * inv_total;
}

// The table entries of a bucket, in length units.
template <class T>
BARDIST_FN void set_spread_entries(const Bucket& bucket, const Bucket& next, double inv_unit,
                                   T& gap, T& half_distance) {
  gap = T((next.mean_from(next.low) - bucket.mean_from(bucket.high)) * inv_unit);
  half_distance = T(bucket.mean_distance_of_two_draws() * (inv_unit / 2));
}

// A point's ramp, in its own bucket and in the next, and its row's total.
template <class T>
struct Ramp {
  T local, next, total, inv_total;
  int bucket;

  // What the second prefix sum adds at k, given the mass up to and including that bucket.
  BARDIST_FN T rise(int k, T up_to, T gap) const {
    return (up_to - zero_unless(k > bucket, total)) * gap;
  }

  // mass * -c / 2, given the second prefix sum at k.
  BARDIST_FN T term(int k, T mass, T below, T half_distance) const {
    const T height = zero_unless(k == bucket, local) + zero_unless(k > bucket, next);
    return mass * (get_spread(below, mass, half_distance, inv_total) - height);
  }
};

template <class T, int N>
struct Ramps {
  T local[N], next[N], total[N], inv_total[N];
  int bucket[N];

  BARDIST_FN Ramp<T> operator[](int i) const {
    return {local[i], next[i], total[i], inv_total[i], bucket[i]};
  }

  BARDIST_FN void set(int i, const Ramp<T>& ramp) {
    local[i] = ramp.local, next[i] = ramp.next, bucket[i] = ramp.bucket;
    total[i] = ramp.total, inv_total[i] = ramp.inv_total;
  }
};

template <class T>
struct SpreadGradient {
  int buckets, padded;
  Table<T> gaps, half_distances;  // x[k + 1] - x[k], and E|X_k - X_k'| / 2, in length units
  Scratch<T> work;                // for single points: `padded` items for each row

  SpreadGradient(bool is_used, bool has_single_points, const RowReader<T>& reader, Layout& layout)
      : buckets(is_used * reader.call.buckets),
        padded(ceil_div(buckets, 16) * 16),
        gaps(layout.table<T>(reader.shape.step() * padded)),
        half_distances(layout.table<T>(reader.shape.step() * padded)),
        work(layout.scratch<T>(has_single_points * reader.count_pass_rows() * padded)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, const Grid& grid) const {
    T *const gap = team[gaps], *const half_distance = team[half_distances];
    const double inv_unit = grid.inv_length_unit();
    // The first bucket and the last two may be tails or precede one.
    const int inner_count = max(buckets - 3, 0);
    dispatch_wide_type(grid.borders, [&](const auto* border) {
      const auto get_uniform = [=](int k) { return Bucket{border[k], border[k + 1], false, {}}; };
      team.each(inner_count, [=](int i) {
        set_spread_entries(get_uniform(i + 1), get_uniform(i + 2), inv_unit, gap[i + 1],
                           half_distance[i + 1]);
      });
    });
    team.each(padded - inner_count, [&](int i) {
      const int k = i > 0 ? inner_count + i : 0;
      gap[k] = half_distance[k] = 0;
      if (k >= buckets) return;
      const Bucket next = k + 1 < buckets ? grid.bucket(k + 1) : Bucket{};
      set_spread_entries(grid.bucket(k), next, inv_unit, gap[k], half_distance[k]);
    });
  }

  // Sets `gradient` to p * c for these terms, given the sum of the points' weights.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void start(const Team& team, const Row<T>& row, double weight,
                                  T* gradient) const {
    const T *const mass = row.masses.nodes, *const gap = team[gaps];
    team.exclusive_sums(buckets, gradient, [=](int k) { return mass[k]; });
    team.exclusive_sums(buckets, gradient, [=](int k) { return (gradient[k] + mass[k]) * gap[k]; });
    const Scale<T> scale(-2 * weight * row.grid().length_unit(), row.inv_total);
    team.update(
        buckets, gradient,
        [=, half_distance = team[half_distances], inv_total = T(row.inv_total)](int k, T below) {
          return scale.times(mass[k] * get_spread(below, mass[k], half_distance[k], inv_total));
        });
  }

  // Stores the gradients of rows with one point each.
  // Beyond the point's bucket its ramp rises by each gap, so the second prefix sum takes that too.
  template <AnyTeam Team, class Rows, int N>
  BARDIST_FN void store_single(const Team& team, const Rows& rows, const Terms<N>& terms,
                               int count) const {
    const Call& call = rows.call;
    Ramps<T, N> ramps;
    Scales<T, N> scales;
    T means[N];  // of -c / 2
    pad_batch(count, ramps.local, ramps.next, ramps.total, ramps.inv_total, ramps.bucket,
              scales.root, scales.remainder);
    double units[N], low[N], high[N];
    const auto after = [&](int i) { return min(terms.bucket[i] + 1, buckets - 1); };
    load_length_units(rows, count, units);
    load_buckets(call, get_cells(rows, 0), count, after, low, high);
    const Grid grid = rows[0].grid();
    for (int i = 0; i < count; ++i) {
      const double factor = terms.factor[i], inv_unit = inverse_of_unit(units[i]);
      const bool rises = (factor != 0) & (terms.bucket[i] + 1 < buckets);
      const T next = T(grid.bucket(after(i), low[i], high[i]).mean_from(terms.y[i]) * inv_unit);
      const T local = T(terms.local[i] / (factor == 0 ? 1 : factor) * inv_unit);
      ramps.set(i,
                {local, rises ? next : 0, T(rows[i].total), T(rows[i].inv_total), terms.bucket[i]});
      scales.set(i, {-factor * units[i], rows[i].inv_total});
    }

    for_each_pass(team, rows, count, [&](const auto& passes) {
      const auto get_terms = find_spread_terms(*this, team, rows, passes, ramps, means);
      passes.store(get_gradient(team, rows[0]), [&, passes](int i) {
        return [mass = passes.masses(i), term = get_terms(i), scale = scales[passes.first + i],
                mean = means[passes.first + i]](int k) {
          return scale.times(multiply_add(mass[k], -mean, term[k]));
        };
      });
    });
  }
};

// Fills `work` with each `Ramp::term` and `means` with their sums over the totals, and returns
// the function from i to a row of `work`. Each step is taken for all rows in turn, so that they
// overlap.
// cpu/short_rows/spread.h has the overload for rows across the lanes.
template <class T, AnyTeam Team, class Rows, int N>
BARDIST_FN auto find_spread_terms(const SpreadGradient<T>& spread, const Team& team, const Rows&,
                                  const RowByRow<T, Team, Rows>& rows, const Ramps<T, N>& ramps,
                                  T (&means)[N]) {
  const int buckets = spread.buckets;
  const T *const gap = team[spread.gaps], *const half_distance = team[spread.half_distances];
  const auto get_work = [work = team[spread.work], stride = spread.padded](int i) {
    return work + i * stride;
  };
  for (int i = 0; i < rows.count; ++i) {
    // The last sum reads further than the scans write, where an earlier row may have left a NaN.
    if constexpr (Team::kIsSerial) team.pad(get_work(i), buckets, T(0));
    team.exclusive_sums(buckets, get_work(i), [mass = rows.masses(i)](int k) { return mass[k]; });
  }
  for (int i = 0; i < rows.count; ++i) {
    T* const below = get_work(i);
    team.exclusive_sums(buckets, below, [=, mass = rows.masses(i), ramp = ramps[i]](int k) {
      return ramp.rise(k, below[k] + mass[k], gap[k]);
    });
  }
  for (int i = 0; i < rows.count; ++i) {
    T* const below = get_work(i);
    const auto term = [=, mass = rows.masses(i), ramp = ramps[i]](int k) {
      return ramp.term(k, mass[k], below[k], half_distance[k]);
    };
    means[i] =
        T(team.generate_sum(count_padded_buckets(buckets), below, term) * rows.rows[i].inv_total);
  }
  return get_work;
}

}  // namespace bardist::BARDIST_TARGET
