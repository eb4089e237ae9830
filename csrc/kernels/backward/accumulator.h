// Adds up the p * c of a row's terms, and stores the row's gradient.
//
// The terms come a round at a time, and one warp adds them in order (chunks.h). The shape of c
// chooses the `Gradient` that does it. Nothing here depends on the query.
#pragma once

#include "kernels/backward/ramp.h"
#include "kernels/backward/spike.h"
#include "kernels/backward/step.h"
#include "kernels/backward/underflow.h"

namespace bardist::BARDIST_TARGET {

// A row takes `begin`, then `record` and `end_round` for each round, and `finish`. All but `record`
// are collectives. `has_underflow` repeats the constructor's argument, so that a query that never
// underflows compiles none of that code for a GPU.
template <class T, Shape kShape>
struct TermAccumulator {
  static constexpr int kRound = 128;
  using Gradient = std::conditional_t<
      kShape == Shape::spike, SpikeGradient<T>,
      std::conditional_t<kShape == Shape::step, StepGradient<T>, RampGradient<T>>>;

  int buckets;  // 0 if it is unused
  bool has_several_rounds;
  Gradient plain;
  UnderflowGradient<T, kShape> underflow;
  Scratch<double> summands;   // each term's `sum`
  Scratch<T> grad_log_p;      // p * c
  Scratch<double> long_sums;  // p * c in double, where several rounds would round T too often

  TermAccumulator(int buckets, int64_t terms, Side side, bool has_underflow, Layout& layout)
      : buckets(buckets),
        has_several_rounds(terms > kRound),
        plain(buckets, count_round(terms), side, layout),
        underflow(has_underflow * buckets, has_underflow * count_round(terms), side, layout),
        summands(layout.scratch<double>(count_round(terms))),
        grad_log_p(layout.scratch<T>(Chunks(buckets).padded())),
        long_sums(layout.scratch<double>(has_several_rounds * Chunks(buckets).padded())) {}

  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void prepare(const Team& team, const Grid& grid) const {
    if (buckets > 0) plain.prepare(team, grid);
  }

  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void begin(const Team& team, bool has_underflow) const {
    if constexpr (kShape != Shape::spike) plain.slots.clear(team);
    if (kMayUnderflow && has_underflow) underflow.clear(team);
    if (has_several_rounds) team.generate(buckets, team[long_sums], [](int) { return 0.0; });
  }

  // One member records a range of `terms`, as those of the round from `index` on.
  template <AnyTeam Team, int N>
  BARDIST_CPU_NOINLINE void record(const Team& team, const Row<T>& row, int index,
                                   const Terms<N>& terms, Range range, bool has_underflow) const {
    for (int i = range.first; i < range.last; ++i, ++index) {
      const Term term = terms[i];
      team[summands][index] = term.sum;
      if (kMayUnderflow && has_underflow) team[underflow.terms][index] = term;
      const bool is_plain = !(kMayUnderflow && has_underflow) || term.kind == Term::Kind::plain;
      plain.record(team, row, index, is_plain ? term : Term());
    }
  }

  // Returns the sum of the `count` terms' `sum`.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE double end_round(const Team& team, const Row<T>& row, int count,
                                        bool has_underflow) const {
    double* const summand = team[summands];
    if (count > 1) {
      team.run_on_one_warp([&](const auto& warp) {
        const double all = warp.sum(count, [=](int i) { return summand[i]; });
        warp.once([&] { *summand = all; });
      });
    }
    const double sum = *summand;
    if (has_several_rounds) {
      team.run_on_one_warp(
          [&](const auto& warp) { add(warp, row, count, team[long_sums], has_underflow); });
    }
    return sum;
  }

  // `count` is that of the last round, and `sum` that of all. If `is_started`, `grad_log_p` already
  // holds a part of p * c.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void finish(const Team& team, const Row<T>& row, int count, double sum,
                                   bool is_started, bool has_underflow) const {
    T* const gradient = team[grad_log_p];
    if (!is_started) team.generate(buckets, gradient, [](int) { return T(0); });
    if (has_several_rounds) {
      team.update(buckets, gradient,
                  [sums = team[long_sums]](int k, T g) { return T(g + sums[k]); });
    }
    team.run_on_one_warp([&](const auto& warp) {
      if (!has_several_rounds) add(warp, row, count, gradient, has_underflow);
      if constexpr (kShape != Shape::spike) plain.slots.carry(warp);
      if (kMayUnderflow && has_underflow) underflow.finish(warp, row, gradient);
    });
    plain.finish(team, row, gradient, sum);
  }

 private:
  static constexpr bool kMayUnderflow = kShape != Shape::spike;

  int count_round(int64_t terms) const {
    return buckets > 0 ? int(min<int64_t>(kRound, terms)) : 0;
  }

  template <AnyTeam Team, class Sum>
  BARDIST_FN void add(const Team& team, const Row<T>& row, int count, Sum* out,
                      bool has_underflow) const {
    plain.add(team, row, count, out);
    if (kMayUnderflow && has_underflow) underflow.add(team, row, count, out);
  }
};

}  // namespace bardist::BARDIST_TARGET
