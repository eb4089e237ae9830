// The host's decisions for a call. They depend on no kernel's type, so cuda/plan.cu has them once.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "core/targets.h"
#include "core/tiles.h"

namespace bardist::cuda {

constexpr int kWarp = 32, kBlock = 128;

// Where the warps of a block exchange the values of a reduction: 16 bytes for each warp.
// Reductions alternate between the two halves, so that each needs only one barrier.
struct alignas(16) Exchange {
  double of_warp[2][8];
};

// Who has a copy of the tables, and fills it.
enum class TableOwner {
  grid,   // large tables: earlier launches, with many blocks
  block,  // small tables: each block, before its first row
  team,   // with per-row borders: each team, before every row
};

// What a grid needs besides its kernel.
struct Plan {
  Tiles tiles;
  char *tables, *global_scratch;  // the latter is null if scratch is in shared memory
  size_t table_stride, scratch_bytes;
  TableOwner table_owner;

  int table_stage;  // the stage that this grid fills instead of running tiles, or -1
};

struct GridLaunch {
  Plan plan;
  unsigned block_count;
  dim3 block;  // `y` teams of `x` threads
  size_t shared_bytes;
  bool is_tuned;
};

struct KernelTraits {
  const void* tuned_function;  // for a team of kBlock threads with its scratch in shared memory
  const void* general_function;
  bool splits_rows;
  bool may_widen;  // whether more queries may get a larger team
  int table_stages;
};

// The grids of a call, in their order. It allocates their workspace.
std::vector<GridLaunch> plan_launches(const Call& call, const Launch& launch, const Layout& layout,
                                      const KernelTraits& traits);

// Throws std::runtime_error unless it is cudaSuccess.
void check(cudaError_t error);

// Asks for a kernel's attributes, which loads its code.
cudaError_t load_smallest_kernel();

}  // namespace bardist::cuda
