// Sums over ranges of buckets whose masses underflow, as log-sum-exps of the logits themselves.
//
// Each sum is scaled by its own largest mass instead of the row's, so it keeps its precision
// however small it is. The log forms come here where a probability is below `Precision::kTrusted`.
#pragma once

#include "core/row.h"

namespace bardist::BARDIST_TARGET {

// The number sum * exp(maximum), where `maximum` is the largest `Row::log_mass` among its terms.
struct LogSumExp {
  double maximum = -kInf, sum = 0;

  BARDIST_FN LogSumExp times(double factor) const {
    return sum > 0 && factor > 0 ? LogSumExp{maximum, sum * factor} : LogSumExp{};
  }

  BARDIST_FN LogSumExp operator+(const LogSumExp& other) const {
    constexpr double kNegligible = -700;
    const LogSumExp high = maximum < other.maximum ? other : *this,
                    low = maximum < other.maximum ? *this : other;
    const double drop = low.maximum - high.maximum;
    return drop > kNegligible ? LogSumExp{high.maximum, high.sum + low.sum * exp(drop)} : high;
  }

  template <class T>
  BARDIST_FN double log_probability(const Row<T>& row) const {
    return maximum + log(sum) - row.log_normaliser();
  }
};

// Reduces N numbers, a power of two, by halves, which vectorises. It overwrites them.
template <int N, class Combine>
BARDIST_FN double reduce_pairwise(double* values, Combine combine) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    for (int i = 0; i < N / 2; ++i) values[i] = combine(values[i], values[i + N / 2]);
    return reduce_pairwise<N / 2>(values, combine);
  }
}

// The sum of the masses in a range, taken N at a time. With `direction` -1 or 1, it is the sum of
// mass[k] * max(direction * (the mean of bucket k - y), 0).
template <int N, class T>
BARDIST_NOINLINE LogSumExp log_sum_exp(const Row<T> row, Range range, double direction = 0,
                                       double y = 0) {
  LogSumExp total;
  BARDIST_NO_UNROLL
  for (int first = range.first; first < range.last; first += N) {
    const int count = min(N, range.last - first);
    double x[N], factor[N], work[N];
    for (int i = 0; i < N; ++i) x[i] = -kInf, factor[i] = 1;
    log_masses(row, count, [=](int i) { return first + i; }, x);
    if (direction != 0) {
      row.grid().template each_bucket_in_batch<N>(first, count, [&](int k, const Bucket& bucket) {
        factor[k - first] = direction * bucket.mean_from(y);
      });
    }
    for (int i = 0; i < N; ++i) work[i] = x[i] = factor[i] > 0 ? x[i] : -kInf;
    const double maximum = reduce_pairwise<N>(work, [](double a, double b) { return max(a, b); });
    if (maximum == -kInf) continue;
    for (int i = 0; i < N; ++i) {
      const T exponent = T(max((x[i] - maximum) * kLog2E, double(lowest_exponent<T>())));
      work[i] = mass_from_exponent(exponent, T(1)) * (1 / Precision<T>::kMaxMass) * factor[i];
    }
    total = total +
            LogSumExp{maximum, reduce_pairwise<N>(work, [](double a, double b) { return a + b; })};
  }
  return total;
}

// `Row::log_mass` of a range.
template <AnyTeam Team, class T>
BARDIST_CPU_NOINLINE double log_mass(const Team&, const Row<T>& row, Range range) {
  if (range.last - range.first == 1) return row.log_mass(range.first);
  const LogSumExp all = log_sum_exp<Team::kBatch>(row, range);
  return all.maximum + log(all.sum);
}

template <AnyTeam Team, class T>
BARDIST_FN double log_probability(const Team& team, const Row<T>& row, Range range) {
  return log_mass(team, row, range) - row.log_normaliser();
}

// The log of the probability on one side of a point y, or of the excess on that side, which is
// E[max(y - Y, 0)] below and E[max(Y - y, 0)] above. Either has three parts: the whole chunks from
// that end of the row, the rest of y's chunk, and y's own bucket. With many points, the prefix sums
// over the chunks are stored once for the row; with few, each point repeats them.
template <class T>
struct LogPrefixes {
  static constexpr int kChunk = 64;

  // Of consecutive chunks: the sum of the masses, and of each mass times the distance of its
  // bucket's mean from the border where the next chunk starts.
  struct Sums {
    LogSumExp mass, distance;
  };

  Side side;
  bool has_distances;
  int chunks;
  bool is_shared;
  Scratch<Sums> before_chunk;

  LogPrefixes(Side side, bool has_distances, const RowLayout& shape, int64_t points, Layout& layout)
      : side(side),
        has_distances(has_distances),
        chunks(ceil_div(shape.count[0], kChunk)),
        is_shared(points > shape.few_queries() && chunks > 1),
        before_chunk(layout.scratch<Sums>(is_shared ? chunks : 0)) {}

