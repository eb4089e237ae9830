// A CPU's kernels for queries. With few queries on each row, a batch goes down a group of rows.
#pragma once

#include "cpu/accumulators.h"
#include "cpu/launch.h"
#include "cpu/passes.h"
#include "cpu/short_rows/spread.h"
#include "kernels/backward/evaluate.h"
#include "kernels/forward/evaluate.h"

namespace bardist::BARDIST_TARGET {

// A search of a long row's own borders misses the cache at nearly every step. So every so often the
// next rows are searched side by side, where those misses overlap, only to fill the cache.
BARDIST_NOINLINE void prefetch_point_borders(const Call& call, int64_t row) {
  constexpr int kRows = 16, kMinBuckets = 256;
  if (row % kRows != 0 || call.columns != 1 || call.buckets < kMinBuckets) return;
  const int count = int(min<int64_t>(kRows, call.rows - row));
  double y[kRows];
  int k[kRows];
  for (int i = 0; i < count; ++i) y[i] = load(call.argument, row + i, 0);
  Grid(call, row).find(y, k, count, call.borders.row_stride);
  for (int i = 0; i < count; ++i) {
    const Grid grid(call, row + i);
    grid.prefetch(0), grid.prefetch(k[i] + 1);
  }
  asm volatile("");  // GCC would drop a call that only prefetches
}

// Builds the integrals of a group whose rows have one query each, in these buckets.
template <class AnyQuery, class T>
BARDIST_FN void build_for_single_queries(const AnyQuery& query, const Team& team,
                                         const RowGroup<T>& rows, const int* bucket, int count) {
  if (rows.shape.in_lanes()) {
    return query.build_integrals(team, rows[0], {0, rows.call.buckets}, count);
  }
  for (int i = 0; i < count; ++i) {
    query.build_integrals(team, rows[i], {bucket[i], bucket[i] + 1}, 1);
  }
}

template <class T, class AnyQuery>
struct GroupEvaluate : Evaluate<T, AnyQuery> {
  using Base = Evaluate<T, AnyQuery>;
  using Base::query, Base::reader, Base::shares_operands;
  using Operands = typename Base::template Operands<Team::kMaxRows>;
  static constexpr int N = Team::kMaxRows;

  GroupEvaluate(const Call& call, Layout& layout) : Base(call, layout, choose_options(call)) {}

  // A single shared point is repeated, so that its operands serve a batch down a group too.
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    Base::prepare(team, row);
    if constexpr (Base::kIsAtPoints) {
      if (!shares_operands || reader.call.columns != 1) return;
      fill_operands(PointLocations<N>(reader.call, {0, 0, 1}, N),
                    this->template get_shared<N>(team, 0));
    }
  }

  BARDIST_FN Range prefetch_borders(int64_t row) const {
    if (Base::kIsAtPoints) prefetch_point_borders(reader.call, row);
    if (!AnyQuery::kHasIntegrals) return {0, 0};
    return query.integrated(find_queried_buckets<AnyQuery>(reader.call, row));
  }

  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    const int64_t columns = rows.call.columns;
    // Only along a row do several points keep the operands that all rows share.
    const int max_columns = shares_operands ? kFewQueries : rows.shape.few_queries();
    const bool accepts = columns <= min(count / 2 + 1, max_columns) && rows.are_valid(count);
    if (accepts ? columns != 1 : rows.shape.in_lanes()) {
      query.build_integrals(team, rows[0], {0, rows.call.buckets}, count);
    }
    for (int column = 0; accepts && column < columns; ++column) {
      Operands local;
      const bool are_shared = shares_operands && columns == 1;
      if (!are_shared) fill_operands(Base::Locator::template locate<N>(rows, column, count), local);
      const Operands& operands = are_shared ? this->template get_shared<N>(team, 0) : local;
      if (AnyQuery::kHasIntegrals && columns == 1) {
        build_for_single_queries(query, team, rows, operands.bucket, count);
      }
      this->template store_values<N>(team, rows, column, count, operands);
    }
    return accepts;
  }

  // Across the lanes, `run_group` has built the integrals.
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns columns) const {
    if (row.valid() && !reader.shape.in_lanes()) {
      query.build_integrals(team, row, find_queried_buckets<AnyQuery>(team, row), 1);
    }
    this->evaluate_columns(team, row, columns);
  }

 private:
  static ReadOptions choose_options(const Call& call) {
    bool sums_from_above = true;
    if constexpr (requires { AnyQuery::needs_other_side(call); }) {
      sums_from_above = AnyQuery::get_side(call) == Side::above || AnyQuery::needs_other_side(call);
    }
    return {choose_order(call, true, AnyQuery::kHasIntegrals),
            AnyQuery::kNeedsTree ? AnyQuery::kContents : ScratchContents::leaves, sums_from_above};
  }
};

