// The passes (core/passes.h) over a group of rows.
#pragma once

#include "core/passes.h"
#include "cpu/row_group.h"
#include "cpu/short_rows/lanes.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct AcrossLanes {
  T* items;
  int first, count, buckets;

  BARDIST_FN lanes::Lane<const T> masses(int i) const { return {items + i}; }
  BARDIST_FN lanes::Lane<const T> exponents(int i) const { return {items + i}; }

  template <class ValueOf>
  BARDIST_FN void store(T* out, ValueOf get_value) const {
    alignas(64) T values[lanes::kMaxLaneBuckets * kLanes];
    fill(values, buckets, get_value);
    transpose(values, count, buckets, out + first * buckets);
  }

  // A function of the mass alone is applied while transposing, which saves a loop.
  template <class FunctionOf>
  BARDIST_NOINLINE void store_mapped(T* out, FunctionOf get_function) const {
    if (buckets >= kLanes) {
      return lanes::store_mapped(items, count, buckets, out + first * buckets, buckets,
                                 get_function);
    }
    store(out, [&](int i) {
      return [function = get_function(i), mass = masses(i)](int k) { return function(mass[k]); };
    });
  }

 private:
  // Apart from its caller, the loop has the registers to itself.
  template <class ValueOf>
  static BARDIST_NOINLINE void fill(T* __restrict values, int buckets, ValueOf get_value) {
    lanes::each(buckets, [&](int i, int k) { lanes::Lane<T>{values + i}[k] = get_value(i)(k); });
  }

  static BARDIST_NOINLINE void transpose(const T* values, int count, int buckets, T* out) {
    lanes::store(values, count, buckets, out, buckets);
  }
};

// Calls `callback(pass)` for the first `count` rows, a vector of them at a time if they lie across
// the lanes.
template <class T, class Callback>
BARDIST_FN void for_each_pass(const Team& team, const RowGroup<T>& rows, int count,
                              Callback callback) {
  const int buckets = rows.call.buckets;
  if (!rows.shape.in_lanes()) {
    return callback(RowByRow<T, Team, RowGroup<T>>{team, rows, count, buckets});
  }
  for (int first = 0; first < count; first += kLanes) {
    callback(AcrossLanes<T>{rows[first].masses.nodes, first, min(kLanes, count - first), buckets});
  }
}

}  // namespace bardist::BARDIST_TARGET
