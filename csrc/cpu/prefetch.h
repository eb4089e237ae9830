// What a CPU thread prefetches while it computes.
#pragma once

#include "device/config.h"

namespace bardist::BARDIST_TARGET {

// Consecutive rows of an array that a thread will need next; without data, none.
struct NextRows {
  const char* data = nullptr;
  int item_bytes = 0;
  int64_t row_bytes = 0;

  BARDIST_FN const char* get_address(int row, int k) const {
    return data + row * row_bytes + k * item_bytes;
  }
};

// The logits and borders that a thread will read, and what it will write.
struct PrefetchTargets {
  NextRows logits, output;
  int row = 0;
  NextRows borders = {};  // of up to eight bytes for each bucket

  BARDIST_FN PrefetchTargets select_row(int r) const { return {logits, output, r, borders}; }
};

// Next rows that lie close together, to prefetch from their start on.
struct Prefetcher {
  const char* next = nullptr;

  BARDIST_FN Prefetcher(const NextRows& rows, int row, int buckets) {
    if (rows.data && rows.row_bytes == buckets * rows.item_bytes) next = rows.get_address(row, 0);
  }

  template <int kBytes>
  BARDIST_PREFETCH_FN void fetch() {
    if (!next) return;
    BARDIST_UNROLL
    for (int byte = 0; byte < kBytes; byte += 64) __builtin_prefetch(next + byte, 0, 3);
    next += kBytes;
  }
};

}  // namespace bardist::BARDIST_TARGET