  // A collective that stores the prefix sums, if the row needs them.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void build(const Team& team, const Row<T>& row) const {
    if (!is_built(row)) return;
    Sums* const sums = team[before_chunk];
    // An exclusive prefix sum: chunk n's own sums go to entry n + 1, and are then accumulated.
    team.each(chunks - 1, [&](int n) { sums[n + 1] = sum_chunk<Team::kBatch>(row, n); });
    team.once([&] {
      sums[0] = {};
      BARDIST_NO_UNROLL
      for (int n = 0; n + 1 < chunks; ++n) sums[n + 1] = combine(row, n, sums[n], sums[n + 1]);
    });
  }

  // The log of the probability on this side of a point y in bucket k.
  template <AnyTeam Team>
  BARDIST_FN double log_probability(const Team& team, const Row<T>& row, int k, double y) const {
    return sum_beside<Team::kBatch>(row, team[before_chunk], k, y, false);
  }

  // The log of the excess on this side of it.
  template <AnyTeam Team>
  BARDIST_FN double log_excess(const Team& team, const Row<T>& row, int k, double y) const {
    return sum_beside<Team::kBatch>(row, team[before_chunk], k, y, true);
  }

 private:
  template <int N>
  BARDIST_NOINLINE double sum_beside(const Row<T> row, const Sums* prefixes, int k, double y,
                                     bool is_excess) const {
    const int chunk = get_chunk(k);
    const bool has_prefixes = is_built(row);
    Sums before = has_prefixes ? prefixes[chunk] : Sums();
    BARDIST_NO_UNROLL
    for (int n = 0; n < chunk && !has_prefixes; ++n)
      before = combine(row, n, before, sum_chunk<N>(row, n));
    const LogSumExp all =
        (is_excess ? distance_from(y, row, get_chunk_buckets(row, chunk), before) : before.mass) +
        log_sum_exp<N>(row, get_partial_chunk(row, k), is_excess ? sign(side) : 0, y);
    const Part part = row.grid().bucket(k).part(side, y);
    return log_add_exp(
        all.log_probability(row),
        row.log_probability(k) + (is_excess ? part.log_integral() : part.log_fraction()));
  }

  // If the outermost bucket's probability is well above underflow, so is that on this side of any
  // point further in. Prefix sums are then rarely needed, and `sum_beside` computes them on demand.
  BARDIST_FN bool is_built(const Row<T>& row) const {
    return is_shared &&
           row.probability(row.grid().outermost(side)) < 0x1p20 * Precision<T>::kTrusted;
  }

  // Chunks are numbered from this side's end of the row.
  BARDIST_FN int get_chunk(int k) const {
    return side == Side::below ? k / kChunk : chunks - 1 - k / kChunk;
  }

  // The buckets of k's chunk that lie on this side of k.
  BARDIST_FN Range get_partial_chunk(const Row<T>& row, int k) const {
    const Range chunk = get_chunk_buckets(row, get_chunk(k));
    return side == Side::below ? Range{chunk.first, k} : Range{k + 1, chunk.last};
  }

  BARDIST_FN Range get_chunk_buckets(const Row<T>& row, int n) const {
    const int first = (side == Side::below ? n : chunks - 1 - n) * kChunk;
    return {first, min(first + kChunk, row.call.buckets)};
  }

  static BARDIST_FN double border(const Row<T>& row, Range chunk, Side side) {
    return row.grid().border(side == Side::below ? chunk.first : chunk.last);
  }

  template <int N>
  BARDIST_FN Sums sum_chunk(const Row<T>& row, int n) const {
    const Range chunk = get_chunk_buckets(row, n);
    const LogSumExp mass = log_sum_exp<N>(row, chunk);
    if (!has_distances || mass.sum == 0) return {mass, {}};
    return {mass, log_sum_exp<N>(row, chunk, sign(side), border(row, chunk, opposite(side)))};
  }

  // The earlier chunks' sum of mass * distance, measured from a point y in this chunk.
  BARDIST_FN LogSumExp distance_from(double y, const Row<T>& row, Range chunk,
                                     const Sums& before) const {
    return before.distance + before.mass.times(sign(side) * (border(row, chunk, side) - y));
  }

  // The sums of the chunks [0, n], from those of [0, n) and of chunk n.
  BARDIST_NOINLINE Sums combine(const Row<T> row, int n, const Sums before,
                                const Sums local) const {
    if (!has_distances) return {before.mass + local.mass, {}};
    const Range chunk = get_chunk_buckets(row, n);
    return {before.mass + local.mass,
            distance_from(border(row, chunk, opposite(side)), row, chunk, before) + local.distance};
  }
};

}  // namespace bardist::BARDIST_TARGET
