// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
//
// Ten rounds of multiplications scramble a 128-bit counter under a 64-bit key. It has no state, so
// a draw depends only on the seed, its row and its number, whichever thread computes it.
#pragma once

#include "core/platform.h"

namespace bardist::BARDIST_TARGET {

// Sets out[i] to the uniform of `counter(i)`, a pair (row, draw). That is (n + 1/2) / 2^52, where n
// is the first 52 bits of the output. So it is never 0 or 1, and one minus it is exact.
template <int N, class Counter>
BARDIST_FN void open_uniforms(uint64_t seed, Counter counter, double (&out)[N], int count) {
  uint32_t a[N], b[N], c[N], d[N];
  for (int i = 0; i < count; ++i) {
    const auto [row, draw] = counter(i);
    a[i] = uint32_t(row), b[i] = uint32_t(row >> 32), c[i] = uint32_t(draw),
    d[i] = uint32_t(draw >> 32);
  }
  uint32_t key_low = uint32_t(seed), key_high = uint32_t(seed >> 32);
  for (int round = 0; round < 10; ++round, key_low += 0x9E3779B9, key_high += 0xBB67AE85) {
    for (int i = 0; i < count; ++i) {
      const uint64_t first = uint64_t{0xD2511F53} * a[i], second = uint64_t{0xCD9E8D57} * c[i];
      a[i] = uint32_t(second >> 32) ^ b[i] ^ key_low, b[i] = uint32_t(second);
      c[i] = uint32_t(first >> 32) ^ d[i] ^ key_high, d[i] = uint32_t(first);
    }
  }
  for (int i = 0; i < count; ++i) {
    const uint64_t mantissa = uint64_t{a[i]} << 20 | b[i] >> 12;
    out[i] = bit_cast<double>(bit_cast<uint64_t>(1.0) | mantissa) - (1 - 0x1p-53);
  }
}

}  // namespace bardist::BARDIST_TARGET
