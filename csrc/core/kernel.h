// What every kernel has in common.
//
// A kernel is constructed on the host from a call, and claims its arrays from a layout. Teams
// (core/team.h) then call:
//   prepare(team, row)         to fill the tables from that row's borders
//   finish_tables(team, row)   if kHasTwoStages, for tables that depend on those
//   run(team, row, columns)    to compute some columns of a row that has been read
//
// A GPU divides the loops of the first two among many teams, with a barrier only after each stage.
// So a stage must not read what it writes, except inside `team.run_on_one_team(work)`, and its team
// has only `each`, `each_batch`, `generate`, `once` and `reduce_max`.
//
// The last thing that `run` does with scratch must be a collective, since the next row follows
// without a further barrier.
#pragma once

#include "core/tiles.h"
#include "device/reader.h"

namespace bardist::BARDIST_TARGET {

template <class T, ScratchContents kScratchContents = ScratchContents::tree>
struct Kernel {
  using Sum = T;
  static constexpr ScratchContents kContents = kScratchContents;
  // Whether several teams may each take some columns of a row.
  static constexpr bool kSplitsRows = false;
  // Whether `prepare` fills any. If not, rows with different borders may run as a group.
  static constexpr bool kHasTables = true;
  static constexpr bool kHasTwoStages = false;
  // If so, the launcher calls `clear_if_unweighted` after an invalid row.
  static constexpr bool kClearsInvalidRows = false;
  // If so, a GPU runs fewer teams at once, rather than spill registers in their loops.
  static constexpr bool kNeedsManyRegisters = false;
  // If not, a GPU has no instance that is tuned for long float32 rows, which shortens the build.
  static constexpr bool kIsTuned = true;

  RowReader<T> reader;

  Kernel(const Call& call, Layout& layout, const ReadOptions& options = {})
      : reader(call, layout, kContents, options) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team&, int64_t) const {}

  template <AnyTeam Team>
  BARDIST_FN void finish_tables(const Team&, int64_t) const {}
};

}  // namespace bardist::BARDIST_TARGET
