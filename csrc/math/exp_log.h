// Exponential and logarithm without branches or tables, so that loops over them vectorise.
//
// Both reduce their argument by a power of two, which they read from or write to the float's
// exponent field, and take a polynomial of what is left.
#pragma once

#include "device/config.h"

namespace bardist::BARDIST_TARGET {

constexpr double kLn2 = 0.6931471805599453;
constexpr double kLog2E = 1.4426950408889634;

// The heaviest bucket of a row has the mass kMaxMass = 2^kHeadroom instead of 1. Probabilities that
// would be subnormal then keep full precision, and the square of a row's total still fits. A
// probability below kTrusted may lack masses that underflowed, so its log comes from the logits.
template <class T>
struct Precision;

template <>
struct Precision<float> {
  using Bits = uint32_t;
  static constexpr int kMantissa = 23, kBias = 127, kHeadroom = 32;
  static constexpr double kMaxMass = 0x1p32, kSmallest = FLT_MIN, kLargest = FLT_MAX;
  static constexpr double kTrusted = 0x1p-100;
};

template <>
struct Precision<double> {
  using Bits = uint64_t;
  static constexpr int kMantissa = 52, kBias = 1023, kHeadroom = 64;
  static constexpr double kMaxMass = 0x1p64, kSmallest = DBL_MIN, kLargest = DBL_MAX;
  static constexpr double kTrusted = 0x1p-900;
};

// The log2(mass / kMaxMass) at which a mass is exactly 0.
template <class T>
BARDIST_FN constexpr T lowest_exponent() {
  return -(Precision<T>::kBias + Precision<T>::kHeadroom);
}

// Two factors of 2^(x * rate + kHeadroom), for x * rate from the lowest exponent up to overflow.
// NaN gives NaN.
// The nearest integer goes into the exponent field, and a polynomial gives 2^remainder on [-1/2,
// 1/2]. scripts/fit-exp2 fits both polynomials. The errors below leave out the rounding of Horner's
// rule.
template <class T>
BARDIST_FN Pair<T> factors_of_mass(T x, T rate) {
  using P = Precision<T>;
  // Adding this rounds to an integer, and leaves the result's exponent field in the low bits.
  constexpr T kRounder = T(3 * (uint64_t{1} << (P::kMantissa - 1))) - lowest_exponent<T>();
  const T rounded = multiply_add(x, rate, kRounder);
  const T remainder = multiply_add(x, rate, kRounder - rounded);
  const T power = bit_cast<T>(bit_cast<typename P::Bits>(rounded) << P::kMantissa);
  if constexpr (std::is_same_v<T, float>) {
    // The minimax fit, but for 3 ulp in the first coefficient: relative error below 1.1e-7.
    return {power,
            polynomial(remainder, 0.0013264731, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1)};
  } else {
    // Chebyshev interpolation of (2^remainder - 1) / remainder: relative error below 2e-17.
    return {power, polynomial(remainder, 4.4549605981865186e-10, 7.072585949269223e-09,
                              1.0178062445845774e-07, 1.321544258792169e-06, 1.525273382983612e-05,
                              0.0001540353044173605, 0.0013333558146416936, 0.009618129107606888,
                              0.0555041086648216, 0.24022650695910097, 0.6931471805599453, 1)};
  }
}

template <class T>
BARDIST_FN T mass_from_exponent(T x, T rate) {
  const Pair<T> factors = factors_of_mass(x, rate);
  return factors.first * factors.second;
}

// A bucket's mass 2^(x * rate + kHeadroom), where x <= 0 is its logit minus the row's highest.
// It is 0 for x <= floor, which must be the lowest exponent over the rate.
template <class T>
BARDIST_FN T mass_from_shifted_logit(T x, T rate, [[maybe_unused]] T floor) {
  if constexpr (kHasHardwareExp2 && std::is_same_v<T, float>) {
    // The GPU's own 2^x is good to 2 ulp, and rounding its argument adds at most 7e-7.
    float mass = multiply_add(x, rate, float(Precision<T>::kHeadroom));
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(mass));
#else
    mass = mass < 1 - Precision<T>::kBias ? 0 : exp2f(mass);
#endif
    return mass;
  } else {
    return mass_from_exponent(max(x, floor), rate);
  }
}

// exp(x), but 0 where that underflows, and exp(600) for any x above 600.
BARDIST_FN double saturating_exp(double x) {
  const double within = clamp(x, lowest_exponent<double>() * kLn2, 600.0);
  return mass_from_exponent(within, kLog2E) * (1 / Precision<double>::kMaxMass);
}

