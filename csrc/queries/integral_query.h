// The base of the queries that need the integral of the cdf below a point, or of the sf above it.
#pragma once

#include "queries/query.h"
#include "scan/integrals.h"

namespace bardist::BARDIST_TARGET {

BARDIST_FN Side get_integral_side(Quantity quantity) {
  const bool is_below = is_one_of(quantity, Quantity::excess_below, Quantity::log_excess_below,
                                  Quantity::shortfall_below);
  return is_below ? Side::below : Side::above;
}

template <int N>
struct IntegralOperands : Points<N> {
  PartIntegrals<N, false> parts;

  BARDIST_FN void set(int i, Quantity quantity, const Grid&, const Location& at) {
    this->set_point(i, at), parts.set(i, at.within.part(get_integral_side(quantity), at.y));
  }
};

template <class T>
struct IntegralQuery : Query<T> {
  static constexpr Shape kShape = Shape::ramp;
  static constexpr bool kHasIntegrals = true, kMayHaveUnderflowedTerms = true;
  static constexpr bool kDerivativeMayNeedValue = true;

  NodeWidths<T> widths;
  CdfIntegrals<T, false> integrals;

  IntegralQuery(const RowReader<T>& reader, int64_t queries, Layout& layout)
      : Query<T>(reader, queries, layout),
        widths(reader, queries, layout),
        integrals(get_side(reader.call), widths, reader, queries, layout) {}

  static Side get_side(const Call& call) { return get_integral_side(call.quantity); }

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, const RowReader<T>& reader, const Grid& grid) const {
    widths.prepare(team, reader, grid);
  }
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void build_integrals(const Team& team, const Row<T>& row, Range queried,
                                            int rows) const {
    const Range leaves = integrated(queried);
    widths.fill(team, row, {leaves.first, min(leaves.last, row.call.buckets)}, rows);
    integrals.build(team, row, queried, rows);
  }

  BARDIST_FN Range integrated(Range queried) const { return integrals.leaves_beside(queried); }

  // E[max(y - Y, 0)] below, E[max(Y - y, 0)] above.
  template <int N, AnyTeam Team, class Rows>
  BARDIST_FN void excesses(const Team& team, const Rows& rows, const IntegralOperands<N>& operands,
                           double (&out)[N], int count) const {
    integrals.beside(team, rows, operands.bucket, operands.parts, out, count);
    const double direction = -sign(integrals.side);
    for (int i = 0; i < count; ++i) {
      const double y = operands.y[i], at_infinity = max(direction * y, 0.0);
      out[i] = fabs(y) == kInf ? at_infinity : out[i];
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
