// Typed access to the caller's arrays, and the layout of a kernel's own memory.
#pragma once

#include "core/call.h"
#include "device/config.h"
#include "math/half_precision.h"

namespace bardist::BARDIST_TARGET {

BARDIST_FN int get_item_size(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::float16 || dtype == Dtype::bfloat16 ? 2 : 8;
}

// For float32 or float64 matrices.
BARDIST_FN double load(const Matrix& matrix, int64_t index) {
  return matrix.dtype == Dtype::float64 ? static_cast<const double*>(matrix.data)[index]
                                        : static_cast<const float*>(matrix.data)[index];
}

BARDIST_FN double load(const Matrix& matrix, int64_t row, int64_t column) {
  return load(matrix, row * matrix.row_stride + column * matrix.column_stride);
}

// Calls `usage` with a typed pointer to a float32 or float64 matrix.
template <class Callback>
BARDIST_FN void dispatch_wide_type(const Matrix& matrix, Callback callback) {
  if (matrix.dtype == Dtype::float64) return callback(static_cast<const double*>(matrix.data));
  callback(static_cast<const float*>(matrix.data));
}

BARDIST_FN Matrix get_row(const Matrix& matrix, int64_t row) {
  const int64_t offset = row * matrix.row_stride * (matrix.dtype == Dtype::float64 ? 8 : 4);
  return {static_cast<char*>(matrix.data) + offset, matrix.dtype, 0, 1};
}

// Whether any borders differ from row to row: the call's own, or those to rebin onto.
BARDIST_FN bool has_per_row_borders(const Call& call) {
  return call.borders.row_stride != 0 ||
         (call.quantity == Quantity::rebin && call.argument.row_stride != 0);
}

// Stores `value(i)` in `count` columns of a contiguous row.
template <class Value>
BARDIST_FN void store_row(const Matrix& matrix, int64_t row, int64_t column, int count,
                          Value value) {
  const int64_t start = row * matrix.row_stride + column;
  if (matrix.dtype == Dtype::float64) {
    for (int i = 0; i < count; ++i) static_cast<double*>(matrix.data)[start + i] = value(i);
  } else {
    for (int i = 0; i < count; ++i) static_cast<float*>(matrix.data)[start + i] = float(value(i));
  }
}

BARDIST_FN void store(const Matrix& matrix, int64_t row, int64_t column, double value) {
  store_row(matrix, row, column, 1, [=](int) { return value; });
}

// Calls `usage` with a typed pointer to an array in the dtype of logits that are summed as T.
template <class T, class Callback>
BARDIST_FN auto dispatch_logit_type(Dtype dtype, void* data, Callback callback) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::float16) return callback(static_cast<Float16*>(data));
    if (dtype == Dtype::bfloat16) return callback(static_cast<BFloat16*>(data));
  }
  return callback(static_cast<T*>(data));
}

// Neighbours that a GPU loads or stores in one instruction.
template <class T, int N = 4>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T item[N];
};

// The buckets and their padding, whose mass is zero: a whole number of vectors or quads.
BARDIST_FN int count_padded_buckets(int buckets) {
  constexpr int kMultiple = kLanes > 4 ? kLanes : 4;
  return (buckets + kMultiple - 1) & -kMultiple;
}

// Arrays start at multiples of this, which compilers can see from how their addresses are formed.
constexpr size_t kAlignment = 16;

// An array that a kernel fills from the borders: once per call if all rows share them.
template <class Item>
struct Table {
  uint32_t offset = 0;  // in units of kAlignment
};

// An array private to the team that works on a row. It is zero before the team's first row, if
// the layout `needs_zeros`.
template <class Item>
struct Scratch {
  uint32_t offset = 0;  // in units of kAlignment
};

// What a kernel keeps of a row's logits in scratch.
enum class ScratchContents {
  nothing,    // it reads them itself
  exponents,  // the logits with their weights, not yet exponentiated
  total,      // and the sum of their exponentials, the masses
  masses,     // the masses and their total
  leaves,     // and space for a sum tree over those, of which the kernel fills what it needs
  tree,       // and that tree
};

// Kernels claim their arrays here as they are constructed, before any memory exists.
struct Layout {
  size_t table_bytes = 0, scratch_bytes = 0;
  bool needs_zeros = true;  // in scratch. A CPU's small call would spend much of its time on them

  template <class Item>
  Table<Item> table(int64_t count) {
    return {claim(table_bytes, count * sizeof(Item), 128)};
  }

  template <class Item>
  Scratch<Item> scratch(int64_t count) {
    return {claim(scratch_bytes, count * sizeof(Item), kScratchAlignment)};
  }

 private:
  static uint32_t claim(size_t& used, size_t bytes, size_t multiple) {
    const auto offset = uint32_t(used / kAlignment);
    used += ceil_div(bytes, multiple) * multiple;
    return offset;
  }
};

// The base of both teams: it turns claims into pointers.
struct Memory {
  char* tables;
  char* scratch;

  template <class Item>
  BARDIST_FN Item* operator[](Table<Item> table) const {
    return static_cast<Item*>(
        __builtin_assume_aligned(tables + table.offset * kAlignment, kAlignment));
  }

  template <class Item>
  BARDIST_FN Item* operator[](Scratch<Item> array) const {
    return static_cast<Item*>(
        __builtin_assume_aligned(scratch + array.offset * kAlignment, kAlignment));
  }
};

}  // namespace bardist::BARDIST_TARGET
