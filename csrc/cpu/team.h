// A team of one CPU thread, whose members are the lanes of its vectors. core/team.h states what its
// methods do. The loops are plain C++, shaped so that compilers vectorise them for any instruction
// set.
#pragma once

#include "core/team.h"
#include "cpu/prefetch.h"
#include "cpu/vector_scan.h"

namespace bardist::BARDIST_TARGET {

struct Team : Memory {
  static constexpr int kBatch = 64;    // queries that are evaluated together
  static constexpr int kMaxRows = 64;  // that are read together
  static constexpr bool kIsSerial = true, kIsBlock = false;
  // Four vectors of partial results hide the latency of combining them. Each lane takes 32 terms of
  // a sum before that goes on in double.
  static constexpr int kPartials = 4 * kLanes, kSumBlock = 32 * kPartials;

  // The gradient of the current tile, which starts at `first_row`. For half-precision logits this
  // is scratch, which the launcher converts.
  void* tile_gradient = nullptr;
  int64_t first_row = 0;

  template <class T>
  BARDIST_FN T* get_gradient(const Call& call, int64_t row) const {
    return static_cast<T*>(tile_gradient) + (row - first_row) * call.buckets;
  }

  BARDIST_FN void barrier() const {}

  template <class Work>
  BARDIST_FN void once(Work work) const {
    work();
  }

  template <class Work>
  BARDIST_FN auto broadcast(Work value) const {
    return value();
  }

  template <class Work>
  BARDIST_FN void each(int count, Work work) const {
    SerialLoop().each(count, work);
  }

  template <class Work>
  BARDIST_FN void each_vector(int count, Work work) const {
    for (int64_t first = 0; first < count; first += kLanes) work(first);
  }

  template <class Work>
  BARDIST_FN void each_batch(int64_t first, int64_t last, Work work) const {
    for (; first < last; first += kBatch) work(first, int(min<int64_t>(kBatch, last - first)));
  }

  template <int N, class Item, class Work, class Last>
  BARDIST_FN void each_in_order(int count, const Item* items, Work work, Last last) const {
    for (int i = 0; i < count; ++i) {
      const Item item = items[i];
      each(N, [&](int j) { work(item, j); }), last(item);
    }
  }

  template <class Work>
  BARDIST_FN void run_on_one_warp(Work work) const {
    work(*this);
  }

  template <class Work>
  BARDIST_FN void run_on_one_team(Work work) const {
    work(*this);
  }

  template <class T, class Value>
  BARDIST_FN void generate(int count, T* out, Value value) const {
    update(count, out, [=](int k, T) { return value(k); });
  }

  // Leftovers make a whole vector with the items before them. It is computed first, as those
  // change.
  template <class T, class Value>
  BARDIST_FN void update(int count, T* out, Value value) const {
    constexpr int kWidth = sizeof(T) < 4 ? 2 * kLanes : kLanes;
    if (count < kWidth) {
      // The mask tells the compiler that this loop is too short to vectorise.
      return each(count & (kWidth - 1), [=](int k) { out[k] = value(k, out[k]); });
    }
    const int start = count - kWidth;
    T last[kWidth];
    each_lane<kWidth>(0, [&](int i) { last[i] = value(start + i, out[start + i]); });
    each((count - 1) & -kWidth, [=](int k) { out[k] = value(k, out[k]); });
    each_lane<kWidth>(0, [&](int i) { out[start + i] = last[i]; });
  }

  // Scans each vector in a register. The carry between blocks of vectors is a double.
  template <class T, class Value>
  BARDIST_FN void exclusive_sums(int count, T* out, Value value) const {
    using Scan = VectorScan<T>;
    constexpr int kWidth = Scan::kWidth, kBlock = 16 * kWidth;
    double carry = 0;
    for (int start = 0; start < count; start += kBlock) {
      const int vectors = ceil_div(min(kBlock, count - start), kWidth);
      // Two loops, since one would be too long a chain for its iterations to overlap.
      T values[kBlock / kWidth][kWidth];
      for (int v = 0; v < vectors; ++v) {
        each_lane<kWidth>(0, [&](int i) { values[v][i] = value(start + v * kWidth + i); });
      }
      typename Scan::Vector in_block = {};
      for (int v = 0; v < vectors; ++v) {
        const Scan scan(values[v]);
        const auto sums = scan.before + (in_block + T(carry));
        memcpy(out + start + v * kWidth, &sums, sizeof sums);
        in_block += scan.total;
      }
      carry += in_block[0];
    }
  }

