// The backward kernel of every query.
//
// The queries of a row are differentiated side by side. Each gives a `Term`, and an accumulator
// adds those up. A row with a single term needs no accumulator.
#pragma once

#include "core/kernel.h"
#include "kernels/backward/accumulator.h"
#include "kernels/backward/spread.h"
#include "queries/query.h"

namespace bardist::BARDIST_TARGET {

// A gradient needs every mass, even where the value does not.
template <class AnyQuery>
constexpr ScratchContents kBackwardContents = max(AnyQuery::kContents, ScratchContents::masses);

template <class T, class AnyQuery, bool kMayFillResult = false>
struct EvaluateBackward : Kernel<T, kBackwardContents<AnyQuery>> {
  static constexpr bool kHasTables = AnyQuery::kHasIntegrals, kNeedsManyRegisters = true;
  static constexpr bool kClearsInvalidRows = true;
  static constexpr Shape kShape = AnyQuery::kShape;
  static constexpr bool kMayNeedValues = AnyQuery::kDerivativeMayNeedValue || kMayFillResult;
  // These contain a whole forward pass.
  static constexpr bool kIsTuned = !(kMayNeedValues && AnyQuery::kHasIntegrals);
  using Accumulator = TermAccumulator<T, kShape>;

  bool computes_values, may_underflow, has_single_terms;
  AnyQuery query;
  Accumulator accumulator;
  SpreadGradient<T> spread;
  Scratch<Terms<1>> single_term;

  EvaluateBackward(const Call& call, Layout& layout, const ReadOptions& options = {})
      : Kernel<T, kBackwardContents<AnyQuery>>(call, layout, options),
        computes_values(requires_values(call) && call.columns > 0),
        may_underflow(call.grad_logits && AnyQuery::has_underflowed_terms(call)),
        has_single_terms(uses_single_terms(call)),
        query(this->reader, computes_values * call.columns, layout),
        accumulator(call.grad_logits && !has_single_terms ? call.buckets : 0, call.columns,
                    AnyQuery::get_side(call), may_underflow, layout),
        spread(has_spread(), has_single_terms, this->reader, layout),
        single_term(layout.scratch<Terms<1>>(has_single_terms)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    const Grid grid(this->reader.call, row);
    if constexpr (kMayNeedValues) {
      if (computes_values) query.prepare(team, this->reader, grid);
    }
    accumulator.prepare(team, grid);
    if constexpr (AnyQuery::kHasSpread) {
      if (has_spread()) spread.prepare(team, grid);
    }
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    constexpr int N = Team::kBatch;
    if constexpr (kMayNeedValues) {
      if (computes_values && row.valid()) {
        query.build_integrals(team, row, find_queried_buckets<AnyQuery>(team, row), 1);
        query.build(team, row);
      }
    }
    const bool accumulates = accumulator.buckets > 0;
    if (accumulates) accumulator.begin(team, has_underflow());
    double sum = 0;
    int count = 0;
    BARDIST_NO_UNROLL
    for (int64_t first = 0; first < row.call.columns; first += Accumulator::kRound) {
      count = int(min<int64_t>(Accumulator::kRound, row.call.columns - first));
      team.each_batch(0, count, [&](int64_t start, int size) {
        Terms<N> terms;
        if (row.valid()) {
          differentiate(team, row, AnyQuery::Locator::template locate<N>(row, first + start, size),
                        terms);
        } else {
          mark_invalid(row, first + start, size, terms);
        }
        if (has_single_terms) team[single_term]->set(0, terms[0]);
        if (accumulates)
          accumulator.record(team, row, int(start), terms, {0, size}, has_underflow());
      });
      if (accumulates) sum += accumulator.end_round(team, row, count, has_underflow());
    }
    if (has_single_terms) store_single(team, row, *team[single_term], 1);
    if (accumulates) finish_row(team, row, count, sum);
  }

 protected:
  static bool requires_values(const Call& call) {
    return AnyQuery::derivative_needs_value(call) || fills_result(call);
  }

  static bool uses_single_terms(const Call& call) {
    return call.grad_logits && call.columns == 1 && !AnyQuery::has_underflowed_terms(call) &&
           (kShape != Shape::ramp || AnyQuery::kHasSpread);
  }

  static BARDIST_FN bool fills_result(const Call& call) {
    return kMayFillResult && call.fills_result;
  }

  // These three are constants for most queries.
  BARDIST_FN bool needs_values() const { return kMayNeedValues && computes_values; }
  BARDIST_FN bool has_underflow() const {
    return AnyQuery::kMayHaveUnderflowedTerms && may_underflow;
  }
  BARDIST_FN bool has_spread() const {
    return AnyQuery::kHasSpread && this->reader.call.grad_logits;
  }

  // A collective that stores the gradient of a row whose terms have been recorded.
  template <AnyTeam Team>
  BARDIST_FN void finish_row(const Team& team, const Row<T>& row, int count, double sum) const {
    if constexpr (AnyQuery::kHasSpread) spread.start(team, row, sum, team[accumulator.grad_log_p]);
    accumulator.finish(team, row, count, sum, AnyQuery::kHasSpread, has_underflow());
  }

