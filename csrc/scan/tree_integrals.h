// The integrals of each node's `Segment`, on one side. device/node_integrals.h derives from this.
#pragma once

#include "device/widths.h"
#include "scan/segment.h"

namespace bardist::BARDIST_TARGET {

// `kSide` is the side, if the query fixes it; the other side is then not compiled.
template <class T, bool kSquares, Side... kSide>
struct TreeIntegrals {
  Side side;
  NodeWidths<T> widths;
  Scratch<T> integrals, square_integrals;

  TreeIntegrals(Side side, const NodeWidths<T>& widths, const RowReader<T>& reader, int64_t points,
                Layout& layout, bool stores_squares = kSquares)
      : side(side), widths(widths) {
    const int stored = points > 0 ? reader.group_size() - first_stored(reader.shape) : 0;
    integrals = layout.scratch<T>(stored);
    square_integrals = layout.scratch<T>(stores_squares ? stored : 0);
  }

  // The leaves that lie on this side of some `queried` bucket.
  BARDIST_FN Range leaves_beside(Range queried) const {
    return side == Side::below ? Range{0, queried.last - 1} : Range{queried.first + 1, kMaxBuckets};
  }

 protected:
  static BARDIST_FN int first_stored(const TreeShape& shape) {
    return shape.start[min(kLowestStoredHeight, shape.depth)];
  }

  template <AnyTeam Team, class Rows, class Callback>
  BARDIST_FN void dispatch_scan(const Team& team, const Rows& rows, Callback callback) const {
    const auto call_with = [&](auto scan) {
      const Row<T> first = rows[0];
      const TreeShape& shape = first.masses.shape;
      scan = {first.masses.nodes,
              widths.of(team),
              team[integrals] + first.offset,
              team[square_integrals] + kSquares * first.offset,
              first_stored(shape),
              shape.start[1],
              shape.size()};
      callback(scan);
    };
    if constexpr (sizeof...(kSide) > 0) {
      call_with(IntegralScan<T, kSquares, kSide..., Rows::kRowStep>());
    } else if (side == Side::below) {
      call_with(IntegralScan<T, kSquares, Side::below, Rows::kRowStep>());
    } else {
      call_with(IntegralScan<T, kSquares, Side::above, Rows::kRowStep>());
    }
  }

  // Fills the nodes whose leaves all lie in a range. The root is left out: it is no one's sibling.
  // It calls `on_children(scan, children, parent)` for each vector of nodes, while those are
  // loaded.
  template <AnyTeam Team, class Scan, class OnChildren>
  static BARDIST_CPU_NOINLINE void combine_heights(const Team& team, const TreeShape& shape,
                                                   const Scan first_scan, Range leaves, int rows,
                                                   OnChildren on_children) {
    each_height<128>(
        team, shape, kLowestStoredHeight - 1, shape.depth - 1, [&](const auto& part, int height) {
          const int shift = 2 * (height + 1);
          const int skipped = ((leaves.first + (1 << shift) - 1) >> shift) / kLanes * kLanes;
          const int count = min(leaves.last >> shift, shape.count[height + 1]) - skipped;
          const int start = shape.start[height] + 4 * skipped;
          const int parents = shape.start[height + 1] + skipped - first_scan.first_stored;
          for (int r = 0; r < rows; ++r) {
            const Scan scan = first_scan.advance_rows(r);
            scan.dispatch_height(height, [&](auto load_children) {
              part.each_vector(count, [=](auto first) {
                const auto children = load_children(Batch<kLanes>(), kLanes,
                                                    [=](int i) { return start + 4 * (first + i); });
                BARDIST_ONE_VECTOR
                for (int i = 0; i < kLanes; ++i) {
                  const Segment<T> all = children.all(i);
                  scan.integral[parents + first + i] = all.integral;
                  if constexpr (kSquares)
                    scan.square_integral[parents + first + i] = all.square_integral;
                }
                on_children(scan, children, parents + scan.first_stored + first);
              });
            });
          }
        });
  }
};

}  // namespace bardist::BARDIST_TARGET
