// Where on a row each of a call's points, levels or draws falls.
//
// A locator, `AtPoints` or `AtLevels`, has `locate<N>(rows, column, count)`, which gives the
// `Locations` of a batch.
#pragma once

#include "core/row.h"

namespace bardist::BARDIST_TARGET {

struct Location {
  double y;  // NaN for a bad argument
  int bucket;
  Bucket within;
  // If set, the bucket is uniform or `is_near`. A given point then lies on no border, and a given
  // level is not 0.
  bool is_regular;

  // Of a level only: it is measured from the nearer end, where it is accurate.
  Side side;
  double level;     // the probability on that side
  double fraction;  // of the bucket's mass on that side
};

// For densities, a border belongs to the bucket on its left.
BARDIST_FN int density_bucket(const Grid& grid, const Location& location) {
  return location.is_regular || location.y == grid.border(0)
             ? location.bucket
             : grid.left_of_border(location.bucket, location.y);
}

BARDIST_FN Range atoms_at(const Grid& grid, const Location& location) {
  return location.is_regular ? Range{0, 0} : grid.atoms_at(location.bucket, location.y);
}

BARDIST_FN double get_fraction_beside(Side side, const Location& location) {
  return location.within.part(side, location.y).fraction();
}

template <class T>
BARDIST_FN double inverse_density(const Row<T>& row, const Location& location) {
  const Bucket& bucket = location.within;
  return (bucket.is_tail ? exp(-bucket.log_density(location.y)) : bucket.width()) /
         row.probability(location.bucket);
}

// Consecutive cells of the call's result, along a row or down a column.
struct Cells {
  int64_t first_row, first_column;
  int row_step;  // 0 along a row, 1 down a column

  BARDIST_FN int64_t row(int i) const { return first_row + i * row_step; }
  BARDIST_FN int64_t column(int i) const { return first_column + i * (1 - row_step); }
};

template <class Rows>
BARDIST_FN Cells get_cells(const Rows& rows, int64_t column) {
  return {rows[0].index, column, Rows::kRowStep};
}

// From a matrix whose typed `data` is known.
template <class Item, int N, class Out>
BARDIST_FN void load_cells(const Item* data, const Matrix& matrix, Cells cells, int count,
                           Out (&out)[N]) {
  const int64_t step = cells.row_step ? matrix.row_stride : matrix.column_stride;
  data += cells.first_row * matrix.row_stride + cells.first_column * matrix.column_stride;
  for (int i = 0; i < count; ++i) out[i] = data[i * step];
}

template <int N>
BARDIST_CPU_NOINLINE void load_cells(const Matrix& matrix, Cells cells, int count,
                                     double (&out)[N]) {
  assume_batch_size<N>(count);
  dispatch_wide_type(matrix,
                     [&](const auto* data) { load_cells(data, matrix, cells, count, out); });
}

// The borders of bucket `k(i)` in each cell's row.
template <int N, class BucketOf>
BARDIST_FN void load_buckets(const Call& call, Cells cells, int count, BucketOf k, double (&low)[N],
                             double (&high)[N]) {
  dispatch_wide_type(call.borders, [&, stride = call.borders.row_stride](const auto* borders) {
    if (cells.row_step == 0 || stride == 0) {
      // In this form the loads fill vectors, which convert to doubles at once.
      const auto *const lows = borders + cells.first_row * stride, *const highs = lows + 1;
      for (int i = 0; i < count; ++i) low[i] = lows[k(i)];
      for (int i = 0; i < count; ++i) high[i] = highs[k(i)];
    } else {
      for (int i = 0; i < count; ++i) {
        const auto* const border = borders + cells.row(i) * stride + k(i);
        low[i] = border[0], high[i] = border[1];
      }
    }
  });
}

// The length unit of each row of a batch.
template <class Rows, int N>
BARDIST_CPU_NOINLINE void load_length_units(const Rows& rows, int count, double (&out)[N]) {
  const Matrix& borders = rows.call.borders;
  if (N == 1 || borders.row_stride == 0) {
    const double unit = rows[0].grid().length_unit();
    for (int i = 0; i < N; ++i) out[i] = unit;
    return;
  }
  assume_batch_size<N>(count);
  dispatch_wide_type(borders, [&](const auto* data) {
    for (int i = 0; i < count; ++i) {
      const auto* const border = data + rows[i].index * borders.row_stride;
      out[i] = length_unit_between(border[0], border[rows.call.buckets]);
    }
  });
}

// What a loop assumes of its cells. The first two are regular, and let it vectorise.
enum class Assume { uniform, uniform_or_near, nothing };

// The buckets of up to N cells, as arrays. A subclass adds `is_edge_case(i)`, which looks past
// tails, `is_near(i)` for a cell in a tail, and `at(i, assume)`, which gives a cell's `Location`.
template <int N, class Subclass>
struct Locations {
  const Call& call;
  Cells cells;
  int count;
  int k[N];
  double low[N], high[N];

