// The mean of the lowest or highest fraction q of the mass. With y the quantile at q, that is
// y - E[max(y - Y, 0)] / q below, and y + E[max(Y - y, 0)] / q above.
#pragma once

#include "queries/integral_query.h"

namespace bardist::BARDIST_TARGET {

// The probability on one side of a level's location.
BARDIST_FN double get_level_beside(Side side, const Location& at) {
  return at.side == side ? at.level : 1 - at.level;
}

template <int N>
struct ShortfallOperands : IntegralOperands<N> {
  double fraction[N];
  int is_full_range[N];

  BARDIST_FN void set(int i, Quantity quantity, const Grid& grid, const Location& at) {
    const Side side = get_integral_side(quantity);
    IntegralOperands<N>::set(i, quantity, grid, at);
    fraction[i] = get_level_beside(side, at),
    is_full_range[i] = (at.level == 0) & (at.side != side);
  }
};

template <class T>
struct Shortfall : IntegralQuery<T> {
  using Locator = AtLevels;

  using IntegralQuery<T>::IntegralQuery;
  template <int N>
  using Operands = ShortfallOperands<N>;

  static bool has_underflowed_terms(const Call&) { return true; }

  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void values(const Team& team, const Rows& rows, const Operands<N>& operands,
                                   double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    this->excesses(team, rows, operands, out, count);
    const double direction = sign(this->integrals.side);
    for (int i = 0; i < count; ++i) {
      const double beyond = direction * out[i] / operands.fraction[i];
      out[i] = operands.y[i] + (operands.fraction[i] > 0 ? beyond : 0);
    }
    each_where(
        count, [&](int i) { return operands.is_full_range[i]; },
        [&](int i) { out[i] = mean(rows[i]); });
  }

  static bool derivative_needs_value(const Call& call) { return call.grad_argument; }

  // The value's derivative in the quantile y is 0, so only the excess contributes.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE Derivative derivative(const Team&, const Row<T>& row, const Location& at,
                                             double value) const {
    const Side side = this->integrals.side;
    Derivative d;
    if (at.level == 0 && at.side == side) {
      d.grad_argument = -sign(side) * inverse_density(row, at) / 2;
      return d;
    }
    d.grad_argument = (at.y - value) / get_level_beside(side, at);
    if (at.level > 0) {
      d.term = Term::ramp(row.grid(), at, side, sign(side) / get_level_beside(side, at));
    } else {
      d.term = {1, 0, 0, mean(row), 0, 0, side, Term::Kind::mean};
    }
    return d;
  }

 private:
  static BARDIST_NOINLINE double mean(const Row<T> row) {
    const Grid grid = row.grid();
    const double median = locate_level(row, 0.5, Side::below).y;
    double sum = 0;
    BARDIST_NO_UNROLL
    for (int k = 0; k < grid.buckets; ++k) sum += row.mass(k) * grid.bucket(k).mean_from(median);
    return median + sum / row.total;
  }
};

}  // namespace bardist::BARDIST_TARGET
