// The description of one kernel call. Plain data only: every target compiles this header, and an
// inline function here could be linked in its AVX-512 form on a machine without AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/quantities.h"

namespace bardist {

constexpr int kMaxBuckets = 1 << 20;

enum class Dtype { float32, float64, float16, bfloat16, int64 };

// Strides count elements. A row stride of 0 shares one row among all.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

struct Call {
  Quantity quantity = Quantity::icdf;
  int64_t rows = 0;
  int buckets = 0;
  int64_t columns = 0;  // results per row

  Matrix logits;
  Matrix borders;      // with contiguous rows
  Matrix log_weights;  // one contiguous row, or no data
  double temperature = 1;
  bool lower_tail = false, upper_tail = false;

  Matrix argument;  // levels, points, the seed, or the borders to rebin onto (contiguous rows)
  Matrix result;    // contiguous; a backward call reads the result's gradient here

  double scale = 1;         // a factor on masses written, or the one that `log_mass` removes
  bool accumulate = false;  // add masses to the result
  // For the backward call of one point a row, on a CPU: every result has the gradient `scale`, and
  // the call writes the results times that.
  bool fills_result = false;

  // A backward call has at least one of these. Both are contiguous.
  void* grad_logits = nullptr;  // like the logits
  // A double for each result; for a divergence, a number in the sums' type for each logit.
  void* grad_argument = nullptr;
};

}  // namespace bardist
