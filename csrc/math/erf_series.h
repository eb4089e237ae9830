// The Maclaurin series of erf, and of the integrals of erf and of erf^2 from 0. For 0 <= z <= 1
// they are good to 6e-16, and they have no branch, so that loops over them vectorise.
#pragma once

#include "core/platform.h"

namespace bardist::BARDIST_TARGET::erf_series {

// The coefficient of z^(2n + 1) in erf(z): (-1)^n / (n! (2n + 1)), times 2 / sqrt(pi).
constexpr double of_erf(int n) {
  double coefficient = 1.1283791670955126;
  for (int i = 1; i <= n; ++i) coefficient /= -i;
  return coefficient / (2 * n + 1);
}

// That of z^(2n + 2) in erf(z)^2.
constexpr double of_square(int n) {
  double sum = 0;
  for (int i = 0; i <= n; ++i) sum += of_erf(i) * of_erf(n - i);
  return sum;
}

enum class Series { erf, integral, square_integral };

template <Series kSeries, int n>
constexpr double kCoefficient = kSeries == Series::erf        ? of_erf(n)
                                : kSeries == Series::integral ? of_erf(n) / (2 * n + 2)
                                                              : of_square(n) / (2 * n + 3);

// The even and the odd powers of x take Horner's rule apart, which halves the wait for the result.
template <Series kSeries, int... i>
BARDIST_FN double sum(double x, std::integer_sequence<int, i...>) {
  constexpr int kLast = 2 * (sizeof...(i) - 1);
  return multiply_add(polynomial(x * x, kCoefficient<kSeries, kLast - 2 * i + 1>...), x,
                      polynomial(x * x, kCoefficient<kSeries, kLast - 2 * i>...));
}

template <Series kSeries, int kTerms>
BARDIST_FN double sum(double x) {
  return sum<kSeries>(x, std::make_integer_sequence<int, kTerms / 2>());
}

BARDIST_FN double value(double z) { return z * sum<Series::erf, 18>(z * z); }
BARDIST_FN double integral(double z) { return z * z * sum<Series::integral, 16>(z * z); }
BARDIST_FN double square_integral(double z) {
  return z * z * z * sum<Series::square_integral, 20>(z * z);
}

}  // namespace bardist::BARDIST_TARGET::erf_series
