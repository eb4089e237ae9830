// Multiplication by a factor that may lie beyond the range of T.
//
// A gradient is mass * c / total. Masses span the whole range of T, so the factor c / total can
// underflow or overflow where the product does not. It is therefore applied in two steps of about
// its square root each: the intermediate result lies between the mass and the product.
#pragma once

#include "math/exp_log.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct alignas(2 * sizeof(T)) Scale {
  T root, remainder;  // root * rest = c / total, and `root` is a power of two

  Scale() = default;

  // `root` suits a c of the given size: its exponent is the mean of those of size and inv_total.
  BARDIST_FN Scale(double c, double inv_total, double size) {
    using P = Precision<T>;
    const auto exponent = [](double x) { return int(bit_cast<uint64_t>(x) >> 52 & 0x7FF) - 1023; };
    const int power =
        clamp((exponent(size) + exponent(inv_total)) >> 1, 1 - P::kBias, P::kBias - 1);
    root = bit_cast<T>(typename P::Bits(power + P::kBias) << P::kMantissa);
    const double inv_root = bit_cast<double>(uint64_t(1023 - power) << 52);
    // Finite, so that a mass of zero gives zero.
    remainder = clamp(T(c * inv_root * inv_total), T(-P::kLargest), T(P::kLargest));
  }

  BARDIST_FN Scale(double c, double inv_total) : Scale(c, inv_total, c) {}

  BARDIST_FN T times(T mass) const { return mass * root * remainder; }
  BARDIST_FN T add_to(T sum, T mass) const { return multiply_add(mass * root, remainder, sum); }
};

// Up to N of them as arrays, so that loops over them vectorise.
template <class T, int N>
struct Scales {
  T root[N], remainder[N];

  BARDIST_FN Scale<T> operator[](int i) const {
    Scale<T> scale;
    scale.root = root[i], scale.remainder = remainder[i];
    return scale;
  }

  BARDIST_FN void set(int i, const Scale<T>& scale) {
    root[i] = scale.root, remainder[i] = scale.remainder;
  }
};

}  // namespace bardist::BARDIST_TARGET
