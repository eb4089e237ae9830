// The part of CUDA that csrc/cuda/ uses, for a host compiler. emulator.h says what is checked.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// The instrumentation leaves out the copies that stay calls.
#ifdef __SANITIZE_THREAD__
extern "C" void* memcpy(void*, const void*, size_t) noexcept asm("checked_memcpy");
#endif

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Only dynamic shared memory is emulated. This makes a static array in a kernel fail to compile.
#define __shared__ __attribute__((section(".bss")))

#define EMULATOR_VECTORS(name, T)                            \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
#undef EMULATOR_VECTORS

struct dim3 {
  unsigned x, y;
  constexpr dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInitializationError = 3,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorStubLibrary = 34,
  cudaErrorInsufficientDriver = 35,
  cudaErrorCallRequiresNewerDriver = 36,
  cudaErrorDevicesUnavailable = 46,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorNoDevice = 100,
  cudaErrorInvalidDevice = 101,
  cudaErrorInvalidKernelImage = 200,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorInvalidPtx = 218,
  cudaErrorJitCompilerNotFound = 221,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorJitCompilationDisabled = 223,
  cudaErrorSymbolNotFound = 500,
  cudaErrorLaunchFailure = 719,
  cudaErrorSystemDriverMismatch = 803,
  cudaErrorCompatNotSupportedOnDevice = 804,
};

namespace emulator {

// These never change in a thread's life.
__attribute__((const)) dim3 thread_index();
__attribute__((const)) dim3 block_index();
__attribute__((const)) dim3 block_shape();
__attribute__((const)) dim3 grid_shape();
__attribute__((const)) int lane();

uint64_t shuffle_bits(unsigned lanes, uint64_t bits, int source_lane);

// A source outside the thread's group of `width` lanes stands for the thread itself.
template <class T>
T shuffle(unsigned lanes, T value, int source_lane, int width) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
  const bool in_group = (source_lane & -width) == (lane() & -width);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(lanes, bits, in_group ? source_lane : lane());
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct Grid {
  const void* function;
  dim3 blocks, threads;
  size_t shared_bytes;
  void (*run_thread)(const void* parameters);
  const void* parameters;
  size_t parameter_bytes;
};

cudaError_t launch(const Grid& grid);

}  // namespace emulator

#define threadIdx (::emulator::thread_index())
#define blockIdx (::emulator::block_index())
#define blockDim (::emulator::block_shape())
#define gridDim (::emulator::grid_shape())
constexpr int warpSize = 32;

int __syncthreads_or(int predicate);
inline int __syncthreads_and(int predicate) { return !__syncthreads_or(!predicate); }
inline void __syncthreads() { __syncthreads_or(0); }
void __syncwarp(unsigned lanes = ~0u);
unsigned __ballot_sync(unsigned lanes, int predicate);
inline int __any_sync(unsigned lanes, int predicate) { return !!__ballot_sync(lanes, predicate); }
inline int __all_sync(unsigned lanes, int predicate) { return !__ballot_sync(lanes, !predicate); }

template <class T>
T __shfl_sync(unsigned lanes, T value, int source, int width = warpSize) {
  return emulator::shuffle(lanes, value, (emulator::lane() & -width) | (source & (width - 1)),
                           width);
}
template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance, int width = warpSize) {
  return emulator::shuffle(lanes, value, emulator::lane() - int(distance), width);
}
template <class T>
T __shfl_down_sync(unsigned lanes, T value, unsigned distance, int width = warpSize) {
  return emulator::shuffle(lanes, value, emulator::lane() + int(distance), width);
}
// This one alone can read from an earlier group.
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int flipped, int width = warpSize) {
  const int source = emulator::lane() ^ flipped;
  return emulator::shuffle(lanes, value, source, source < emulator::lane() ? warpSize : width);
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

namespace emulator {
void check_read_only(const void* address, size_t bytes);
}

template <class T>
T __ldg(const T* address) {
  emulator::check_read_only(address, sizeof(T));
  return *address;
}

using cudaStream_t = void*;
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};
enum cudaDeviceAttr {
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMultiProcessorCount,
};
struct cudaFuncAttributes {};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);
cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute name, int value);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function);
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, size_t shared_bytes);

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute name, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), name, value);
}

template <class... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Parameters...)) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

template <class... Parameters>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks,
                                                          void (*kernel)(Parameters...),
                                                          int threads, size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(
      blocks, reinterpret_cast<const void*>(kernel), threads, shared_bytes);
}

namespace emulator {
template <class... Parameters>
auto bind(void (*kernel)(Parameters...), const Parameters&... arguments) {
  return [=] { kernel(arguments...); };
}

template <class... Parameters, size_t... kIndex>
auto bind_pointers(void (*kernel)(Parameters...), void** pointers, std::index_sequence<kIndex...>) {
  return emulator::bind(kernel, *static_cast<Parameters*>(pointers[kIndex])...);
}
}  // namespace emulator

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                             void** pointers, size_t shared_bytes, cudaStream_t) {
  const auto bound =
      emulator::bind_pointers(kernel, pointers, std::index_sequence_for<Parameters...>());
  const auto run = [](const void* data) { (*static_cast<decltype(&bound)>(data))(); };
  return emulator::launch({reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes,
                           run, &bound, sizeof bound});
}
