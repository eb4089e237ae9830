// Small kernels, each with one fault and without it, to show what the emulator reports.
#include "emulator.h"

namespace bardist::cuda {
extern __shared__ float4 shared_memory[];
}

namespace {

constexpr int kThreads = 64;

struct Arrays {
  const float* input;
  float* output;
};

// Each returns the thread's result.
using Body = float (*)(bool faulty, int rank, float* shared, Arrays arrays);

float read_after_write(bool faulty, int rank, float* shared, Arrays) {
  if (rank == 0) shared[0] = 1;
  faulty ? __syncwarp() : __syncthreads();
  return shared[0];
}

float write_after_reads(bool faulty, int rank, float* shared, Arrays) {
  if (rank == 0) shared[0] = 1;
  __syncthreads();
  const float value = shared[0];
  faulty ? __syncwarp() : __syncthreads();
  if (rank == 0) shared[0] = 2;
  return value;
}

float write_after_write(bool faulty, int rank, float* shared, Arrays) {
  reinterpret_cast<uint16_t*>(shared)[faulty ? rank / 2 : rank] = 0;
  return 1;
}

__attribute__((noinline)) float2 make_pair(float x) { return {x, x}; }

float race_on_returned_struct(bool faulty, int rank, float* shared, Arrays) {
  if (rank < 2) reinterpret_cast<float2*>(shared)[faulty ? 0 : rank] = make_pair(float(rank));
  return 1;
}

float barrier_of_other_lanes(bool faulty, int rank, float* shared, Arrays) {
  shared[rank] = 1;
  __syncwarp(0xFFu << (rank & 24));
  return shared[rank & ~(faulty ? 8 : 4)];
}

// Lane 0 reaches lane 2 only through lane 1.
float chain_of_barriers(bool faulty, int rank, float* shared, Arrays) {
  if (rank == 0) shared[0] = 1;
  if (rank < 2 && !faulty) __syncwarp(0b011);
  if (rank == 1 || rank == 2) __syncwarp(0b110);
  return rank == 2 ? shared[0] : 1;
}

float shuffle_as_barrier(bool faulty, int rank, float* shared, Arrays) {
  shared[rank] = 1;
  const int other = __shfl_xor_sync(~0u, rank, 1);
  if (!faulty) __syncwarp();
  return shared[other];
}

float race_between_blocks(bool faulty, int rank, float*, Arrays arrays) {
  return faulty && blockIdx.x == 1 ? arrays.output[rank] : 1;
}

float shared_of_earlier_block(bool faulty, int rank, float* shared, Arrays) {
  if (!faulty || blockIdx.x == 0) shared[rank] = 1;
  return shared[rank];
}

float beyond_shared(bool faulty, int rank, float* shared, Arrays) {
  return shared[rank + faulty * kThreads] = 1;
}

float beyond_input(bool faulty, int rank, float*, Arrays arrays) {
  return arrays.input[rank + faulty];
}

float write_to_input(bool faulty, int rank, float* shared, Arrays arrays) {
  return (faulty ? const_cast<float*>(arrays.input) : shared)[rank] = 1;
}

float misaligned_vector(bool faulty, int, float*, Arrays arrays) {
  const float4 vector = *reinterpret_cast<const float4*>(arrays.input + (faulty ? 2 : 4));
  return vector.x;
}

float stale_read_only_load(bool faulty, int rank, float*, Arrays arrays) {
  float* const local = arrays.output + blockIdx.x * kThreads + rank;
  *local = 1;
  return __ldg(faulty ? local : arrays.input);
}

float barrier_in_branches(bool faulty, int rank, float* shared, Arrays) {
  if (faulty && rank < 32) {
    shared[rank] = 1;
    __syncthreads();
    return shared[0];
  }
  __syncthreads();
  return 1;
}

float barrier_not_reached(bool faulty, int rank, float*, Arrays) {
  if (!faulty || rank > 0) __syncthreads();
  return 1;
}

float shuffle_outside_mask(bool faulty, int rank, float*, Arrays) {
  return __shfl_down_sync(0xFFu << (rank & 24), 1.0f, 1, faulty ? 32 : 8);
}

// The results that CUDA's programming guide gives, within groups of 8 lanes.
float exchanges(bool, int rank, float*, Arrays) {
  const int group = rank & ~7, location = rank & 7;
  bool right = __shfl_sync(~0u, rank, 11, 8) == group + 3;
  right &= __shfl_up_sync(~0u, double(rank), 2, 8) == (location < 2 ? rank : rank - 2);
  right &= __shfl_down_sync(~0u, float(rank), 2, 8) == (location > 5 ? rank : rank + 2);
  right &= __shfl_xor_sync(~0u, rank, 8, 8) == (rank & ~8);
  right &= __ballot_sync(0xFFu << (rank & 24), location == 1) == 2u << (rank & 24);
  right &= __any_sync(~0u, rank == 40) == (rank >= 32);
  right &= __syncthreads_or(rank == 40) && !__syncthreads_or(0);
  return right;
}

#define NAMED(body) {#body, body}
const std::pair<std::string, Body> kBodies[] = {
    NAMED(read_after_write),        NAMED(write_after_reads),      NAMED(write_after_write),
    NAMED(race_on_returned_struct), NAMED(barrier_of_other_lanes), NAMED(chain_of_barriers),
    NAMED(shuffle_as_barrier),      NAMED(race_between_blocks),    NAMED(shared_of_earlier_block),
    NAMED(beyond_shared),           NAMED(beyond_input),           NAMED(write_to_input),
    NAMED(misaligned_vector),       NAMED(stale_read_only_load),   NAMED(barrier_in_branches),
    NAMED(barrier_not_reached),     NAMED(shuffle_outside_mask),   NAMED(exchanges)};

__global__ void kernel(Body body, bool faulty, Arrays arrays) {
  float* const shared = reinterpret_cast<float*>(bardist::cuda::shared_memory);
  const float result = body(faulty, threadIdx.x, shared, arrays);
  arrays.output[blockIdx.x * kThreads + threadIdx.x] = result;
}

}  // namespace

// Runs two blocks on 64 inputs and 128 outputs, and returns CUDA's description of the outcome.
extern "C" __attribute__((visibility("default"))) const char* run_small_kernel(const char* name,
                                                                               bool faulty,
                                                                               const float* input,
                                                                               float* output) {
  using namespace emulator;
  forget_arrays();
  declare_array("input", input, kThreads * sizeof(float), Usage::input);
  declare_array("output", output, 2 * kThreads * sizeof(float), Usage::output);
  for (auto [known, body] : kBodies) {
    if (known != name) continue;
    Arrays arrays{input, output};
    void* pointers[] = {&body, &faulty, &arrays};
    return cudaGetErrorString(
        cudaLaunchKernel(kernel, 2, kThreads, pointers, kThreads * sizeof(float), nullptr));
  }
  return "no such kernel";
}
