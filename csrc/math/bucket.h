// One component of the mixture, with unit mass: uniform, a point mass, or a half-normal tail.
#pragma once

#include "math/exp_log.h"
#include "math/half_normal.h"

namespace bardist::BARDIST_TARGET {

enum class Side { below, above };

BARDIST_FN Side opposite(Side side) { return side == Side::below ? Side::above : Side::below; }
BARDIST_FN double sign(Side side) { return side == Side::below ? -1 : 1; }

// The part of a bucket on one side of a point y. Let G(t) be the bucket's mass on that side of t.
// Then `fraction` is G(y), and `integral` and `square_integral` integrate G and G^2 over that side.
struct Part {
  // A tail's part reaches from y outward, or from its inner border to y.
  enum class Shape { uniform, tail_beyond, tail_within };

  Shape shape;
  double unit;      // the width, or the half-normal's scale
  double distance;  // of the point, from the bucket's end on this side or a tail's inner border
  double atom_fraction;  // 1 if a point mass would belong to this side, else 0
  bool is_near;          // see `Bucket`
  double depth;          // of the point, if this is a tail

  BARDIST_FN double z() const { return max(distance, 0.0) / unit; }

  // The part's width as a `Segment`: from the last whole bucket on this side to the point.
  BARDIST_FN double gap() const { return shape == Shape::tail_beyond ? 0 : distance; }

  BARDIST_FN double fraction() const {
    if (!is_near && shape == Shape::tail_beyond) return half_normal::survival(z());
    if (!is_near && shape == Shape::tail_within) return half_normal::cumulative(z());
    return or_near(blend(unit > 0, min(z(), 1.0), atom_fraction), 1,
                   half_normal::near_fractions(tail_z()));
  }

  BARDIST_FN double integral() const {
    if (!is_near && shape == Shape::tail_beyond) return unit * half_normal::survival_integral(z());
    if (!is_near && shape == Shape::tail_within)
      return unit * half_normal::cumulative_integral(z());
    const double inside = distance > 0 ? distance * z() / 2 : 0;
    return or_near(distance >= unit ? distance - unit / 2 : inside, unit,
                   half_normal::near_integrals(tail_z()));
  }

  BARDIST_FN double square_integral() const {
    if (!is_near && shape == Shape::tail_beyond)
      return unit * half_normal::survival_square_integral(z());
    if (!is_near && shape == Shape::tail_within)
      return unit * half_normal::cumulative_square_integral(z());
    const double inside = distance > 0 ? distance * z() * z() * (1. / 3) : 0;
    return or_near(distance >= unit ? distance - unit * (2. / 3) : inside, unit,
                   half_normal::near_square_integrals(tail_z()));
  }

  BARDIST_FN double log_fraction() const {
    return shape == Shape::tail_beyond ? half_normal::log_survival(z()) : log(fraction());
  }

  BARDIST_FN double log_integral() const {
    if (shape == Shape::tail_beyond) return log(unit) + half_normal::log_survival_integral(z());
    return log(integral());
  }

 private:
  // A tail's `z`. Written so, it is the same for both sides, and they share their polynomials.
  BARDIST_FN double tail_z() const { return max(depth, 0.0) / unit; }

  BARDIST_FN double or_near(double from_uniform, double factor, half_normal::Parts parts) const {
    if (!is_near) return from_uniform;
    const double of_tail = factor * blend(shape == Shape::tail_beyond, parts.beyond, parts.within);
    return blend(shape == Shape::uniform, from_uniform, of_tail);
  }
};

struct Bucket {
  double low, high;
  bool is_tail;  // never a bucket without width
  Side outward;  // of a tail
  // A promise that a tail is queried only at depths below `half_normal::kNear`. It changes no
  // result, but leaves no call in a loop that is to vectorise.
  bool is_near = false;

  BARDIST_FN double width() const { return high - low; }
  BARDIST_FN double unit() const { return width() * (is_tail ? half_normal::kUnitPerMedian : 1); }
  BARDIST_FN double border(Side side) const { return side == Side::below ? low : high; }
  BARDIST_FN double depth(double y) const { return outward == Side::below ? high - y : y - low; }

  // The mean is anchor() + offset(), kept apart so that callers can subtract an origin exactly.
  BARDIST_FN double anchor() const { return is_tail ? border(opposite(outward)) : low; }
  BARDIST_FN double offset() const {
    return unit() * (is_tail ? sign(outward) * half_normal::kMean : 0.5);
  }
  BARDIST_FN double mean_from(double origin) const { return (anchor() - origin) + offset(); }

  BARDIST_FN double variance_in(double inv_length) const {
    const double scale = unit() * inv_length;
    return scale * scale * (is_tail ? half_normal::kVariance : 1. / 12);
  }
  BARDIST_FN double mean_distance_of_two_draws() const {
    return unit() * (is_tail ? half_normal::kMeanDistance : 1. / 3);
  }
  BARDIST_FN double entropy_over_log_unit() const { return is_tail ? half_normal::kEntropy : 0; }
  BARDIST_FN double mode() const { return is_tail ? anchor() : anchor() + offset(); }
  BARDIST_FN double peak_density() const { return (is_tail ? half_normal::kPeak : 1) / unit(); }

  BARDIST_FN bool has_density_at(double y) const {
    return is_tail ? fabs(y) < kInf : (y >= low) & (y <= high) & (high > low);
  }

  BARDIST_FN double log_density(double y) const {
    const double z = depth(y) / unit();
    const double of_unit = is_tail ? half_normal::kLogPeak - z * z : 0;
    return is_tail || has_density_at(y) ? of_unit - log_over_power_of_two(unit(), 0.0) : -kInf;
  }

  BARDIST_FN double log_density_slope(double y) const {
    return is_tail ? -2 * sign(outward) * (depth(y) / unit()) / unit() : 0;
  }

  // A point mass at y counts as below y.
  BARDIST_FN Part part(Side side, double y) const {
    const auto of_tail = Part::Shape(1 + (int(side) ^ int(outward)));
    const double local = int(side), atom_fraction = y >= low ? 1 - local : local;
    const double distance = side == Side::below ? y - low : high - y;
    return {is_tail ? of_tail : Part::Shape::uniform,
            unit(),
            is_tail ? depth(y) : distance,
            atom_fraction,
            is_near,
            depth(y)};
  }

  // The point that has `fraction` of the bucket on the given side.
  BARDIST_FN double quantile(Side side, double fraction) const {
    if (is_tail) {
      const double within = side == outward ? 1 - fraction : fraction;
      const double z =
          is_near ? half_normal::near_quantile(within)
                  : half_normal::quantile(within, side == outward ? fraction : 1 - fraction);
      return anchor() + sign(outward) * unit() * z;
    }
    const double from_below = min(low + width() * fraction, high);
    const double from_above = max(high - width() * fraction, low);
    return side == Side::below ? from_below : from_above;
  }
};

}  // namespace bardist::BARDIST_TARGET
