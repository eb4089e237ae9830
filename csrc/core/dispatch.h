// From a call to its kernel. Each family of kernels has its own translation unit.
#pragma once

#include "core/platform.h"
#include "core/targets.h"

namespace bardist::BARDIST_TARGET {

#define BARDIST_DECLARE(name, op, results, gradient, kernel) \
  void run_##kernel(const Call& call, const Launch& launch);
BARDIST_QUANTITIES(BARDIST_DECLARE)
#undef BARDIST_DECLARE

inline void dispatch_quantity(const Call& call, const Launch& launch) {
  if (call.rows == 0) return;
#define BARDIST_CASE(name, op, results, gradient, kernel) \
  case Quantity::name:                                    \
    return run_##kernel(call, launch);
  switch (call.quantity) { BARDIST_QUANTITIES(BARDIST_CASE) }
#undef BARDIST_CASE
}

// cpu/launch.h and cuda/launch.cuh each define it.
template <class AnyKernel>
void launch_kernel(const Call& call, const Launch& launch);

// Launches `AnyKernel<T>`, where T is the type of the call's sums.
template <template <class> class AnyKernel>
void dispatch_dtype(const Call& call, const Launch& launch) {
  if (call.logits.dtype == Dtype::float64) return launch_kernel<AnyKernel<double>>(call, launch);
  launch_kernel<AnyKernel<float>>(call, launch);
}

template <template <class> class Forward, template <class> class Backward>
void dispatch_direction(const Call& call, const Launch& launch) {
  if (call.grad_logits || call.grad_argument) return dispatch_dtype<Backward>(call, launch);
  dispatch_dtype<Forward>(call, launch);
}

}  // namespace bardist::BARDIST_TARGET
