// Short rows across the lanes of a CPU's vectors: one row in each lane, and a vector for each
// bucket. Sums and scans along a row then need no shuffles, and no lane is wasted on padding.
//
// The number of buckets alone chooses this layout, and no lane sees another, so a row's result does
// not depend on its batch. Lanes beyond the last row repeat it.
#pragma once

#include "device/quads.h"

namespace bardist::BARDIST_TARGET::lanes {

constexpr int kMaxLaneBuckets = 256;
// A sum starts anew after so many terms, so that no term passes through more than 32 additions.
constexpr int kBlock = 16;

// One row of an array whose rows lie across the lanes.
template <class T>
struct Lane {
  T* first;

  BARDIST_FN T& operator[](int64_t k) const { return first[k * kLanes]; }
};

template <class Work>
BARDIST_FN void each(Work work) {
  BARDIST_ONE_VECTOR
  for (int i = 0; i < kLanes; ++i) work(i);
}

// Calls `work(i, k)` for each lane i, with k < count ascending.
template <class Work>
BARDIST_FN void each(int count, Work work) {
  for (int k = 0; k < count; ++k) each([&](int i) { work(i, k); });
}

// Calls `callback(i, k, item)` with item k of row i, in that order. The rows are contiguous.
template <class Item, class Callback>
BARDIST_FN void load(const Item* data, int64_t stride, int rows, int count, Callback callback) {
  if (count == 2 && stride == 2 && rows >= kLanes) {  // two vectors hold all the rows
    return each([&](int i) { callback(i, 0, data[2 * i]), callback(i, 1, data[2 * i + 1]); });
  }
  const Item* row[kLanes];
  BARDIST_UNROLL
  for (int i = 0; i < kLanes; ++i) row[i] = data, data += i + 1 < rows ? stride : 0;
  const auto four_from = [&](int k) {
    return Quads<Item, kLanes, false>(kLanes, [&](int i) { return row[i] + k; });
  };
  if (count < 4) {
    for (int k = 0; k < count; ++k) {
      // Unrolled, these loads fill a register. Through memory, the next loop would wait for them.
      Item column[kLanes];
      BARDIST_UNROLL
      for (int i = 0; i < kLanes; ++i) column[i] = row[i][k];
      each([&](int i) { callback(i, k, column[i]); });
    }
    return;
  }
  int k = 0;
  for (; k + 4 <= count; k += 4) {
    const auto four = four_from(k);
    BARDIST_UNROLL
    for (int j = 0; j < 4; ++j) each([&](int i) { callback(i, k + j, four.child[j][i]); });
  }
  if (k == count) return;
  const auto last = four_from(count - 4);
  BARDIST_UNROLL
  for (int j = 1; j < 4; ++j) {
    if (count - 4 + j >= k) each([&](int i) { callback(i, count - 4 + j, last.child[j][i]); });
  }
}

// `store` for rows that are shorter than a vector.
template <class T>
BARDIST_NOINLINE void store_short(const T* array, int rows, int count, T* out, int64_t stride) {
  if (count == 2 && stride == 2 && rows >= kLanes) {
    return each([&](int i) { out[2 * i] = array[i], out[2 * i + 1] = array[kLanes + i]; });
  }
  if (count < 4 || rows < kLanes) {
    for (int k = 0; k < count; ++k) {
      for (int i = 0; i < rows; ++i) out[i * stride + k] = array[k * kLanes + i];
    }
    return;
  }
  for (int next = 0; next < count; next += 4) {
    const int k = min(next, count - 4);
    const T* const from = array + k * kLanes;
    const Quads<T, kLanes> four(kLanes, [=](int n) { return from + n % 4 * kLanes + n / 4 * 4; });
    BARDIST_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const T* const local = four.child[i % 4] + i / 4 * 4;
      BARDIST_ONE_VECTOR
      for (int j = 0; j < 4; ++j) out[i * stride + k + j] = local[j];
    }
  }
}

// The reverse of `load`, for rows of at least a vector: stores `get_function(i)(item)` for each
// item of row i, up to the end of the vector, in contiguous rows.
template <class T, class FunctionOf>
BARDIST_FN void store_mapped(const T* array, int rows, int count, T* out, int64_t stride,
                             FunctionOf get_function) {
  for (int first = 0; first < rows; first += 4) {
    const decltype(get_function(0)) functions[] = {get_function(first), get_function(first + 1),
                                                   get_function(first + 2),
                                                   get_function(first + 3)};
    T* row[4];
    BARDIST_UNROLL
    for (int j = 0; j < 4; ++j) row[j] = out + min(first + j, rows - 1) * stride;
    for (int next = 0; next < count; next += kLanes) {
      const int k = min(next, count - kLanes);
      const T* const from = array + k * kLanes + first;
      const Quads<T, kLanes> four(kLanes, [=](int n) { return from + n * kLanes; });
      // Downward, so that the last row itself overwrites the lanes beyond it.
      BARDIST_UNROLL
      for (int j = 3; j >= 0; --j) {
        each([&](int n) { row[j][k + n] = functions[j](four.child[j][n]); });
      }
    }
  }
}

// Copies an array from across the lanes to contiguous rows.
template <class T>
BARDIST_FN void store(const T* array, int rows, int count, T* out, int64_t stride) {
  if (count < kLanes) return store_short(array, rows, count, out, stride);
  store_mapped(array, rows, count, out, stride, [](int) { return [](T item) { return item; }; });
}

// A running sum in each lane. For terms that are not negative, it never falls.
template <class T>
struct Sum {
  T before[kLanes] = {}, block[kLanes] = {};

  BARDIST_FN T operator[](int i) const { return before[i] + block[i]; }
  BARDIST_FN void add(int i, T term) { block[i] += term; }
  BARDIST_FN void end_block(int i) { before[i] += block[i], block[i] = 0; }
};

// `each(count, work)`, for work that adds to these sums. It calls `fetch()` once for each k.
template <class Fetch, class Work, class... Sums>
BARDIST_FN void scan_fetching(int count, Fetch fetch, Work work, Sums&... sums) {
  for (int first = 0; first < count; first += kBlock) {
    for (int k = first, last = min(first + kBlock, count); k < last; ++k) {
      fetch(), each([&](int i) { work(i, k); });
    }
    each([&](int i) { (sums.end_block(i), ...); });
  }
}

template <class Work, class... Sums>
BARDIST_FN void scan(int count, Work work, Sums&... sums) {
  scan_fetching(count, [] {}, work, sums...);
}

}  // namespace bardist::BARDIST_TARGET::lanes
