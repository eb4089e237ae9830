// The CUDA kernels of the CRPS.
#include "cuda/evaluate.cuh"
#include "queries/crps.h"

namespace bardist::BARDIST_TARGET {

void run_crps(const Call& call, const Launch& launch) { QueryKernels<Crps>::run(call, launch); }

}  // namespace bardist::BARDIST_TARGET
