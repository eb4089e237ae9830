// The CPU kernels of quantiles, central intervals and draws.
#include "queries/quantile.h"
#include "cpu/evaluate.h"

namespace bardist::BARDIST_TARGET {

void run_quantile(const Call& call, const Launch& launch) {
  QueryKernels<Quantile>::run(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
