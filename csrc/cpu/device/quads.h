// Loads four neighbours, such as a node's children, from each of up to N addresses. It transposes
// them, so that a loop over the addresses vectorises: child[j][i] = first_child(i)[j].
#pragma once

#include "device/config.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace bardist::BARDIST_TARGET {

// Lists f(q) for the first lane q of each 128 bits of a CPU's vector.
#if BARDIST_LANES == 16
#define BARDIST_EACH_QUAD(f) f(0), f(4), f(8), f(12)
#elif BARDIST_LANES == 8
#define BARDIST_EACH_QUAD(f) f(0), f(4)
#else
#define BARDIST_EACH_QUAD(f) f(0)
#endif

template <class T, int N, bool kAligned = true>
struct Quads {
  alignas(N == 1 ? sizeof(T) : 4 * BARDIST_LANES) T child[4][N];

  // Loads i < count. If kAligned, each address `first_child(i)` must be a multiple of 16 bytes.
  template <class Address>
  BARDIST_FN Quads(int count, Address first_child) {
    int i = 0;
    if constexpr (std::is_same_v<T, float> && N % kLanes == 0) {
      for (; i + kLanes <= count; i += kLanes) transpose(i, first_child);
    } else if constexpr (N % kLanes == 0) {
      for (; i + kLanes <= count; i += kLanes) {
        transpose_doubles(i, first_child), transpose_doubles(i + kLanes / 2, first_child);
      }
    }
    const auto copy = [&](int i) {
      struct alignas(16) Quad {
        T value[4];
      } quad;
      memcpy(&quad, __builtin_assume_aligned(first_child(i), kAligned ? 16 : sizeof(T)),
             sizeof quad);
      BARDIST_UNROLL
      for (int j = 0; j < 4; ++j) child[j][i] = quad.value[j];
    };
    if constexpr (N <= BARDIST_LANES) {
      BARDIST_UNROLL
      for (; i < count; ++i) copy(i);
    } else {
      for (; i < count; ++i) copy(i);
    }
  }

 private:
  typedef float Four __attribute__((vector_size(16)));

  // One vector of kWidth floats: the children of the nodes i, i + 4, i + 8 and so on.
  template <int kWidth, class Address>
  static BARDIST_FN auto gather(int i, Address first_child) {
    if constexpr (kWidth == 4) {
      Four four;
      memcpy(&four, first_child(i), sizeof four);
      return four;
#ifdef __AVX2__
    } else if constexpr (kWidth == 8) {
      // GCC would load the upper half into a register first, and inserting that takes a shuffle.
      return _mm256_loadu2_m128(reinterpret_cast<const float*>(first_child(i + 4)),
                                reinterpret_cast<const float*>(first_child(i)));
#endif
    } else {
      const auto low = gather<kWidth / 2>(i, first_child);
      const auto high = gather<kWidth / 2>(i + kWidth / 2, first_child);
      return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,
                                     15);
    }
  }

  // Fills the nodes [i, i + kLanes) by a 4 x 4 transpose within each 128 bits. Compilers would
  // shuffle across whole registers instead, at three times the cost.
  template <class Address>
  BARDIST_FN void transpose(int i, Address first_child) {
#define BARDIST_EVEN(q) q, q + 2, kLanes + q, kLanes + q + 2
#define BARDIST_ODD(q) q + 1, q + 3, kLanes + q + 1, kLanes + q + 3
    const auto even = [](auto a, auto b) {
      return __builtin_shufflevector(a, b, BARDIST_EACH_QUAD(BARDIST_EVEN));
    };
    const auto odd = [](auto a, auto b) {
      return __builtin_shufflevector(a, b, BARDIST_EACH_QUAD(BARDIST_ODD));
    };
    const auto a = gather<kLanes>(i, first_child), b = gather<kLanes>(i + 1, first_child);
    const auto c = gather<kLanes>(i + 2, first_child), d = gather<kLanes>(i + 3, first_child);
    const auto put = [&](int j, auto values) { memcpy(&child[j][i], &values, sizeof values); };
    put(0, even(even(a, b), even(c, d)));
    put(1, even(odd(a, b), odd(c, d)));
    put(2, odd(even(a, b), even(c, d)));
    put(3, odd(odd(a, b), odd(c, d)));
  }

  // The same for half as many nodes, whose children take two 2 x 2 transposes.
  template <class Address>
  BARDIST_FN void transpose_doubles(int i, Address first_child) {
#define BARDIST_LOW(q) q, q + 1, kLanes + q, kLanes + q + 1
#define BARDIST_HIGH(q) q + 2, q + 3, kLanes + q + 2, kLanes + q + 3
    BARDIST_UNROLL
    for (int j = 0; j < 4; j += 2) {
      const auto a = gather<kLanes>(0, [&](int n) { return first_child(i + n / 2) + j; });
      const auto b = gather<kLanes>(0, [&](int n) { return first_child(i + n / 2 + 1) + j; });
      const auto low = __builtin_shufflevector(a, b, BARDIST_EACH_QUAD(BARDIST_LOW));
      const auto high = __builtin_shufflevector(a, b, BARDIST_EACH_QUAD(BARDIST_HIGH));
      memcpy(&child[j][i], &low, sizeof low), memcpy(&child[j + 1][i], &high, sizeof high);
    }
  }
};

// (a + b) + (c + d) for each four neighbours of four vectors. The shuffles stay within 128 bits but
// for the last, which puts the sums in order.
template <class T, int... i>
BARDIST_FN void sum_quads(const T* items, T* sums, std::integer_sequence<int, i...>) {
  constexpr int kWidth = sizeof...(i), kPart = 16 / sizeof(T), kHalf = kPart / 2;
  typedef T Vector __attribute__((vector_size(kWidth * sizeof(T))));
  const auto load = [=](int n) {
    Vector vector;
    memcpy(&vector, items + n * kWidth, sizeof vector);
    return vector;
  };
  if constexpr (kPart == 4) {
    const auto add_pairs = [](Vector a, Vector b) {
      return __builtin_shufflevector(
                 a, b, (i / kPart * kPart + i % kHalf * 2 + i / kHalf % 2 * kWidth)...) +
             __builtin_shufflevector(
                 a, b, (i / kPart * kPart + i % kHalf * 2 + i / kHalf % 2 * kWidth + 1)...);
    };
    const Vector all = add_pairs(add_pairs(load(0), load(1)), add_pairs(load(2), load(3)));
    const Vector ordered =
        __builtin_shufflevector(all, all, (i % (kWidth / 4) * 4 + i / (kWidth / 4))...);
    memcpy(sums, &ordered, sizeof ordered);
  } else {
    const auto add_pairs = [](Vector a, Vector b) {
      return __builtin_shufflevector(a, b, (2 * i)...) +
             __builtin_shufflevector(a, b, (2 * i + 1)...);
    };
    const Vector all = add_pairs(add_pairs(load(0), load(1)), add_pairs(load(2), load(3)));
    memcpy(sums, &all, sizeof all);
  }
}

// Sums 4 * kLanes items into kLanes.
template <class T>
BARDIST_FN void sum_quads(const T* items, T* sums) {
  constexpr int kWidth = 4 * kLanes / sizeof(T);
  BARDIST_UNROLL
  for (int i = 0; i < kLanes; i += kWidth) {
    sum_quads(items + 4 * i, sums + i, std::make_integer_sequence<int, kWidth>());
  }
}

}  // namespace bardist::BARDIST_TARGET