  // Its leftovers make a whole vector with the items before them, which does a maximum no harm.
  template <class Value>
  BARDIST_FN auto reduce_max(int count, Value value, PrefetchTargets next = {}) const {
    using T = decltype(value(0));
    const auto add = [&](int k, T maximum) { return max(maximum, value(k)); };
    return reduce<true>(0, count, T(-kInf), add, [](T a, T b) { return max(a, b); }, next);
  }

  template <class T, class Value>
  BARDIST_FN T generate_max(int count, T* out, Value value) const {
    const auto add = [=](int k, T maximum) { return max(maximum, out[k] = value(k)); };
    return reduce(0, count, T(-kInf), add, [](T a, T b) { return max(a, b); }, {});
  }

  // Both sums take their leftovers in a last whole vector, and drop its lanes that came before.
  template <class Value>
  BARDIST_FN double sum(int count, Value value, PrefetchTargets next = {}) const {
    using T = decltype(value(0));
    const auto plus = [](T a, T b) { return a + b; };
    const int vector_end = count < kLanes ? count : count & -kLanes;
    const double total =
        accumulate<T>(vector_end, [&](int k, T sum) { return sum + value(k); }, next);
    if (vector_end == count) return total;
    T remainder[kLanes];
    each_lane(0, [&](int i) {
      const T term = value(count - kLanes + i);
      remainder[i] = count - kLanes + i >= vector_end ? term : 0;
    });
    return total + across_lanes(remainder, plus);
  }

  template <class T, class Add>
  BARDIST_FN Pair<double> sum_pairs(int count, Add add, PrefetchTargets next = {}) const {
    const auto plus = [](T a, T b) { return a + b; };
    Pair<double> total{0, 0};
    for (int k = 0; k < count && count < kLanes; ++k) total = total + widen(add(k, Pair<T>{0, 0}));
    for (int done = 0; done < count && count >= kLanes;) {
      T firsts[2][kLanes] = {}, seconds[2][kLanes] = {};
      const auto take = [&](int set, int first, auto is_new) {
        each_lane(0, [&](int i) {
          const Pair<T> old{firsts[set][i], seconds[set][i]}, sums = add(first + i, old);
          firsts[set][i] = is_new(first + i) ? sums.first : old.first;
          seconds[set][i] = is_new(first + i) ? sums.second : old.second;
        });
      };
      const auto take_next = [&](int set) {
        take(set, done, [](int) { return true; }), done += kLanes;
      };
      for (int term = 0; term < 32 && done + 2 * kLanes <= count; ++term) {
        fetch<2 * kLanes, T>(next, done), take_next(0), take_next(1);
      }
      if (done + 2 * kLanes > count) {
        if (done + kLanes <= count) take_next(0);
        if (done < count) take(1, count - kLanes, [=](int k) { return k >= done; });
        done = count;
      }
      each_lane(0, [&](int i) { firsts[0][i] += firsts[1][i], seconds[0][i] += seconds[1][i]; });
      total = total + Pair<double>{across_lanes(firsts[0], plus), across_lanes(seconds[0], plus)};
    }
    return total;
  }

  // It skips segments whose maximum is too low, and then finds the highest -k in the next.
  template <class Value, class T>
  BARDIST_FN int first_at_least(int count, Value value, T bound) const {
    constexpr int kSegmentLength = 16 * kLanes;
    int start = 0;
    while (start + kSegmentLength < count &&
           reduce_max(kSegmentLength, [&](int i) { return value(start + i); }) < bound) {
      start += kSegmentLength;
    }
    const auto rank = [&](int i) { return T(value(start + i) >= bound ? -start - i : -count); };
    return -int(reduce_max(min(kSegmentLength, count - start), rank));
  }

  // For a whole number of vectors.
  template <class T, class Value>
  BARDIST_FN double generate_sum(int count, T* out, Value value) const {
    return sum(count, [=](int k) { return out[k] = value(k); });
  }

  template <int kChunk, class T, class ValueOf>
  BARDIST_FN void generate_in_chunks(int count, T* out, ValueOf get_value) const {
    const auto fill = [&](int chunk, int size) {
      const auto value = get_value(chunk);
      each(size, [&](int i) { out[chunk * kChunk + i] = value(chunk * kChunk + i); });
    };
    for (int chunk = 0; chunk < count / kChunk; ++chunk) fill(chunk, kChunk);
    if (count % kChunk > 0) fill(count / kChunk, count % kChunk);
  }

