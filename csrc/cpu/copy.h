// Collectives that copy rows of logits to scratch, `stride` apart, and pad them with -inf.
#pragma once

#include "device/reader.h"

namespace bardist::BARDIST_TARGET {

template <class T>
BARDIST_FN void copy_strided(const Team& team, const Call& call, int64_t first, int rows, T* copy,
                             int stride) {
  const Matrix& logits = call.logits;
  const int buckets = call.buckets;
  const int64_t row_step = logits.row_stride, step = logits.column_stride;
  for (int r = 0; r < rows; ++r) team.pad(copy + r * stride, buckets, T(-kInf));
  dispatch_logit_type<T>(logits.dtype, logits.data, [&](const auto* data) {
    data += first * row_step;
    team.each(buckets, [=](int k) {
      const auto* const upcoming = data + min(k + 16, buckets - 1) * step;
      team.prefetch(upcoming), team.prefetch(upcoming + (rows - 1) * row_step);
      for (int r = 0; r < rows; ++r) copy[r * stride + k] = T(data[r * row_step + k * step]);
    });
  });
}

// The same on a CPU if each bucket's logits are neighbours, as in a pandas table. It transposes a
// vector of buckets at a time; the last one overlaps those before.
template <class T>
BARDIST_FN void copy_transposed(const Team& team, const Call& call, int64_t first, int rows,
                                T* copy, int stride) {
  constexpr int kAhead = 16, kInCacheLine = 64 / sizeof(T);
  const int buckets = call.buckets;
  const int64_t step = call.logits.column_stride;
  const T* const data = static_cast<const T*>(call.logits.data) + first;
  for (int r = 0; r < rows; ++r) team.pad(copy + r * stride, buckets, T(-kInf));
  for (int next = 0; next < buckets; next += kLanes) {
    for (int k = next + kAhead; k < min(next + kAhead + kLanes, buckets); ++k) {
      for (int r = 0; r < rows; r += kInCacheLine) team.prefetch(data + k * step + r);
      team.prefetch(data + k * step + rows - 1);
    }
    const int k = min(next, buckets - kLanes);
    lanes::load(data + k * step, step, kLanes, rows,
                [=](int i, int r, T logit) { (copy + r * stride + k)[i] = logit; });
  }
}

template <class T>
BARDIST_CPU_NOINLINE void copy_rows(const Team& team, const Call& call, int64_t first, int rows,
                                    T* copy, int stride) {
  const Matrix& logits = call.logits;

  if (logits.column_stride != 1 && logits.row_stride == 1 &&
      get_item_size(logits.dtype) == sizeof(T) && call.buckets >= kLanes) {
    return copy_transposed(team, call, first, rows, copy, stride);
  }
  if (logits.column_stride != 1) return copy_strided(team, call, first, rows, copy, stride);
  dispatch_logit_type<T>(logits.dtype, logits.data, [&](const auto* data) {
    for (int r = 0; r < rows; ++r) {
      team.pad(copy + r * stride, call.buckets, T(-kInf));
      team.generate(call.buckets, copy + r * stride,
                    [row = data + (first + r) * logits.row_stride](int k) { return T(row[k]); });
    }
  });
}

// Points a group's exponents at the logits themselves, or else copies those to its scratch.
template <class T>
BARDIST_FN void find_exponents(const RowReader<T>& reader, const Team& team, int rows,
                               RowGroup<T>& group) {
  const Call& call = reader.call;
  const bool needs_padding = reader.contents == ScratchContents::exponents && call.buckets < kLanes;
  if (needs_padding || reader.has_log_weights || !needs_no_copy<T>(call.logits)) {
    return copy_rows(team, call, group.first, rows, group.nodes, reader.shape.size());
  }
  group.exponent_stride = call.logits.row_stride;
  group.exponents = static_cast<T*>(call.logits.data) + group.first * group.exponent_stride;
}

}  // namespace bardist::BARDIST_TARGET
