// How the rows of a group lie in a CPU thread's scratch.
#pragma once

#include "scan/tree_shape.h"

namespace bardist::BARDIST_TARGET {

// Each row has a sum tree, unless the rows lie across the lanes (cpu/short_rows/lanes.h). Then they
// have only leaves, which lie `row_lanes` apart. Their running sums from below and from above
// follow in two more arrays, if `array_size` is not 0.
struct RowLayout : TreeShape {
  int row_lanes = 1, array_size = 0;

  using TreeShape::TreeShape;

  static RowLayout make_across_lanes(int leaves) {
    RowLayout layout(leaves, false);
    layout.total = leaves + 1, layout.row_lanes = kLanes;
    return layout;
  }

  // The distance between a row's leaves.
  BARDIST_FN int step() const { return row_lanes; }
  BARDIST_FN bool in_lanes() const { return row_lanes > 1; }
  BARDIST_FN int few_queries() const { return in_lanes() ? 16 : kFewQueries; }

  // Of the first leaf of a group's i-th row.
  BARDIST_FN int offset(int i) const { return (i & -step()) * total + (i & (step() - 1)); }
};

}  // namespace bardist::BARDIST_TARGET