  template <int kChunk, class T, class ValueOf>
  BARDIST_FN double generate_sum_in_chunks(int count, T* out, ValueOf get_value) const {
    generate_in_chunks<kChunk>(count, out, get_value);
    return sum(count, [=](int k) { return out[k]; });
  }

  template <class Score>
  BARDIST_FN int best(int count, Score score) const {
    double highest = -kInf;
    int winner = -1;
    for (int i = 0; i < count; ++i) {
      if (const double value = score(i); value > highest) highest = value, winner = i;
    }
    return winner;
  }

  // Fills the last vector of an array that is about to be written.
  template <class T>
  BARDIST_FN void pad(T* array, int count, T value) const {
    each_lane((count - 1) / kLanes * kLanes, [=](int i) { array[i] = value; });
  }

  BARDIST_PREFETCH_FN void prefetch(const void* address) const { __builtin_prefetch(address); }

  // The parts of the loops above, which cpu/read_long.h shares.

  // The sum of whole vectors, or of less than one. `add(k, sum)` returns it with item k added.
  template <class T, class Add>
  static BARDIST_FN double accumulate(int count, Add add, PrefetchTargets next) {
    double total = 0;
    for (int first = 0; first < count; first += kSumBlock) {
      const int last = min(first + kSumBlock, count);
      total += reduce(first, last, T(0), add, [](T a, T b) { return a + b; }, next);
    }
    return total;
  }

  template <int kCount = kLanes, class Work>
  static BARDIST_FN void each_lane(int first, Work work) {
    BARDIST_ONE_VECTOR
    for (int i = 0; i < kCount; ++i) work(first + i);
  }

  // Prefetches kCount items of the upcoming rows, each at most as large as T, into the second
  // cache.
  template <int kCount, class T>
  static BARDIST_PREFETCH_FN void fetch(const PrefetchTargets& next, int first) {
    fetch<kCount, T>(next.logits, next.row, first), fetch<kCount, T>(next.output, next.row, first);
    fetch<kCount, double>(next.borders, 0, first);
  }

  template <int kCount, class T>
  static BARDIST_PREFETCH_FN void fetch(const NextRows& rows, int row, int first) {
    if (!rows.data) return;
    // Constant offsets save registers. With smaller items they only reach further ahead.
    const char* const address = rows.get_address(row, first);
    BARDIST_UNROLL
    for (int byte = 0; byte < kCount * int(sizeof(T)); byte += 64)
      __builtin_prefetch(address + byte, 0, 2);
  }

  template <class T, class Combine>
  static BARDIST_FN T across_lanes(T (&a)[kLanes], Combine combine) {
    if constexpr (kLanes > 8) each_lane<8>(0, [&](int i) { a[i] = combine(a[i], a[i + 8]); });
    if constexpr (kLanes > 4) each_lane<4>(0, [&](int i) { a[i] = combine(a[i], a[i + 4]); });
    return combine(combine(a[0], a[2]), combine(a[1], a[3]));
  }

 private:
  template <bool kMayRepeat = false, class T, class Add, class Combine>
  static BARDIST_FN T reduce(int first, int last, T result, Add add, Combine combine,
                             PrefetchTargets next) {
    if (last - first >= kLanes) {
      T a[kLanes], b[kLanes], c[kLanes], d[kLanes];
      each_lane(0, [&](int i) { a[i] = b[i] = c[i] = d[i] = result; });
      const auto take = [&](T* partial) {
        each_lane(0, [&](int i) { partial[i] = add(first + i, partial[i]); });
        first += kLanes;
      };
      while (first + kPartials <= last) {
        fetch<kPartials, T>(next, first), take(a), take(b), take(c), take(d);
      }
      each_lane(0, [&](int i) { a[i] = combine(combine(a[i], b[i]), combine(c[i], d[i])); });
      while (first + kLanes <= last) take(a);
      if (kMayRepeat && first < last) first = last - kLanes, take(a);
      result = across_lanes(a, combine);
    }
    for (; first < last; ++first) result = add(first, result);
    return result;
  }
};

// Stands in for a CPU team where the count is that of one vector, which then stays in a register.
struct OneVector {
  template <class T, class Value>
  BARDIST_FN void update(int count, T* out, Value value) const {
    BARDIST_ONE_VECTOR
    for (int k = 0; k < count; ++k) out[k] = value(k, out[k]);
  }

  template <class T, class Value>
  BARDIST_FN void generate(int count, T* out, Value value) const {
    BARDIST_ONE_VECTOR
    for (int k = 0; k < count; ++k) out[k] = value(k);
  }
};

}  // namespace bardist::BARDIST_TARGET
