// The CUDA kernels of smallest regions and shortest intervals.
#include "cuda/launch.cuh"
#include "kernels/forward/region.h"
#include "kernels/forward/shortest.h"

namespace bardist::BARDIST_TARGET {

void run_region(const Call& call, const Launch& launch) { dispatch_dtype<Region>(call, launch); }

void run_region_score(const Call& call, const Launch& launch) {
  dispatch_dtype<RegionScore>(call, launch);
}

void run_shortest_interval(const Call& call, const Launch& launch) {
  dispatch_dtype<ShortestInterval>(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
