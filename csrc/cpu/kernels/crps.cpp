// The CPU kernels of the CRPS.
#include "queries/crps.h"
#include "cpu/evaluate.h"

namespace bardist::BARDIST_TARGET {

void run_crps(const Call& call, const Launch& launch) { QueryKernels<Crps>::run(call, launch); }

}  // namespace bardist::BARDIST_TARGET
