// The order in which a row's mass enters its smallest regions.
//
// Point masses come first, the heaviest first, and then buckets by falling density. The leftmost of
// equals comes first. A tail enters gradually, as far as it is denser than the last bucket. A
// bucket's rank is what it is ordered by: its density, or among point masses its mass.
#pragma once

#include "core/row.h"

namespace bardist::BARDIST_TARGET {

// The next float after a rank, which is not negative.
template <class T>
BARDIST_FN T next_above(T rank) {
  const T next = bit_cast<T>(bit_cast<typename Precision<T>::Bits>(rank) + 1);
  return rank > 0 ? next : T(Precision<T>::kSmallest);  // a CPU may read subnormals as 0
}

// The buckets ranked above a threshold, and those at the threshold up to the `last`.
template <class T>
struct Cutoff {
  T threshold;
  int last;

  BARDIST_FN bool contains(T rank, int k) const {
    return (rank > threshold) | ((rank == threshold) & (k <= last));
  }
};

// A row's mass in two parts. Each is summed by itself, so that the smaller is accurate.
struct Split {
  double inside, outside;
};

struct RankedTail {
  double mass = 0, log_peak = -kInf;

  // Up to which depth, in the half-normal's unit, the density is above a threshold.
  BARDIST_FN double depth_at(double log_threshold) const {
    return sqrt(max(0.0, log_peak - log_threshold));
  }
};

template <class T>
struct Ranking {
  Grid grid;
  const T *mass, *peak;  // as `fill_peak_densities` leaves them
  T* rank;
  RankedTail lower, upper;

  BARDIST_FN RankedTail tail(Side side) const { return side == Side::below ? lower : upper; }

  // Ranks the point masses at each position by their sum, and all else as 0. Returns the highest
  // rank.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE T rank_point_masses(const Team& team) {
    const int buckets = grid.buckets;
    const T *const mass = this->mass, *const peak = this->peak;
    T* const rank = this->rank;
    lower = upper = {};
    team.each(buckets, [=](int k) {
      const T local = mass[k];
      rank[k] = peak[k] == 0 ? local : 0;
    });
    const auto shares_position = [=](int k) { return (peak[k] == 0) & (peak[k + 1] == 0); };
    if (team.reduce_max(buckets - 1, [=](int k) { return T(shares_position(k)); }) > 0) {
      team.each(buckets - 1, [=](int first) {
        if (!shares_position(first) || (first > 0 && peak[first - 1] == 0)) return;
        double sum = 0;
        int end = first;
        for (; end < buckets && peak[end] == 0; ++end) sum += mass[end];
        for (int k = first; k < end; ++k) rank[k] = T(sum);
      });
    }
    return team.reduce_max(buckets, [=](int k) { return rank[k]; });
  }

