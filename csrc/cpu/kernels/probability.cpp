// The CPU kernels of the cdf, the sf and their logarithms.
#include "queries/probability.h"
#include "cpu/evaluate.h"

namespace bardist::BARDIST_TARGET {

void run_probability(const Call& call, const Launch& launch) {
  QueryKernels<Probability>::run(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
