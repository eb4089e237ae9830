// A block's threads as fibers, and the barriers, shuffles and votes at which they meet.
#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include "order.h"

namespace emulator {

int current;
uintptr_t stack_start;

namespace {

// `swapcontext` makes a system call, so it only creates the fibers, and `_longjmp` switches them.
struct Thread {
  jmp_buf start, resume;
  bool started;
  int block_barriers;
  const void* waits_at;  // null unless it is waiting
  uint64_t offered, received;
  int source_lane;
};

// Threads that wait for one another: the block, or some lanes of a warp.
struct Barrier {
  unsigned lanes = 0;
  int arrived = 0;
  unsigned votes = 0;
  uintptr_t path = 0;
  const void* location = nullptr;
};

alignas(64) char stacks[kMaxThreads][kStackBytes];
Thread threads[kMaxThreads];
jmp_buf host;

Grid grid;
unsigned block;
int thread_count, skipped_barrier;
Barrier pending_block_barrier;
std::vector<Barrier> pending_warp_barriers[kMaxThreads / kWarp];
int ready[kMaxThreads], ready_count;  // a stack
std::string fault;

// Calls `usage` with each return address of the running thread, by following frame pointers.
template <class Usage>
__attribute__((always_inline)) inline void each_caller(Usage usage) {
  auto frame = static_cast<void* const*>(__builtin_frame_address(0));
  const auto is_on_stack = [](const void* frame) {
    return reinterpret_cast<uintptr_t>(frame) - stack_start < kStackBytes;
  };
  for (; is_on_stack(frame[0]); frame = static_cast<void* const*>(frame[0])) usage(frame[1]);
}

[[noreturn]] __attribute__((noinline)) void run_next() {
  if (ready_count == 0) _longjmp(host, 1);
  current = ready[--ready_count];
  stack_start = reinterpret_cast<uintptr_t>(stacks[current]);
  Thread& thread = threads[current];
  thread.waits_at = nullptr;
  _longjmp(std::exchange(thread.started, true) ? thread.resume : thread.start, 1);
}

void thread_main(int index) {
  if (!_setjmp(threads[index].start)) _longjmp(host, 1);
  grid.run_thread(grid.parameters);
  run_next();
}

void create_fiber(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, reinterpret_cast<void (*)()>(thread_main), 1, index);
  if (!_setjmp(host)) setcontext(&context);
}

void wait(const void* location) {
  threads[current].waits_at = location;
  if (!_setjmp(threads[current].resume)) run_next();
}

void release(int thread) {
  if (thread != current) ready[ready_count++] = thread;
}

// Returns whether the running thread is the last of `count`.
bool arrive(Barrier& pending_barrier, int count, const void* location) {
  uintptr_t path = 0;
  each_caller([&](const void* caller) { path = path * 1000003 + uintptr_t(caller); });
  if (pending_barrier.arrived == 0)
    pending_barrier.path = path, pending_barrier.location = location;
  if (pending_barrier.path != path)
    fail("divergent barrier: threads meet by different calls", pending_barrier.location);
  return ++pending_barrier.arrived == count;
}

enum class Exchange { barrier, shuffle, vote };

uint64_t wait_in_warp(Exchange kind, unsigned lanes, uint64_t offered, const void* location) {
  if (!(lanes >> lane() & 1)) fail("a thread is missing from its own mask");
  const int warp = current / kWarp;
  std::vector<Barrier>& pending_barriers = pending_warp_barriers[warp];
  auto pending_barrier = std::find_if(pending_barriers.begin(), pending_barriers.end(),
                                      [&](const Barrier& other) { return other.lanes == lanes; });
  if (pending_barrier == pending_barriers.end())
    pending_barrier = pending_barriers.insert(pending_barrier, {lanes});
  threads[current].offered = offered;
  pending_barrier->votes |= unsigned(offered != 0) << lane();
  if (!arrive(*pending_barrier, __builtin_popcount(lanes), location)) {
    wait(location);
    return threads[current].received;
  }
  Thread* const of_lane = threads + warp * kWarp;
  each_lane(lanes, [&](int lane) {
    Thread& thread = of_lane[lane];
    thread.received =
        kind == Exchange::shuffle ? of_lane[thread.source_lane].offered : pending_barrier->votes;
    release(warp * kWarp + lane);
  });
  pending_barriers.erase(pending_barrier);
  if (kind == Exchange::barrier) order.sync_lanes(warp, lanes);
  return threads[current].received;
}

int wait_in_block(int predicate, const void* location) {
  if (++threads[current].block_barriers == skipped_barrier) return predicate;
  pending_block_barrier.votes |= predicate != 0;
  if (!arrive(pending_block_barrier, thread_count, location)) {
    wait(location);
    return int(threads[current].received);
  }
  for (int i = 0; i < thread_count; ++i)
    threads[i].received = pending_block_barrier.votes, release(i);
  pending_block_barrier = {};
  order.sync_block();
  return int(threads[current].received);
}

std::string get_name(int thread) {
  return "thread " + std::to_string(thread) + " of " + std::to_string(grid.threads.x) + "x" +
         std::to_string(grid.threads.y) + " in block " + std::to_string(block);
}

void run_block() {
  order.start_block();
  pending_block_barrier = {};
  for (auto& pending_barriers : pending_warp_barriers) pending_barriers.clear();
  ready_count = 0;
  for (int i = thread_count - 1; i >= 0; --i) {
    threads[i].started = false;
    threads[i].block_barriers = 0;
    ready[ready_count++] = i;
  }
  if (!_setjmp(host)) run_next();
  for (int i = 0; i < thread_count && fault.empty(); ++i) {
    if (!threads[i].waits_at) continue;
    fault = "divergent barrier: " + get_name(i) + " waits for threads that never come\n" +
            source_lines({threads[i].waits_at});
  }
}

}  // namespace

