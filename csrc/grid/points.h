// Locates points, by a search of the borders.
#pragma once

#include "grid/locations.h"

namespace bardist::BARDIST_TARGET {

template <int N>
struct PointLocations : Locations<N, PointLocations<N>> {
  using Base = Locations<N, PointLocations>;
  using Base::call, Base::cells, Base::count, Base::k, Base::low, Base::high, Base::grid;

  double y[N];

  BARDIST_CPU_NOINLINE PointLocations(const Call& call, Cells cells, int count)
      : Base(call, cells, count) {
    assume_batch_size<N>(count);
    load_cells(call.argument, cells, count, y);
    const bool has_float32_points = call.argument.dtype == Dtype::float32;
    if (N > 1 && cells.row_step != 0 && call.borders.row_stride != 0) {
      grid().find(y, k, count, call.borders.row_stride);
    } else if (N > 1 && has_float32_points && call.borders.dtype == Dtype::float32) {
      float input[N];  // loaded again, since narrowing would flush subnormals
      load_cells(static_cast<const float*>(call.argument.data), call.argument, cells, count, input);
      grid().find(input, k, count);
    } else {
      grid().find(y, k, count);
    }
    this->load_borders();
    if (has_float32_points && call.borders.dtype == Dtype::float64) snap_points();
  }

  BARDIST_FN bool is_edge_case(int i) const {
    const bool is_inside = (y[i] > low[i]) & (y[i] < high[i]);
    return !is_inside & !grid().may_be_tail(k[i]);
  }

  // Up to twice the outer bucket's width, which is a little short of `half_normal::kNear`.
  BARDIST_FN bool is_near(int i) const {
    const Bucket tail = this->bucket(i, Assume::uniform_or_near);
    return (tail.depth(y[i]) > 0) & (tail.depth(y[i]) < 2 * tail.width());
  }

  BARDIST_FN Location at(int i, Assume assume) const {
    return {y[i], k[i], this->bucket(i, assume), assume != Assume::nothing, Side::below, 0, 0};
  }

 private:
  struct Snapped {
    double y;
    int bucket;
  };

  static BARDIST_NOINLINE Snapped snap_point(const Grid grid, int bucket, double y) {
    const double snapped = grid.snap_float32(bucket, y);
    return {snapped, snapped == y ? bucket : grid.find(snapped)};
  }

  // A float32 point lies on a float64 point mass or bound that rounds to it.
  BARDIST_FN void snap_points() {
    const auto is_on_border = [&](int i) {
      const Bucket bucket = this->bucket(i, N > 1 ? Assume::uniform : Assume::nothing);
      return (float(bucket.low) == y[i]) | (float(bucket.high) == y[i]);
    };
    each_where(this->get_size(), is_on_border, [&](int i) {
      const Snapped snapped = snap_point(grid(i), k[i], y[i]);
      y[i] = snapped.y, k[i] = snapped.bucket;
      low[i] = grid(i).border(k[i]), high[i] = grid(i).border(k[i] + 1);
    });
  }
};

struct AtPoints {
  template <int N, class Rows>
  static BARDIST_FN PointLocations<N> locate(const Rows& rows, int64_t column, int count) {
    return {rows.call, get_cells(rows, column), count};
  }
};

BARDIST_FN PointLocations<1> locate_point(const Call& call, int64_t row, int64_t column) {
  return {call, {row, column, 0}, 1};
}

}  // namespace bardist::BARDIST_TARGET
