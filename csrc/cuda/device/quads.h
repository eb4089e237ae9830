// Loads four neighbours in one instruction; see cpu/device/quads.h.
#pragma once

#include "core/memory.h"

namespace bardist::BARDIST_TARGET {

template <class T, int N>
struct Quads {
  static_assert(N == 1);
  T child[4][1];

  // Loads nothing if `count` is 0. The address `first_child(0)` must be a multiple of 16 bytes.
  template <class Address>
  BARDIST_FN Quads(int count, Address first_child) {
    if (count == 0) return;
    const Pack<T> quad = *reinterpret_cast<const Pack<T>*>(first_child(0));
    BARDIST_UNROLL
    for (int j = 0; j < 4; ++j) child[j][0] = quad.item[j];
  }
};

// (a + b) + (c + d) of four neighbours.
template <class T>
BARDIST_FN void sum_quads(const T* items, T* sums) {
  const auto [a, b, c, d] = reinterpret_cast<const Pack<T>*>(items)->item;
  *sums = (a + b) + (c + d);
}

}  // namespace bardist::BARDIST_TARGET
