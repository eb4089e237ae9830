// A team of CUDA threads. core/team.h states what its methods do.
#pragma once

#include "core/team.h"
#include "cuda/gradient.cuh"
#include "cuda/plan.h"

namespace bardist::BARDIST_TARGET {

// A team's size is a constant, or else `blockDim.x`: kBlock, or a power of two up to a warp.
constexpr int kAnySize = 0;

// Both ignore NaN in `b`.
__device__ inline float maximum(float a, float b) { return fmaxf(a, b); }
__device__ inline double maximum(double a, double b) { return max(a, b); }

// While a team computes, the others on its multiprocessor load.
struct PrefetchTargets {};

template <int kThreads>
struct Team : Memory {
  static constexpr int kBatch = 1;
  static constexpr bool kIsSerial = false, kIsBlock = kThreads > kWarp;

  int rank;  // within the team

  __device__ Team(const Memory& memory, Exchange* exchange, int thread_count = blockDim.x)
      : Memory(memory), rank(threadIdx.x), thread_count(thread_count), exchange(exchange) {
    const unsigned all = ~0u;
    lanes = size() >= kWarp ? all : ~(all << size()) << (threadIdx.y * size() % kWarp);
  }

  __device__ int size() const { return kThreads == kAnySize ? thread_count : kThreads; }
  __device__ bool has_several_warps() const { return size() > kWarp; }

  template <class T>
  __device__ auto get_gradient(const Call& call, int64_t row) const {
    if constexpr (std::is_same_v<T, float>) {
      return FloatGradient{call.grad_logits, call.logits.dtype} + row * call.buckets;
    } else {
      return static_cast<T*>(call.grad_logits) + row * call.buckets;
    }
  }

  __device__ void barrier() const { has_several_warps() ? __syncthreads() : __syncwarp(lanes); }

  template <class Work>
  __device__ void once(Work work) const {
    if (rank == 0) work();
    barrier();
  }

  template <class Work>
  __device__ auto broadcast(Work value) const {
    if constexpr (kIsBlock) {
      return *exchange_among_warps(rank == 0 ? value() : decltype(value()){});
    } else {
      return value();
    }
  }

  template <class Work>
  __device__ void each(int count, Work work) const {
    BARDIST_NO_UNROLL
    for (int i = rank; i < count; i += size()) work(i);
    barrier();
  }

  template <class Work>
  __device__ void each_vector(int count, Work work) const {
    BARDIST_UNROLL_BY(kUnroll)
    for (int i = rank; i < count; i += size()) work(i);
    barrier();
  }

  template <class Work>
  __device__ void each_batch(int64_t first, int64_t last, Work work) const {
    BARDIST_NO_UNROLL
    for (int64_t i = first + rank; i < last; i += size()) work(i, 1);
    barrier();
  }

  template <int N, class Item, class Work, class Last>
  __device__ void each_in_order(int count, const Item* items, Work work, Last last) const {
    BARDIST_NO_UNROLL
    for (int j = rank; j < N; j += size()) {
      BARDIST_UNROLL_BY(kUnroll * kUnroll)
      for (int i = 0; i < count; ++i) {
        // In words, or the compiler would load each field by itself.
        const auto item =
            bit_cast<Item>(reinterpret_cast<const Pack<uint32_t, sizeof(Item) / 4>*>(items)[i]);
        work(item, j);
        if (j == 0) last(item);
      }
    }
    barrier();
  }

  template <class Work>
  __device__ void run_on_one_warp(Work work) const {
    if (rank < kWarp) work(Team<min(kThreads, kWarp)>(*this, nullptr, min(size(), kWarp)));
    barrier();
  }

  template <class Output, class Value>
  __device__ void generate(int count, Output out, Value value) const {
    generate_in_chunks<4>(count, out, [&](int) { return value; });
  }

  template <int kChunk, class Output, class ValueOf>
  __device__ void generate_in_chunks(int count, Output out, ValueOf get_value) const {
    each_quad(
        count, is_aligned(out),
        [&](int k) { store_quad(out, k, quad(k, get_value(unsigned(k) / kChunk))); },
        [&](int k) { out[k] = get_value(unsigned(k) / kChunk)(k); });
    barrier();
  }

  template <class T, class Value>
  __device__ void update(int count, T* out, Value value) const {
    const auto update_quad = [&](int k) {
      const Pack<T> old = pack_at(out + k);
      pack_at(out + k) = quad(0, [&](int j) { return value(k + j, old.item[j]); });
    };
    each_quad(count, is_aligned(out), update_quad, [&](int k) { out[k] = value(k, out[k]); });
    barrier();
  }

