#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cuda/plan.h"

namespace bardist::cuda {
namespace {

// Calls `query` once for each key in a process.
template <class Key, class Query>
auto memoize(const Key& key, Query query) {
  static std::mutex mutex;
  static std::map<Key, decltype(query())> cache;
  const std::lock_guard lock(mutex);
  const auto entry = cache.find(key);
  return entry != cache.end() ? entry->second : cache[key] = query();
}

struct DeviceLimits {
  int shared_bytes, multiprocessors;
};

DeviceLimits get_limits(int device) {
  return memoize(device, [=] {
    DeviceLimits limits;
    check(cudaDeviceGetAttribute(&limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                 device));
    check(cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
    return limits;
  });
}

// Of one multiprocessor. This also lets the function use that much shared memory.
int count_resident_blocks(int device, const void* function, int threads, size_t shared_bytes) {
  const int shared_limit = get_limits(device).shared_bytes;
  return memoize(std::tuple(device, function, threads, shared_bytes), [=] {
    // Always the same value, so that one launch shape cannot undercut another.
    if (shared_bytes > 48 * 1024) {
      check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shared_limit));
    }
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, threads, shared_bytes));
    return max(blocks, 1);
  });
}

// A long row gets a whole block. A short one gets part of a warp: a thread for about ten buckets,
// or for `queries / 4`, and more if the teams' scratch would not fit otherwise. The number of rows
// plays no part, so a row's result does not depend on it.
dim3 choose_block(int buckets, int64_t queries, size_t scratch_bytes) {
  constexpr int kMaxShortBuckets = 1024;
  constexpr size_t kSharedPerBlock = 32 * 1024;
  if (buckets > kMaxShortBuckets || scratch_bytes > kSharedPerBlock) return dim3(kBlock);
  const int64_t useful_threads = max<int64_t>(buckets / 10, queries / 4);
  const unsigned max_teams = unsigned(kSharedPerBlock / scratch_bytes);
  unsigned size = 1;
  while (size < kWarp && (size < useful_threads || kBlock / size > max_teams)) size *= 2;
  return dim3(size, min(kBlock / size, max_teams));
}

}  // namespace

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("bardist's CUDA kernel: ") + cudaGetErrorString(error));
}

std::vector<GridLaunch> plan_launches(const Call& call, const Launch& launch, const Layout& layout,
                                      const KernelTraits& traits) {
  constexpr size_t kMaxSmallTable = 8 * 1024;
  constexpr int64_t kMaxWorkspace = int64_t{1} << 29, kMaxTableBlocks = 128;
  const DeviceLimits limits = get_limits(launch.device);

  // An odd multiple of 16 bytes starts neighbouring teams in different banks.
  const size_t scratch_bytes = layout.scratch_bytes + 16;
  const bool is_shared = sizeof(Exchange) + scratch_bytes <= size_t(limits.shared_bytes);
  const dim3 block = choose_block(call.buckets, traits.may_widen ? call.columns : 0, scratch_bytes);
  const bool is_tuned = is_shared && block.x == kBlock;
  const size_t shared_bytes = sizeof(Exchange) + is_shared * block.y * scratch_bytes;
  const int resident_blocks = count_resident_blocks(
      launch.device, is_tuned ? traits.tuned_function : traits.general_function, block.x * block.y,
      shared_bytes);

  const TableOwner owner = layout.table_bytes == 0                ? TableOwner::grid
                           : has_per_row_borders(call)            ? TableOwner::team
                           : layout.table_bytes <= kMaxSmallTable ? TableOwner::block
                                                                  : TableOwner::grid;
  const size_t table_stride = owner == TableOwner::grid ? 0 : layout.table_bytes;
  const size_t block_tables = table_stride * (owner == TableOwner::team ? block.y : 1);
  const size_t block_scratch = is_shared ? 0 : scratch_bytes;

  // As many blocks as the GPU holds. If their global memory would pass a limit there are fewer, but
  // still one for each multiprocessor.
  const int64_t processors = limits.multiprocessors;
  const int64_t max_blocks = kMaxWorkspace / int64_t(block_tables + block_scratch + 1);
  int64_t blocks = clamp(max_blocks, processors, resident_blocks * processors);
  const Tiles tiles(call, traits.splits_rows, 1, blocks * block.y, 4 * block.x);
  blocks = min(blocks, ceil_div<int64_t>(tiles.count, block.y));

  const size_t table_bytes = table_stride ? blocks * block_tables : layout.table_bytes;
  const size_t workspace_bytes = table_bytes + blocks * block_scratch;
  char* const workspace =
      workspace_bytes ? static_cast<char*>(launch.allocate(launch.allocator, workspace_bytes))
                      : nullptr;
  Plan plan{
      tiles, workspace, is_shared ? nullptr : workspace + table_bytes, table_stride, scratch_bytes,
      owner,

      -1};

  std::vector<GridLaunch> grids;
  if (owner == TableOwner::grid && table_bytes > 0) {
    const int64_t items = max<int64_t>(call.buckets, call.columns);
    const auto table_blocks =
        unsigned(clamp<int64_t>(ceil_div<int64_t>(items, kBlock), 2, kMaxTableBlocks));
    for (plan.table_stage = 0; plan.table_stage < traits.table_stages; ++plan.table_stage) {
      grids.push_back({plan, table_blocks, dim3(kBlock), sizeof(Exchange), true});
    }
    plan.table_stage = -1;
  }
  grids.push_back({plan, unsigned(blocks), block, shared_bytes, is_tuned});
  return grids;
}

}  // namespace bardist::cuda
