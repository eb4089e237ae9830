// How the buckets of a row overlap those of other borders, its targets. No mass enters here.
#pragma once

#include "grid/grid.h"
#include "math/exp_log.h"

namespace bardist::BARDIST_TARGET::overlaps {

constexpr int kWindow = 4;  // the buckets that most targets overlap at most

// A target takes a fraction of buckets `first` and `last`, and all of those between them. Fractions
// are scaled by kMaxMass, since those of a tail get very small.
template <class T>
struct Overlap {
  static constexpr T kFullFraction = T(Precision<T>::kMaxMass);

  int first, last;
  T first_fraction, last_fraction;

  BARDIST_FN bool is_wider() const { return last >= first + kWindow; }
  BARDIST_FN T fraction(int k) const {
    return k > last ? 0 : k == first ? first_fraction : k == last ? last_fraction : kFullFraction;
  }
};

// The overlaps as arrays. A target ends in the bucket where the next one starts.
template <class T>
struct Overlaps {
  int* first;
  T *first_fraction, *last_fraction;

  BARDIST_FN Overlap<T> operator[](int t) const {
    return {first[t], max(first[t + 1], first[t]), first_fraction[t], last_fraction[t]};
  }
};

BARDIST_FN bool follows_point_mass(const Grid& grid, int index) {
  return index > 0 && grid.border(index - 1) == grid.border(index);
}

// The outer buckets take all that lies beyond them.
BARDIST_FN double edge(const Grid& grid, int index) {
  return index == 0 ? -kInf : index == grid.buckets ? kInf : grid.border(index);
}

BARDIST_FN double uniform_fraction(double low, double high, double from, double to) {
  return max(min(to, high) - max(from, low), 0.0) / (high - low);
}

// The fraction of a bucket that goes to target t. That is its part in [low, high), except that a
// point mass goes to the first target without width at its position, if there is one.
BARDIST_CPU_NOINLINE double fraction(const Bucket& bucket, const Grid& target, int t) {
  const double low = edge(target, t), high = edge(target, t + 1);
  if (bucket.is_tail) {
    const auto z = [&](double y) { return bucket.part(bucket.outward, y).z(); };
    const double near = min(z(low), z(high)), far = max(z(low), z(high));
    return half_normal::between(near, near > 0 ? (high - low) / bucket.unit() : far);
  }
  if (bucket.width() == 0) {
    const auto is_before = [&](int index, double y) {
      return follows_point_mass(target, index) ? bucket.low <= y : bucket.low < y;
    };
    return !is_before(t, low) && is_before(t + 1, high);
  }
  return uniform_fraction(bucket.low, bucket.high, low, high);
}

// For up to N targets. A CPU first takes all as inner ones on uniform buckets, which vectorises.
template <int N, class T>
BARDIST_FN void fill_fractions(const Grid& source, const Grid& target, const Overlaps<T>& overlap,
                               int start, int count) {
  constexpr T kFullFraction = Overlap<T>::kFullFraction;
  const auto fill = [&](int i) {
    const int t = start + i, first = overlap.first[t], last = overlap.first[t + 1];
    const auto scaled = [&](int k) {
      return T(fraction(source.bucket(k), target, t) * kFullFraction);
    };
    overlap.first_fraction[t] = scaled(first);
    overlap.last_fraction[t] = last > first ? scaled(last) : 0;
  };
  if constexpr (N == 1) {
    fill(0);
  } else {
    const int* const k = overlap.first + start;
    double edges[N + 1], low[N + 1], high[N + 1];
    dispatch_wide_type(target.borders, [&](const auto* border) {
      for (int i = 0; i <= count; ++i) edges[i] = border[start + i];
    });
    dispatch_wide_type(source.borders, [&](const auto* border) {
      for (int i = 0; i <= count; ++i) low[i] = border[k[i]], high[i] = border[k[i] + 1];
    });
    T *const of_first = overlap.first_fraction + start, *const of_last =
                                                            overlap.last_fraction + start;
    BARDIST_INDEPENDENT
    for (int i = 0; i < count; ++i) {
      const auto scaled = [&](int j) {
        return T(uniform_fraction(low[j], high[j], edges[i], edges[i + 1]) * kFullFraction);
      };
      of_first[i] = scaled(i), of_last[i] = zero_unless(k[i + 1] > k[i], scaled(i + 1));
    }
    const auto is_edge_case = [&](int j) {
      const bool is_outer = (start + j == 0) | (start + j == target.buckets);
      return is_outer | source.may_be_tail(k[j]) | !(high[j] > low[j]);
    };
    each_where(count, [&](int i) { return is_edge_case(i) | is_edge_case(i + 1); }, fill);
  }
}

// Calls `callback(i, k, y)` with the bucket k of each of the ascending points y = `point(i)`.
template <AnyTeam Team, class Point, class Callback>
BARDIST_FN void find_each(const Team& team, const Grid& grid, int points, Point point,
                          Callback callback) {
  team.each_batch(0, points, [&](int64_t first, int count) {
    double y[Team::kBatch];
    int k[Team::kBatch];
    for (int i = 0; i < count; ++i) y[i] = point(int(first) + i);
    // A batch lies between the buckets of its ends, which shortens the searches.
    const int low = Team::kBatch > 1 ? grid.find(y[0]) : 0;
    const int high = Team::kBatch > 1 ? grid.find(y[count - 1]) : grid.buckets - 1;
    grid.part({low, max(high, low) + 1}).find(y, k, count);
    for (int i = 0; i < count; ++i) callback(int(first) + i, low + k[i], y[i]);
  });
}

}  // namespace bardist::BARDIST_TARGET::overlaps