  // Ranks buckets by density, and point masses as infinite. Returns the highest finite rank.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE T rank_densities(const Team& team) {
    const T *const mass = this->mass, *const peak = this->peak;
    T* const rank = this->rank;
    const T maximum = team.reduce_max(grid.buckets, [=](int k) {
      const T density = mass[k] * peak[k];
      rank[k] = ((peak[k] == 0) & (mass[k] > 0)) ? T(kInf) : density;
      return density;
    });
    lower = make_tail(Side::below), upper = make_tail(Side::above);
    // Tails are summed apart, and NaN keeps them out of both parts of a split.
    team.once([&] {
      if (lower.mass > 0) rank[0] = T(kNaN);
      if (upper.mass > 0) rank[grid.buckets - 1] = T(kNaN);
    });
    return maximum;
  }

  // The highest rank below a threshold, or 0.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE T highest_below(const Team& team, T threshold) const {
    return team.reduce_max(grid.buckets,
                           [=, rank = rank](int k) { return rank[k] < threshold ? rank[k] : 0; });
  }

  // The lowest rank from a threshold on, or infinity.
  template <AnyTeam Team>
  BARDIST_FN T lowest_from(const Team& team, T threshold) const {
    return -team.reduce_max(grid.buckets, [=, rank = rank](int k) {
      const T negative = -rank[k];
      return negative <= -threshold ? negative : T(-kInf);
    });
  }

  // The point masses inside, and all else outside. It needs no ranks.
  template <AnyTeam Team>
  BARDIST_FN Split split_point_masses(const Team& team) const {
    const T *const mass = this->mass, *const peak = this->peak;
    const Pair<double> sums =
        team.template sum_pairs<T>(grid.buckets, [=](int k, Pair<T> partial_sums) {
          const T local = mass[k];
          return partial_sums + Pair<T>{peak[k] == 0 ? local : 0, peak[k] == 0 ? 0 : local};
        });
    return {sums.first, sums.second};
  }

  // Without the tails.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE Split split_buckets(const Team& team, Cutoff<T> cutoff) const {
    const T *const mass = this->mass, *const rank = this->rank;
    const T threshold = cutoff.threshold, above = next_above(threshold);
    const Pair<double> sums = team.template sum_pairs<T>(
        grid.buckets, [=, last = cutoff.last](int k, Pair<T> partial_sums) {
          const T local = mass[k], lower_bound = k <= last ? threshold : above;
          return partial_sums +
                 Pair<T>{rank[k] >= lower_bound ? local : 0, rank[k] < lower_bound ? local : 0};
        });
    return {sums.first, sums.second};
  }

  // The same, but faster, for a cutoff that holds all ties.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE Split split_buckets(const Team& team, T threshold) const {
    const T *const mass = this->mass, *const rank = this->rank;
    const Pair<double> sums =
        team.template sum_pairs<T>(grid.buckets, [=](int k, Pair<T> partial_sums) {
          const T local = mass[k];
          return partial_sums +
                 Pair<T>{rank[k] >= threshold ? local : 0, rank[k] < threshold ? local : 0};
        });
    return {sums.first, sums.second};
  }

  BARDIST_FN Split add_tails(Split split, double log_threshold) const {
    return add_tail(add_tail(split, lower, log_threshold), upper, log_threshold);
  }

  BARDIST_FN Pair<double> depths_at(double log_threshold) const {
    return {lower.depth_at(log_threshold), upper.depth_at(log_threshold)};
  }

  // Of bucket k's density at a point, once densities are ranked.
  BARDIST_FN double log_rank_at(int k, double y) const {
    const Bucket bucket = grid.bucket(k);
    if (!bucket.is_tail) return bucket.log_density(y) > -kInf ? log(double(rank[k])) : -kInf;
    const double z = bucket.depth(y) / bucket.unit();
    return tail(bucket.outward).log_peak - z * z;
  }

  // The side from which a cutoff's last bucket fills: the left, unless only the right one adjoins
  // what came before.
  BARDIST_FN Side filled_from(Cutoff<T> cutoff) const {
    return adjoins(cutoff, Side::above) && !adjoins(cutoff, Side::below) ? Side::above
                                                                         : Side::below;
  }

 private:
  BARDIST_FN RankedTail make_tail(Side side) const {
    // A tail that continues its neighbour's density must not come first by a rounding error.
    constexpr double kTailPenalty = std::is_same_v<T, float> ? 4e-6 : 1e-13;
    const int k = grid.outermost(side);
    if (!grid.bucket(k).is_tail || !(mass[k] > 0)) return {};
    return {mass[k], log(double(mass[k]) * peak[k]) - kTailPenalty};
  }

  static BARDIST_NOINLINE Split add_tail(Split split, RankedTail tail, double log_threshold) {
    const double z = tail.depth_at(log_threshold);
    if (z == 0) return {split.inside, split.outside + tail.mass};
    return {split.inside + tail.mass * half_normal::cumulative(z),
            split.outside + tail.mass * half_normal::survival(z)};
  }

  BARDIST_FN bool adjoins(Cutoff<T> cutoff, Side side) const {
    const int step = int(sign(side));
    for (int k = cutoff.last + step; k >= 0 && k < grid.buckets; k += step) {
      if (is_nan(rank[k])) return tail(side).depth_at(log(double(cutoff.threshold))) > 0;
      if (cutoff.contains(rank[k], k)) return true;
      if (peak[k] > 0) break;
    }
    return false;
  }
};

}  // namespace bardist::BARDIST_TARGET
