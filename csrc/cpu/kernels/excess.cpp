// The CPU kernels of expected improvement.
#include "queries/excess.h"
#include "cpu/evaluate.h"

namespace bardist::BARDIST_TARGET {

void run_excess(const Call& call, const Launch& launch) { QueryKernels<Excess>::run(call, launch); }

}  // namespace bardist::BARDIST_TARGET
