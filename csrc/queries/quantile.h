// Quantiles from either end, central intervals and draws.
#pragma once

#include "queries/query.h"

namespace bardist::BARDIST_TARGET {

template <int N>
struct QuantileOperands : Points<N> {
  double level[N];
  double low[N];  // for draws: the bucket's lower border

  BARDIST_FN void set(int i, Quantity, const Grid&, const Location& at) {
    this->set_point(i, at), level[i] = at.level, low[i] = at.within.low;
  }
};

template <class T>
struct Quantile : Query<T> {
  using Locator = AtLevels;

  static constexpr Shape kShape = Shape::step;

  bool are_draws;

  Quantile(const RowReader<T>& reader, int64_t queries, Layout& layout)
      : Query<T>(reader, queries, layout), are_draws(reader.call.quantity == Quantity::draws) {}

  template <int N>
  using Operands = QuantileOperands<N>;

  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void values(const Team&, const Rows& rows, const Operands<N>& operands,
                                   double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    // Only the levels 0 and 1 give an infinity, even if a tail leaves the range of float32.
    const bool is_single = rows.call.result.dtype == Dtype::float32;
    const double limit = is_single ? FLT_MAX : DBL_MAX;
    for (int i = 0; i < count; ++i) {
      out[i] = operands.level[i] > 0 ? clamp(operands.y[i], -limit, limit) : operands.y[i];
    }
    if (!are_draws) return;

    // A draw must not round onto its bucket's lower border, whose density is the previous bucket's.
    // Adding just over half a unit in the last place rounds to the next number above it.
    const double step = is_single ? 0x1.00001p-24 : 0x1.00001p-53;
    const double min_step = is_single ? FLT_MIN : DBL_MIN;
    const auto above_border = [&](int i) {
      const double low = operands.low[i];
      return low + max(fabs(low) * step, min_step);
    };
    each_where(
        count, [&](int i) { return (out[i] < above_border(i)) & (operands.bucket[i] > 0); },
        [&](int i) {
          out[i] = min(above_border(i), rows[i].grid().border(operands.bucket[i] + 1));
        });
  }

  // F(y) = level is fixed, so dy = -dF / density: c is each bucket's fraction of F over -density.
  template <AnyTeam Team>
  BARDIST_FN Derivative derivative(const Team&, const Row<T>& row, const Location& at,
                                   double) const {
    const double inv_density = inverse_density(row, at);
    Derivative d;
    d.grad_argument = row.call.quantity == Quantity::isf ? -inv_density : inv_density;
    if (at.level > 0)
      d.term = Term::step(at, at.side, at.fraction, at.level, sign(at.side) * inv_density);
    return d;
  }
};

}  // namespace bardist::BARDIST_TARGET
