// What the emulator's parts share.
//
// Blocks run one after another, with a fiber for each thread. The kernels are compiled with
// ThreadSanitizer's instrumentation, which here calls memory.cpp on every load and store. A launch
// fails at the first of these, whatever order the threads ran in:
//
// - two accesses to one address, one of them a write, that no barrier orders;
// - an access outside the call's arrays, a misaligned one, or a write to an input;
// - a read of what was never written;
// - a barrier, shuffle or vote that its threads do not all reach by the same calls.
#pragma once

#include <string>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {

constexpr int kWarp = warpSize, kMaxThreads = 256, kMaxSharedBytes = 227 * 1024;

// runtime.cpp

// What the host has asked for. Tests read and reset them, as the symbol `emulator_counters`.
struct Counters {
  int64_t calls, attribute_queries, occupancy_queries, workspace_bytes;
  int64_t launches, blocks[4];  // of the first launches
};
extern Counters counters asm("emulator_counters");

// The environment variable of this name, read anew each time so that a test can change it.
int setting(const char* name, int fallback);

// threads.cpp

// The running thread's index in its block, and its stack.
extern int current;
extern uintptr_t stack_start;
constexpr size_t kStackBytes = 128 * 1024 + 320;  // the odd part spreads stacks over the cache

bool in_kernel();
// Returns the fault that stopped the grid, or nothing.
std::string run_grid(const Grid& grid);
// Stops the grid. The report ends with the running thread's calls, and then with `other_location`.
[[noreturn]] void fail(const std::string& fault, const void* other_location = nullptr);

// memory.cpp

enum class Usage { input, output, update, scratch };

// The global memory that kernels may touch. Only an input or an update starts with values.
void forget_arrays();
void declare_array(const char* name, const void* data, size_t bytes, Usage usage);
void declare_grid(const Grid& grid);
// Returns a description of the first output element that no kernel wrote, or nothing.
std::string find_unwritten_output();

// source_lines.cpp

// One line for each function, inlined or not, that the calls before these addresses are in.
std::string source_lines(const std::vector<const void*>& return_addresses);

}  // namespace emulator
