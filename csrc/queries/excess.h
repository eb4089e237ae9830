// Expected improvement, E[max(y - Y, 0)] or E[max(Y - y, 0)], and its logarithm. These are the
// integrals of the cdf below y, and of the survival function above it.
#pragma once

#include "device/cumulative.h"
#include "queries/integral_query.h"
#include "scan/log_sum_exp.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct Excess : IntegralQuery<T> {
  using Locator = AtPoints;
  template <int N>
  using Operands = IntegralOperands<N>;
  static constexpr bool kNeedsTree = false;

  bool in_logs;
  LogPrefixes<T> log_prefixes;

  Excess(const RowReader<T>& reader, int64_t queries, Layout& layout)
      : IntegralQuery<T>(reader, queries, layout),
        in_logs(is_logarithm(reader.call.quantity)),
        log_prefixes(this->integrals.side, true, reader.shape, in_logs * queries, layout) {}

  template <AnyTeam Team>
  BARDIST_FN void build(const Team& team, const Row<T>& row) const {
    log_prefixes.build(team, row);
  }

  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void values(const Team& team, const Rows& rows, const Operands<N>& operands,
                                   double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    this->excesses(team, rows, operands, out, count);
    if (!in_logs) return;
    double excess[N];
    for (int i = 0; i < count; ++i) excess[i] = out[i];
    logs_over_power_of_two([&](int i) { return excess[i]; }, 0, out, count);
    constexpr int kStep = Rows::kRowStep;
    double lower_bound[kStep ? N : 1];
    const bool is_per_row = kStep > 0 && rows.call.borders.row_stride != 0;
    const double of_first = get_trusted_minimum(rows[0]);
    for (int i = 0; i < (kStep ? count : 1); ++i) lower_bound[i] = of_first;
    for (int i = 1; i < count && is_per_row; ++i) lower_bound[i] = get_trusted_minimum(rows[i]);
    each_where(
        count, [&](int i) { return (excess[i] <= lower_bound[i * kStep]) | (excess[i] == kInf); },
        [&](int i) {
          if (excess[i] == kInf) {
            out[i] = kInf;
          } else if (fabs(operands.y[i]) < kInf) {
            out[i] = log_prefixes.log_excess(team, rows[i], operands.bucket[i], operands.y[i]);
          }
        });
  }

  static bool derivative_needs_value(const Call& call) { return is_logarithm(call.quantity); }
  static bool has_underflowed_terms(const Call& call) { return is_logarithm(call.quantity); }

  // The slope in y is the probability on that side, and c is each bucket's own excess. The
  // logarithm divides both by the excess.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE Derivative derivative(const Team& team, const Row<T>& row,
                                             const Location& at, double value) const {
    const Side side = this->integrals.side;
    const Part part = at.within.part(side, at.y);
    const double log_excess = in_logs ? value : 0, excess = in_logs ? exp(value) : 1;
    Derivative d;
    if (log_excess == -kInf) return d;
    if (row.call.grad_argument) {
      const double probability = probability_beside(row, side, at.bucket, part.fraction());
      const double log_probability = probability > Precision<T>::kTrusted
                                         ? log(probability)
                                         : log_prefixes.log_probability(team, row, at.bucket, at.y);
      d.grad_argument = -sign(side) * exp(log_probability - log_excess);
    }
    if (fabs(at.y) == kInf) return d;
    d.term = in_logs && excess <= get_trusted_minimum(row)
                 ? Term::underflowed(at, side, log_excess,
                                     row.log_probability(at.bucket) + part.log_integral())
                 : Term::ramp(row.grid(), at, side, 1 / excess);
    // Point masses at y have c = 0, but a steep ramp would not be exactly zero there after
    // rounding. So it starts left of them.
    const Range atoms = atoms_at(row.grid(), at);
    if (side == Side::below && atoms.first < atoms.last) d.term.bucket = atoms.first;
    return d;
  }

 private:
  static bool is_logarithm(Quantity quantity) {
    return is_one_of(quantity, Quantity::log_excess_below, Quantity::log_excess_above);
  }

  // A smaller excess may have lost buckets whose masses underflow.
  static BARDIST_FN double get_trusted_minimum(const Row<T>& row) {
    return max(Precision<T>::kTrusted * row.grid().span(), DBL_MIN);
  }
};

}  // namespace bardist::BARDIST_TARGET
