// The mode: the heaviest point mass, or else where the density peaks; the leftmost on a tie.
//
// Consecutive buckets without width, a run, are one point mass. Runs are compared by their log
// masses, so that one counts even if its mass underflows. Densities are compared in logarithms too,
// which saves the exponentials.
#pragma once

#include "core/kernel.h"
#include "grid/peaks.h"
#include "scan/log_sum_exp.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct Mode : Kernel<T, ScratchContents::exponents> {
  static constexpr bool kHasTwoStages = true;

  Table<T> peaks;
  Table<T> log_peaks;  // log2 of each bucket's peak density over the highest; -inf for a point mass
  Table<int> atoms;    // the number of runs, then the first bucket of each

  Mode(const Call& call, Layout& layout, const ReadOptions& options = {})
      : Kernel<T, ScratchContents::exponents>(call, layout, options),
        peaks(layout.table<T>(call.buckets)),
        log_peaks(layout.table<T>(count_padded_buckets(call.buckets))),
        atoms(layout.table<int>(call.buckets + 1)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    fill_peak_densities(team, Grid(this->reader.call, row), team[peaks]);
  }

  template <AnyTeam Team>
  BARDIST_FN void finish_tables(const Team& team, int64_t) const {
    const int buckets = this->reader.call.buckets;
    const T* const peak = team[peaks];
    const bool has_atoms = team.reduce_max(buckets, [=](int k) { return T(peak[k] == 0); }) > 0;
    team.once([&, runs = team[atoms]] {
      int run_count = 0;
      for (int k = 0; has_atoms && k < buckets; ++k) {
        if (peak[k] == 0 && (k == 0 || peak[k - 1] != 0)) runs[++run_count] = k;
      }
      runs[0] = run_count;
    });
    // Small logarithms are the more accurate, and the narrowest buckets the likeliest modes.
    const T highest = team.reduce_max(buckets, [=](int k) { return peak[k]; });
    const T power = T(int(log_over_power_of_two(max(highest, T(0x1p-100)), T(0)) * kLog2E));
    T* const out = team[log_peaks];
    team.generate(buckets, out,
                  [=](int k) { return log_over_power_of_two(peak[k], power) * T(kLog2E); });
    team.each(count_padded_buckets(buckets) - buckets, [=](int i) { out[buckets + i] = 0; });
  }

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const double mode = find(team, row);
    team.once([&] { store(row.call.result, row.index, 0, mode); });
  }

 protected:
  template <class Array>
  static BARDIST_FN T log_density(const Exponents<T, Array>& row, const T* peak, int k) {
    return row.log2_mass(k) + peak[k];
  }

  // No log density is +inf, so that can mark a bad row in a maximum.
  static BARDIST_FN T nan_to_infinity(T x) { return min(T(kInf), x); }

  template <AnyTeam Team>
  BARDIST_FN double find(const Team& team, const Row<T>& row) const {
    const int count = this->reader.count_exponents();
    const auto of_bucket = [row = this->reader.get_exponents(row), peak = team[log_peaks]](int k) {
      return log_density(row, peak, k);
    };
    const T highest = team.reduce_max(
        count, [=](int k) { return nan_to_infinity(of_bucket(k)); },
        this->reader.get_prefetch_targets(row.index));
    return locate_mode(team, row,
                       highest < T(kInf) ? team.first_at_least(count, of_bucket, highest) : -1);
  }

  // The mode, given the first of the densest buckets, or -1 for a bad row.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE double locate_mode(const Team& team, const Row<T>& row, int densest) const {
    if (densest < 0) return kNaN;
    const Grid grid = row.grid();
    if (const int* const runs = team[atoms]; runs[0] > 0) {
      const auto position = [&](int run) { return grid.border(runs[run + 1]); };
      const int heaviest = team.best(runs[0], [&](int run) {
        return log_mass(team, row, grid.atoms_at(grid.find(position(run)), position(run)));
      });
      if (heaviest >= 0) return position(heaviest);
    }
    return grid.bucket(densest).mode();
  }
};

}  // namespace bardist::BARDIST_TARGET
