// The CPU kernels that move mass onto other borders.
#include "kernels/backward/rebin.h"
#include "cpu/launch.h"

namespace bardist::BARDIST_TARGET {

namespace {

using overlaps::kWindow;

// The fractions of each target's first four buckets, its window, for a vector of targets at a time.
// Backward it holds those of each bucket's first four targets.
template <class T>
struct Windows {
  struct Vector {
    T fraction[kWindow][kLanes];
    int first[kLanes];
    int has_wider;
    int only_target;  // backward: the one that takes the whole of all these buckets, or -1
  };

  int count;  // of the targets, or backward of the buckets, that have a window
  Table<Vector> table;

  Windows(int count, Layout& layout)
      : count(count), table(layout.table<Vector>(ceil_div(count, kLanes))) {}

  BARDIST_FN Vector& get(const Team& team, int64_t item) const {
    return team[table][uint64_t(item) / kLanes];
  }
};

template <class T>
struct Rebin : RebinBase<T> {
  using Base = RebinBase<T>;
  using Overlap = overlaps::Overlap<T>;
  using Overlaps = overlaps::Overlaps<T>;
  using Base::same_borders, Base::get_overlaps;
  static constexpr T kFullFraction = Overlap::kFullFraction;

  Windows<T> windows;

  Rebin(const Call& call, Layout& layout)
      : Base(call, layout,
             {choose_order(call, is_short(call) && !has_per_row_borders(call)),
              is_short(call) ? ScratchContents::masses : ScratchContents::tree}),
        windows(is_short(call) ? 0 : int(call.columns), layout) {}

  BARDIST_FN void finish_tables(const Team& team, int64_t row) const {
    Base::finish_tables(team, row);
    if (*team[same_borders]) return;
    const Overlaps overlap = get_overlaps(team);
    team.each_vector(windows.count, [&](auto start) {
      auto& window = windows.get(team, start);
      window.has_wider = false;
      for (int i = 0; i < kLanes; ++i) {
        const Overlap o = start + i < windows.count ? overlap[start + i] : Overlap{};
        for (int j = 0; j < kWindow; ++j) window.fraction[j][i] = o.fraction(o.first + j);
        window.first[i] = o.first;
        window.has_wider |= o.is_wider();
      }
    });
  }

  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    if (!rows.shape.in_lanes()) return false;
    for (int first = 0; first < count; first += kLanes) {
      move_lanes(team, rows, first, min(kLanes, count - first));
    }
    return true;
  }

  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    if (is_short(row.call)) return move_short(team, row);
    if (*team[same_borders]) return Probs<T>::run(team, row, {});
    const int targets = int(row.call.columns);
    const SumTree<T> masses = row.masses;
    const T* const mass = masses.nodes;
    const Overlaps overlap = get_overlaps(team);
    T* const out = get_result_row<T>(row.call, row.index);
    const T factor = T(this->get_factor(row));
    const bool accumulate = row.call.accumulate;
    team.each_vector(targets, [&](auto start) {
      const auto& window = windows.get(team, start);
      // A window may reach past the last bucket, into the tree's nodes, with fractions of zero.
      const Quads<T, kLanes, false> near(kLanes, [&](int i) { return mass + window.first[i]; });
      T moved[kLanes];
      BARDIST_ONE_VECTOR
      for (int i = 0; i < kLanes; ++i) {
        const auto pair = [&](int j) {
          return multiply_add(near.child[j][i], window.fraction[j][i],
                              near.child[j + 1][i] * window.fraction[j + 1][i]);
        };
        moved[i] = pair(0) + pair(2);
      }
      const int count = min(kLanes, int(targets - start));
      for (int i = 0; window.has_wider && i < count; ++i) {
        if (const Overlap o = overlap[int(start) + i]; o.is_wider()) {
          moved[i] += masses.sum({o.first + kWindow, o.last}) * kFullFraction +
                      mass[o.last] * o.last_fraction;
        }
      }
      const auto local = [&](int i) { return moved[i]; };
      if (count < kLanes) return store_masses(team, count, out + start, accumulate, factor, local);
      store_masses(OneVector(), kLanes, out + start, accumulate, factor, local);
    });
  }

 private:
  // Short rows have no tree and no windows: a target adds its buckets in order. With shared borders
  // they lie across the lanes, which changes no rounding.
  static BARDIST_FN bool is_short(const Call& call) {
    return call.buckets <= kMaxShortBuckets && call.columns <= lanes::kMaxLaneBuckets;
  }

  // Calls `add(k, fraction)` for each bucket that a short row's target overlaps, and `end_block()`
  // wherever a `lanes::Sum` starts anew.
  template <class Add, class EndBlock>
  BARDIST_FN void each_fraction(const Team& team, int t, Add add, EndBlock end_block) const {
    const Overlap o = *team[same_borders] ? Overlap{t, t, kFullFraction, 0} : get_overlaps(team)[t];
    for (int k = o.first; k <= o.last; ++k) {
      add(k, o.fraction(k));
      if ((k - o.first + 1) % lanes::kBlock == 0) end_block();
    }
  }

