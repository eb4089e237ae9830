// A GPU's kernel that moves a row's mass onto other borders.
#pragma once

#include "kernels/forward/rebin.h"

namespace bardist::BARDIST_TARGET {

// It reads only the overlaps, and keeps a list of the wider targets, whose loops would make a warp
// diverge.
template <class T>
struct Rebin : RebinBase<T> {
  using Base = RebinBase<T>;
  using Overlap = overlaps::Overlap<T>;
  using Overlaps = overlaps::Overlaps<T>;
  using Base::same_borders, Base::get_overlaps;
  static constexpr T kFullFraction = Overlap::kFullFraction;
  static constexpr int kWindow = overlaps::kWindow;

  Table<int> wider_before, wider;  // the number of wider targets before each target, and their list

  Rebin(const Call& call, Layout& layout)
      : Base(call, layout),
        wider_before(layout.table<int>(call.columns + 4)),
        wider(layout.table<int>(call.columns)) {}

  template <AnyTeam Team>
  BARDIST_FN void finish_tables(const Team& team, int64_t row) const {
    Base::finish_tables(team, row);
    if (*team[same_borders]) return;
    const int targets = int(this->reader.call.columns);
    const auto is_wider = [=, first = team[this->firsts]](int t) {
      return int(t < targets && first[t + 1] >= first[t] + kWindow);
    };
    team.run_on_one_team([&, before = team[wider_before], list = team[wider]](const auto& single) {
      single.exclusive_sums(targets + 1, before, is_wider);
      single.each(targets, [&](int t) {
        if (is_wider(t)) list[before[t]] = t;
      });
    });
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    if (*team[same_borders]) return Probs<T>::run(team, row, {});
    const int targets = int(row.call.columns);
    const SumTree<T> masses = row.masses;
    const T* const mass = masses.nodes;
    const Overlaps overlap = get_overlaps(team);
    T* const out = get_result_row<T>(row.call, row.index);
    const T factor = T(this->get_factor(row));
    const bool accumulate = row.call.accumulate;
    // A target's first three buckets and its last, which is all of it unless it `is_wider`.
    const auto sum_window = [=](const Overlap& o) {
      T sum = multiply_add(mass[o.first], o.first_fraction, mass[o.last] * o.last_fraction);
      for (int j = 1; j < kWindow - 1; ++j) {
        if (o.first + j < o.last) sum = multiply_add(mass[o.first + j], kFullFraction, sum);
      }
      return sum;
    };
    store_masses(team, targets, out, accumulate, factor, [=](int t) {
      const T sum = sum_window(overlap[t]);
      return overlap[t].is_wider() ? 0 : sum;
    });
    team.each(team[wider_before][targets], [&](int i) {
      const int t = team[wider][i];
      const Overlap o = overlap[t];
      out[t] +=
          (sum_window(o) + masses.sum({o.first + kWindow - 1, o.last}) * kFullFraction) * factor;
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
