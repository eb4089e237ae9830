// The CUDA kernels that write a value for each bucket: probabilities, rebinned masses and their
// logarithms.
#include "cuda/launch.cuh"
#include "cuda/rebin.cuh"
#include "kernels/backward/rebin.h"
#include "kernels/forward/log_mass.h"

namespace bardist::BARDIST_TARGET {

void run_rebin(const Call& call, const Launch& launch) {
  dispatch_direction<Rebin, RebinBackward>(call, launch);
}

void run_probs(const Call& call, const Launch& launch) {
  dispatch_direction<Probs, ProbsBackward>(call, launch);
}

void run_log_probs(const Call& call, const Launch& launch) {
  dispatch_direction<LogProbs, LogProbsBackward>(call, launch);
}

void run_log_mass(const Call& call, const Launch& launch) { dispatch_dtype<LogMass>(call, launch); }

cudaError_t load_smallest_kernel() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, run_tiles<LogMass<float>, kBlock>);
}

}  // namespace bardist::BARDIST_TARGET
