// The widths of the sum tree's nodes; see cpu/device/widths.h.
//
// Each is the distance between two borders, so that no height waits for another.
#pragma once

#include "device/reader.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct NodeWidths {
  Table<T> table;

  NodeWidths(const RowReader<T>& reader, int64_t points, Layout& layout)
      : table(layout.table<T>(points > 0 ? reader.shape.size() : 0)) {}

  template <AnyTeam Team>
  BARDIST_FN T* of(const Team& team) const {
    return team[table];
  }

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, const RowReader<T>& reader, const Grid& grid) const {
    const TreeShape& shape = reader.shape;
    const double inv_unit = grid.inv_length_unit();
    const int first = grid.lower_tail, last = grid.buckets - grid.upper_tail;
    dispatch_wide_type(grid.borders, [&](const auto* border) {
      BARDIST_NO_UNROLL
      for (int height = 0; height <= shape.depth; ++height) {
        const int start = shape.start[height];
        const int end = height < shape.depth ? shape.start[height + 1] : shape.size();
        team.generate(end - start, team[table] + start, [=](int node) {
          const auto at = [=](int i) { return border[clamp(i << 2 * height, first, last)]; };
          return T((double(at(node + 1)) - at(node)) * inv_unit);
        });
      }
    });
  }

  template <AnyTeam Team>
  BARDIST_FN void fill(const Team&, const Row<T>&, Range, int) const {}
};

}  // namespace bardist::BARDIST_TARGET
