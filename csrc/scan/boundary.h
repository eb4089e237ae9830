// Where the smallest region of a given mass ends.
//
// It searches for the rank of the region's last bucket, with one pass over the row for each trial.
#pragma once

#include "scan/ranking.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct Boundary {
  Cutoff<T> cutoff;
  double low, high;     // of the part that the region holds of the cutoff's last bucket
  Pair<double> depths;  // in the lower and the upper tail
};

// A threshold that holds enough mass and a higher one that does not. The log odds of the mass
// outside are nearly linear in the log threshold, so it interpolates those, by the Illinois rule.
template <class T>
struct Bracket {
  T low, high;
  double at_low = -kInf, at_high = kInf;  // the log odds, less the target's
  int consecutive_moves = 0;              // of moves of one end: positive for the low one

  BARDIST_FN void move(bool has_coverage, T threshold, double log_odds) {
    consecutive_moves =
        has_coverage ? max(consecutive_moves, 0) + 1 : min(consecutive_moves, 0) - 1;
    if (has_coverage) low = threshold, at_low = log_odds;
    if (!has_coverage) high = threshold, at_high = log_odds;
    if (consecutive_moves > 1) at_high /= 2;
    if (consecutive_moves < -1) at_low /= 2;
  }

  BARDIST_FN T interpolated() const {
    const double stride = consecutive_moves * consecutive_moves;
    if (at_high == kInf) return T(low * exp(-at_low * stride));
    if (at_low == -kInf) return T(high * exp(-at_high * stride));
    return T(low * exp(log(double(high) / low) * at_low / (at_low - at_high)));
  }

  // The midpoint of the ends' bit patterns, which halves the number of floats between them.
  BARDIST_FN T halfway() const {
    using Bits = typename Precision<T>::Bits;
    return bit_cast<T>((bit_cast<Bits>(low) + bit_cast<Bits>(high)) / 2);
  }

  BARDIST_FN bool surrounds(T threshold) const { return low < threshold && threshold < high; }
};

template <class T>
struct BoundarySearch {
  Ranking<T>& ranking;
  double outside, coverage, total;

  template <AnyTeam Team>
  BARDIST_FN Boundary<T> find(const Team& team, bool has_point_masses) const {
    const bool among_point_masses =
        has_point_masses && has_coverage(ranking.split_point_masses(team));
    const T maximum =
        among_point_masses ? ranking.rank_point_masses(team) : ranking.rank_densities(team);
    const T threshold = outside > 0 ? last_rank(team, maximum) : 0;
    const double log_threshold = log(double(threshold));

    const Split buckets_above = ranking.split_buckets(team, next_above(threshold));
    Split before = ranking.add_tails(buckets_above, log_threshold);
    if (threshold == 0 || has_coverage(before)) {
      return {{threshold, -1}, 0, 0, depths_in_tails(buckets_above, log_threshold)};
    }
    const Cutoff<T> cutoff{threshold, last_among_ties(team, threshold, log_threshold, before)};
    const Bucket last = ranking.grid.bucket(cutoff.last);
    Boundary<T> boundary{cutoff, last.low, last.high, ranking.depths_at(log_threshold)};
    // The smaller fraction of the bucket is the more accurate, so measure from the nearer end.
    const double mass = ranking.mass[cutoff.last];
    const bool is_mostly_inside = deficit(before) > mass / 2;
    double part = deficit(before);
    if (is_mostly_inside) {
      part = -deficit(ranking.add_tails(ranking.split_buckets(team, cutoff), log_threshold));
      if (part <= get_tolerance()) return boundary;
    }
    const Side side = ranking.filled_from(cutoff);
    const double end = last.quantile(is_mostly_inside ? opposite(side) : side, part / mass);
    if (side == Side::below) boundary.high = end;
    if (side == Side::above) boundary.low = end;
    return boundary;
  }

 private:
  // The mass that a split lacks inside, or minus the mass that it has to spare.
  BARDIST_FN double deficit(Split split) const {
    return coverage * split.outside - outside * split.inside;
  }

  // A shortage up to this is rounding error, and does not add a piece to the region.
  BARDIST_FN double get_tolerance() const {
    return (std::is_same_v<T, float> ? 1e-6 : 1e-14) * outside * coverage * total;
  }

  BARDIST_FN bool has_coverage(Split split) const { return deficit(split) <= get_tolerance(); }

