// The smallest region that leaves a given mass outside, and the reverse: a point's score, which is
// the most that a region with that point can leave outside.
#pragma once

#include "core/kernel.h"
#include "grid/peaks.h"
#include "grid/points.h"
#include "scan/boundary.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct RankingKernel : Kernel<T, ScratchContents::masses> {
  static constexpr bool kIsTuned = false;

  Table<T> peaks;
  Table<bool> has_point_masses;
  Scratch<T> ranks;

  RankingKernel(const Call& call, Layout& layout)
      : Kernel<T, ScratchContents::masses>(call, layout),
        peaks(layout.table<T>(call.buckets)),
        has_point_masses(layout.table<bool>(1)),
        ranks(layout.scratch<T>(call.buckets)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    const Grid grid(this->reader.call, row);
    fill_peak_densities(team, grid, team[peaks]);
    dispatch_wide_type(grid.borders, [&](const auto* border) {
      const auto is_empty = [=](int k) { return T(!(border[k + 1] > border[k])); };
      const bool any = team.reduce_max(grid.buckets, is_empty) > 0;
      team.once([&] { *team[has_point_masses] = any; });
    });
  }

  template <AnyTeam Team>
  BARDIST_FN Ranking<T> make_ranking(const Team& team, const Row<T>& row) const {
    return {row.grid(), row.masses.nodes, team[peaks], team[ranks], {}, {}};
  }
};

// A row's results are the region's size, its number of pieces, and both ends of as many pieces as
// fit, padded with NaN.
template <class T>
struct Region : RankingKernel<T> {
  static constexpr int kWordBits = 32, kHeader = 2;

  // One bit for each bucket: whether the region has some of it, and whether a piece ends in it.
  struct Word {
    uint32_t inside, gaps;
  };
  Scratch<Word> words;

  Region(const Call& call, Layout& layout)
      : RankingKernel<T>(call, layout),
        words(layout.scratch<Word>(ceil_div(call.buckets, kWordBits))) {}

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const double outside = load(row.call.argument, row.index, 0);
    const bool valid = row.valid() && outside >= 0 && outside <= 1;
    team.each(int(row.call.columns), [&](int column) {
      store(row.call.result, row.index, column, column < kHeader && valid ? 0 : kNaN);
    });
    if (!valid || outside == 1) return;
    Ranking<T> ranking = this->make_ranking(team, row);
    const Boundary<T> boundary = BoundarySearch<T>{ranking, outside, 1 - outside, row.total}.find(
        team, *team[this->has_point_masses]);
    mark(team, ranking, boundary.cutoff);
    team.once([&] { store_pieces(row, boundary, team[words]); });
  }

 private:
  template <AnyTeam Team>
  BARDIST_FN void mark(const Team& team, const Ranking<T>& ranking, Cutoff<T> cutoff) const {
    const T *const rank = ranking.rank, *const peak = ranking.peak;
    const int buckets = ranking.grid.buckets;
    team.each(ceil_div(buckets, kWordBits), [=, word = team[words]](int index) {
      const int first = index * kWordBits, count = min(int(kWordBits), buckets - first);
      uint32_t inside = 0, wide = 0;
      for (int i = 0; i < count; ++i) {
        inside |= uint32_t(cutoff.contains(rank[first + i], first + i)) << i;
        wide |= uint32_t(peak[first + i] > 0) << i;
      }
      word[index] = {inside, wide & ~inside};
    });
  }

  static BARDIST_FN void store_pieces(const Row<T>& row, const Boundary<T>& boundary, Word* word) {
    const Grid grid = row.grid();
    const int last = boundary.cutoff.last;
    const auto include = [=](int k, bool to_its_end) {
      const uint32_t bit = uint32_t{1} << k % kWordBits;
      Word& at = word[k / kWordBits];
      at = {at.inside | bit, to_its_end ? at.gaps & ~bit : at.gaps | bit};
    };
    if (last >= 0) include(last, boundary.high == grid.border(last + 1));
    const auto outer_end = [&](Side side, double depth) {
      const Bucket outer = grid.bucket(grid.outermost(side));
      if (depth > 0) include(grid.outermost(side), true);
      return depth > 0 ? outer.anchor() + sign(side) * outer.unit() * depth : outer.border(side);
    };
    const double lowest = outer_end(Side::below, boundary.depths.first);
    const double highest = outer_end(Side::above, boundary.depths.second);

    double size = 0, low = 0;
    int column = kHeader;
    const auto end_piece = [&](double high) {
      if (column + 1 < row.call.columns) {
        store(row.call.result, row.index, column, low);
        store(row.call.result, row.index, column + 1, high);
      }
      size += high - low, column += 2;
    };
    bool is_open = false;
    BARDIST_NO_UNROLL
    for (int first = 0; first < grid.buckets; first += kWordBits) {
      const auto [inside, gaps] = word[first / kWordBits];
      // A piece runs from an included bucket to the next gap, as a carry runs through an addition,
      // so one addition marks the buckets that an open piece enters.
      const uint32_t passes = ~gaps, opens = inside & passes;
      const uint32_t entered = (passes + opens + is_open) ^ passes ^ opens;
      uint32_t starts = inside & ~entered, ends = gaps & (entered | inside);
      BARDIST_NO_UNROLL
      while (is_open ? ends : starts) {
        if (is_open) {
          const int k = first + take_lowest_bit(ends);
          end_piece(k == last ? boundary.high : grid.border(k));
        } else {
          const int k = first + take_lowest_bit(starts);
          low = k == last ? boundary.low : k == 0 ? lowest : grid.border(k);
        }
        is_open = !is_open;
      }
    }
    if (is_open) end_piece(highest);
    store(row.call.result, row.index, 0, size);
    store(row.call.result, row.index, 1, (column - kHeader) / 2);
  }

  // Clears the lowest set bit and returns its index, which is its exponent as a float.
  static BARDIST_FN int take_lowest_bit(uint32_t& bits) {
    const uint32_t lowest = bits & (0 - bits);
    bits ^= lowest;
    return int(bit_cast<uint32_t>(float(lowest)) >> Precision<float>::kMantissa) -
           Precision<float>::kBias;
  }
};

