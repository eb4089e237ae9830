// The integrals on one side of each node; see cpu/device/node_integrals.h.
#pragma once

#include "scan/tree_integrals.h"

namespace bardist::BARDIST_TARGET {

template <class T, bool kSquares, Side... kSide>
struct NodeIntegrals : TreeIntegrals<T, kSquares, kSide...> {
  using TreeIntegrals<T, kSquares, kSide...>::TreeIntegrals;

  template <AnyTeam Team>
  BARDIST_FN void build(const Team& team, const Row<T>& row, Range queried, int) const {
    this->dispatch_scan(team, row, [&](const auto& scan) {
      this->combine_heights(team, row.masses.shape, scan, this->leaves_beside(queried), 1,
                            [](const auto&, const auto&, int) {});
    });
  }

  template <AnyTeam Team>
  BARDIST_FN void find_prefixes(const Team& team, const Row<T>& row, const int (&k)[1],
                                Pairs<T, 1>& out, int count) const {
    this->dispatch_scan(team, row,
                        [&](const auto& scan) { descend(row.masses.shape, scan, k, out, count); });
  }
};

}  // namespace bardist::BARDIST_TARGET
