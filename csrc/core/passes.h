// A pass that stores a value for each bucket of a few rows, so that its formula is written once for
// both orders of a CPU's short rows (cpu/short_rows/lanes.h), and for a GPU's row.
//
// `store(out, get_value)` is a collective. It writes `get_value(i)(k)` to
// bucket k of row `first + i` of the batch. The formula reads that row's `masses(i)` or
// `exponents(i)`. Across the lanes it is also evaluated for rows up to the end of the vector.
#pragma once

#include "core/row.h"

namespace bardist::BARDIST_TARGET {

template <class T, AnyTeam Team, class Rows>
struct RowByRow {
  static constexpr int first = 0;

  const Team& team;
  const Rows& rows;
  int count, buckets;

  BARDIST_FN const T* masses(int i) const { return rows[i].masses.nodes; }
  BARDIST_FN const T* exponents(int i) const { return rows[i].exponents; }

  template <class Output, class ValueOf>
  BARDIST_FN void store(Output out, ValueOf get_value) const {
    for (int i = 0; i < count; ++i) team.generate(buckets, out + i * buckets, get_value(i));
  }

  // Stores `get_function(i)(mass)` for each bucket.
  template <class Output, class FunctionOf>
  BARDIST_FN void store_mapped(Output out, FunctionOf get_function) const {
    store(out, [&](int i) {
      return [function = get_function(i), mass = masses(i)](int k) { return function(mass[k]); };
    });
  }
};

// Calls `callback(pass)` for a batch's rows. cpu/passes.h has the overload for a group.
template <AnyTeam Team, class T, class Callback>
BARDIST_FN void for_each_pass(const Team& team, const Row<T>& row, int, Callback callback) {
  callback(RowByRow<T, Team, Row<T>>{team, row, 1, row.call.buckets});
}

}  // namespace bardist::BARDIST_TARGET