  // The highest rank that holds enough with all its ties, or 0 if none does. The mass is a step
  // function of the threshold, so once a trial passes no rank, the next one goes to the nearest
  // step.
  template <AnyTeam Team>
  BARDIST_FN T last_rank(const Team& team, T maximum) const {
    constexpr int kFewBuckets = 16;
    if (ranking.grid.buckets <= kFewBuckets) return last_rank_from_top(team, maximum);
    constexpr int kMaxInterpolations =
        16;  // trials, after which every second one halves the bracket
    enum class Strategy { between, past_lowest_rank, at_highest_rank };
    Strategy strategy = Strategy::between;
    Bracket<T> bracket{0, next_above(maximum)};
    double outside_low = -1, outside_high = -1;  // the buckets' mass, at the bracket's ends
    BARDIST_NO_UNROLL
    for (int trial = 0, slow_trials = 0;; ++trial) {
      T threshold = trial == 0 ? T(maximum * outside) : bracket.interpolated();
      if (strategy == Strategy::past_lowest_rank) {
        threshold = next_above(ranking.lowest_from(team, bracket.low));
        if (!bracket.surrounds(threshold)) strategy = Strategy::at_highest_rank;
      } else if (strategy == Strategy::between) {
        const bool is_slow = trial > kMaxInterpolations && ++slow_trials % 2 == 1;
        if (is_slow || !bracket.surrounds(threshold)) threshold = bracket.halfway();
        if (!bracket.surrounds(threshold)) strategy = Strategy::at_highest_rank;
      }
      if (strategy == Strategy::at_highest_rank) {
        threshold = ranking.highest_below(team, bracket.high);
        if (threshold <= bracket.low) return threshold;
      }

      const Split buckets = ranking.split_buckets(team, threshold);
      const Split split = ranking.add_tails(buckets, log(double(threshold)));
      const bool is_sufficient = has_coverage(split);
      if (is_sufficient && strategy == Strategy::at_highest_rank) return threshold;
      bracket.move(is_sufficient, threshold,
                   log(coverage * split.outside / (outside * split.inside + get_tolerance())));

      if (strategy == Strategy::between &&
          buckets.outside == (is_sufficient ? outside_low : outside_high)) {
        strategy = is_sufficient ? Strategy::past_lowest_rank : Strategy::at_highest_rank;
      } else {
        strategy = strategy == Strategy::past_lowest_rank && !is_sufficient
                       ? Strategy::at_highest_rank
                       : Strategy::between;
      }
      if (is_sufficient) outside_low = buckets.outside;
      if (!is_sufficient) outside_high = buckets.outside;
    }
  }

  // The same by trying each rank in turn, which is faster if there are few.
  template <AnyTeam Team>
  BARDIST_FN T last_rank_from_top(const Team& team, T maximum) const {
    BARDIST_NO_UNROLL
    for (T threshold = next_above(maximum);;) {
      threshold = ranking.highest_below(team, threshold);
      if (threshold <= 0) return threshold;
      const Split buckets = ranking.split_buckets(team, threshold);
      if (has_coverage(ranking.add_tails(buckets, log(double(threshold))))) return threshold;
    }
  }

  // The first bucket at a threshold that completes the region. `before` gains the ties to its left.
  template <AnyTeam Team>
  BARDIST_FN int last_among_ties(const Team& team, T threshold, double log_threshold,
                                 Split& before) const {
    const T* const rank = ranking.rank;
    int lower_index = -1, upper_index = ranking.grid.buckets - 1;
    BARDIST_NO_UNROLL
    while (upper_index - lower_index > 1) {
      // The number of ties in between and the sum of their positions. Split them at their mean.
      const auto [count, sum] = team.template sum_pairs<T>(
          upper_index - lower_index, [=, first = lower_index + 1](int i, Pair<T> partial_sums) {
            const T position = T(i);
            return partial_sums + Pair<T>{rank[first + i] == threshold ? T(1) : 0,
                                          rank[first + i] == threshold ? position : 0};
          });
      const int mean = lower_index + 1 + int(sum / max(count, 1.0));
      if (count <= 1) return mean;
      const int middle = min(mean, upper_index - 1);
      const Split split = ranking.add_tails(
          ranking.split_buckets(team, Cutoff<T>{threshold, middle}), log_threshold);
      if (has_coverage(split)) {
        upper_index = middle;
      } else {
        lower_index = middle, before = split;
      }
    }
    return upper_index;
  }

  // The depths at which the tails, equally dense there, supply what the buckets lack.
  BARDIST_FN Pair<double> depths_in_tails(Split buckets, double log_threshold) const {
    const Pair<double> deepest = ranking.depths_at(log_threshold);
    const bool lower_is_denser = ranking.lower.log_peak > ranking.upper.log_peak;
    const RankedTail denser = lower_is_denser ? ranking.lower : ranking.upper;
    const RankedTail sparser = lower_is_denser ? ranking.upper : ranking.lower;
    const double tails = sparser.mass + denser.mass;
    const double within = deficit({buckets.inside, buckets.outside + tails});
    const double beyond = -deficit({buckets.inside + tails, buckets.outside});
    if (tails == 0 || !(beyond > 0)) return deepest;
    Pair<double> z = half_normal::equally_dense(sparser.mass, denser.mass,
                                                denser.log_peak - sparser.log_peak, beyond);
    if (is_nan(z.first)) {
      z = {0, half_normal::quantile(within / denser.mass, (beyond - sparser.mass) / denser.mass)};
    }
    return {min(deepest.first, lower_is_denser ? z.second : z.first),
            min(deepest.second, lower_is_denser ? z.first : z.second)};
  }
};

}  // namespace bardist::BARDIST_TARGET
