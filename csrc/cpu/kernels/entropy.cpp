// The CPU kernels that read exponents and no sum tree: entropy, divergence and mode.
#include "kernels/backward/entropy.h"
#include "cpu/launch.h"
#include "cpu/short_rows/bucket_table.h"
#include "kernels/backward/divergence.h"
#include "kernels/forward/mode.h"
#include "scan/prefixes.h"

namespace bardist::BARDIST_TARGET {

namespace {

template <class T>
struct GroupEntropy : Entropy<T> {
  GroupEntropy(const Call& call, Layout& layout) : Entropy<T>(call, layout, {choose_order(call)}) {}

  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    if (!this->reader.has_lane_grids()) Entropy<T>::prepare(team, row);
  }

  // The logarithms of a group's totals vectorise.
  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    Pairs<double, Team::kMaxRows> sums;
    if (rows.shape.in_lanes()) {
      for (int first = 0; first < count; first += kLanes) {
        sum_lanes(team, rows, first, count - first, sums);
      }
    } else {
      for (int i = 0; i < count; ++i) {
        sums.set(i, this->template sum_row<false>(team, rows[i], nullptr));
      }
    }
    store_row(rows.call.result, rows.first, 0, count,
              [&](int i) { return this->to_entropy(sums.get(i)); });
    return true;
  }

 private:
  // `sum_row` for a vector of short rows, the first of so many that are `left`.
  BARDIST_FN void sum_lanes(const Team& team, const RowGroup<T>& rows, int first, int left,
                            Pairs<double, Team::kMaxRows>& sums) const {
    const LaneExponents<T> exponents = this->reader.get_lane_exponents(rows, first);
    Prefetcher prefetcher(this->reader.get_prefetch_targets(rows.first).logits, first,
                          rows.call.buckets);
    dispatch_lane_entries(
        this->entropies, team, rows.call, rows.first + first, left, [&](auto entropy) {
          lanes::Sum<T> total, sum;
          const auto add = [&](int i, int k) {
            const T mass = exponents[i].mass(k);
            total.add(i, mass),
                sum.add(i, this->get_term(mass, this->surprisal(exponents[i], k, entropy(i, k))));
          };
          lanes::scan_fetching(
              rows.call.buckets, [&] { prefetcher.fetch<kLanes * sizeof(T)>(); }, add, total, sum);
          lanes::each([&](int i) { sums.set(first + i, {total[i], sum[i]}); });
        });
  }
};

template <class T>
using StoringEntropyBackward = EntropyBackward<T, true>;

template <class T>
struct GroupDivergence : Divergence<T> {
  GroupDivergence(const Call& call, Layout& layout)
      : Divergence<T>(call, layout, {choose_order(call), choose_exponents_and_masses<T>(call)}) {}

  BARDIST_FN bool run_group(const Team&, const RowGroup<T>& rows, int count) const {
    if (!rows.shape.in_lanes()) return false;
    using Lane = lanes::Lane<const T>;
    const Call& call = rows.call;
    for (int first = 0; first < count; first += kLanes) {
      const int size = min(kLanes, count - first);
      alignas(64) T log_q[kMaxShortBuckets * kLanes];
      lanes::load(this->get_log_q(rows[first]), call.argument.row_stride, size, call.buckets,
                  [&](int i, int k, T value) { lanes::Lane<T>{log_q + i}[k] = value; });
      T normalisers[kLanes], inv_totals[kLanes];
      lanes::each([&](int i) {
        const Row<T> row = rows[first + i];
        normalisers[i] = T(row.log_normaliser()), inv_totals[i] = T(1 / row.total);
      });
      const LaneExponents<T> exponents = this->reader.get_lane_exponents(rows, first);
      lanes::Sum<T> sum;
      const auto add = [&](int i, int k) {
        const auto row = exponents[i];
        const T log_ratio = row.log_probability(k, normalisers[i]) - Lane{log_q + i}[k];
        sum.add(i, this->get_term(row.mass(k) * inv_totals[i], log_ratio));
      };
      const auto* const next = reinterpret_cast<const char*>(this->get_log_q(rows[first]));
      const NextRows log_qs{next, sizeof(T), call.argument.row_stride * int(sizeof(T))};
      Prefetcher prefetcher(log_qs, size, call.buckets);
      lanes::scan_fetching(call.buckets, [&] { prefetcher.fetch<kLanes * sizeof(T)>(); }, add, sum);
      T sums[kLanes];
      lanes::each([&](int i) { sums[i] = sum[i]; });
      store_row(call.result, rows.first + first, 0, size, [&](int i) { return sums[i]; });
    }
    return true;
  }
};

template <class T>
struct StoringDivergenceBackward : DivergenceBackward<T> {
  StoringDivergenceBackward(const Call& call, Layout& layout)
      : DivergenceBackward<T>(call, layout, {.contents = choose_exponents_and_masses<T>(call)}) {}
};

template <class T>
struct GroupMode : Mode<T> {
  Table<double> modes;  // of each bucket alone, for short rows

  GroupMode(const Call& call, Layout& layout)
      : Mode<T>(call, layout, {choose_order(call, !has_per_row_borders(call))}),
        modes(layout.table<double>(this->reader.shape.in_lanes() * call.buckets)) {}

  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    Mode<T>::prepare(team, row);
    if (!this->reader.shape.in_lanes()) return;
    const Grid grid(this->reader.call, row);
    for (int k = 0; k < grid.buckets; ++k) team[modes][k] = grid.bucket(k).mode();
  }

  // Nothing is summed, so this finds the same bucket as `run`.
  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    if (!rows.shape.in_lanes()) return false;
    int densest[Team::kMaxRows];
    const NextRows next = this->reader.get_prefetch_targets(rows.first).logits;
    for (int first = 0; first < count; first += kLanes) {
      search_lanes(this->reader.get_lane_exponents(rows, first), team[this->log_peaks],
                   densest + first, Prefetcher(next, first, rows.call.buckets));
    }
    store_row(rows.call.result, rows.first, 0, count,
              [&, mode = team[modes]](int i) { return mode[max(densest[i], 0)]; });
    each_where<int>(
        count,
        [&, has_atoms = *team[this->atoms] > 0](int i) { return has_atoms | (densest[i] < 0); },
        [&](int i) {
          store(rows.call.result, rows[i].index, 0, this->locate_mode(team, rows[i], densest[i]));
        });
    return true;
  }

 private:
  BARDIST_FN void search_lanes(LaneExponents<T> rows, const T* peak, int* densest,
                               Prefetcher prefetcher) const {
    T highest[kLanes];
    int best[kLanes];
    lanes::each([&](int i) { highest[i] = T(-kInf), best[i] = 0; });
    for (int k = 0; k < this->reader.call.buckets; ++k) {
      prefetcher.fetch<kLanes * sizeof(T)>();
      lanes::each([&](int i) {
        const T local = this->nan_to_infinity(this->log_density(rows[i], peak, k));
        best[i] = max(best[i], k & -int(local > highest[i]));
        highest[i] = max(highest[i], local);
      });
    }
    lanes::each([&](int i) { densest[i] = best[i] | -int(highest[i] == T(kInf)); });
  }
};

}  // namespace

void run_entropy(const Call& call, const Launch& launch) {
  dispatch_direction<GroupEntropy, StoringEntropyBackward>(call, launch);
}

void run_divergence(const Call& call, const Launch& launch) {
  dispatch_direction<GroupDivergence, StoringDivergenceBackward>(call, launch);
}

void run_mode(const Call& call, const Launch& launch) { dispatch_dtype<GroupMode>(call, launch); }

}  // namespace bardist::BARDIST_TARGET
