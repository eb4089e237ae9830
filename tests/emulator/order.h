// Happens-before order among the threads of a grid, as vector clocks.
#pragma once

#include <algorithm>

#include "emulator.h"

namespace emulator {

template <class Do>
void each_lane(unsigned lanes, Do work) {
  for (; lanes; lanes &= lanes - 1) work(__builtin_ctz(lanes));
}

// An access is stamped with `now`, which every barrier advances. Time 0 means never.
using Time = uint32_t;

struct Order {
  Time now, grid_start, block_start, block_barrier;
  Time warp_barrier[kMaxThreads / kWarp];  // the last barrier of all its lanes
  Time lane_barrier[kMaxThreads];          // the last barrier of only some lanes
  Time seen[kMaxThreads][kWarp];           // by those, a thread follows a lane up to this time

  void start_grid() { grid_start = ++now; }

  void start_block() {
    sync_block();
    block_start = now;
  }

  void sync_block() {
    block_barrier = ++now;
    std::fill(std::begin(warp_barrier), std::end(warp_barrier), now);
  }

  void sync_lanes(int warp, unsigned lanes) {
    ++now;
    if (lanes == ~0u) {
      warp_barrier[warp] = now;
      return;
    }
    Time next_thread[kWarp] = {};
    each_lane(lanes, [&](int lane) {
      const Time* const local = seen[warp * kWarp + lane];
      for (int i = 0; i < kWarp; ++i) next_thread[i] = std::max(next_thread[i], local[i]);
      next_thread[lane] = lane_barrier[warp * kWarp + lane] = now;
    });
    each_lane(lanes, [&](int lane) { std::copy_n(next_thread, kWarp, seen[warp * kWarp + lane]); });
  }

  bool in_earlier_block(Time time) const { return grid_start <= time && time < block_start; }

  // Those of a warp's lanes whose accesses at `time` are not ordered before the running thread's.
  unsigned unordered(int warp, unsigned lanes, Time time) const {
    if (time < block_barrier) return in_earlier_block(time) ? lanes : 0;
    if (warp != current / kWarp) return lanes;
    if (time < warp_barrier[warp]) return 0;
    lanes &= ~(1u << current % kWarp);
    if (time < lane_barrier[current]) {
      each_lane(lanes, [&](int lane) { lanes &= ~(unsigned(time < seen[current][lane]) << lane); });
    }
    return lanes;
  }
};

inline Order order;

}  // namespace emulator
