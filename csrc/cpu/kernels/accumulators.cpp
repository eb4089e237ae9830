// Each way of adding up terms, once for each type of the sums.
#include "cpu/accumulators.h"

namespace bardist::BARDIST_TARGET {

BARDIST_ACCUMULATORS(template, float)
BARDIST_ACCUMULATORS(template, double)

}  // namespace bardist::BARDIST_TARGET
