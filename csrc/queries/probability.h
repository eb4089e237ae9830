// cdf, sf and their logarithms.
#pragma once

#include "device/cumulative.h"
#include "queries/query.h"
#include "scan/log_sum_exp.h"

namespace bardist::BARDIST_TARGET {

BARDIST_FN Side get_probability_side(Quantity quantity) {
  return is_one_of(quantity, Quantity::cdf, Quantity::log_cdf) ? Side::below : Side::above;
}

BARDIST_FN bool is_log_probability(Quantity quantity) {
  return is_one_of(quantity, Quantity::log_cdf, Quantity::log_sf);
}

template <int N>
struct ProbabilityOperands : Points<N> {
  double near_fraction[N], far_fraction[N];

  BARDIST_FN void set(int i, Quantity quantity, const Grid&, const Location& at) {
    const Side side = get_probability_side(quantity);
    const bool in_logs = is_log_probability(quantity);
    // A branch would keep the loop over tails from vectorising.
    const double near = get_fraction_beside(side, at);
    const double far = in_logs || at.within.is_near ? get_fraction_beside(opposite(side), at) : 0;
    this->set_point(i, at), near_fraction[i] = near,
                            far_fraction[i] = blend(in_logs, far, 1 - near);
  }
};

template <class T>
struct Probability : Query<T> {
  using Locator = AtPoints;
  static constexpr Shape kShape = Shape::step;
  static constexpr bool kMayHaveUnderflowedTerms = true, kDerivativeMayNeedValue = true;

  Side side;
  bool in_logs, uses_complement;
  Cumulative<T> near, far;  // on this side, and on the other
  LogPrefixes<T> log_prefixes;

  Probability(const RowReader<T>& reader, int64_t queries, Layout& layout)
      : Query<T>(reader, queries, layout),
        side(get_side(reader.call)),
        in_logs(is_log_probability(reader.call.quantity)),
        uses_complement(needs_other_side(reader.call)),
        near(side, reader.shape, queries, layout),
        far(opposite(side), reader.shape, (uses_complement || reader.call.grad_logits) * queries,
            layout),
        log_prefixes(side, false, reader.shape, in_logs * queries, layout) {}

  template <AnyTeam Team>
  BARDIST_FN void build(const Team& team, const Row<T>& row) const {
    near.build(team, row);
    far.build(team, row);
    log_prefixes.build(team, row);
  }

  template <int N>
  using Operands = ProbabilityOperands<N>;

  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void values(const Team& team, const Rows& rows, const Operands<N>& operands,
                                   double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    near.beside(team, rows, operands.bucket, operands.near_fraction, out, count);
    if (!uses_complement) return;
    double p[N], remainder[N];
    int64_t is_any_high = in_logs;
    for (int i = 0; i < count; ++i) p[i] = out[i], is_any_high |= out[i] > 0.49;
    if (!is_any_high) return;
    far.beside(team, rows, operands.bucket, operands.far_fraction, remainder, count);
    if (!in_logs) {
      for (int i = 0; i < count; ++i)
        out[i] = remainder[i] < 0.5 ? 1 - remainder[i] : min(p[i], 0.5);
      return;
    }
    logs_of_complements(p, remainder, out, count);
    each_where(
        count, [&](int i) { return p[i] <= Precision<T>::kTrusted; },
        [&](int i) {
          out[i] = log_prefixes.log_probability(team, rows[i], operands.bucket[i], operands.y[i]);
        });
  }

  static bool derivative_needs_value(const Call&) { return true; }

  static bool has_underflowed_terms(const Call& call) { return is_log_probability(call.quantity); }
  static Side get_side(const Call& call) { return get_probability_side(call.quantity); }

  // A logarithm, or a result that is wider than the sums, would show their rounding error near 1.
  // It is then taken from the other side, so that `icdf` inverts it.
  static bool needs_other_side(const Call& call) {
    return is_log_probability(call.quantity) || get_item_size(call.result.dtype) > int(sizeof(T));
  }

  // The slope in y is the density, and c is each bucket's fraction on this side. The logarithm
  // divides both by the probability.
  template <AnyTeam Team>
  BARDIST_FN Derivative derivative(const Team& team, const Row<T>& row, const Location& at,
                                   double value) const {
    const Grid grid = row.grid();
    const Bucket& bucket = at.within;
    const double probability = in_logs ? exp(value) : value, log_divisor = in_logs ? value : 0;
    Derivative d;
    if (log_divisor == -kInf) return d;
    if (row.call.grad_argument) {
      const int dense = density_bucket(grid, at);
      const double log_density = row.log_probability(dense) + grid.bucket(dense).log_density(at.y);
      d.grad_argument = -sign(side) * exp(log_density - log_divisor);
    }
    if (in_logs && probability <= Precision<T>::kTrusted) {
      const double log_local =
          row.log_probability(at.bucket) + bucket.part(side, at.y).log_fraction();
      d.term = Term::underflowed(at, side, log_divisor, log_local);
    } else {
      // The other side has the same gradient but for its sign. The smaller one does not cancel.
      const Side small = probability > 0.5 ? opposite(side) : side;
      const double fraction = bucket.part(small, at.y).fraction();
      const double of_small =
          small == side ? probability : far.beside(team, row, at.bucket, fraction);
      d.term = Term::step(at, small, fraction, of_small,
                          (small == side ? 1 : -1) / (in_logs ? probability : 1));
    }
    return d;
  }
};

}  // namespace bardist::BARDIST_TARGET
