// The contract of a team: whoever works on one row. On a CPU that is one thread and the lanes of
// its vectors (cpu/team.h). On a GPU it is a block, or part of a warp (cuda/team.cuh).
//
// The methods below are collectives:
// - Every member calls each one, in the same order and with the same counts.
// - Each ends with a barrier, so all members then see what it wrote. Code between collectives runs
//   on every member, and must not write to scratch, tables or results.
// - Items may run in any order, or at once. One item must not read what another writes.
// - A CPU may evaluate an item of `generate`, `update`, `reduce_max` or a sum twice, on the same
// inputs.
// - A reduction gives every member the same result. Its order of operations depends only on the
//   count and the kind of team, so results repeat exactly.
//
// clang-format off
// Loops
//   once(work)                         work() on one member
//   each(count, work)                  work(k) for k < count
//   each_vector(count, work)           work(first) for whole vectors of kLanes items; the last one
//                                      may reach past the count
//   each_batch(first, last, work)      work(start, size) for batches of up to kBatch items
//   each_in_order<N>(count, items, work, last)
//                                      for each item in turn: work(item, j) for j < N, and
//                                      last(item). One member has all of a j, and one all of
//                                      `last`, so they may add to the same address for every item
//   run_on_one_warp(work)                work(team) on a team whose barriers are cheap: a block's
//                                      first warp, or else this team
// Loops that fill an array. A GPU thread takes four neighbours, to move 128 bits at once.
//   generate(count, out, value)        out[k] = value(k)
//   generate_in_chunks<N>              the same with get_value(k / N)(k)
//   update(count, out, value)          out[k] = value(k, out[k])
//   exclusive_sums(count, out, value)  out[k] = value(0) + ... + value(k - 1). It reads and writes
//                                      whole vectors, or quads on a GPU
// Reductions. `reduce_max` ignores NaN. Sums add a few dozen terms in their own type before they widen.
//   reduce_max(count, value), sum(count, value)
//   sum_pairs<T>(count, add)           two sums at once: add(k, sums) returns them with item k added
//   first_at_least(count, value, bound)
//                                      the first k with value(k) >= bound; `count` if there is none
//   broadcast(value)                   value(): at most 16 bytes, and without side effects
//   best(count, score)                 the first k with the highest score; -1 if all are -inf
//   generate_max, generate_sum, generate_sum_in_chunks<N>
//                                      `generate`, and the reduction of what it wrote. `generate_sum`
//                                      takes whole vectors

// clang-format on
//
// `reduce_max` and `sum_pairs` also take the reader's `get_prefetch_targets`. These two are not
// collectives, and have no barrier:
//   pad(array, count, value)           fills the end of the array's last vector or quad
//   get_gradient<T>(call, row)         where that row's gradient in the logits goes. It takes
//                                      numbers of type T, by index or as the `out` of a loop
#pragma once

#include "core/memory.h"

namespace bardist::BARDIST_TARGET {

// A batch's size, as an argument.
template <int N>
using Batch = std::integral_constant<int, N>;

template <class Team>
concept AnyTeam = std::derived_from<Team, Memory> && requires {
  { Team::kBatch } -> std::convertible_to<int>;      // the most items in a batch
  { Team::kIsSerial } -> std::convertible_to<bool>;  // whether it has only one member
  { Team::kIsBlock } -> std::convertible_to<bool>;   // whether it is known to have several warps
};

// Clears what lies between the first `count` items of each array and the end of their vector.
template <class... Array>
BARDIST_FN void pad_batch(int count, Array&... arrays) {
  if constexpr (((std::extent_v<Array> >= kLanes) && ...)) {
    for (int i = count; i % kLanes != 0; ++i) ((arrays[i] = 0), ...);
  }
}

// Stands in for a team where one member works by itself.
struct SerialLoop {
  template <class Work>
  BARDIST_FN void each(int count, Work work) const {
    BARDIST_INDEPENDENT
    for (int i = 0; i < count; ++i) work(i);
  }
};

}  // namespace bardist::BARDIST_TARGET
