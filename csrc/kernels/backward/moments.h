// The gradient of a row's moments.
//
// With d the distance of a bucket's mean from the row's, and v the bucket's own variance, the mean
// has the gradient p * d, and the variance p * (d^2 + v - variance).
#pragma once

#include "kernels/backward/store.h"
#include "kernels/forward/moments.h"

namespace bardist::BARDIST_TARGET::moments {

// The gradients of the mean and of the variance in length units, over the temperature.
template <class T>
BARDIST_FN Pair<double> get_weights(const Row<T>& row, double variance, double unit) {
  const Quantity quantity = row.call.quantity;
  const double first = get_tempered_weight(row, 0) * unit;
  if (quantity == Quantity::mean) return {first, 0};
  if (quantity == Quantity::variance) return {0, first * unit};
  if (quantity == Quantity::moments) return {first, get_tempered_weight(row, 1) * unit * unit};
  // A variance of 0 stays 0 whatever the logits, so its root gets the gradient 0, not infinity.
  return {0, variance > 0 ? first / (2 * sqrt(variance)) : 0};
}

template <class T>
struct UniformGradient {
  Scale<T> scale;
  T linear, square, mean, variance;

  static BARDIST_FN UniformGradient of(Summary summary, Pair<double> weights, double inv_total) {
    const double size = max(fabs(weights.first) + fabs(weights.second), DBL_MIN);
    return {{size, inv_total},
            T(weights.first / size),
            T(weights.second / size),
            T(summary.mean),
            T(summary.variance)};
  }

  // Of a bucket with the borders a and b, measured from the centre.
  BARDIST_FN T at(bool is_mean_only, T mass, T a, T b) const {
    const T d = multiply_add(a + b, T(0.5), -mean), width = b - a;
    if (is_mean_only) return scale.times(mass * (linear * d));
    const T excess = multiply_add(d, d, width * width * T(1. / 12) - variance);
    return scale.times(mass * multiply_add(linear, d, square * excess));
  }
};

// Calls `callback(is_mean_only)` with a constant, so that the mean's loop skips the variance.
template <class Callback>
BARDIST_FN void dispatch_mean_only(const Call& call, Callback callback) {
  call.quantity == Quantity::mean ? callback(std::true_type()) : callback(std::false_type());
}

// Overwrites what the loop over uniform buckets stored for the tails.
template <AnyTeam Team, class T>
BARDIST_CPU_NOINLINE void store_tail_gradients(const Team& team, const Row<T>& row, Centre centre,
                                               Summary summary, Pair<double> weights) {
  each_tail(row.grid(), centre, [&](int k, const Tail& tail) {
    const double d = tail.inner + tail.beyond - summary.mean, p = row.probability(k);
    const double c =
        weights.first * d + weights.second * (d * d + tail.variance - summary.variance);
    get_gradient(team, row)[k] = T(p == 0 ? 0 : p * c);
  });
}

}  // namespace bardist::BARDIST_TARGET::moments

namespace bardist::BARDIST_TARGET {

template <class T>
struct MomentsBackward : MomentsBase<T> {
  using MomentsBase<T>::MomentsBase;
  static constexpr bool kClearsInvalidRows = true;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    differentiate(team, row, this->find_median(team, row));
  }

  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void differentiate(const Team& team, const Row<T>& row, int median) const {
    const auto sums = this->sum_about(team, row, median);
    const moments::Summary summary = moments::summarize(row, sums.centre, sums.uniform);
    const Pair<double> weights =
        moments::get_weights(row, summary.variance, row.grid().length_unit());
    const auto uniform = moments::UniformGradient<T>::of(summary, weights, row.inv_total);
    this->offsets.about(team, row.grid(), median, [&](Centre, auto offset) {
      moments::dispatch_mean_only(row.call, [&](auto is_mean_only) {
        store_gradient(team, row, [=, mass = row.masses.nodes](int k) {
          return uniform.at(decltype(is_mean_only)::value, mass[k], offset(k), offset(k + 1));
        });
      });
    });
    team.once([&] { moments::store_tail_gradients(team, row, sums.centre, summary, weights); });
  }
};

}  // namespace bardist::BARDIST_TARGET
