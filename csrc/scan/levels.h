// Locates levels and draws, by a search of the sum tree.
#pragma once

#include "device/search.h"
#include "grid/locations.h"
#include "math/philox.h"

namespace bardist::BARDIST_TARGET {

// Bounds the relative rounding error of a cumulative mass that is summed as T.
template <class T>
constexpr double kMassTolerance = std::is_same_v<T, float> ? 2e-6 : 2e-14;

// The same for the call's levels: a few units in their last place, so that one may be a value of
// the cdf.
BARDIST_FN double get_level_tolerance(const Call& call) {
  return call.argument.dtype == Dtype::float32 ? 4e-7 : 8e-16;
}

// Restates a level from the nearer end. One outside [0, 1] comes out negative.
BARDIST_FN void from_nearer_end(double level, bool is_above, double& nearer, int& from_above) {
  from_above = is_above ? level < 0.5 : level > 0.5;
  nearer = min(level, 1 - level);
}

// Where the mass counted from one end reaches a level.
struct LevelPosition {
  int bucket, from_above;
  double level;     // from the nearer end; negative if it lies outside [0, 1]
  double fraction;  // of the bucket's mass on that side

  BARDIST_FN Location get_location(const Grid& grid, const Bucket& within, bool is_regular) const {
    const Side side = Side(from_above);
    const double y = is_regular || level > 0 ? within.quantile(side, fraction)
                     : level == 0            ? grid.end(side)
                                             : kNaN;
    return {y, bucket, within, is_regular, side, level, fraction};
  }
};

// `remainder` is what a search left of `target` for a bucket. Nothing was subtracted for the
// outermost bucket, so that takes the target in double, where a tiny level does not underflow.
BARDIST_FN double find_fraction(bool is_outermost, double target, double remainder, double mass) {
  return min((is_outermost ? target : remainder) / mass, 1.0);
}

// A level that passes a jump of the quantile function by at most `tolerance` stays at that jump's
// lower end: a point mass, or the border of an empty bucket. The bucket there must be heavier than
// the tolerance, or a lower level could lie beyond it.
template <class T>
BARDIST_NOINLINE LevelPosition find_level(const Row<T> row, double level, int from_above,
                                          double tolerance) {
  const Grid grid = row.grid();
  LevelPosition position{0, from_above, level, 0};
  BARDIST_NO_UNROLL
  for (int pass = 0; pass < 2; ++pass) {
    const double target = (level + pass * sign(Side(from_above)) * tolerance) * row.total;
    T remainder[] = {T(max(target, 0.0))};
    int k[1];
    search_masses(row, remainder, {from_above}, k, 1);
    const double mass = row.mass(k[0]);
    if (pass == 0) {
      position.bucket = k[0];
      position.fraction =
          find_fraction(k[0] == grid.outermost(Side(from_above)), target, remainder[0], mass);
    } else if (k[0] < position.bucket && mass > 2 * tolerance * row.total &&
               (grid.bucket(k[0]).width() == 0 || row.mass(k[0] + 1) == 0)) {
      position.bucket = k[0], position.fraction = 1 - from_above;
    }
  }
  return position;
}

BARDIST_NOINLINE Location to_location(const Grid grid, const LevelPosition position) {
  return position.get_location(grid, grid.bucket(position.bucket), false);
}

// The location that has this probability on the given side. `tolerance` is that of the level.
template <class T>
BARDIST_FN Location locate_level(const Row<T>& row, double level, Side side, double tolerance = 0) {
  int from_above;
  from_nearer_end(level, side == Side::above, level, from_above);
  return to_location(row.grid(),
                     find_level(row, level, from_above, kMassTolerance<T> * level + tolerance));
}

// The two halves are counted from opposite ends, so rounding could cross them at the median.
BARDIST_FN bool is_just_above_median(double level, int from_above) {
  return (from_above != 0) & (level > 0.5 - 1e-5);
}

// `find_level`, but never below the median if the level is above it.
template <class T>
BARDIST_NOINLINE LevelPosition find_ordered_level(const Row<T> row, double level, int from_above,
                                                  double tolerance) {
  const LevelPosition position = find_level(row, level, from_above, tolerance);
  if (!is_just_above_median(level, from_above)) return position;
  const LevelPosition median = find_level(row, 0.5, 0, tolerance);
  const bool crosses = to_location(row.grid(), median).y > to_location(row.grid(), position).y;
  return crosses ? median : position;
}

template <int N>
struct LevelLocations : Locations<N, LevelLocations<N>> {
  using Base = Locations<N, LevelLocations>;
  using Base::Base, Base::call, Base::cells, Base::k, Base::grid;

  // The first three are the input of `search`.
  double level[N];
  int from_above[N];
  double tolerance[N];  // see `find_level`
  double fraction[N];

