// A stand-in for the CUDA runtime. It describes an H100, and passes each launch on to host.py.
#include <cuda_runtime_api.h>

#include <map>

#include "cuda/plan.cu"  // host code, which nvcc would only parse twice

// The stand-in's part in Python. Kernels go by their mangled names.
struct Callbacks {
  int (*resident_blocks)(const char* kernel, int threads, size_t shared_bytes);
  void (*launch)(const char* kernel, const dim3* grid, const dim3* block, size_t shared_bytes,
                 void** arguments);
};

namespace {

Callbacks callbacks;

// Kernels register before this file's variables are initialised.
std::map<const void*, const char*>& kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

}  // namespace

extern "C" {

void set_callbacks(const Callbacks* input) { callbacks = *input; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> h100{
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 * 1024},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 * 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
  };
  *value = h100.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel,
                                                          int threads, size_t shared_bytes) {
  *blocks = callbacks.resident_blocks(kernel_names().at(kernel), threads, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  callbacks.launch(kernel_names().at(kernel), &grid, &block, shared_bytes, arguments);
  return cudaSuccess;
}

void record_kernel(void**, const void* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

int do_nothing() { return cudaSuccess; }

}  // extern "C"
