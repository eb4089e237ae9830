// The shortest interval with a given coverage: its two ends, for each coverage.
//
// As an interval of fixed coverage slides along, its length is linear until an end meets a border,
// and convex while an end is in a tail. So the shortest one ends at a border, or has the same
// density at an end in a tail as at its other end. The kernel starts from the central interval and
// tries each such candidate. It skips a chunk of buckets if a lower bound on the lengths from that
// chunk exceeds the shortest so far.
#pragma once

#include "core/kernel.h"
#include "scan/cumulative.h"
#include "scan/levels.h"

namespace bardist::BARDIST_TARGET {

struct Interval {
  double low, high;

  static BARDIST_FN Interval whole_line() { return {-kInf, kInf}; }

  BARDIST_FN double length() const { return high - low; }
  BARDIST_FN double end(Side side) const { return side == Side::below ? low : high; }
  BARDIST_FN void shorten_to(const Interval& other) {
    if (other.length() <= length()) *this = other;
  }
};

// The candidate intervals for one coverage on one row. Each is given by its end on one side, its
// start; the other end is the quantile that completes the coverage.
template <class T>
struct Candidates {
  Row<T> row;
  double coverage;

  // Calls `callback(i, interval)` for the interval that starts at y[i], which has the probability
  // outside[i] beyond it.
  template <int N, class Callback>
  BARDIST_FN void from(Side side, const double (&y)[N], const double (&outside)[N], int count,
                       Callback callback) const {
    double level[N];
    Side level_side[N];
    for (int i = 0; i < count; ++i) {
      const bool near = outside[i] + coverage <= 0.5;
      level[i] = near ? outside[i] + coverage : (1 - coverage) - outside[i];
      level_side[i] = near ? side : opposite(side);
    }
    locate_levels(row, level, level_side, count, get_level_tolerance(row.call))
        .template each<false>([&](int i, const Location& other) {
          // If outside + coverage > 1, the other end is NaN, and the interval is never the
          // shortest.
          callback(i, side == Side::below ? Interval{y[i], max(other.y, y[i])}
                                          : Interval{min(other.y, y[i]), y[i]});
        });
  }

  // A rank is a bucket's number, counted from the side.
  BARDIST_FN int bucket_at(Side side, int rank) const {
    return rank_from(side, rank, row.call.buckets);
  }

  // A bucket's border on that side; for the outermost, the end of the domain.
  BARDIST_FN double outer_border(Side side, int rank) const {
    const Grid grid = row.grid();
    return rank == 0 ? grid.end(side) : grid.border(bucket_at(side, rank) + int(side));
  }

  // The rank of the bucket at which the mass counted from the side reaches a level.
  BARDIST_NOINLINE int find_rank(Side side, double level) const {
    return bucket_at(side, locate_level(row, min(level, 1.0), side).bucket);
  }

  // The intervals that start at the outer borders of `count` buckets, `step` ranks apart.
  template <int N>
  BARDIST_NOINLINE void from_borders(Side side, int first, int step, int count,
                                     Interval (&out)[N]) const {
    count = clamp(count, 1, N);  // changes nothing, but tells the compiler the range
    int k[N];
    double y[N], outside[N];
    for (int i = 0; i < count; ++i) {
      k[i] = bucket_at(side, first + i * step), y[i] = outer_border(side, first + i * step);
    }
    Pairs<T, N> edges;
    dispatch_mass_scan(row, side,
                       [&](const auto& scan) { descend(row.masses.shape, scan, k, edges, count); });
    for (int i = 0; i < count; ++i) outside[i] = probability_between(edges.get(i), 0, row.total);
    from(side, y, outside, count, [&](int i, const Interval& interval) { out[i] = interval; });
  }

  // The shortest of those, for consecutive ranks.
  template <int N>
  BARDIST_FN Interval best_from_borders(Side side, Range ranks) const {
    if constexpr (N > 1) {
      if (ranks.last - ranks.first <= 2) return best_from_borders<1>(side, ranks);
    }
    Interval best = Interval::whole_line(), batch[N];
    BARDIST_NO_UNROLL
    for (int first = ranks.first; first < ranks.last; first += N) {
      const int count = min(N, ranks.last - first);
      from_borders(side, first, 1, count, batch);
      for (int i = 0; i < count; ++i) best.shorten_to(batch[i]);
    }
    return best;
  }

  // The interval that starts where the tail is as dense as bucket k: at the depth z with
  // exp(z^2) = the tail's peak density over the bucket's. Without such a depth, the whole line.
  BARDIST_NOINLINE Interval from_tail(Side side, int k) const {
    const int outermost = row.grid().outermost(side);
    const Bucket tail = row.grid().bucket(outermost), other = row.grid().bucket(k);
    const double ratio = row.mass(outermost) * tail.peak_density() * other.width() / row.mass(k);
    Interval shortest_so_far = Interval::whole_line();
    if (other.is_tail || !(ratio > 1 && ratio < kInf)) return shortest_so_far;
    const double z = sqrt(log(ratio));
    from<1>(side, {tail.anchor() + sign(side) * tail.unit() * z},
            {row.probability(outermost) * half_normal::survival(z)}, 1,
            [&](int, const Interval& interval) { shortest_so_far = interval; });
    return shortest_so_far;
  }

  // The ranks where an interval that starts in the tail can end; none if all exceed `longest`.
  BARDIST_FN Range ends_from_tail(Side side, double longest) const {
    const Grid grid = row.grid();
    const int outermost = grid.outermost(side);
    const Bucket tail = grid.bucket(outermost);
    const bool has_uniform_buckets = grid.buckets > grid.lower_tail + grid.upper_tail;
    if (!tail.is_tail || !has_uniform_buckets) return {0, 0};
    const Location nearest = locate_level(row, coverage, side);
    if (!(tail.depth(nearest.y) > -longest)) return {0, 0};
    return {bucket_at(side, nearest.bucket),
            find_rank(side, coverage + row.probability(outermost)) + 1};
  }

