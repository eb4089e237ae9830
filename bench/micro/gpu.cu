#include <cuda_runtime.h>

#include <stdexcept>

#include "device.h"

namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

std::shared_ptr<void> allocate(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

__global__ void read_all(const float4* values, size_t count, float* sink) {
  float sum = 0;
  const size_t step = size_t{gridDim.x} * blockDim.x;
#pragma unroll 8
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    sum += (values[i].x + values[i].y) + (values[i].z + values[i].w);
  }
  if (sum != sum) *sink = sum;  // never, but the compiler cannot know
}

struct Gpu : Device {
  Gpu() : Device("cuda", 100000) {}

  std::shared_ptr<void> upload(const std::vector<float>& values) override {
    const size_t bytes = values.size() * sizeof(float);
    auto copy = allocate(bytes);
    check(cudaMemcpy(copy.get(), values.data(), bytes, cudaMemcpyHostToDevice));
    return copy;
  }

  void run(const bardist::Call& call) override {
    const auto get_workspace = [](void* allocator, size_t bytes) {
      Gpu& gpu = *static_cast<Gpu*>(allocator);
      if (bytes > gpu.workspace_bytes) gpu.workspace = allocate(gpu.workspace_bytes = bytes);
      return gpu.workspace.get();
    };
    bardist::cuda::run(call, {.allocate = get_workspace, .allocator = this});
    check(cudaDeviceSynchronize());
  }

  void read(const void* values, size_t count) override {
    read_all<<<2048, 256>>>(static_cast<const float4*>(values), count / 4,
                            static_cast<float*>(sink.get()));
    check(cudaDeviceSynchronize());
  }

  std::shared_ptr<void> workspace, sink = allocate(sizeof(float));
  size_t workspace_bytes = 0;
};

}  // namespace

std::unique_ptr<Device> make_gpu() { return std::make_unique<Gpu>(); }