// A CPU takes `Call::fills_result` for the queries that are losses.
template <class T, class AnyQuery>
struct GroupEvaluateBackward : EvaluateBackward<T, AnyQuery, AnyQuery::kIsLoss> {
  using Base = EvaluateBackward<T, AnyQuery, AnyQuery::kIsLoss>;
  using Base::query, Base::reader;
  static constexpr int N = Team::kMaxRows;

  GroupEvaluateBackward(const Call& call, Layout& layout)
      : Base(call, layout, choose_options(call)) {}

  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    if (!AnyQuery::kHasSpread || !reader.shape.in_lanes()) return Base::prepare(team, row);
    if (this->needs_values()) query.prepare(team, reader, Grid(reader.call, row));
    if (!reader.has_per_row_borders) fill_spread_lanes(this->spread, team, reader.call, 0, 1);
  }

  BARDIST_FN Range prefetch_borders(int64_t row) const {
    if (std::is_same_v<typename AnyQuery::Locator, AtPoints>) {
      prefetch_point_borders(reader.call, row);
    }
    return {0, 0};
  }

  // With one query for each row, a batch takes one from each row of the group.
  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    const bool must_build = this->needs_values() && AnyQuery::kHasIntegrals;
    const bool accepts = rows.call.columns == 1 && count > 1 && rows.are_valid(count) &&
                         (AnyQuery::kIsLoss || !must_build);
    if (!accepts && !rows.shape.in_lanes()) return false;
    const auto locations = AnyQuery::Locator::template locate<N>(rows, 0, count);
    if (must_build) build_for_single_queries(query, team, rows, locations.k, count);
    Terms<N> terms;
    this->differentiate(team, rows, locations, terms);
    if (this->has_single_terms) {
      this->store_single(team, rows, terms, count);
    } else if (rows.call.grad_logits) {
      for (int i = 0; i < count; ++i) {
        this->accumulator.begin(team, this->has_underflow());
        this->accumulator.record(team, rows[i], 0, terms, {i, i + 1}, this->has_underflow());
        const double sum = this->accumulator.end_round(team, rows[i], 1, this->has_underflow());
        this->finish_row(team, rows[i], 1, sum);
      }
    }
    return true;
  }

 private:
  static ReadOptions choose_options(const Call& call) {
    const Order order = choose_order(call, Base::uses_single_terms(call), AnyQuery::kHasSpread);
    if (AnyQuery::kNeedsTree || call.grad_argument) return {order};
    // The CRPS and the excess need the tree only for their slopes in the point.
    return {order, Base::requires_values(call) ? ScratchContents::leaves : ScratchContents::masses};
  }
};

template <template <class> class AnyQuery>
struct QueryKernels {
  template <class T>
  using Forward = GroupEvaluate<T, AnyQuery<T>>;
  template <class T>
  using Backward = GroupEvaluateBackward<T, AnyQuery<T>>;

  static void run(const Call& call, const Launch& launch) {
    dispatch_direction<Forward, Backward>(call, launch);
  }
};

}  // namespace bardist::BARDIST_TARGET