  // The interval with an end in each tail, where they are equally dense; else the whole line.
  BARDIST_NOINLINE Interval from_both_tails() const {
    const int last = row.call.buckets - 1;
    const Bucket lower = row.grid().bucket(0), upper = row.grid().bucket(last);
    const double p_lower = row.probability(0), p_upper = row.probability(last);
    if (!lower.is_tail || !upper.is_tail || !(p_lower + p_upper > 1 - coverage))
      return Interval::whole_line();
    const double log_ratio = log(p_upper * lower.unit() / (p_lower * upper.unit()));
    const bool lower_is_sparser = log_ratio > 0;
    const Pair<double> z = half_normal::equally_dense(lower_is_sparser ? p_lower : p_upper,
                                                      lower_is_sparser ? p_upper : p_lower,
                                                      fabs(log_ratio), 1 - coverage);
    return {lower.anchor() - lower.unit() * (lower_is_sparser ? z.first : z.second),
            upper.anchor() + upper.unit() * (lower_is_sparser ? z.second : z.first)};
  }
};

template <class T>
struct ShortestInterval : Kernel<T> {
  static constexpr bool kIsTuned = false;

  int chunk;                      // in buckets
  Scratch<Interval> from_chunks;  // the interval from each chunk's outer border

  ShortestInterval(const Call& call, Layout& layout)
      : Kernel<T>(call, layout),
        chunk(call.buckets < 256     ? max(4, kLanes)
              : call.buckets < 16384 ? 16
                                     : 64),
        from_chunks(layout.scratch<Interval>(ceil_div(call.buckets, chunk))) {}

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const Call& call = row.call;
    for (int64_t column = 0; column < call.columns; column += 2) {
      const double coverage = load(call.argument, row.index, column / 2);
      const bool valid = row.valid() && coverage >= 0 && coverage <= 1;
      const Interval shortest = valid ? find(team, row, coverage) : Interval{kNaN, kNaN};
      team.once([&] {
        store(call.result, row.index, column, shortest.low);
        store(call.result, row.index, column + 1, shortest.high);
      });
    }
  }

 private:
  template <AnyTeam Team>
  BARDIST_FN Interval find(const Team& team, const Row<T>& row, double coverage) const {
    constexpr int N = Team::kBatch;
    const double outside = 1 - coverage;
    const double tolerance = get_level_tolerance(row.call) * (1 - outside / 2);
    const double low = locate_level(row, outside / 2, Side::below, tolerance).y;
    Interval shortest_so_far{low,
                             max(locate_level(row, outside / 2, Side::above, tolerance).y, low)};
    if (coverage == 1) return shortest_so_far;

    const Candidates<T> candidates{row, coverage};
    // A collective that replaces `shortest_so_far` by the shortest `candidate(i)`, if that is
    // shorter.
    const auto improve = [&](int count, auto candidate) {
      const int best = team.best(count, [&](int i) {
        const Interval current = candidate(i);
        const bool is_shorter = current.length() < shortest_so_far.length();
        if (Team::kIsSerial && is_shorter)
          shortest_so_far = current;  // a single thread need not compute it again
        return is_shorter ? -current.length() : -kInf;
      });
      if (!Team::kIsSerial && best >= 0) shortest_so_far = candidate(best);
      team.barrier();
    };
    Interval* const from_chunk = team[from_chunks];
    const auto search_chunks = [&](Side side, int ranks, int chunks) {
      team.each_batch(0, chunks, [&](int64_t first, int count) {
        Interval batch[N];
        candidates.from_borders(side, int(first) * chunk, chunk, count, batch);
        for (int i = 0; i < count; ++i) from_chunk[first + i] = batch[i];
      });
      improve(chunks, [&](int i) { return from_chunk[i]; });

      improve(chunks, [&](int i) {
        // A serial team takes the first border again, to fill its vectors.
        const Range remainder{i * chunk + !Team::kIsSerial, min((i + 1) * chunk, ranks)};
        // A lower bound on the lengths from the chunk's other borders: none starts further in than
        // the last of them, and none ends before the interval from the chunk's first border does.
        const double lower_bound = sign(side) * (candidates.outer_border(side, remainder.last - 1) -
                                                 from_chunk[i].end(opposite(side)));
        return lower_bound <= shortest_so_far.length()
                   ? candidates.template best_from_borders<N>(side, remainder)
                   : Interval::whole_line();
      });
    };
    BARDIST_NO_UNROLL
    for (int from_above = 0; from_above < 2; ++from_above) {
      const Side side = Side(from_above);
      // A start further in leaves more than 1 - coverage outside. The margin is for rounding.
      const int ranks = candidates.find_rank(side, outside * 1.0001) + 1;
      const int chunks = ceil_div(ranks, chunk);
      if (chunks == 1) {
        const Range finite{candidates.outer_border(side, 0) == sign(side) * kInf, ranks};
        improve(1, [&](int) { return candidates.template best_from_borders<N>(side, finite); });
      } else {
        search_chunks(side, ranks, chunks);
      }

      const Range ends = candidates.ends_from_tail(side, shortest_so_far.length());
      improve(ends.last - ends.first, [&](int i) {
        return candidates.from_tail(side, candidates.bucket_at(side, ends.first + i));
      });
    }
    shortest_so_far.shorten_to(candidates.from_both_tails());
    return shortest_so_far;
  }
};

}  // namespace bardist::BARDIST_TARGET
