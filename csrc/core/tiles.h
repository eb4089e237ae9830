// Divides a call's work among teams.
#pragma once

#include "core/team.h"

namespace bardist::BARDIST_TARGET {

// The columns [first, last) of a row's result.
struct Columns {
  int64_t first, last;
};

struct Tile {
  int64_t first_row;
  int row_count;
  Columns columns;
};

// Numbered tiles of the result: a few whole rows each, or some columns of one row. Rows are split
// only when there are fewer rows than teams, and only so far that reading the row again stays the
// smaller part of a tile's work.
struct Tiles {
  static constexpr int kColumnStep = 64;  // a multiple of every team's batch size

  int64_t rows, columns, tiles_per_row, rows_per_tile, columns_per_tile, count;

  Tiles(const Call& call, bool splits_rows, int max_rows, int64_t teams, int64_t min_columns)
      : rows(call.rows), columns(call.columns) {
    const int64_t max_splits = columns / max<int64_t>(min_columns, call.buckets / 8);
    tiles_per_row = splits_rows ? max<int64_t>(min(ceil_div(teams, rows), max_splits), 1) : 1;
    rows_per_tile = tiles_per_row > 1 ? 1 : min<int64_t>(max_rows, ceil_div(rows, teams));
    columns_per_tile = ceil_div(columns, tiles_per_row * kColumnStep) * kColumnStep;
    if (tiles_per_row > 1) tiles_per_row = ceil_div(columns, columns_per_tile);
    count = ceil_div(rows, rows_per_tile) * tiles_per_row;
  }

  // The template arguments repeat what the constructor was told, where that is a constant.
  template <bool kSplitsRows, bool kIsSingleRow>
  BARDIST_FN Tile get_tile(int64_t index) const {
    if (kSplitsRows && tiles_per_row > 1) {
      // Split rows are few, and 32 bits divide much faster.
      const int64_t row = int(index) / int(tiles_per_row);
      const int64_t first = (index - row * tiles_per_row) * columns_per_tile;
      return {row, 1, {first, min(first + columns_per_tile, columns)}};
    }
    if (kIsSingleRow) return {index, 1, {0, columns}};
    const int64_t row = index * rows_per_tile;
    return {row, int(min(rows_per_tile, rows - row)), {0, columns}};
  }
};

}  // namespace bardist::BARDIST_TARGET
