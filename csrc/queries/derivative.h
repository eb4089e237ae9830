// How a query's value changes with its argument and with the probabilities p.
//
// To first order, every value moves like sum(p * c) for some c with an entry for each bucket, and
// its gradient in the logits is then p * (c - sum(p * c)). docs/maths.md derives each query's c.
#pragma once

#include "grid/locations.h"

namespace bardist::BARDIST_TARGET {

// The shape of a query's c. It is `local` in the query's bucket, zero on one side of that bucket,
// and on the other side:
enum class Shape {
  spike,  // zero too, and `local` already includes the factor p
  step,   // `factor`
  ramp,   // `factor` times the distance of the bucket's mean from y
};

// One query's c.
struct Term {
  enum class Kind {
    plain,
    // The value is the logarithm of a sum that underflows. c is still to be divided by
    // exp(log_sum), and `local` already includes that and the factor p.
    underflowed,
    // The value is the log of the point masses at y: c is factor / exp(log_sum) at each of them.
    point_masses,
    // The value is the mean, which is y: c is factor * (the bucket's mean - y) everywhere.
    mean,
  };

  double factor = 0, local = 0;
  double sum = 0;  // of p * c, for steps and spikes; for the CRPS, its weight
  double y = 0, log_sum = 0;
  int bucket = 0;
  Side side = Side::below;  // where c is not zero
  Kind kind = Kind::plain;

  // A multiple of the probability on one side of a point, which has `fraction` of its bucket there.
  static BARDIST_FN Term step(const Location& at, Side side, double fraction, double probability,
                              double factor) {
    return {factor, factor * fraction, factor * probability, 0, 0, at.bucket, side, Kind::plain};
  }

  // A multiple of the expected distance by which a draw lies on one side of a point.
  static BARDIST_FN Term ramp(const Grid& grid, const Location& at, Side side, double factor) {
    // From far outside the grid, the ramp is a large constant plus the ramp from the grid's end.
    // The constant has no gradient, and would only cancel.
    double y = at.y;
    if (!at.is_regular) {
      const double end = grid.border(side == Side::above ? 0 : grid.buckets);
      if (sign(side) * (end - y) > grid.span()) y = end;
    }
    const double local = at.within.part(side, at.y).integral() - fabs(y - at.y);
    return {factor, factor * local, 0, y, 0, at.bucket, side, Kind::plain};
  }

  // The logarithm of either, of which the point's own bucket holds exp(log_local).
  static BARDIST_FN Term underflowed(const Location& at, Side side, double log_sum,
                                     double log_local) {
    return {1, exp(log_local - log_sum), 1, at.y, log_sum, at.bucket, side, Kind::underflowed};
  }

  // The log of one bucket's probability.
  static BARDIST_FN Term spike(int bucket) { return {0, 1, 1, 0, 0, bucket}; }

  // Multiplies c by a weight. It stays finite, so that a masked bucket gets zero.
  BARDIST_FN void weigh(double weight) {
    const auto times = [=](double c) { return clamp(weight * c, -DBL_MAX, DBL_MAX); };
    factor = times(factor), local = times(local), sum *= weight;
  }
};

// Up to N terms as arrays, so that loops over them vectorise.
template <int N>
struct Terms {
  double factor[N], local[N], sum[N], y[N], log_sum[N];
  int bucket[N];
  Side side[N];
  Term::Kind kind[N];

  BARDIST_FN Term operator[](int i) const {
    return {factor[i], local[i], sum[i], y[i], log_sum[i], bucket[i], side[i], kind[i]};
  }

  BARDIST_FN void set(int i, const Term& term) {
    factor[i] = term.factor, local[i] = term.local, sum[i] = term.sum, y[i] = term.y;
    log_sum[i] = term.log_sum, bucket[i] = term.bucket, side[i] = term.side, kind[i] = term.kind;
  }
};

struct Derivative {
  double grad_argument = 0;
  Term term;
};

}  // namespace bardist::BARDIST_TARGET
