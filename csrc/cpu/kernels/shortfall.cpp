// The CPU kernels of expected shortfall.
#include "queries/shortfall.h"
#include "cpu/evaluate.h"

namespace bardist::BARDIST_TARGET {

void run_shortfall(const Call& call, const Launch& launch) {
  QueryKernels<Shortfall>::run(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