  // A collective that stores the gradients of rows that have one term each.
  template <AnyTeam Team, class Rows, int N>
  BARDIST_CPU_NOINLINE void store_single(const Team& team, const Rows& rows, const Terms<N>& terms,
                                         int count) const {
    assume_batch_size<N>(count);
    if constexpr (AnyQuery::kHasSpread) {
      spread.store_single(team, rows, terms, count);
    } else if constexpr (kShape != Shape::ramp) {
      accumulator.plain.store_single(team, rows, terms, count);
    }
  }

  // Fills `terms` with each query's term times its weight, which is the gradient of its value. It
  // also stores the gradient in the argument.
  template <AnyTeam Team, class Rows, class AnyLocations, int N>
  BARDIST_CPU_NOINLINE void differentiate(const Team& team, const Rows& rows,
                                          const AnyLocations& __restrict locations,
                                          Terms<N>& __restrict terms) const {
    const Call& call = rows.call;
    const int count = locations.get_size();
    double weights[N], values[N];
    load_weights(call, locations.cells, count, weights);
    for (int i = 0; i < count; ++i) values[i] = 0;
    const auto is_defined = [&](int i, double y) {
      return (weights[i] != 0) & (fabs(weights[i]) < kInf) & !is_nan(y) &
             (Rows::kRowStep == 0 || rows[i].valid());
    };
    const auto set_weighted = [&](int i, Term term) {
      term.weigh(weights[i] * rows.inv_temperature), terms.set(i, term);
    };

    // A group's losses have terms that need no mass, so these loops vectorise.
    constexpr bool kIsGroupLoss = AnyQuery::kIsLoss && Rows::kRowStep > 0;
    if constexpr (kMayNeedValues) {
      if (computes_values || (kIsGroupLoss && kShape == Shape::spike && !call.grad_argument)) {
        typename AnyQuery::template Operands<N> operands;
        fill_operands(locations, operands);
        query.values(team, rows, operands, values, count);
        if (fills_result(call)) {
          double weighted[N];
          for (int i = 0; i < count; ++i)
            weighted[i] = rows[i].valid() ? values[i] * weights[i] : kNaN;
          store_cells(call, locations.cells, count, operands.y, weighted);
        }
        if constexpr (kIsGroupLoss && kShape == Shape::spike) {
          int are_plain = !call.grad_argument;
          for (int i = 0; i < count; ++i) {
            set_weighted(i, Term::spike(operands.plain_bucket(i, values[i])));
            are_plain &= (terms.bucket[i] >= 0) & (fabs(weights[i]) < kInf);
          }
          if (are_plain) return;
        }
      }
    }
    if constexpr (kIsGroupLoss && AnyQuery::kHasSpread) {
      if (!call.grad_argument) {
        locations.template each<false>(
            [&](int i, const Location& at) { set_weighted(i, query.term(rows[i], at)); });
        return each_where(
            count, [&](int i) { return !is_defined(i, locations.y[i]); },
            [&](int i) { terms.set(i, make_undefined(weights[i]).term); });
      }
    }

    for (int i = 0; i < count; ++i) {
      const Location at = locations[i];
      Derivative d = make_undefined(weights[i]);
      if (is_defined(i, at.y)) {
        d = query.derivative(team, rows[i], at, values[i]);
        d.term.weigh(weights[i] * rows.inv_temperature), d.grad_argument *= weights[i];
      }
      store_derivative(call, locations.cells, i, d, terms);
    }
  }

 private:
  // A query without weight adds nothing, even if its value is NaN. Any other NaN, and an infinite
  // weight, make the whole row's gradient NaN.
  static BARDIST_FN Derivative make_undefined(double weight) {
    Derivative d;
    if (weight != 0) d.grad_argument = d.term.local = d.term.sum = kNaN;
    return d;
  }

  template <int N>
  static BARDIST_FN void mark_invalid(const Row<T>& row, int64_t column, int count,
                                      Terms<N>& terms) {
    const Cells cells = get_cells(row, column);
    double weights[N];
    load_weights(row.call, cells, count, weights);
    if (fills_result(row.call)) store(row.call.result, row.index, 0, kNaN);
    for (int i = 0; i < count; ++i) {
      store_derivative(row.call, cells, i, make_undefined(weights[i]), terms);
    }
  }

  template <int N>
  static BARDIST_FN void load_weights(const Call& call, Cells cells, int count,
                                      double (&weights)[N]) {
    if (!fills_result(call)) return load_cells(call.result, cells, count, weights);
    // Rounded as a gradient of the result would be, so that one pass gives the bits of two.
    const double weight = call.result.dtype == Dtype::float32 ? float(call.scale) : call.scale;
    for (int i = 0; i < count; ++i) weights[i] = weight;
  }

  template <int N>
  static BARDIST_FN void store_derivative(const Call& call, Cells cells, int i, const Derivative& d,
                                          Terms<N>& terms) {
    if (double* const out = static_cast<double*>(call.grad_argument)) {
      out[cells.row(i) * call.columns + cells.column(i)] = d.grad_argument;
    }
    terms.set(i, d.term);
  }
};

}  // namespace bardist::BARDIST_TARGET
