// The CPU kernels of the log density.
#include "queries/log_prob.h"
#include "cpu/evaluate.h"

namespace bardist::BARDIST_TARGET {

void run_log_prob(const Call& call, const Launch& launch) {
  QueryKernels<LogProb>::run(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
