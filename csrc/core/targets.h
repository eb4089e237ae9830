// The entry points of each compilation of the kernels.
#pragma once

#include <vector>

#include "core/call.h"

namespace bardist {

// Where a call runs.
struct Launch {
  int thread_count = 1;  // on a CPU

  // On a GPU. A call invokes `allocate(allocator, bytes)` at most once, for a workspace that must
  // stay valid until the stream has passed the call.
  int device = 0;
  void* stream = nullptr;
  void* (*allocate)(void* allocator, size_t bytes) = nullptr;
  void* allocator = nullptr;
};

namespace baseline {
void run(const Call& call, const Launch& launch);
}
namespace avx2 {
void run(const Call& call, const Launch& launch);
}
namespace avx512 {
void run(const Call& call, const Launch& launch);
}

struct InstructionSet {
  const char* name;
  void (*run)(const Call& call, const Launch& launch);
};

// Those in this build that this processor can run, from the slowest to the fastest.
std::vector<InstructionSet> list_instruction_sets();

// For an array in the CPU's memory that nothing has touched yet. With small pages, touching a large
// one can take longer than computing its values.
void prefer_huge_pages(void* array, size_t bytes);

// Both functions make their device the current one; the caller restores its own.
namespace cuda {

// Enqueues the call, and never synchronises. Throws std::runtime_error if CUDA reports an error.
void run(const Call& call, const Launch& launch);

// Null if the kernels can run on the device, else the reason.
const char* find_unusable_reason(int device);

}  // namespace cuda
}  // namespace bardist
