// A query is a quantity at a point or a level. kernels/forward/evaluate.h and
// kernels/backward/evaluate.h turn one into kernels. It derives from `Query`, and has
//   Locator                                    AtPoints or AtLevels
//   Operands<N>                                what N queries need that depends on no mass; its
//                                              `set(i, quantity, grid, location)` fills the i-th
//   values(team, rows, operands, out, count)   evaluates up to N queries
//   kShape, derivative(team, row, location, value)   see derivative.h
// These see valid rows only, and each runs on one member of the team: they call no collective.
#pragma once

#include "device/reader.h"
#include "grid/points.h"
#include "queries/derivative.h"
#include "scan/levels.h"

namespace bardist::BARDIST_TARGET {

// The operands that every query has. They are arrays, so that loops over them vectorise.
template <int N>
struct Points {
  double y[N];
  int bucket[N];

  BARDIST_FN void set_point(int i, const Location& at) { y[i] = at.y, bucket[i] = at.bucket; }
};

// Neither argument depends on the type of the sums, so a query's kernels share one copy of this.
template <class AnyLocations, class Operands>
BARDIST_CPU_NOINLINE void fill_operands(const AnyLocations& __restrict locations,
                                        Operands& __restrict operands) {
  const Quantity quantity = locations.call.quantity;
  locations.each(
      [&](int i, const Location& at) { operands.set(i, quantity, locations.grid(i), at); });
}

// Stores each value, or NaN if its point is NaN.
template <int N>
BARDIST_CPU_NOINLINE void store_cells(const Call& call, Cells cells, int count,
                                      const double (&y)[N], const double (&values)[N]) {
  assume_batch_size<N>(count);
  const auto result = [&](int i) {
    const double value = values[i];
    return is_nan(y[i]) ? kNaN : value;
  };
  if (cells.row_step == 0 || call.columns == 1) {
    return store_row(call.result, cells.first_row, cells.first_column, count, result);
  }
  for (int i = 0; i < count; ++i) store(call.result, cells.row(i), cells.first_column, result(i));
}

template <class AnyQuery>
BARDIST_FN bool integrates_to_single_points(const Call& call) {
  return AnyQuery::kHasIntegrals && std::is_same_v<typename AnyQuery::Locator, AtPoints> &&
         call.columns == 1;
}

// The buckets that a row's queries may lie in. For a single point that is its own bucket, so that
// the integrals can skip the nodes on the other side.
template <class AnyQuery>
BARDIST_FN Range find_queried_buckets(const Call& call, int64_t row) {
  if (!integrates_to_single_points<AnyQuery>(call)) return {0, call.buckets};
  const int k = locate_point(call, row, 0).k[0];
  return {k, k + 1};
}

// The same as a collective.
template <class AnyQuery, AnyTeam Team, class T>
BARDIST_FN Range find_queried_buckets(const Team& team, const Row<T>& row) {
  if (!integrates_to_single_points<AnyQuery>(row.call)) return {0, row.call.buckets};
  return team.broadcast([&] { return find_queried_buckets<AnyQuery>(row.call, row.index); });
}

// The defaults. A query is constructed with the number of values that a row will need.
template <class T>
struct Query {
  static constexpr ScratchContents kContents = ScratchContents::tree;
  static constexpr bool kNeedsTree = true;      // for values, beyond the nodes of the integrals
  static constexpr bool kHasIntegrals = false;  // with their tables; see scan/integrals.h
  static constexpr bool kMayHaveUnderflowedTerms = false;  // see kernels/backward/underflow.h
  static constexpr bool kHasSpread = false;                // see kernels/backward/spread.h
  static constexpr bool kIsLoss = false;                   // if so, it takes `Call::fills_result`
  static constexpr bool kDerivativeMayNeedValue = false;

  Query(const RowReader<T>&, int64_t, Layout&) {}

  // Whether `derivative` reads its `value`; if not, it gets 0.
  static bool derivative_needs_value(const Call&) { return false; }
  static bool has_underflowed_terms(const Call&) { return false; }
  // The side of every ramp, and of every term that underflows.
  static Side get_side(const Call&) { return Side::above; }

  // A collective that fills the tables.
  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team&, const RowReader<T>&, const Grid&) const {}

  // A collective that runs once for each row, unless it has only a few queries.
  template <AnyTeam Team>
  BARDIST_FN void build(const Team&, const Row<T>&) const {}

  // A collective that runs before that, given the buckets that the queries may lie in, for a number
  // of rows from this one on in its group.
  template <AnyTeam Team>
  BARDIST_FN void build_integrals(const Team&, const Row<T>&, Range, int) const {}

  // The buckets whose borders it reads.
  BARDIST_FN Range integrated(Range) const { return {0, kMaxBuckets}; }
};

}  // namespace bardist::BARDIST_TARGET
