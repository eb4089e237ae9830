// The CUDA kernels that read exponents and no sum tree: entropy, divergence and mode.
#include "cuda/launch.cuh"
#include "kernels/backward/divergence.h"
#include "kernels/backward/entropy.h"
#include "kernels/forward/mode.h"

namespace bardist::BARDIST_TARGET {

template <class T>
using RecomputingEntropyBackward = EntropyBackward<T, false>;

void run_entropy(const Call& call, const Launch& launch) {
  dispatch_direction<Entropy, RecomputingEntropyBackward>(call, launch);
}

void run_divergence(const Call& call, const Launch& launch) {
  dispatch_direction<Divergence, DivergenceBackward>(call, launch);
}

void run_mode(const Call& call, const Launch& launch) { dispatch_dtype<Mode>(call, launch); }

}  // namespace bardist::BARDIST_TARGET
