// The gradient of rebinned masses.
//
// A bucket's c is the sum of its fraction of each target times that target's weight.
#pragma once

#include "kernels/backward/reweight.h"
#include "kernels/forward/rebin.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct RebinBackward : RebinBase<T> {
  static constexpr bool kClearsInvalidRows = true;

  Table<int> first_targets;  // the first target that each bucket may reach
  Scratch<T> grad_log_p;

  RebinBackward(const Call& call, Layout& layout)
      : RebinBase<T>(call, layout),
        first_targets(layout.table<int>(call.buckets)),
        grad_log_p(layout.scratch<T>(count_padded_buckets(call.buckets))) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    if (RebinBase<T>::prepare(team, row)) return;
    const Grid source(this->reader.call, row), target = this->get_target(row);
    overlaps::find_each(
        team, target, source.buckets, [&](int k) { return overlaps::edge(source, k); },
        [&](int k, int t, double y) { team[first_targets][k] = target.left_of_border(t, y); });
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    if (*team[this->same_borders]) return ProbsBackward<T>::run(team, row, {});
    fill_buckets(team, row, {0, row.call.buckets});
    finish_row(team, row);
  }

 protected:
  // The mass goes on the fraction first: the weight of a nearly empty target's logarithm is close
  // to overflow.
  static BARDIST_FN double get_term(T mass, T fraction, double factor, T weight) {
    const double moved = double(mass) * fraction * factor;
    return zero_unless(moved != 0, moved * weight);
  }

  // A collective that fills a range of `grad_log_p`.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void fill_buckets(const Team& team, const Row<T>& row, Range range) const {
    const T *const weight = get_result_row<T>(row.call, row.index), *const mass = row.masses.nodes;
    const auto overlap = this->get_overlaps(team);
    const int targets = int(row.call.columns);
    const double factor = this->get_factor(row), inv_temperature = row.inv_temperature;
    team.each(range.last - range.first,
              [=, first_target = team[first_targets], out = team[grad_log_p]](int i) {
                const int k = range.first + i;
                double sum = 0;
                for (int t = first_target[k]; t < targets && overlap.first[t] <= k; ++t) {
                  sum += get_term(mass[k], overlap[t].fraction(k), factor, weight[t]);
                }
                out[k] = T(sum * inv_temperature);
              });
  }

  template <AnyTeam Team>
  BARDIST_FN void finish_row(const Team& team, const Row<T>& row) const {
    const auto term = [terms = team[grad_log_p]](int k) { return terms[k]; };
    store_log_softmax_gradient(team, row, term, team.sum(row.call.buckets, term));
  }
};

}  // namespace bardist::BARDIST_TARGET
