// The entry point of one instruction set, and the threads that all its kernels run on.
#include <atomic>
#include <new>

#include "cpu/launch.h"

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace bardist::BARDIST_TARGET {

namespace {

// Subnormal results cost x86 processors a hundred cycles each, and masses are scaled so that none
// matters. Lengths below 2e-308 then count as zero. This must not span the start of threads, which
// would inherit the mode for good.
struct FlushSubnormals {
#if defined(__x86_64__) || defined(_M_X64)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

struct Buffer {
  static constexpr std::align_val_t kAlignment{64};
  char* const data;
  explicit Buffer(size_t bytes) : data(static_cast<char*>(operator new(bytes, kAlignment))) {}
  ~Buffer() { operator delete(data, kAlignment); }
};

template <class Half>
BARDIST_NOINLINE void narrow_gradient(const void* source, void* gradient, int64_t first,
                                      int count) {
  Team().generate(count, static_cast<Half*>(gradient) + first,
                  [values = static_cast<const float*>(source)](int k) { return Half(values[k]); });
}

// Kernels write a half-precision gradient as float32 to `staging`, from where this converts it.
void run_tiles(const Call& call, const KernelHandle& handle, Team team, void* staging,
               const Tiles& tiles, int64_t first, int64_t last) {
  [[maybe_unused]] const FlushSubnormals flush;
  const Dtype dtype = call.logits.dtype;
  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiles.get_tile<true, false>(index);
    const int64_t start = tile.first_row * call.buckets;
    team.first_row = tile.first_row;
    if (call.grad_logits) {
      team.tile_gradient =
          staging ? staging : static_cast<char*>(call.grad_logits) + start * get_item_size(dtype);
    }
    handle.run_tile(handle.kernel, team, tile);
    if (!staging) continue;
    (dtype == Dtype::float16 ? narrow_gradient<Float16>
                             : narrow_gradient<BFloat16>)(staging, call.grad_logits, start,
                                                          tile.row_count * call.buckets);
  }
}

}  // namespace

void run_threads(const Call& call, Layout layout, const KernelHandle& handle, int max_threads) {
  // In units of about a third of a nanosecond. Waking a thread takes some microseconds.
  constexpr int64_t kWorkPerRow = 64, kWorkPerQuery = 32, kWorkPerThread = 32768;
  const int64_t queries = handle.splits_rows ? call.columns : 0;
  const int64_t work = call.rows * (kWorkPerRow + call.buckets + kWorkPerQuery * queries);
  const int64_t useful_threads = clamp<int64_t>(work / kWorkPerThread, 1, max(max_threads, 1));
  // Each tile of a split row reads it again, so a thread then gets only one.
  const int64_t tiles_per_thread = useful_threads == 1 || call.rows < useful_threads ? 1 : 4;
  const Tiles tiles(call, handle.splits_rows, handle.max_tile_rows,
                    tiles_per_thread * useful_threads, 1024);
  const int threads = int(min(useful_threads, tiles.count));

  const size_t zeroed_bytes = layout.needs_zeros ? layout.scratch_bytes : 0;
  const bool is_staged = call.grad_logits && get_item_size(call.logits.dtype) == 2;
  const auto staging = layout.scratch<float>(is_staged * tiles.rows_per_tile * call.buckets);

  // A page between the threads' scratch keeps their prefetchers apart.
  const bool is_per_row = has_per_row_borders(call);
  const size_t stride =
      layout.scratch_bytes + is_per_row * layout.table_bytes + (threads > 1 ? 4096 : 0);
  const Buffer buffer(layout.table_bytes + threads * stride);
  if (!is_per_row) {
    [[maybe_unused]] const FlushSubnormals flush;
    handle.fill_tables(handle.kernel, Team{{buffer.data, nullptr}}, 0);
  }

  std::atomic<int> next_thread = 0;
  std::atomic<int64_t> next = 0;
  // Several claims per thread even out cores of different speeds. They are handed out here, since
  // a dynamic `omp for` needs a newer OpenMP runtime than the macOS wheel is linked with.
  const int64_t tiles_per_claim =
      threads == 1 ? tiles.count : ceil_div<int64_t>(tiles.count, 16 * threads);
  const auto run_thread = [&] {
    char* const scratch = buffer.data + layout.table_bytes + next_thread++ * stride;
    memset(scratch, 0, zeroed_bytes);
    const Team team{{is_per_row ? scratch + layout.scratch_bytes : buffer.data, scratch}};
    for (int64_t first; (first = next.fetch_add(tiles_per_claim)) < tiles.count;) {
      run_tiles(call, handle, team, is_staged ? team[staging] : nullptr, tiles, first,
                min(first + tiles_per_claim, tiles.count));
    }
  };
  if (threads == 1) return run_thread();
#pragma omp parallel num_threads(threads)
  run_thread();
}

void run(const Call& call, const Launch& launch) {
  const auto prefer_huge = [&](void* array, int64_t columns, Dtype dtype) {
    prefer_huge_pages(array, call.rows * columns * get_item_size(dtype));
  };
  if (call.grad_argument && call.quantity == Quantity::divergence) {
    prefer_huge(call.grad_argument, call.buckets, call.argument.dtype);
  }
  if (call.grad_logits) {
    prefer_huge(call.grad_logits, call.buckets, call.logits.dtype);
  } else {
    prefer_huge(call.result.data, call.columns, call.result.dtype);
  }
  dispatch_quantity(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