  BARDIST_FN Locations(const Call& call, Cells cells, int count)
      : call(call), cells(cells), count(count) {}

  // `count`, but a constant if N is 1, so that a GPU keeps the arrays in registers.
  BARDIST_FN int get_size() const {
    assume_batch_size<N>(count);
    return N > 1 ? count : 1;
  }

  // Calls `callback(i, location)`. It first takes all cells as regular, in a loop that vectorises,
  // and then the edge cases again. If many cells lie in tails, that loop has their maths too.
  template <bool kWithTails = true, class Callback>
  BARDIST_FN void each(Callback callback) const {
    if constexpr (N == 1) {
      callback(0, all().at(0, Assume::nothing));
    } else {
      const int size = get_size();
      int is_edge_case[N], edge_cases[N], in_tails = 0, any = 0, listed = 0;
      const auto take_all = [&](Assume assume) {
        BARDIST_INDEPENDENT
        for (int i = 0; i < size; ++i) callback(i, all().at(i, assume));
        for (int i = 0; i < size; ++i) {
          const bool is_covered = assume == Assume::uniform_or_near && all().is_near(i);
          any |= is_edge_case[i] = all().is_edge_case(i) | (grid().may_be_tail(k[i]) & !is_covered);
        }
      };
      for (int i = 0; kWithTails && i < size; ++i) in_tails += grid().may_be_tail(k[i]);
      if (kWithTails && 5 * in_tails > size + kLanes) {
        take_all(Assume::uniform_or_near);
      } else {
        take_all(Assume::uniform);
      }
      // Listing them first saves a branch that would often be mispredicted.
      for (int i = 0; any && i < size; ++i) edge_cases[listed] = i, listed += is_edge_case[i];
      for (int j = 0; j < listed; ++j)
        callback(edge_cases[j], all().at(edge_cases[j], Assume::nothing));
    }
  }

  // One cell's location, for a loop that does not vectorise.
  BARDIST_FN Location operator[](int i) const {
    if constexpr (N > 1) {
      if (!all().is_edge_case(i) && !grid().may_be_tail(k[i])) return all().at(i, Assume::uniform);
    }
    return all().at(i, Assume::nothing);
  }

  BARDIST_FN Grid grid(int i = 0) const { return Grid(call, cells.row(i)); }

  BARDIST_CPU_NOINLINE void load_borders() {
    if constexpr (N > 1) load_buckets(call, cells, count, [&](int i) { return k[i]; }, low, high);
  }

 protected:
  BARDIST_FN Bucket bucket(int i, Assume assume) const {
    if (assume == Assume::nothing) return grid(i).bucket(k[i]);
    if (assume == Assume::uniform) return {low[i], high[i], false, Side::above};
    return {low[i], high[i], grid().may_be_tail(k[i]), Side(k[i] > 0), true};
  }

 private:
  BARDIST_FN const Subclass& all() const { return static_cast<const Subclass&>(*this); }
};

}  // namespace bardist::BARDIST_TARGET
