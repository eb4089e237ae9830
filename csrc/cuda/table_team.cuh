// One of several teams that fill the same tables (core/kernel.h).
#pragma once

#include "cuda/team.cuh"

namespace bardist::BARDIST_TARGET {

// Each team takes its part of every loop, and none of these waits at a barrier. All members of the
// team must call `reduce_max` and `run_on_one_team`.
template <int kThreads>
struct TableTeam : Memory {
  static constexpr int kBatch = 1;
  static constexpr bool kIsSerial = false, kIsBlock = Team<kThreads>::kIsBlock;

  __device__ TableTeam(const Team<kThreads>& team, int team_index, int team_count)
      : Memory(team),
        team(team),
        is_first(team_index == 0),
        rank(team_index * team.size() + team.rank),
        size(team_count * team.size()) {}

  template <class Work>
  __device__ void once(Work work) const {
    if (rank == 0) work();
  }

  template <class Work>
  __device__ void run_on_one_team(Work work) const {
    if (is_first) work(team);
  }

  template <class Work>
  __device__ void each(int count, Work work) const {
    BARDIST_NO_UNROLL
    for (int i = rank; i < count; i += size) work(i);
  }

  template <class Work>
  __device__ void each_batch(int64_t first, int64_t last, Work work) const {
    BARDIST_NO_UNROLL
    for (int64_t i = first + rank; i < last; i += size) work(i, 1);
  }

  // `out` must be aligned.
  template <class T, class Value>
  __device__ void generate(int count, T* out, Value value) const {
    each(count >> 2, [&](int i) {
      store_quad(out, 4 * i, {value(4 * i), value(4 * i + 1), value(4 * i + 2), value(4 * i + 3)});
    });
    each(count & 3, [&, first = count & -4](int i) { out[first + i] = value(first + i); });
  }

  // Every team takes all the items.
  template <class Value>
  __device__ auto reduce_max(int count, Value value) const {
    auto local_max = decltype(value(0))(-kInf);
    BARDIST_UNROLL_BY(kIsBlock ? 4 : 1)
    for (int k = team.rank; k < count; k += team.size()) local_max = max(local_max, value(k));
    return team.max_of_all(local_max);
  }

 private:
  const Team<kThreads>& team;
  bool is_first;
  int rank, size;
};

}  // namespace bardist::BARDIST_TARGET
