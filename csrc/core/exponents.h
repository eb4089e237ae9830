// From logits to masses: the temperature, the log-weights and the exponential.
#pragma once

#include "core/team.h"
#include "math/exp_log.h"

namespace bardist::BARDIST_TARGET {

// A row before exponentiation: log2(mass[k] / kMaxMass) = (x[k] - maximum) * rate. The subtraction
// comes first, so that a tiny temperature does not overflow.
template <class T, class Array = const T*>
struct Exponents {
  Array x;
  T maximum, rate, floor;  // masses are zero where x - maximum <= floor

  BARDIST_FN T log2_mass(int k) const { return (x[k] - maximum) * rate; }
  BARDIST_FN T log_probability(int k, T log_normaliser) const {
    return log2_mass(k) * T(kLn2) - log_normaliser;
  }
  BARDIST_FN T mass(int k) const { return mass_from_shifted_logit(x[k] - maximum, rate, floor); }
};

// A bucket that its weight masks does not count for the maximum logit, which would cost the others
// precision.
template <class T>
BARDIST_FN T mask_logit(T logit, T log_weight) {
  return log_weight > T(-kInf) ? logit : T(-kInf);
}

// log2(e) * ((logit - max_logit) / temperature + log_weight).
template <class T>
BARDIST_FN T weighted_exponent(T logit, T max_logit, T bits_per_logit, T log_weight) {
  const T tempered = min((logit - max_logit) * bits_per_logit, T(0));
  // The last term is NaN for a logit of +inf, which makes the row invalid even if it is masked.
  return tempered + log_weight * T(kLog2E) + 0 * max(logit, T(0));
}

// A collective that replaces a row's logits by those.
template <AnyTeam Team, class T>
BARDIST_FN void add_log_weights(const Team& team, int buckets, T* row, const T* log_weight,
                                T bits_per_logit, T& max_logit, T& max_exponent) {
  max_logit = team.reduce_max(buckets, [=](int k) { return mask_logit(row[k], log_weight[k]); });
  max_exponent = team.generate_max(buckets, row, [=, maximum = max_logit](int k) {
    return weighted_exponent(row[k], maximum, bits_per_logit, log_weight[k]);
  });
}

}  // namespace bardist::BARDIST_TARGET