// The first half of a logarithm. With x = m * 2^exponent and m in [sqrt(1/2), sqrt(2)), `s` is
// (m - 1) / (m + 1).
template <class T>
struct Reduced {
  T exponent, s;
};

template <class T>
BARDIST_FN Reduced<T> reduce_for_log(T x) {
  using P = Precision<T>;
  using Bits = typename P::Bits;
  constexpr T kInteger = T(uint64_t{1} << P::kMantissa);  // its ulp is 1
  const Bits root_half = bit_cast<Bits>(T(0.7071067811865476));
  const Bits shifted = bit_cast<Bits>(x) + (bit_cast<Bits>(T(1)) - root_half);
  const T exponent =
      bit_cast<T>((shifted >> P::kMantissa) | bit_cast<Bits>(kInteger)) - (kInteger + P::kBias);
  const T mantissa = bit_cast<T>((shifted & ((Bits{1} << P::kMantissa) - 1)) + root_half);
  return {x >= T(P::kSmallest) ? exponent : x - T(kInf), (mantissa - 1) / (mantissa + 1)};
}

// exponent * log(2) + log(m), where log(m) = 2 atanh(s) = 2 (s + s^3 / 3 + ...) and |s| < 0.172.
template <class T>
BARDIST_FN T log_of_reduced(T exponent, T s) {
  T series;
  if constexpr (std::is_same_v<T, float>) {
    series = polynomial(s * s, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2);
  } else {
    series = polynomial(s * s, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7,
                        2. / 5, 2. / 3, 2);
  }
  return multiply_add(exponent, T(kLn2), s * series);
}

// log(x / 2^power) for finite x >= 0: -inf below the normal range, NaN for NaN.
template <class T>
BARDIST_FN T log_over_power_of_two(T x, T power) {
  const Reduced<T> reduced = reduce_for_log(x);
  return log_of_reduced(reduced.exponent - power, reduced.s);
}

// The same for a batch of `x(i)`. One loop would be too long a chain for its iterations to overlap.
template <int N, class Value>
BARDIST_FN void logs_over_power_of_two(Value x, double power, double (&out)[N], int count) {
  double exponent[N], s[N];
  for (int i = 0; i < count; ++i) {
    const Reduced<double> reduced = reduce_for_log<double>(x(i));
    exponent[i] = reduced.exponent, s[i] = reduced.s;
  }
  for (int i = 0; i < count; ++i) out[i] = log_of_reduced(exponent[i] - power, s[i]);
}

// log(x) to the precision of T, for any finite x >= 0.
template <class T>
BARDIST_FN T log_as(double x) {
  if constexpr (std::is_same_v<T, float>) {
    const uint64_t bits = bit_cast<uint64_t>(x);
    const int exponent = int(bits >> 52) & 0x7FF;
    const float mantissa = bit_cast<float>(uint32_t(bits >> 29 & 0x7FFFFF) | 0x3F800000);
    return log_over_power_of_two(exponent > 0 ? mantissa : 0, float(1023 - exponent));
  } else {
    return log_over_power_of_two(x, 0.0);
  }
}

// log(total / kMaxMass), for a row's total mass.
template <class T>
BARDIST_FN double log_of_total(double total) {
  return log_over_power_of_two(total, double(Precision<T>::kHeadroom));
}

// The same for a batch of `total(i)`.
template <class T, int N, class Total>
BARDIST_FN void logs_of_totals(Total total, double (&out)[N], int count) {
  logs_over_power_of_two(total, Precision<T>::kHeadroom, out, count);
}

// log(p), given p and 1 - p as separate sums. Above 1/2 it is log1p(-complement): the log of the
// rounded 1 - complement, plus what that rounding lost. That matters only near 1, where the log's
// slope is 1. It is at least log(1/2), so that it does not decrease where the formula changes.
template <int N>
BARDIST_FN void logs_of_complements(const double (&p)[N], const double (&complement)[N],
                                    double (&out)[N], int count) {
  const auto rounded = [&](int i) { return p[i] > 0.5 ? 1 - complement[i] : p[i]; };
  logs_over_power_of_two(rounded, 0, out, count);
  for (int i = 0; i < count; ++i) {
    const double lost = (1 - (1 - complement[i])) - complement[i];
    const double corrected = max(out[i] + lost, -kLn2);
    out[i] = p[i] > 0.5 ? corrected : out[i];
  }
}

// log(exp(a) + exp(b)), without overflow. Either may be -inf.
BARDIST_FN double log_add_exp(double a, double b) {
  const double maximum = max(a, b);
  return maximum == -kInf ? maximum : maximum + log1p(exp(min(a, b) - maximum));
}

}  // namespace bardist::BARDIST_TARGET