dim3 thread_index() { return {current % grid.threads.x, current / grid.threads.x}; }
dim3 block_index() { return {block, 0}; }
dim3 block_shape() { return grid.threads; }
dim3 grid_shape() { return grid.blocks; }
int lane() { return current % kWarp; }

bool in_kernel() {
  return uintptr_t(__builtin_frame_address(0)) - uintptr_t(stacks) < sizeof stacks;
}

std::string run_grid(const Grid& launched) {
  static int created = 0;
  grid = launched;
  thread_count = int(grid.threads.x * grid.threads.y);
  skipped_barrier = setting("EMULATOR_SKIP_BARRIER", 0);
  while (created < thread_count) create_fiber(created++);
  declare_grid(grid);
  order.start_grid();
  for (block = 0; block < grid.blocks.x && fault.empty(); ++block) run_block();
  return std::exchange(fault, {});
}

void fail(const std::string& what, const void* other_location) {
  std::vector<const void*> callers;
  each_caller([&](const void* caller) { callers.push_back(caller); });
  fault = what + "\nin " + get_name(current) + ":\n" + source_lines(callers);
  if (other_location) fault += "and in the other thread:\n" + source_lines({other_location});
  _longjmp(host, 1);
}

uint64_t shuffle_bits(unsigned lanes, uint64_t bits, int source_lane) {
  if (!(lanes >> source_lane & 1)) fail("a shuffle reads a lane outside its mask");
  threads[current].source_lane = source_lane;
  return wait_in_warp(Exchange::shuffle, lanes, bits, __builtin_return_address(0));
}

}  // namespace emulator

using namespace emulator;

int __syncthreads_or(int predicate) {
  return wait_in_block(predicate, __builtin_return_address(0));
}

void __syncwarp(unsigned lanes) {
  wait_in_warp(Exchange::barrier, lanes, 0, __builtin_return_address(0));
}

unsigned __ballot_sync(unsigned lanes, int predicate) {
  return unsigned(wait_in_warp(Exchange::vote, lanes, predicate, __builtin_return_address(0)));
}
