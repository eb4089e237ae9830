// A GPU's kernels for queries: each thread takes one query.
#pragma once

#include "cuda/launch.cuh"
#include "kernels/backward/evaluate.h"
#include "kernels/forward/evaluate.h"

namespace bardist::BARDIST_TARGET {

template <template <class> class AnyQuery>
struct QueryKernels {
  template <class T>
  using Forward = Evaluate<T, AnyQuery<T>>;
  template <class T>
  using Backward = EvaluateBackward<T, AnyQuery<T>>;

  static void run(const Call& call, const Launch& launch) {
    dispatch_direction<Forward, Backward>(call, launch);
  }
};

}  // namespace bardist::BARDIST_TARGET
