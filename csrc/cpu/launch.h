// Runs one kernel on a CPU's threads.
//
// Beyond what core/kernel.h describes, a kernel may have:
//   run_group(team, rows, count)   gets each group of rows first, and returns whether it took it
//   prefetch_borders(row)          with per-row borders, starts loads before each long row. It
//   returns
//                                  the buckets whose borders the kernel will read after the logits
#pragma once

#include "core/dispatch.h"
#include "core/kernel.h"
#include "kernels/backward/store.h"

namespace bardist::BARDIST_TARGET {

// A kernel without its type, so that `run_threads` is compiled once.
struct KernelHandle {
  const void* kernel;
  bool splits_rows;
  int max_tile_rows;
  void (*fill_tables)(const void* kernel, const Team& team, int64_t row);
  void (*run_tile)(const void* kernel, const Team& team, const Tile& tile);
};

void run_threads(const Call& call, Layout layout, const KernelHandle& handle, int max_threads);

// With shared borders this runs once, for all threads. With per-row borders, each thread has tables
// of its own and fills them for every row.
template <class AnyKernel>
BARDIST_NOINLINE void fill_tables(const void* handle, const Team& team, int64_t row) {
  if constexpr (AnyKernel::kContents != ScratchContents::nothing) {
    const AnyKernel& kernel = *static_cast<const AnyKernel*>(handle);
    kernel.reader.prepare_weights(team);
    kernel.prepare(team, row);
    kernel.finish_tables(team, row);
  }
}

template <class AnyKernel>
BARDIST_NOINLINE void run_tile(const void* handle, const Team& team, const Tile& tile) {
  const AnyKernel& kernel = *static_cast<const AnyKernel*>(handle);
  const int64_t first = tile.first_row;
  const int count = tile.row_count;
  if constexpr (AnyKernel::kContents == ScratchContents::nothing) {
    kernel.run(team, first, count, tile.columns);
  } else {
    const auto& reader = kernel.reader;
    const bool is_per_row = reader.has_per_row_borders;
    NextRows borders;
    if constexpr (requires { kernel.prefetch_borders(first); }) {
      if (is_per_row && count == 1) {
        borders = reader.get_border_range(first, kernel.prefetch_borders(first));
      }
    } else if (is_per_row && count == 1 && first + 1 < reader.call.rows) {
      borders = reader.get_border_range(first + 1, {0, kMaxBuckets});  // for the next row's tables
    }
    if (is_per_row) fill_tables<AnyKernel>(handle, team, first);
    auto group = reader.make_group(team, first);
    reader.read(team, count, group, borders);
    bool is_done = false;
    if constexpr (requires { kernel.run_group(team, group, count); }) {
      const bool has_its_tables =
          !is_per_row || !AnyKernel::kHasTables || count == 1 || reader.shape.in_lanes();
      is_done = has_its_tables && kernel.run_group(team, group, count);
    }
    for (int r = 0; r < count && !is_done; ++r) {
      if (is_per_row && r > 0) fill_tables<AnyKernel>(handle, team, first + r);
      kernel.run(team, group[r], tile.columns);
    }
    if constexpr (AnyKernel::kClearsInvalidRows) {
      each_where(
          count, [&](int r) { return !group[r].valid(); },
          [&](int r) { clear_if_unweighted(team, group[r]); });
    }
  }
}

template <class AnyKernel>
void launch_kernel(const Call& call, const Launch& launch) {
  Layout layout;
  const AnyKernel kernel(call, layout);
  int max_tile_rows = ceil_div(4096, call.buckets);
  if constexpr (AnyKernel::kContents != ScratchContents::nothing) {
    max_tile_rows = kernel.reader.group_rows;
  }
  run_threads(
      call, layout,
      {&kernel, AnyKernel::kSplitsRows, max_tile_rows, fill_tables<AnyKernel>, run_tile<AnyKernel>},
      launch.thread_count);
}

}  // namespace bardist::BARDIST_TARGET