  BARDIST_FN void move_short(const Team& team, const Row<T>& row) const {
    const Call& call = row.call;
    const auto moved = [&](int t) {
      T before = 0, block = 0;
      each_fraction(
          team, t, [&](int k, T fraction) { block = multiply_add(row.mass(k), fraction, block); },
          [&] { before += block, block = 0; });
      return before + block;
    };
    store_masses(team, int(call.columns), get_result_row<T>(call, row.index), call.accumulate,
                 T(this->get_factor(row)), moved);
  }

  // The same for a vector of rows.
  BARDIST_FN void move_lanes(const Team& team, const RowGroup<T>& rows, int first, int size) const {
    const Call& call = rows.call;
    const int targets = int(call.columns);
    const T* const masses = rows[first].masses.nodes;
    T factors[kLanes] = {};
    for (int i = 0; i < size; ++i) factors[i] = T(this->get_factor(rows[first + i]));
    alignas(64) T moved[lanes::kMaxLaneBuckets * kLanes],
        row_major[lanes::kMaxLaneBuckets * kLanes];
    for (int t = 0; t < targets; ++t) {
      lanes::Sum<T> sum;
      const auto add = [&](int k, T fraction) {
        lanes::each([&](int i) {
          sum.block[i] = multiply_add(masses[k * kLanes + i], fraction, sum.block[i]);
        });
      };
      each_fraction(team, t, add, [&] { lanes::each([&](int i) { sum.end_block(i); }); });
      lanes::each([&](int i) { moved[t * kLanes + i] = sum[i] * factors[i]; });
    }
    T* const out = get_result_row<T>(call, rows.first + first);
    lanes::store(moved, size, targets, call.accumulate ? row_major : out, targets);
    if (!call.accumulate) return;
    team.update(size * targets, out, [&](int at, T old) { return old + row_major[at]; });
  }
};

// The windows are faster only if they serve more than one row.
template <class T>
struct WindowedRebinBackward : RebinBackward<T> {
  using Base = RebinBase<T>;
  using Overlap = overlaps::Overlap<T>;
  using Overlaps = overlaps::Overlaps<T>;
  using Base::same_borders, Base::get_overlaps;
  static constexpr T kFullFraction = Overlap::kFullFraction;

  Windows<T> windows;

  WindowedRebinBackward(const Call& call, Layout& layout)
      : RebinBackward<T>(call, layout),
        windows(call.rows > 1 && !has_per_row_borders(call) && call.columns >= kWindow
                    ? call.buckets
                    : 0,
                layout) {}

  // A window that would reach past the last target starts earlier.
  BARDIST_FN void finish_tables(const Team& team, int64_t row) const {
    Base::finish_tables(team, row);
    if (*team[same_borders]) return;
    const Overlaps overlap = get_overlaps(team);
    const int targets = int(this->reader.call.columns);
    team.each_vector(windows.count, [&](auto start) {
      auto& window = windows.get(team, start);
      window.has_wider = false, window.only_target = -1;
      if (const int last = int(start) + kLanes - 1; last < windows.count) {
        const int t = team[this->first_targets][start];
        const Overlap o = overlap[t];
        if (o.first < start && last < o.last) window.only_target = t;
      }
      for (int i = 0; i < kLanes; ++i) {
        const int k = min(int(start) + i, windows.count - 1), first = team[this->first_targets][k];
        const auto overlaps_target = [&](int t) {
          return t >= first && t < targets && overlap.first[t] <= k;
        };
        window.first[i] = min(first, targets - kWindow);
        for (int j = 0, t = window.first[i]; j < kWindow; ++j, ++t) {
          window.fraction[j][i] = overlaps_target(t) ? overlap[t].fraction(k) : 0;
        }
        window.has_wider |= overlaps_target(first + kWindow);
      }
    });
  }

  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    if (*team[same_borders] || windows.count == 0) return RebinBackward<T>::run(team, row, {});
    const T *const weight = get_result_row<T>(row.call, row.index), *const mass = row.masses.nodes;
    const double inv_temperature = row.inv_temperature;
    T* const out = team[this->grad_log_p];
    const auto term = [factor = this->get_factor(row)](T bucket_mass, T fraction, T target_weight) {
      return RebinBackward<T>::get_term(bucket_mass, fraction, factor, target_weight);
    };
    team.each_vector(windows.count, [&](auto start) {
      const auto& window = windows.get(team, start);
      if (window.only_target >= 0) {
        return lanes::each([&, local = weight[window.only_target]](int i) {
          out[start + i] = T((0.0 + term(mass[start + i], kFullFraction, local)) * inv_temperature);
        });
      }
      if (window.has_wider) {
        return this->fill_buckets(team, row, {int(start), min(int(start) + kLanes, windows.count)});
      }
      const Quads<T, kLanes, false> near(kLanes, [&](int i) { return weight + window.first[i]; });
      BARDIST_ONE_VECTOR
      for (int i = 0; i < kLanes; ++i) {
        const auto of = [&](int j) {
          return term(mass[start + i], window.fraction[j][i], near.child[j][i]);
        };
        out[start + i] = T((0.0 + of(0) + of(1) + of(2) + of(3)) * inv_temperature);
      }
    });
    this->finish_row(team, row);
  }
};

}  // namespace

void run_rebin(const Call& call, const Launch& launch) {
  dispatch_direction<Rebin, WindowedRebinBackward>(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
