// The widths of the sum tree's nodes, in the grid's length unit. A tail counts as a point mass at
// its inner border; `CdfIntegrals::beside` adds the rest of it.
#pragma once

#include "cpu/short_rows/grids.h"
#include "device/reader.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct NodeWidths {
  // With per-row borders, a CPU takes only the widths that a row's points need: `fill` the leaves,
  // and `CdfIntegrals::build` the nodes above them. Short rows then have theirs across the lanes.
  bool are_filled_late;
  Table<T> table;
  Scratch<T> late;

  NodeWidths(const RowReader<T>& reader, int64_t points, Layout& layout)
      : are_filled_late(reader.has_per_row_borders) {
    const RowLayout& shape = reader.shape;
    if (points > 0 && are_filled_late) {
      late = layout.scratch<T>(shape.in_lanes() ? reader.group_size() : shape.size());
    } else if (points > 0) {
      table = layout.table<T>(shape.size());
    }
  }

  BARDIST_FN bool is_late() const { return are_filled_late; }

  BARDIST_FN T* of(const Team& team, int offset = 0) const {
    return is_late() ? team[late] + offset : team[table];
  }

  BARDIST_NOINLINE void prepare(const Team& team, const RowReader<T>& reader,
                                const Grid& grid) const {
    const RowLayout& shape = reader.shape;
    T* const width = team[table];
    if (is_late()) return;
    team.each(shape.size() - grid.buckets,
              [padding = width + grid.buckets](int i) { padding[i] = 0; });
    fill_leaves(team, grid, {0, grid.buckets}, width);
    each_height<128>(team, shape, 0, shape.depth, [&](const auto& part, int height) {
      SumTree<T>{shape, width}.sum_height(part, height);
    });
  }

  // For these leaves of a long row, or for so many short rows from this one on.
  BARDIST_FN void fill(const Team& team, const Row<T>& row, Range leaves, int rows) const {
    const RowLayout& shape = row.masses.shape;
    if (!is_late()) return;
    if (!shape.in_lanes()) return fill_leaves(team, row.grid(), leaves, team[late]);
    for (int i = 0; i < rows; i += kLanes) {
      fill_lanes(row.call, row.index + i, rows - i, of(team, shape.offset(i)));
    }
  }

 private:
  static BARDIST_FN T get_width(const Bucket& bucket, double inv_unit) {
    return bucket.is_tail ? 0 : T(bucket.width() * inv_unit);
  }

  static BARDIST_NOINLINE void fill_leaves(const Team& team, const Grid grid, Range leaves,
                                           T* width) {
    const double inv_unit = grid.inv_length_unit();
    grid.each_bucket(team, leaves,
                     [=](int k, const Bucket& bucket) { width[k] = get_width(bucket, inv_unit); });
  }

  static BARDIST_NOINLINE void fill_lanes(const Call& call, int64_t first, int rows, T* width) {
    const LaneGrids grids(call, first, rows);
    grids.each_bucket([&](int i, int k, const Bucket& bucket) {
      lanes::Lane<T>{width + i}[k] = get_width(bucket, grids.inv_unit[i]);
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
