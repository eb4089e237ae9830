// The integrals over the buckets on one side of each node.
//
// Short rows across the lanes have no tree, but the running sums of their buckets' integrals.
#pragma once

#include "cpu/prefix_table.h"
#include "cpu/short_rows/running_sums.h"
#include "scan/tree_integrals.h"

namespace bardist::BARDIST_TARGET {

template <class T, bool kSquares, Side... kSide>
struct NodeIntegrals : TreeIntegrals<T, kSquares, kSide...> {
  using Base = TreeIntegrals<T, kSquares, kSide...>;
  using Base::side, Base::widths, Base::integrals;

  Prefixes<T> prefixes;

  NodeIntegrals(Side side, const NodeWidths<T>& widths, const RowReader<T>& reader, int64_t points,
                Layout& layout)
      : Base(side, widths, reader, points, layout, kSquares && !reader.shape.in_lanes()),
        prefixes(reader.shape, points, layout) {}

  // A collective that fills the nodes over `leaves_beside(queried)`, in so many rows of a group. It
  // also sums their masses and perhaps their widths, since it has them loaded.
  BARDIST_FN void build(const Team& team, const Row<T>& row, Range queried, int rows) const {
    const RowLayout& shape = row.masses.shape;
    if (shape.in_lanes()) return sum_across_lanes(team, row, rows);
    const auto sum_children = [sums_widths = widths.is_late()](const auto& scan,
                                                               const auto& children, auto parent) {
      SumTree<T>::store_sums(children.mass, scan.mass + parent);
      if (sums_widths) SumTree<T>::store_sums(children.width, scan.width + parent);
    };
    this->dispatch_scan(team, row, [&](const auto& scan) {
      Base::combine_heights(team, shape, scan, this->leaves_beside(queried), rows, sum_children);
      prefixes.build(team, shape, scan);
    });
  }

  // The mass and the integral of the buckets on this side of each bucket k[i].
  template <class Rows, int N>
  BARDIST_FN void find_prefixes(const Team& team, const Rows& rows, const int (&k)[N],
                                Pairs<T, N>& out, int count) const {
    const RowLayout& shape = rows[0].masses.shape;
    if (shape.in_lanes()) return look_up(team, rows, k, out, count);
    if (count == 1 && !prefixes.tabulated) {
      Pairs<T, 1> single;
      this->dispatch_scan(team, rows[0],
                          [&](const auto& scan) { descend(shape, scan, {k[0]}, single, 1); });
      return out.set(0, single.get(0));
    }
    this->dispatch_scan(team, rows,
                        [&](const auto& scan) { prefixes.find(team, shape, scan, k, out, count); });
  }

 private:
  // Fills the running sums on this side, and beside them twice the integral over the buckets before
  // each rank, or thrice that of the square.
  BARDIST_CPU_NOINLINE void sum_across_lanes(const Team& team, const Row<T>& first,
                                             int rows) const {
    using Lane = lanes::Lane<T>;
    const RunningSums<T> sums(first.masses);
    const int buckets = sums.buckets, direction = side == Side::below ? 1 : -1;
    const int outermost = rank_from(side, 0, buckets);
    for (int row = 0; row < rows; row += kLanes) {
      const int offset = first.masses.shape.offset(row);
      T* const mass = first.masses.nodes + offset + outermost * kLanes;
      T* const masses = first.masses.nodes + sums.index(offset, side, 0);
      T* const out = team[integrals] + offset;
      const auto scan = [&](auto get_width) {
        lanes::Sum<T> up_to, integral;
        T before[kLanes];
        lanes::each([&](int i) { before[i] = masses[i] = out[i] = 0; });
        const auto add = [&](int i, int rank) {
          up_to.add(i, Lane{mass + i}[rank * direction]);
          const T a = before[i], b = before[i] = up_to[i];
          const T height = kSquares ? thrice_mean_square(a, b) : a + b;
          integral.add(i, get_width(i, outermost + rank * direction) * height);
          Lane{masses + i}[rank + 1] = b, Lane{out + i}[rank + 1] = integral[i];
        };
        lanes::scan(buckets, add, up_to, integral);
      };
      T* const width = widths.of(team, offset);
      if (widths.is_late()) {
        scan([=](int i, int k) { return Lane{width + i}[k]; });
      } else {
        scan([=](int, int k) { return width[k]; });
      }
    }
  }

  template <class Rows, int N>
  BARDIST_FN void look_up(const Team& team, const Rows& rows, const int (&k)[N], Pairs<T, N>& out,
                          int count) const {
    const RunningSums<T> sums(rows[0].masses);
    const Side from = side;
    const T* const mass = sums.masses + sums.index(0, from, 0);
    const T* const integral = team[integrals] + rows[0].offset;
    for (int i = 0; i < count; ++i) {
      const int at = offset_from_first(rows, i) + rank_from(from, k[i], sums.buckets) * kLanes;
      out.set(i, {mass[at], integral[at] * T(kSquares ? 1. / 3 : 0.5)});
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