  // Each warp scans a part of the array, and then adds the totals of the parts before it.
  template <class T, class Value>
  __device__ void exclusive_sums(int count, T* out, Value value) const {
    const int width = min(size(), kWarp), lane = rank & (width - 1), warp = rank / kWarp;
    const int part = has_several_warps() ? ceil_div(count, 4 * size()) * 4 * kWarp : count;
    const int first = warp * part, last = min(first + part, count);
    T carry = 0, excess = 0;  // Kahan's compensation: what rounding has added to the carry
    BARDIST_NO_UNROLL
    for (int start = first; start < last; start += 4 * width) {
      const int k = start + 4 * lane;
      const Pack<T> items = k < last ? quad(k, value) : Pack<T>{};
      const T one = items.item[0], two = one + items.item[1], three = two + items.item[2];
      T inclusive = three + items.item[3];
      for (int step = 1; step < width; step *= 2) {
        const T earlier = __shfl_up_sync(lanes, inclusive, step, width);
        if (lane >= step) inclusive += earlier;
      }
      const T earlier = __shfl_up_sync(lanes, inclusive, 1, width);
      const T base = lane > 0 ? carry + earlier : carry;
      if (k < last) pack_at(out + k) = {base, base + one, base + two, base + three};
      const T term = __shfl_sync(lanes, inclusive, width - 1, width) - excess, next = carry + term;
      excess = (next - carry) - term, carry = next;
    }
    if (has_several_warps()) {
      const T* const totals = exchange_among_warps(carry);
      T offset = 0;
      for (int other = 0; other + 1 < kBlock / kWarp; ++other) {
        if (other < warp) offset += totals[other];
      }
      BARDIST_UNROLL_BY(kUnroll)
      for (int k = first + 4 * lane; k < last && warp > 0; k += 4 * kWarp) {
        const Pack<T> items = pack_at(out + k);
        pack_at(out + k) = quad(0, [&](int j) { return items.item[j] + offset; });
      }
    }
    barrier();
  }

  template <class Value>
  __device__ auto reduce_max(int count, Value value, PrefetchTargets = {}) const {
    return max_of_quads(count, [&](int k) { return quad(k, value); }, value);
  }

  template <class T, class Value>
  __device__ T generate_max(int count, T* out, Value value) const {
    return max_of_quads(
        count, [&](int k) { return pack_at(out + k) = quad(k, value); },
        [&](int k) { return out[k] = value(k); });
  }

  template <class T>
  __device__ T max_of_all(T value) const {
    return reduce_all(value, [](T a, T b) { return maximum(a, b); });
  }

  template <class Value>
  __device__ double sum(int count, Value value) const {
    return sum_of_quads(count, [&](int k) { return quad(k, value); }, value);
  }

  template <class T, class Add>
  __device__ Pair<double> sum_pairs(int count, Add add, PrefetchTargets = {}) const {
    const auto add_quad = [&](int k, Pair<T> sums) {
      return add(k + 3, add(k + 2, add(k + 1, add(k, sums))));
    };
    return accumulate<Pair<T>>(count, add_quad, add);
  }

  template <class Value, class T>
  __device__ int first_at_least(int count, Value value, T bound) const {
    return -int(reduce_max(count, [&](int k) { return T(value(k) >= bound ? -k : -count); }));
  }

  template <class T, class Value>
  __device__ double generate_sum(int count, T* out, Value value) const {
    return generate_sum_in_chunks<4>(count, out, [&](int) { return value; });
  }

  template <int kChunk, class T, class ValueOf>
  __device__ double generate_sum_in_chunks(int count, T* out, ValueOf get_value) const {
    return sum_of_quads(
        count, [&](int k) { return pack_at(out + k) = quad(k, get_value(unsigned(k) / kChunk)); },
        [&](int k) { return out[k] = get_value(unsigned(k) / kChunk)(k); });
  }

  template <class Score>
  __device__ int best(int count, Score score) const {
    double highest = -kInf;
    int winner = -1;
    BARDIST_NO_UNROLL
    for (int i = rank; i < count; i += size()) {
      if (const double value = score(i); value > highest) highest = value, winner = i;
    }
    const bool won = max_of_all(highest) == highest;
    return reduce_all(won ? winner : count, [](int a, int b) { return min(a, b); });
  }

  // Fills an array from `count` to the end of its last quad.
  template <class T>
  __device__ void pad(T* array, int count, T value) const {
    if (count % 4 == 0) return;
    BARDIST_NO_UNROLL
    for (int k = count + rank; k <= (count | 3); k += size()) array[k] = value;
  }

