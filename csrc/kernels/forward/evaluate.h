// The kernel that evaluates a query (queries/query.h) for every column of a row.
#pragma once

#include "core/kernel.h"
#include "queries/query.h"

namespace bardist::BARDIST_TARGET {

template <class T, class AnyQuery>
struct Evaluate : Kernel<T, AnyQuery::kContents> {
  template <int N>
  using Operands = typename AnyQuery::template Operands<N>;
  using Locator = typename AnyQuery::Locator;
  static constexpr bool kIsAtPoints = std::is_same_v<Locator, AtPoints>;
  static constexpr bool kSplitsRows = true, kHasTables = AnyQuery::kHasIntegrals;
  static constexpr bool kNeedsManyRegisters = AnyQuery::kHasIntegrals;

  AnyQuery query;
  // Points that many rows have in common get their operands once, stored batch by batch.
  bool shares_operands;
  Table<char> shared_operands;

  Evaluate(const Call& call, Layout& layout, const ReadOptions& options = {})
      : Kernel<T, AnyQuery::kContents>(call, layout, options),
        query(this->reader, call.columns, layout),
        shares_operands(kIsAtPoints && call.argument.row_stride == 0 &&
                        !has_per_row_borders(call) && call.rows >= 16 &&
                        call.rows * call.columns >= 1024 && call.columns <= 256 * call.rows),
        shared_operands(layout.table<char>(
            shares_operands ? (call.columns + Tiles::kColumnStep) * sizeof(Operands<1>) : 0)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    constexpr int N = Team::kBatch;
    const Call& call = this->reader.call;
    query.prepare(team, this->reader, Grid(call, row));
    if constexpr (kIsAtPoints) {
      if (!shares_operands) return;
      team.each_batch(0, call.columns, [&](int64_t column, int count) {
        fill_operands(PointLocations<N>(call, {0, column, 0}, count), get_shared<N>(team, column));
      });
    }
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns columns) const {
    if (row.valid()) {
      query.build_integrals(team, row, find_queried_buckets<AnyQuery>(team, row), 1);
    }
    evaluate_columns(team, row, columns);
  }

 protected:
  // A collective, for a row whose integrals are built.
  template <AnyTeam Team>
  BARDIST_FN void evaluate_columns(const Team& team, const Row<T>& row, Columns columns) const {
    constexpr int N = Team::kBatch;
    if (row.valid()) query.build(team, row);
    team.each_batch(columns.first, columns.last, [&](int64_t column, int count) {
      if (!row.valid()) {
        return store_row(row.call.result, row.index, column, count, [](int) { return kNaN; });
      }
      Operands<N> local;
      if (!shares_operands) fill_operands(Locator::template locate<N>(row, column, count), local);
      if constexpr (N == 1) {  // a copy can stay in registers
        if (shares_operands) local = get_shared<N>(team, column);
      }
      store_values<N>(team, row, column, count,
                      N > 1 && shares_operands ? get_shared<N>(team, column) : local);
    });
  }

  template <int N, AnyTeam Team>
  BARDIST_FN Operands<N>& get_shared(const Team& team, int64_t column) const {
    return reinterpret_cast<Operands<N>*>(team[shared_operands])[uint64_t(column) / N];
  }

  template <int N, AnyTeam Team, class Rows>
  BARDIST_FN void store_values(const Team& team, const Rows& rows, int64_t column, int count,
                               const Operands<N>& operands) const {
    double values[N];
    query.values(team, rows, operands, values, count);
    store_cells(rows.call, get_cells(rows, column), count, operands.y, values);
  }
};

}  // namespace bardist::BARDIST_TARGET
