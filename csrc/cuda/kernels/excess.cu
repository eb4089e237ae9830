// The CUDA kernels of expected improvement.
#include "cuda/evaluate.cuh"
#include "queries/excess.h"

namespace bardist::BARDIST_TARGET {

void run_excess(const Call& call, const Launch& launch) { QueryKernels<Excess>::run(call, launch); }

}  // namespace bardist::BARDIST_TARGET