// The mass that comes no earlier in the ranking than a point, its own included.
template <class T>
struct RegionScore : RankingKernel<T> {
  using RankingKernel<T>::RankingKernel;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns columns) const {
    BARDIST_NO_UNROLL
    for (int64_t column = columns.first; column < columns.last; ++column) {
      const double y = locate_point(row.call, row.index, column).y[0];
      const double score = row.valid() && !is_nan(y) ? score_at(team, row, y) : kNaN;
      team.once([&] { store(row.call.result, row.index, column, score); });
    }
  }

 private:
  template <AnyTeam Team>
  BARDIST_FN double score_at(const Team& team, const Row<T>& row, double y) const {
    Ranking<T> ranking = this->make_ranking(team, row);
    const Grid grid = ranking.grid;
    const int right = grid.find(y);
    const auto get_outside_fraction = [](Split split) {
      return split.outside / (split.inside + split.outside);
    };

    const Range atoms = grid.atoms_at(right, y);
    if (team.sum(atoms.last - atoms.first, [&](int i) { return row.mass(atoms.first + i); }) > 0) {
      ranking.rank_point_masses(team);
      return get_outside_fraction(
          ranking.split_buckets(team, Cutoff<T>{ranking.rank[atoms.first], atoms.first - 1}));
    }

    // A border belongs to whichever of its buckets comes first.
    ranking.rank_densities(team);
    const int left = grid.left_of_border(right, y);
    const double at_left = ranking.log_rank_at(left, y), at_right = ranking.log_rank_at(right, y);
    const int k = at_right > at_left ? right : left;
    const double log_threshold = max(at_left, at_right);
    if (log_threshold == -kInf) return 0;

    const Bucket bucket = grid.bucket(k);
    const Cutoff<T> cutoff{bucket.is_tail ? T(exp(log_threshold)) : ranking.rank[k],
                           bucket.is_tail ? grid.buckets : k};
    Split split = ranking.add_tails(ranking.split_buckets(team, cutoff), log_threshold);
    if (!bucket.is_tail) {
      const double remainder =
          row.mass(k) * bucket.part(opposite(ranking.filled_from(cutoff)), y).fraction();
      split = {max(split.inside - remainder, 0.0), split.outside + remainder};
    }
    return get_outside_fraction(split);
  }
};

}  // namespace bardist::BARDIST_TARGET
