// Adds up p * c for the terms that are not plain: the mean, and logarithms whose sums underflow.
//
// The scheme is that of chunks.h. Here p comes from the logits rather than the masses, and each
// line carries a logarithmic scale, since c = 1 / sum is beyond any float.
#pragma once

#include "kernels/backward/chunks.h"
#include "math/line.h"
#include "queries/derivative.h"

namespace bardist::BARDIST_TARGET {

// line * exp(log_scale).
struct ScaledLine {
  Line line;
  double log_scale = -kInf;

  BARDIST_FN ScaledLine operator+(const ScaledLine& other) const {
    const bool is_low = log_scale < other.log_scale;
    const ScaledLine high = is_low ? other : *this, low = is_low ? *this : other;
    if (low.log_scale == -kInf) return high;
    return {high.line + low.line * exp(low.log_scale - high.log_scale), high.log_scale};
  }
};

// Adds p * c to `out` over a range, where c is a line in the bucket's mean minus `origin`.
template <AnyTeam Team, class T, class Sum>
BARDIST_CPU_NOINLINE void add_from_logits(const Team& team, const Row<T>& row, Range range,
                                          ScaledLine c, double origin, Sum* out) {
  const double offset = c.log_scale - row.log_normaliser();
  team.each_batch(range.first, range.last, [&](int64_t start, int count) {
    const int first = int(start);
    double root[Team::kBatch];  // of p * exp(log_scale), which itself may overflow
    log_masses(row, count, [=](int i) { return first + i; }, root);
    for (int i = 0; i < count; ++i) root[i] = saturating_exp((root[i] + offset) / 2);
    row.grid().template each_bucket_in_batch<Team::kBatch>(
        first, count, [&](int k, const Bucket& bucket) {
          out[k] += Sum(root[k - first] * c.line.at(bucket.mean_from(origin)) * root[k - first]);
        });
  });
}

// Its methods are collectives.
template <class T, Shape kShape>
struct UnderflowGradient {
  static constexpr bool kRamps = kShape == Shape::ramp;

  Chunks chunks;
  Side side;
  Scratch<Term> terms;
  Scratch<ScaledLine> slots;

  UnderflowGradient(int buckets, int round, Side side, Layout& layout)
      : chunks(buckets),
        side(side),
        terms(layout.scratch<Term>(round)),
        slots(layout.scratch<ScaledLine>(chunks.count)) {}

  template <AnyTeam Team>
  BARDIST_FN void clear(const Team& team) const {
    team.each(chunks.count, [slot = team[slots]](int chunk) { slot[chunk] = {}; });
  }

  template <AnyTeam Team, class Sum>
  BARDIST_FN void add(const Team& team, const Row<T>& row, int count, Sum* out) const {
    BARDIST_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const Term& term = team[terms][i];
      if (term.kind != Term::Kind::plain) add_term(team, row, term, out);
    }
  }

  template <AnyTeam Team, class Sum>
  BARDIST_FN void add_term(const Team& team, const Row<T>& row, const Term& term, Sum* out) const {
    const bool is_mean = kRamps && term.kind == Term::Kind::mean;
    const int chunk = Chunks::of(term.bucket);
    const Range range = is_mean               ? Range{0, chunks.buckets}
                        : side == Side::below ? Range{chunks[chunk].first, term.bucket}
                                              : Range{term.bucket + 1, chunks[chunk].last};
    const Line line =
        kRamps ? Line{0, term.factor * (is_mean ? 1 : sign(side))} : Line{term.factor, 0};
    const double y = kRamps ? term.y : 0;
    add_from_logits(team, row, range, {line, -term.log_sum}, y, out);
    if (is_mean) return;
    team.once([&] {
      out[term.bucket] += Sum(term.local);
      const Line from_origin{line.at(Chunks::origin(row.grid()) - y), line.slope};
      team[slots][chunk] = team[slots][chunk] + ScaledLine{from_origin, -term.log_sum};
    });
  }

  template <AnyTeam Team>
  BARDIST_FN void finish(const Team& team, const Row<T>& row, T* gradient) const {
    const auto log_scale = [slot = team[slots]](int chunk) { return slot[chunk].log_scale; };
    if (team.reduce_max(chunks.count, log_scale) == -kInf) return;  // as in most rows
    ScaledLine carried;
    BARDIST_NO_UNROLL
    for (int rank = 0; rank < chunks.count; ++rank) {
      const int chunk = chunks.toward(side, rank);
      if (carried.log_scale > -kInf) {
        add_from_logits(team, row, chunks[chunk], carried, Chunks::origin(row.grid()), gradient);
      }
      carried = carried + team[slots][chunk];
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
