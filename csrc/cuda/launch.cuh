// Launches one kernel: chooses its teams, its grid, and where its scratch and its tables lie.
#pragma once

#include "core/dispatch.h"
#include "core/kernel.h"
#include "cuda/plan.h"
#include "cuda/table_team.cuh"
#include "kernels/backward/store.h"

namespace bardist::cuda {

// Eight blocks of 128 threads with 64 registers each fill a multiprocessor. On an H100, their eight
// rows of 5,000 buckets also fill its shared memory, and some load while the others compute.
// Six blocks have 80 registers each.
template <class AnyKernel>
constexpr int kResidentBlocks = AnyKernel::kNeedsManyRegisters ? 6 : 8;

// A block's `Exchange`, and then each team's scratch.
extern __shared__ float4 shared_memory[];

template <class AnyKernel>
constexpr int count_table_stages() {
  if constexpr (AnyKernel::kContents == ScratchContents::nothing) {
    return 0;
  } else {
    return 1 + AnyKernel::kHasTwoStages;
  }
}

template <class AnyKernel, int kThreads>
__device__ void fill_stage(const AnyKernel& kernel, const TableTeam<kThreads>& team, int64_t row,
                           int stage) {
  if constexpr (count_table_stages<AnyKernel>() > 0) {
    if (stage > 0) return kernel.finish_tables(team, row);
    kernel.reader.prepare(team);
    kernel.prepare(team, row);
  }
}

// Each team takes one tile after another. With `Plan::table_stage`, the grid only fills tables.
//
// Teams of any size reach their scratch through generic addresses, so they serve all that the tuned
// instance does not: short rows, rows that are too long for shared memory, and float64.
template <class AnyKernel, int kThreads>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<AnyKernel>)
    run_tiles(const __grid_constant__ AnyKernel kernel, const __grid_constant__ Plan plan) {
  constexpr bool kHasAnySize = kThreads == kAnySize;
  const int teams = kHasAnySize ? blockDim.y : 1, local_index = kHasAnySize ? threadIdx.y : 0;
  const int index = blockIdx.x * teams + local_index, team_count = gridDim.x * teams;
  Exchange* const exchange = reinterpret_cast<Exchange*>(shared_memory);
  char* const scratch =
      kHasAnySize && plan.global_scratch
          ? plan.global_scratch + index * plan.scratch_bytes
          : reinterpret_cast<char*>(exchange + 1) + local_index * plan.scratch_bytes;
  const bool is_per_row = plan.table_owner == TableOwner::team;
  char* const tables = plan.tables + (is_per_row ? index : blockIdx.x) * plan.table_stride;
  const Team<kThreads> team({tables, scratch}, exchange);
  const bool fills_for_grid = plan.table_stage >= 0;
  if (!fills_for_grid) {
    team.generate(int(plan.scratch_bytes / sizeof(int)), team[Scratch<int>()],
                  [](int) { return 0; });
  }

  // The tables' code stands here once, for all three owners.
  bool must_fill = plan.table_owner != TableOwner::grid || fills_for_grid;
  for (int64_t tile_index = index;; tile_index += team_count) {
    const bool has_tile = tile_index < plan.tiles.count;
    if (!has_tile && (is_per_row || !must_fill)) return;
    const Tile tile = plan.tiles.template get_tile<AnyKernel::kSplitsRows, true>(tile_index);
    if (must_fill) {
      const TableTeam<kThreads> filler(team,
                                       is_per_row       ? 0
                                       : fills_for_grid ? index
                                                        : local_index,
                                       is_per_row       ? 1
                                       : fills_for_grid ? team_count
                                                        : teams);
      BARDIST_NO_UNROLL
      for (int stage = max(plan.table_stage, 0); stage < count_table_stages<AnyKernel>(); ++stage) {
        fill_stage(kernel, filler, is_per_row ? tile.first_row : 0, stage);
        if (fills_for_grid) return;
        is_per_row ? team.barrier() : __syncthreads();
      }
      must_fill = is_per_row;
      if (!has_tile) return;
    }
    if constexpr (AnyKernel::kContents == ScratchContents::nothing) {
      kernel.run(team, tile.first_row, 1, tile.columns);
    } else {
      const auto row = kernel.reader.template read<AnyKernel::kContents>(team, tile.first_row);
      kernel.run(team, row, tile.columns);
      if constexpr (AnyKernel::kClearsInvalidRows) {
        if (!row.valid()) clear_if_unweighted(team, row);
      }
    }
  }
}

template <class AnyKernel, int kTunedSize, int kGeneralSize>
void launch_instances(const Call& call, const Launch& launch) {
  Layout layout;
  const AnyKernel kernel(call, layout);
  // A team's size decides the order of its sums, unless all come from the tree. Only then may it
  // follow the number of queries.
  constexpr bool kMayWiden =
      AnyKernel::kSplitsRows && AnyKernel::kContents == ScratchContents::tree;

  const auto tuned = run_tiles<AnyKernel, kTunedSize>, general = run_tiles<AnyKernel, kGeneralSize>;
  const KernelTraits traits{reinterpret_cast<const void*>(tuned),
                            reinterpret_cast<const void*>(general), AnyKernel::kSplitsRows,
                            kMayWiden, count_table_stages<AnyKernel>()};
  for (const GridLaunch& grid : plan_launches(call, launch, layout, traits)) {
    void* arguments[] = {const_cast<AnyKernel*>(&kernel), const_cast<Plan*>(&grid.plan)};
    check(cudaLaunchKernel(grid.is_tuned ? tuned : general, dim3(grid.block_count), grid.block,
                           arguments, grid.shared_bytes, static_cast<cudaStream_t>(launch.stream)));
  }
}

template <class AnyKernel>
void launch_kernel(const Call& call, const Launch& launch) {
  constexpr bool kIsTuned = AnyKernel::kIsTuned && std::is_same_v<typename AnyKernel::Sum, float>;
  launch_instances<AnyKernel, kIsTuned ? kBlock : kAnySize, kAnySize>(call, launch);
}

}  // namespace bardist::cuda
