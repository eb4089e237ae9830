// The launcher, as a function for host.py. compiler.py defines KERNELS, and includes their headers.
#include <cstdio>
#include <map>
#include <string>

#include "cuda/launch.cuh"

// A `Call` in a layout that host.py can rely on.
struct Request {
  struct Matrix {
    void* data;
    int64_t dtype, row_stride;
    operator bardist::Matrix() const { return {data, bardist::Dtype(dtype), row_stride, 1}; }
  };
  const char* quantity;
  int64_t rows, buckets, columns, accumulate;
  double temperature, scale;
  Matrix logits, borders, log_weights, argument, result, grad_logits;
};

namespace {

bardist::Call make_call(const Request& request) {
#define BARDIST_ENTRY(name, ...) {#name, bardist::Quantity::name},
  const std::map<std::string, bardist::Quantity> quantities{BARDIST_QUANTITIES(BARDIST_ENTRY)};
  bardist::Call call;
  call.quantity = quantities.at(request.quantity);
  call.rows = request.rows;
  call.buckets = int(request.buckets);
  call.columns = request.columns;
  call.logits = request.logits;
  call.borders = request.borders;
  call.log_weights = request.log_weights;
  call.temperature = request.temperature;
  call.lower_tail = call.upper_tail = true;
  call.argument = request.argument;
  call.result = request.result;
  call.scale = request.scale;
  call.accumulate = request.accumulate;
  call.grad_logits = request.grad_logits.data;
  return call;
}

}  // namespace

// As `cuda::run`. Returns false after an exception.
extern "C" bool run(const Request* request, void* (*allocate)(void*, size_t)) try {
  using namespace bardist::cuda;
  // The budgets are those of the tuned instance, so the general one need not be compiled.
  const bardist::Call call = make_call(*request);
#define BARDIST_LAUNCH(name, backward, ...)                                             \
  if (call.quantity == bardist::Quantity::name && bool(call.grad_logits) == backward) { \
    launch_instances<__VA_ARGS__, kBlock, kBlock>(call, {.allocate = allocate});        \
  }
  KERNELS(BARDIST_LAUNCH)
  return true;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return false;
}