  // Reads the call's levels. `of_masses` is its kMassTolerance.
  BARDIST_CPU_NOINLINE void read(double of_masses) {
    const Quantity quantity = call.quantity;
    const Cells batch_cells = cells;
    const int size = this->get_size();
    if (quantity == Quantity::draws) {
      const uint64_t seed = *static_cast<const uint64_t*>(call.argument.data);
      const auto counter = [=](int i) {
        return Pair<int64_t>{batch_cells.row(i), batch_cells.column(i)};
      };
      open_uniforms(seed, counter, level, size);
      for (int i = 0; i < size; ++i) {
        from_nearer_end(level[i], false, level[i], from_above[i]), tolerance[i] = 0;
      }
      return;
    }
    const double of_levels = get_level_tolerance(call);
    if (quantity == Quantity::central_interval) {
      for (int i = 0; i < size; ++i) {
        const double coverage = load(call.argument, batch_cells.row(i), batch_cells.column(i) / 2);
        from_nearer_end(coverage >= 0 ? (1 - coverage) / 2 : kNaN, batch_cells.column(i) & 1,
                        level[i], from_above[i]);
        tolerance[i] = of_masses * level[i] + of_levels * (1 - level[i]);
      }
    } else {
      const bool is_above = quantity == Quantity::isf || quantity == Quantity::shortfall_above;
      load_cells(call.argument, batch_cells, size, level);
      for (int i = 0; i < size; ++i) {
        const double input = level[i];
        from_nearer_end(input, is_above, level[i], from_above[i]);
        tolerance[i] = of_masses * level[i] + of_levels * input;
      }
    }
  }

  // Finds each level's bucket and its fraction of it, as `find_ordered_level` would.
  template <class Rows>
  BARDIST_CPU_NOINLINE void search(const Rows& rows) {
    using T = decltype(rows[0].mass(0));
    const int size = this->get_size(), last_bucket = call.buckets - 1;
    T remainder[N], mass[N];
    int bucket[N];  // unlike `k`, it cannot alias the layout of the rows
    for (int i = 0; i < size; ++i) remainder[i] = T(level[i] * rows[i].total);
    // On one row, whole vectors of searches are faster than a remainder of single ones.
    const bool pads = Rows::kRowStep == 0 && N > 1 && size > 2;
    if (pads) pad_batch(size, remainder, from_above);
    search_masses(rows, remainder, from_above, bucket,
                  pads ? ceil_div(size, kLanes) * kLanes : size);
    load_masses(rows, bucket, mass, size);
    int may_move[N], any = 0;
    for (int i = 0; i < size; ++i) {
      k[i] = bucket[i];
      const bool is_outermost = k[i] == (from_above[i] ? last_bucket : 0);
      const double total = rows[i].total;
      fraction[i] = find_fraction(is_outermost, level[i] * total, remainder[i], mass[i]);
      const T from_lower_border = from_above[i] ? mass[i] - remainder[i] : remainder[i];
      any |= may_move[i] = (from_lower_border < 2 * tolerance[i] * total) |
                           is_just_above_median(level[i], from_above[i]);
    }
    for (int i = 0; any && i < size; ++i) {
      if (!may_move[i]) continue;
      const LevelPosition moved =
          find_ordered_level(rows[i], level[i], from_above[i], tolerance[i]);
      k[i] = moved.bucket, from_above[i] = moved.from_above;
      level[i] = moved.level, fraction[i] = moved.fraction;
    }
    this->load_borders();
  }

  BARDIST_FN bool is_edge_case(int i) const { return !(level[i] > 0); }

  // Up to a depth of 0.91, which stays below `half_normal::kNear` when the quantile is rounded.
  BARDIST_FN bool is_near(int i) const {
    const Bucket tail = this->bucket(i, Assume::uniform_or_near);
    const double within = Side(from_above[i]) == tail.outward ? 1 - fraction[i] : fraction[i];
    return (within < 0.8) & (tail.high > tail.low);
  }

  BARDIST_FN Location at(int i, Assume assume) const {
    const LevelPosition position{k[i], from_above[i], level[i], fraction[i]};
    return position.get_location(grid(i), this->bucket(i, assume), assume != Assume::nothing);
  }
};

// The locations that have these probabilities on the given sides.
template <int N, class T>
BARDIST_FN LevelLocations<N> locate_levels(const Row<T>& row, const double (&level)[N],
                                           const Side (&side)[N], int count, double tolerance) {
  LevelLocations<N> locations(row.call, get_cells(row, 0), count);
  for (int i = 0; i < count; ++i) {
    from_nearer_end(level[i], side[i] == Side::above, locations.level[i], locations.from_above[i]);
    locations.tolerance[i] = kMassTolerance<T> * locations.level[i] + tolerance;
  }
  locations.search(row);
  return locations;
}

struct AtLevels {
  template <int N, class Rows>
  static BARDIST_FN LevelLocations<N> locate(const Rows& rows, int64_t column, int count) {
    LevelLocations<N> locations(rows.call, get_cells(rows, column), count);
    locations.read(kMassTolerance<decltype(rows[0].mass(0))>);
    locations.search(rows);
    return locations;
  }
};

}  // namespace bardist::BARDIST_TARGET
