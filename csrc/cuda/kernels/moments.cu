// The CUDA kernels of the mean and the variance.
#include "cuda/launch.cuh"
#include "kernels/backward/moments.h"

namespace bardist::BARDIST_TARGET {

void run_moments(const Call& call, const Launch& launch) {
  dispatch_direction<Moments, MomentsBackward>(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
