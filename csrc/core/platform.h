// What differs between compilers, and between host and device code.
#pragma once

#include <math.h>

#include <bit>
#include <cfloat>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// The kernels are compiled once per instruction set and once for CUDA, each in its own namespace.
#ifndef BARDIST_TARGET
#error "BARDIST_TARGET must name the namespace of this compilation"
#endif

// BARDIST_FN is inlined into its caller, and BARDIST_NOINLINE never is. A CPU inlines everything
// below a BARDIST_NOINLINE function, so those boundaries decide the size of the code and its build
// time. BARDIST_CPU_NOINLINE is such a boundary on a CPU only: CUDA must inline the function to
// know which pointers are to shared memory.
#if defined(__CUDACC__)
#define BARDIST_FN __host__ __device__ __forceinline__
#define BARDIST_NOINLINE __host__ __device__ __noinline__ inline
#define BARDIST_CPU_NOINLINE BARDIST_FN
#else
#ifdef __clang__
#define BARDIST_FN __attribute__((always_inline)) inline
#else
#define BARDIST_FN inline  // GCC's `flatten` does it, and then takes the lambdas too
#endif
#define BARDIST_NOINLINE __attribute__((noinline)) BARDIST_FLATTEN inline
#define BARDIST_CPU_NOINLINE BARDIST_NOINLINE
#endif

// The portable fallback and the test builds leave inlining to the compiler, which is much quicker.
#ifdef BARDIST_NO_FLATTEN
#define BARDIST_FLATTEN
#else
#define BARDIST_FLATTEN __attribute__((flatten))
#endif

// GCC drops calls to a function that only prefetches, unless it has inlined them first.
#ifdef __CUDACC__
#define BARDIST_PREFETCH_FN BARDIST_FN
#else
#define BARDIST_PREFETCH_FN __attribute__((always_inline)) inline
#endif

// Marks a loop whose iterations touch separate memory, so that it vectorises without checks.
#if defined(__CUDACC__)
#define BARDIST_INDEPENDENT
#elif defined(__clang__)
#define BARDIST_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define BARDIST_INDEPENDENT _Pragma("GCC ivdep")
#endif

// The same for a loop over the lanes of one vector, which would otherwise be unrolled into scalars.
#if defined(__CUDACC__)
#define BARDIST_ONE_VECTOR
#elif defined(__clang__)
#define BARDIST_ONE_VECTOR _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define BARDIST_ONE_VECTOR _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

// How far to unroll. nvcc unrolls a lot unless told otherwise, which only loops over buckets
// justify. The CPU build unrolls next to nothing, except for short loops marked BARDIST_UNROLL.
#ifdef __CUDACC__
#define BARDIST_NO_UNROLL _Pragma("unroll 1")
#define BARDIST_PRAGMA(text) _Pragma(#text)
#define BARDIST_UNROLL_BY(factor) BARDIST_PRAGMA(unroll(factor))
#define BARDIST_UNROLL _Pragma("unroll")
#else
#define BARDIST_NO_UNROLL
#define BARDIST_UNROLL_BY(factor)
#define BARDIST_UNROLL _Pragma("GCC unroll 16")
#endif

// The floats in one vector register.
#if defined(__AVX512F__)
#define BARDIST_LANES 16
#elif defined(__AVX2__)
#define BARDIST_LANES 8
#else
#define BARDIST_LANES 4
#endif

namespace bardist::BARDIST_TARGET {

using std::bit_cast;

constexpr double kInf = HUGE_VAL;
constexpr double kNaN = NAN;

// Inlined at every use, these would multiply the compile time and crowd the instruction cache.
#ifdef __CUDACC__
BARDIST_NOINLINE double exp(double x) { return ::exp(x); }
BARDIST_NOINLINE double log(double x) { return ::log(x); }
BARDIST_NOINLINE double log1p(double x) { return ::log1p(x); }
BARDIST_NOINLINE double erf(double x) { return ::erf(x); }
BARDIST_NOINLINE double erfc(double x) { return ::erfc(x); }
#endif

template <class T>
struct Pair {
  T first, second;

  BARDIST_FN Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
};

BARDIST_FN double widen(double x) { return x; }
template <class T>
BARDIST_FN Pair<double> widen(Pair<T> pair) {
  return {pair.first, pair.second};
}

template <class T>
BARDIST_FN void narrow(double x, T& out) {
  out = T(x);
}
template <class T>
BARDIST_FN void narrow(Pair<double> pair, Pair<T>& out) {
  out = {T(pair.first), T(pair.second)};
}

// Both return `a` if either is NaN, and compile to one instruction.
template <class T>
BARDIST_FN constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
BARDIST_FN constexpr T max(T a, T b) {
  return b > a ? b : a;
}

template <class T>
BARDIST_FN T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

template <class T>
BARDIST_FN T ceil_div(T count, T step) {
  return (count + step - 1) / step;
}

template <class T, class... Choices>
BARDIST_FN bool is_one_of(T x, Choices... choices) {
  return ((x == choices) || ...);
}

// One of four values, for one of N items at a time. A CPU would mispredict a single item's
// branches.
template <int N, class T>
BARDIST_FN T select(int index, T a, T b, T c, T d) {
#ifndef __CUDACC__
  if constexpr (N == 1) {
    const T all[] = {a, b, c, d};
    return all[index];
  }
#endif
  const T early = index > 0 ? b : a, late = index > 2 ? d : c;
  return index > 1 ? late : early;
}

// GCC may turn a plain conditional into branches that it then cannot vectorise.
template <class T>
BARDIST_FN T zero_unless(bool condition, T value) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return bit_cast<T>(bit_cast<Bits>(value) & (0 - Bits{condition}));
}

// The same for `condition ? a : b`.
BARDIST_FN double blend(bool condition, double a, double b) {
  return bit_cast<double>(bit_cast<uint64_t>(zero_unless(condition, a)) |
                          bit_cast<uint64_t>(zero_unless(!condition, b)));
}

BARDIST_FN void assume(bool condition) {
  if (!condition) __builtin_unreachable();
}

// Tells the compiler that a batch has from 1 to N items. It then drops the code for other counts.
template <int N>
BARDIST_FN void assume_batch_size(int count) {
  assume(count >= 1 && count <= N);
}

// Calls `callback(i)` wherever a rare condition holds, after one look at all of them that
// vectorises. That is quickest if `Flag` is as wide as the numbers that the condition compares.
template <class Flag = int64_t, class Condition, class Callback>
BARDIST_FN void each_where(int count, Condition condition, Callback callback) {
  Flag any = 0;
  for (int i = 0; i < count; ++i) any |= condition(i);
  for (int i = 0; any && i < count; ++i) {
    if (condition(i)) callback(i);
  }
}

BARDIST_FN bool is_nan(double x) { return x != x; }

// The compiler may not fuse on its own, or two copies of one formula could round differently and a
// value would depend on how many others were queried for.
template <class T>
BARDIST_FN T multiply_add(T a, T b, T c) {
#if defined(__CUDACC__) || defined(__FMA__) || defined(__aarch64__)
  if constexpr (std::is_same_v<T, float>) {
    return fmaf(a, b, c);
  } else {
    return fma(a, b, c);
  }
#else
  return a * b + c;
#endif
}

// The coefficients run from the highest power to the constant.
template <class T, class... Rest>
BARDIST_FN T polynomial(T x, double leading, Rest... remainder) {
  T sum = T(leading);
  ((sum = multiply_add(sum, x, T(remainder))), ...);
  return sum;
}

}  // namespace bardist::BARDIST_TARGET
