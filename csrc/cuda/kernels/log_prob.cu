// The CUDA kernels of the log density.
#include "cuda/evaluate.cuh"
#include "queries/log_prob.h"

namespace bardist::BARDIST_TARGET {

void run_log_prob(const Call& call, const Launch& launch) {
  QueryKernels<LogProb>::run(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
