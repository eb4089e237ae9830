// How a row lies in a GPU team's scratch: as one sum tree.
#pragma once

#include "scan/tree_shape.h"

namespace bardist::BARDIST_TARGET {

struct RowLayout : TreeShape {
  using TreeShape::TreeShape;

  static BARDIST_FN int step() { return 1; }
  static BARDIST_FN int few_queries() { return kFewQueries; }
};

}  // namespace bardist::BARDIST_TARGET
