// The CUDA kernels of expected shortfall.
#include "cuda/evaluate.cuh"
#include "queries/shortfall.h"

namespace bardist::BARDIST_TARGET {

void run_shortfall(const Call& call, const Launch& launch) {
  QueryKernels<Shortfall>::run(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
