// The half-normal H with density 2 / sqrt(pi) * exp(-z^2) on z >= 0, whose survival is erfc(z).
//
// A tail is H times a unit of length. Each function takes z >= 0 and uses its closed form in erf
// and erfc (docs/maths.md), except in the ranges where that would cancel or underflow. Below kNear,
// which is 84% of the mass, it takes a polynomial instead.
#pragma once

#include "math/erf_series.h"

namespace bardist::BARDIST_TARGET::half_normal {

constexpr double kUnitPerMedian = 2.096716165015061;  // 1 / erfinv(1/2)
constexpr double kMean = 0.5641895835477563;          // 1 / sqrt(pi)
constexpr double kVariance = 0.5 - kMean * kMean;
constexpr double kPeak = 2 * kMean;  // the density at 0
constexpr double kLogPeak = 0.12078223763524522;
constexpr double kEntropy = 0.5 - kLogPeak;
constexpr double kRoot2 = 1.4142135623730951;
constexpr double kMeanDistance = kPeak * (kRoot2 - 1);            // E|H - H'| for independent draws
constexpr double kSurvivalSquareIntegral = kMean * (2 - kRoot2);  // of erfc^2, from 0 on

// From here on the closed forms cancel or underflow, and the continued fraction below converges.
constexpr double kFar = 4;

// E[H - z | H > z] for z >= kFar. It is r = (1/2) / (z + (2/2) / (z + (3/2) / (z + ...))) in
// Laplace's continued fraction erfc(z) = exp(-z^2) / (sqrt(pi) (z + r)), cut after 24 terms.
BARDIST_NOINLINE double far_mean_excess(double z) {
  double remainder = 0;
  BARDIST_NO_UNROLL
  for (int n = 24; n > 0; --n) remainder = 0.5 * n / (z + remainder);
  return remainder;
}

constexpr double kNear = 1;

// Something of the part beyond z, and of the part within it.
struct Parts {
  double beyond, within;
};

// For z < kNear, without a branch: erfc and erf, their integrals, and those of their squares. Each
// part beyond is a difference, which loses up to 3, 4 and 8 bits.
BARDIST_FN Parts near_fractions(double z) {
  const double within = erf_series::value(z);
  return {1 - within, within};
}

BARDIST_FN Parts near_integrals(double z) {
  const double within = erf_series::integral(z);
  return {(kMean - z) + within, within};
}

BARDIST_FN Parts near_square_integrals(double z) {
  const double within = erf_series::square_integral(z);
  return {(kSurvivalSquareIntegral - z) + (2 * erf_series::integral(z) - within), within};
}

BARDIST_NOINLINE double survival(double z) {
  return z < kNear ? near_fractions(z).beyond : erfc(z);
}
BARDIST_NOINLINE double cumulative(double z) {
  return z < kNear ? near_fractions(z).within : erf(z);
}

// log(erfc(z)). From kFar on it takes the log of the continued fraction, which cannot underflow.
BARDIST_NOINLINE double log_survival(double z) {
  return z < kFar ? log(survival(z)) : log(kMean / (z + far_mean_excess(z))) - z * z;
}

// The mass in [z, z + length], which is erfc(z) - erfc(z + length). For a short interval that would
// cancel, so it integrates the density's Taylor series about the middle, up to the sixth power.
BARDIST_NOINLINE double between(double z, double length) {
  const double middle = z + length / 2;
  if (!(length * (1 + middle) < 0.02)) return max(erfc(z) - erfc(z + length), 0.0);
  const double m = middle * middle, h = length * length / 4;
  const double second = (2 * m - 1) / 3, fourth = polynomial(m, 4, -12, 3) / 30;
  const double sixth = polynomial(m, 8, -60, 90, -15) / 630;
  return kPeak * exp(-m) * length * polynomial(h, sixth, fourth, second, 1);
}

// The integral of erfc from z to infinity: E[max(H - z, 0)].
BARDIST_NOINLINE double survival_integral(double z) {
  if (z < kNear) return near_integrals(z).beyond;
  return z < kFar ? kMean * exp(-z * z) - z * erfc(z) : erfc(z) * far_mean_excess(z);
}

// Its logarithm, which stays finite where it underflows.
BARDIST_NOINLINE double log_survival_integral(double z) {
  return z < kFar ? log(survival_integral(z)) : log_survival(z) + log(far_mean_excess(z));
}

// The integral of erf from 0 to z: E[max(z - H, 0)].
BARDIST_NOINLINE double cumulative_integral(double z) {
  return z < kNear ? near_integrals(z).within : z * erf(z) + kMean * expm1(-z * z);
}

// The integrals of erfc^2 from z to infinity and of erf^2 from 0 to z, by parts. The first cancels
// for large z, but the CRPS adds both, and the second then dominates.
BARDIST_NOINLINE double survival_square_integral(double z) {
  if (z < kNear) return near_square_integrals(z).beyond;
  const double s = erfc(z);
  return max(s * (kPeak * exp(-z * z) - z * s) - kMean * kRoot2 * erfc(kRoot2 * z), 0.0);
}

BARDIST_NOINLINE double cumulative_square_integral(double z) {
  if (z < kNear) return near_square_integrals(z).within;
  const double c = erf(z);
  return max(c * (kPeak * exp(-z * z) + z * c) - kMean * kRoot2 * erf(kRoot2 * z), 0.0);
}

// The z with erf(z) = `within` and erfc(z) = `beyond`. The caller gives both, as either may be too
// small to get from the other. This is Wichura's normal quantile (Algorithm AS 241, Applied
// Statistics 37, 1988), good to 1e-16: a rational function of `within` up to 0.85, and then one of
// r = sqrt(-log(beyond / 2)) on each side of r = 5.
BARDIST_FN double near_quantile(double within) {
  const double q = within / 2, r = 0.180625 - q * q;
  const double normal =
      q *
      polynomial(r, 2.5090809287301226727e+3, 3.3430575583588128105e+4, 6.7265770927008700853e+4,
                 4.5921953931549871457e+4, 1.3731693765509461125e+4, 1.9715909503065514427e+3,
                 1.3314166789178437745e+2, 3.3871328727963666080e+0) /
      polynomial(r, 5.2264952788528545610e+3, 2.8729085735721942674e+4, 3.9307895800092710610e+4,
                 2.1213794301586595867e+4, 5.3941960214247511077e+3, 6.8718700749205790830e+2,
                 4.2313330701600911252e+1, 1);
  return normal * (kRoot2 / 2);
}

BARDIST_NOINLINE double quantile(double within, double beyond) {
  if (within <= 0.85) return near_quantile(within);
  double normal;
  if (const double r = sqrt(-log(max(beyond / 2, DBL_MIN))); r <= 5) {
    normal =
        polynomial(r - 1.6, 7.74545014278341407640e-4, 2.27238449892691845833e-2,
                   2.41780725177450611770e-1, 1.27045825245236838258e+0, 3.64784832476320460504e+0,
                   5.76949722146069140550e+0, 4.63033784615654529590e+0,
                   1.42343711074968357734e+0) /
        polynomial(r - 1.6, 1.05075007164441684324e-9, 5.47593808499534494600e-4,
                   1.51986665636164571966e-2, 1.48103976427480074590e-1, 6.89767334985100004550e-1,
                   1.67638483018380384940e+0, 2.05319162663775882187e+0, 1);
  } else {
    normal =
        polynomial(r - 5, 2.01033439929228813265e-7, 2.71155556874348757815e-5,
                   1.24266094738807843860e-3, 2.65321895265761230930e-2, 2.96560571828504891230e-1,
                   1.78482653991729133580e+0, 5.46378491116411436990e+0,
                   6.65790464350110377720e+0) /
        polynomial(r - 5, 2.04426310338993978564e-15, 1.42151175831644588870e-7,
                   1.84631831751005468180e-5, 7.86869131145613259100e-4, 1.48753612908506148525e-2,
                   1.36929880922735805310e-1, 5.99832206555887937690e-1, 1);
  }
  return normal * (kRoot2 / 2);
}

// The depths (z, z') at which two tails with the masses `sparser` and `denser` are equally dense
// and leave the mass `beyond` outside, or NaN if there are none. The denser tail's peak density is
// exp(log_ratio) >= 1 times the sparser one's, so
//   z'^2 = z^2 + log_ratio   and   sparser * erfc(z) + denser * erfc(z') = beyond.
BARDIST_NOINLINE Pair<double> equally_dense(double sparser, double denser, double log_ratio,
                                            double beyond) {
  if (!(sparser + denser * erfc(sqrt(log_ratio)) > beyond)) return {kNaN, kNaN};
  // Newton's method on the log of the mass outside, from the z that solves z' = z. That is an upper
  // bound and the log is concave, so every step descends.
  const double fraction = beyond / (sparser + denser), denser_factor = denser * exp(-log_ratio);
  double z = quantile(1 - fraction, fraction), step = 1;
  BARDIST_NO_UNROLL
  for (int round = 0; round < 50 && step > 1e-9 && z > 0; ++round) {
    const double other = sqrt(z * z + log_ratio),
                 outside = sparser * erfc(z) + denser * erfc(other);
    const double density = kPeak * exp(-z * z) * (sparser + denser_factor * z / other);
    step = log(beyond / outside) * outside / density;
    z = max(z - step, 0.0);
  }
  return {z, sqrt(z * z + log_ratio)};
}

}  // namespace bardist::BARDIST_TARGET::half_normal
