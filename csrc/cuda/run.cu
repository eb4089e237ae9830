// The entry points of the CUDA kernels.
#include "core/dispatch.h"
#include "cuda/plan.h"

namespace bardist::cuda {

void run(const Call& call, const Launch& launch) {
  check(cudaSetDevice(launch.device));
  dispatch_quantity(call, launch);
}

const char* find_unusable_reason(int device) {
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = load_smallest_kernel();
  // These last as long as the process: no code for this GPU, a driver too old for the code, or PTX
  // that the driver cannot or may not compile.
  if (is_one_of(error, cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction,
                cudaErrorSymbolNotFound, cudaErrorInsufficientDriver,
                cudaErrorUnsupportedPtxVersion, cudaErrorJitCompilerNotFound,
                cudaErrorJitCompilationDisabled)) {
    cudaGetLastError();
    return cudaGetErrorString(error);
  }
  check(error);
  return nullptr;
}

}  // namespace bardist::cuda
