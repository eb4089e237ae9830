// The CRPS: the integral of cdf^2 below the point, plus that of sf^2 above it.
#pragma once

#include "device/cumulative.h"
#include "queries/query.h"
#include "scan/integrals.h"

namespace bardist::BARDIST_TARGET {

template <int N>
struct CrpsOperands : Points<N> {
  PartIntegrals<N, true> below, above;

  BARDIST_FN void set(int i, Quantity, const Grid&, const Location& at) {
    this->set_point(i, at);
    below.set(i, at.within.part(Side::below, at.y)),
        above.set(i, at.within.part(Side::above, at.y));
  }
};

template <class T>
struct Crps : Query<T> {
  using Locator = AtPoints;
  static constexpr Shape kShape = Shape::ramp;
  static constexpr bool kNeedsTree = false, kHasIntegrals = true, kHasSpread = true, kIsLoss = true;

  NodeWidths<T> widths;
  CdfIntegrals<T, true, Side::below> below;
  CdfIntegrals<T, true, Side::above> above;

  Crps(const RowReader<T>& reader, int64_t queries, Layout& layout)
      : Query<T>(reader, queries, layout),
        widths(reader, queries, layout),
        below(Side::below, widths, reader, queries, layout),
        above(Side::above, widths, reader, queries, layout) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, const RowReader<T>& reader, const Grid& grid) const {
    widths.prepare(team, reader, grid);
  }
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void build_integrals(const Team& team, const Row<T>& row, Range queried,
                                            int rows) const {
    widths.fill(team, row, {0, row.call.buckets}, rows);
    below.build(team, row, queried, rows);
    above.build(team, row, queried, rows);
  }

  template <int N>
  using Operands = CrpsOperands<N>;

  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void values(const Team& team, const Rows& rows, const Operands<N>& operands,
                                   double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    double of_above[N];
    below.beside(team, rows, operands.bucket, operands.below, out, count);
    above.beside(team, rows, operands.bucket, operands.above, of_above, count);
    for (int i = 0; i < count; ++i) {
      const double sum = out[i] + of_above[i];
      out[i] = fabs(operands.y[i]) == kInf ? kInf : sum;
    }
  }

  // The slope in y is 2 cdf - 1. In the probabilities, c is twice the excess above y, plus a part
  // that all points share (kernels/backward/spread.h).
  template <AnyTeam Team>
  BARDIST_FN Derivative derivative(const Team&, const Row<T>& row, const Location& at,
                                   double) const {
    Derivative d;
    if (row.call.grad_argument) {
      const double fraction = get_fraction_beside(Side::below, at);
      d.grad_argument = 2 * probability_beside(row, Side::below, at.bucket, fraction) - 1;
    }
    d.term = term(row, at);
    return d;
  }

  static BARDIST_FN Term term(const Row<T>& row, const Location& at) {
    if (!at.is_regular && !(fabs(at.y) < kInf)) return {};
    Term ramp = Term::ramp(row.grid(), at, Side::above, 2);
    ramp.sum = 1;  // the shared part needs the sum of the weights
    return ramp;
  }
};

}  // namespace bardist::BARDIST_TARGET
