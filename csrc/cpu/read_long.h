// How a CPU thread reads a long row (device/reader.h): along its vectors, and in place unless it
// must convert or weigh the logits.
#pragma once

#include "cpu/copy.h"

namespace bardist::BARDIST_TARGET {

constexpr int kPrefetchDistance = 4096;  // bytes beyond the loads from memory

// Finds the masses and the total of the i-th row of a group.
template <class T>
BARDIST_FN void exponentiate_long_row(const RowReader<T>& reader, const Team& team,
                                      RowGroup<T>& group, int i, PrefetchTargets next) {
  const int buckets = reader.call.buckets;
  T* const mass = group[i].masses.nodes;
  const T* const x = group[i].exponents;
  const auto factors = [row = reader.get_exponents(group[i])](T logit) {
    return factors_of_mass(max(logit - row.maximum, row.floor), row.rate);
  };
  // The last vector ends at the last bucket. It goes first, since masses may overwrite the logits.
  const int vector_end = (buckets - 1) & -kLanes, start = buckets - kLanes;
  T last[kLanes], remainder[kLanes];
  Team::each_lane(0, [&](int j) {
    const auto [power, fraction] = factors(x[start + j]);
    last[j] = power * fraction, remainder[j] = start + j < vector_end ? 0 : last[j];
  });

  const auto add_up = [&](bool stores_masses) {
    const auto add = [=](int k, T sum) {
      const auto [power, fraction] = factors(x[k]);
      if (stores_masses) mass[k] = power * fraction;
      return multiply_add(power, fraction, sum);
    };
    group.total[i] = team.template accumulate<T>(vector_end, add, next) +
                     Team::across_lanes(remainder, [](T a, T b) { return a + b; });
  };
  if (reader.contents == ScratchContents::total) return add_up(false);
  T* const parent = group[i].masses.at_height(1);
  int done = 0;
  if (reader.sums_masses()) {
    add_up(true);
  } else {
    // The leaves are summed while they are in registers. A row that is read alone and in place also
    // finds the next one's maximum, so that no pass over it runs without loads from memory.
    const bool reads_next = reader.group_rows == 1 && x != mass && next.logits.data;
    const T* const next_x = reads_next ? reinterpret_cast<const T*>(next.logits.data) : x;
    if (reads_next) next.logits.data += kPrefetchDistance;
    T maxima[kLanes];
    Team::each_lane(0, [&](int j) { maxima[j] = max(T(-kInf), next_x[start + j]); });
    const auto take_vector = [&](int first, T* leaves) {
      Team::each_lane(0, [&](int j) {
        const auto [power, fraction] = factors(x[first + j]);
        maxima[j] = max(maxima[j], next_x[first + j]);
        mass[first + j] = leaves[j] = power * fraction;
      });
    };
    alignas(64) T leaves[4 * kLanes];
    for (; done + 4 * kLanes <= vector_end; done += 4 * kLanes) {
      Team::fetch<4 * kLanes, T>(next, done);
      BARDIST_UNROLL
      for (int v = 0; v < 4 * kLanes; v += kLanes) take_vector(done + v, leaves + v);
      sum_quads(leaves, parent + done / 4);
    }
    for (int k = done; k < vector_end; k += kLanes) take_vector(k, leaves);
    if (reads_next) {
      *team[reader.next_maximum] = {group.first + 1,
                                    Team::across_lanes(maxima, [](T a, T b) { return max(a, b); })};
    }
  }
  team.pad(mass, buckets, T(0));
  Team::each_lane(0, [&](int j) { mass[start + j] = last[j]; });
  if (!reader.sums_masses()) sum_quads(mass + done, parent + done / 4);
}

template <class T>
BARDIST_CPU_NOINLINE void read_long_rows(const RowReader<T>& reader, const Team& team, int rows,
                                         RowGroup<T>& group, PrefetchTargets next) {
  find_exponents(reader, team, rows, group);
  const int buckets = reader.call.buckets;
  // In two loops, so that a row's exponentials do not wait for its maximum.
  for (int i = 0; i < rows; ++i) {
    group.max_exponent[i] = 0, group.total[i] = 0;
    if (reader.has_log_weights) {
      add_log_weights(team, buckets, group[i].masses.nodes, group.log_weights,
                      reader.bits_per_logit, group.max_logit[i], group.max_exponent[i]);
    } else if (const auto known = *team[reader.next_maximum];
               known.row > 0 && known.row == group.first) {
      group.max_logit[i] = known.value;
    } else {
      group.max_logit[i] =
          team.reduce_max(buckets, [x = group[i].exponents](int k) { return x[k]; });
    }
  }
  for (int i = 0; i < rows && reader.contents != ScratchContents::exponents; ++i) {
    exponentiate_long_row(reader, team, group, i, next.select_row(i));
  }
}

}  // namespace bardist::BARDIST_TARGET
