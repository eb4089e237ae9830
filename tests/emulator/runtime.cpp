// CUDA's host functions, for a small device that environment variables can change.
#include <cstdlib>
#include <map>

#include "emulator.h"

namespace emulator {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024, kMaxParameterBytes = 4096;

std::map<const void*, int> opted_in_bytes;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string last_fault;

int shared_limit() { return std::min(setting("EMULATOR_SHARED_KB", 99) * 1024, kMaxSharedBytes); }

size_t get_shared_limit(const void* function) {
  const auto entry = opted_in_bytes.find(function);
  return std::min(entry == opted_in_bytes.end() ? kDefaultSharedBytes : entry->second,
                  shared_limit());
}

cudaError_t record(cudaError_t error) {
  if (error != cudaSuccess) last_error = error;
  return error;
}

}  // namespace

__attribute__((visibility("default"))) Counters counters;

int setting(const char* name, int fallback) {
  const char* const value = std::getenv(name);
  return value ? std::atoi(value) : fallback;
}

cudaError_t launch(const Grid& grid) {
  const unsigned threads = grid.threads.x * grid.threads.y;
  if (grid.blocks.x == 0 || grid.blocks.y != 1 || threads == 0 || threads > kMaxThreads) {
    return record(cudaErrorInvalidConfiguration);
  }
  if (grid.shared_bytes > get_shared_limit(grid.function) ||
      grid.parameter_bytes > kMaxParameterBytes) {
    return record(cudaErrorInvalidValue);
  }
  if (counters.launches < std::ssize(counters.blocks))
    counters.blocks[counters.launches] = grid.blocks.x;
  ++counters.launches;
  last_fault = run_grid(grid);
  return record(last_fault.empty() ? cudaSuccess : cudaErrorLaunchFailure);
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    case cudaErrorLaunchFailure:
      return last_fault.c_str();
    default:
      return "another error";
  }
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  ++counters.attribute_queries;
  switch (name) {
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = std::min(kDefaultSharedBytes, shared_limit());
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = shared_limit();
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = shared_limit() + 1024;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = setting("EMULATOR_MULTIPROCESSORS", 2);
      break;
  }
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute name, int value) {
  if (name != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > shared_limit()) return record(cudaErrorInvalidValue);
  opted_in_bytes[function] = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return record(cudaError_t(setting("EMULATOR_ATTRIBUTES_ERROR", cudaSuccess)));
}

// One block at a time, so that a few rows are enough for each block to take several.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function, int,
                                                          size_t shared_bytes) {
  ++counters.occupancy_queries;
  *blocks = shared_bytes <= get_shared_limit(function);
  return cudaSuccess;
}
