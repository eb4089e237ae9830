// Copies a row of logits from global memory to scratch.
#pragma once

#include "cuda/team.cuh"

namespace bardist::BARDIST_TARGET {

// The logits are read once, so they bypass the first cache and leave it to borders and tables.
template <class Item>
__device__ Item load_once(const Item* item) {
  static_assert(sizeof(Item) == 16);
#ifdef __CUDA_ARCH__
  uint4 bits;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
      : "l"(__cvta_generic_to_global(item)));
  return bit_cast<Item>(bits);
#else
  return *item;
#endif
}

// Calls `store(base, offset, load(base, offset))` for this thread's items of [first, last), whose
// index is base + offset. All of a thread's kInFlight loads are issued before it waits for one.
template <int kInFlight, bool kHasFastPath, AnyTeam Team, class Load, class Store>
__device__ void copy_items(const Team& team, int first, int last, Load load, Store store) {
  BARDIST_NO_UNROLL
  for (first += team.rank; first < last; first += kInFlight * team.size()) {
    const auto copy = [&](auto is_in_range) {
      decltype(load(0, 0)) loaded[kInFlight] = {};
      BARDIST_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (is_in_range(j)) loaded[j] = load(first, j * team.size());
      }
      BARDIST_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (is_in_range(j)) store(first, j * team.size(), loaded[j]);
      }
    };
    // A warp whose threads all have enough to do saves the tests.
    if (kHasFastPath && (first | (kWarp - 1)) + (kInFlight - 1) * team.size() < last) {
      copy([](int) { return true; });
    } else {
      copy([&, left = last - first](int j) { return j * team.size() < left; });
    }
  }
}

// A collective that returns the row's maximum. An aligned row loads 128 bits at a time.
template <AnyTeam Team, class T>
__device__ T copy_row(const Team& team, const Call& call, int64_t row, T* out) {
  const Matrix& logits = call.logits;
  const int64_t step = logits.column_stride;
  T local_max = T(-kInf);
  team.pad(out, call.buckets, T(-kInf));
  dispatch_logit_type<T>(logits.dtype, logits.data, [&]<class Source>(const Source* source) {
    constexpr int N = 16 / sizeof(Source);
    constexpr bool kIsFloat = std::is_same_v<Source, float>;
    source += row * logits.row_stride;
    const bool is_aligned = step == 1 && reinterpret_cast<uintptr_t>(source) % 16 == 0;
    const int packs = is_aligned ? call.buckets / N : 0;
    copy_items<Team::kIsBlock ? 40 * 4 / int(N * sizeof(T)) : 2, Team::kIsBlock && kIsFloat>(
        team, 0, packs,
        [=](int first, int offset) {
          return load_once(reinterpret_cast<const Pack<Source, N>*>(source) + first + offset);
        },
        [&](int first, int offset, const Pack<Source, N>& loaded) {
          Pack<T, N> values;
          for (int n = 0; n < N; ++n)
            local_max = maximum(local_max, values.item[n] = T(loaded.item[n]));
          (reinterpret_cast<Pack<T, N>*>(out) + first)[offset] = values;
        });
    copy_items<kIsFloat ? 8 : 4, false>(
        team, packs * N, call.buckets,
        [=](int first, int offset) { return source[(first + offset) * step]; },
        [&](int first, int offset, Source loaded) {
          local_max = maximum(local_max, (out + first)[offset] = T(loaded));
        });
  });
  return team.max_of_all(local_max);
}

}  // namespace bardist::BARDIST_TARGET
