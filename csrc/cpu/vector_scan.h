// The prefix sums of one vector's lanes.
//
// Shuffles are cheap within 128 bits and expensive across them. So each such part is scanned by
// doubling shifts, and the parts then exchange their totals in a butterfly.
#pragma once

#include "core/platform.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct VectorScan {
  static constexpr int kWidth = 4 * BARDIST_LANES / sizeof(T), kPart = 16 / sizeof(T);
  typedef T Vector __attribute__((vector_size(4 * BARDIST_LANES)));

  Vector before, total;  // for each lane, the sum of the lanes before it; and that of all

  BARDIST_FN explicit VectorScan(const T (&values)[kWidth])
      : VectorScan(values, std::make_integer_sequence<int, kWidth>()) {}

 private:
  // A shuffle's index picks a lane of the first vector, and kWidth + i picks a zero.
  template <int... i>
  BARDIST_FN VectorScan(const T (&values)[kWidth], std::integer_sequence<int, i...> lanes) {
    Vector sums;
    memcpy(&sums, values, sizeof sums);
    sums += shift_up<1>(sums, lanes);
    if constexpr (kPart > 2) sums += shift_up<2>(sums, lanes);
    before = shift_up<1>(sums, lanes);
    total = __builtin_shufflevector(sums, sums, (i | (kPart - 1))...);
    if constexpr (kWidth > kPart) exchange<kPart>(lanes);
    if constexpr (kWidth > 2 * kPart) exchange<2 * kPart>(lanes);
  }

  template <int kBy, int... i>
  static BARDIST_FN Vector shift_up(Vector vector, std::integer_sequence<int, i...>) {
    return __builtin_shufflevector(vector, Vector{}, (i % kPart < kBy ? kWidth + i : i - kBy)...);
  }

  template <int kDistance, int... i>
  BARDIST_FN void exchange(std::integer_sequence<int, i...>) {
    const Vector other = __builtin_shufflevector(total, total, (i ^ kDistance)...);
    before += __builtin_shufflevector(other, Vector{}, (i & kDistance ? i : kWidth + i)...);
    total += other;
  }
};

}  // namespace bardist::BARDIST_TARGET