 private:
  // Only the kernels for long float32 rows justify the code of unrolled loops.
  static constexpr int kUnroll = kThreads == kAnySize ? 1 : 2;

  int thread_count;
  unsigned lanes;  // the team's threads within their warp
  Exchange* exchange;
  mutable int exchange_half = 0;

  template <class T>
  static __device__ Pack<T>& pack_at(T* first) {
    return *reinterpret_cast<Pack<T>*>(first);
  }

  // The compiler merges the loads of these four from any array that it knows to be aligned.
  template <class Value>
  static __device__ auto quad(int k, Value value) {
    return Pack<decltype(value(k))>{value(k), value(k + 1), value(k + 2), value(k + 3)};
  }

  // Calls `on_quad(k)` for the quads that start at k, if `in_quads`, and `single(k)` for the rest.
  template <class Whole, class Single>
  __device__ void each_quad(int count, bool in_quads, Whole on_quad, Single single) const {
    const int quads = in_quads ? count >> 2 : 0;
    BARDIST_UNROLL_BY(kUnroll)
    for (int i = rank; i < quads; i += size()) on_quad(4 * i);
    BARDIST_NO_UNROLL
    for (int k = 4 * quads + rank; k < count; k += size()) single(k);
  }

  template <class Whole, class Single>
  __device__ auto max_of_quads(int count, Whole on_quad, Single single) const {
    auto local_max = decltype(single(0))(-kInf);
    const auto take_quad = [&](int k) {
      for (const auto value : on_quad(k).item) local_max = maximum(local_max, value);
    };
    each_quad(count, true, take_quad, [&](int k) { local_max = maximum(local_max, single(k)); });
    return max_of_all(local_max);
  }

  template <class Whole, class Single>
  __device__ double sum_of_quads(int count, Whole on_quad, Single single) const {
    using T = decltype(single(0));
    const auto add_quad = [&](int k, T sum) {
      const Pack<T> terms = on_quad(k);
      return sum + ((terms.item[0] + terms.item[1]) + (terms.item[2] + terms.item[3]));
    };
    return accumulate<T>(count, add_quad, [&](int k, T sum) { return sum + single(k); });
  }

  // The threads' sums are added pairwise, which needs no wider type.
  template <class Sum, class AddQuad, class Add>
  __device__ auto accumulate(int count, AddQuad add_quad, Add add) const {
    constexpr int kQuadsPerBlock = 10;  // that a thread adds in their own type
    const int quads = count >> 2;
    Sum sum{};
    BARDIST_NO_UNROLL
    for (int k = 4 * quads + rank; k < count; k += size()) sum = add(k, sum);
    decltype(widen(sum)) earlier{};
    BARDIST_NO_UNROLL
    for (int i = rank, last = kQuadsPerBlock * size();; last += kQuadsPerBlock * size()) {
      BARDIST_UNROLL_BY(kUnroll)
      for (const int end = min(last, quads); i < end; i += size()) sum = add_quad(4 * i, sum);
      if (last >= quads) break;
      earlier = earlier + widen(sum), sum = {};
    }
    if (quads > kQuadsPerBlock * size()) narrow(earlier + widen(sum), sum);
    return widen(reduce_all(sum, [](Sum a, Sum b) { return a + b; }));
  }

  template <class T>
  __device__ T from_lane_xor(T value, int mask) const {
    return __shfl_xor_sync(lanes, value, mask);
  }

  template <class T>
  __device__ Pair<T> from_lane_xor(Pair<T> pair, int mask) const {
    return {from_lane_xor(pair.first, mask), from_lane_xor(pair.second, mask)};
  }

  // The value of each warp's first thread, after a barrier.
  template <class T>
  __device__ const T* exchange_among_warps(T value) const {
    static_assert(kBlock / kWarp * sizeof(T) <= sizeof(Exchange) / 2);
    T* const of_warp = reinterpret_cast<T*>(exchange->of_warp[exchange_half ^= 1]);
    if (rank % kWarp == 0) of_warp[rank / kWarp] = value;
    barrier();
    return of_warp;
  }

  template <class T, class Combine>
  __device__ T reduce_all(T value, Combine combine) const {
    for (int step = min(size(), kWarp) / 2; step > 0; step /= 2) {
      value = combine(value, from_lane_xor(value, step));
    }
    if (has_several_warps()) {
      const T* const of_warp = exchange_among_warps(value);
      value = of_warp[0];
      for (int warp = 1; warp < kBlock / kWarp; ++warp) value = combine(value, of_warp[warp]);
    } else {
      barrier();
    }
    return value;
  }
};

}  // namespace bardist::BARDIST_TARGET
