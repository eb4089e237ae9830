// Stands between the module and `cuda::run`, to tell the emulator which arrays a call may touch.
#include <mutex>
#include <stdexcept>
#include <string_view>

#include "core/targets.h"
#include "emulator.h"

namespace bardist {

// The linker's --wrap gives these two their meaning.
void unchecked_run(const Call& call, const Launch& launch) asm("__real_" RUN_SYMBOL);
void checked_run(const Call& call, const Launch& launch) asm("__wrap_" RUN_SYMBOL);

namespace {

using emulator::declare_array;
using emulator::Usage;

size_t get_item_size(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::float16 || dtype == Dtype::bfloat16 ? 2 : 8;
}

void declare_matrix(const char* name, const Matrix& matrix, int64_t rows, int64_t columns,
                    Usage usage) {
  const int64_t last = (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride;
  declare_array(name, matrix.data, columns ? (last + 1) * get_item_size(matrix.dtype) : 0, usage);
}

struct Signature {
  std::string_view op;
  int results;
};

#define SIGNATURE(name, op, results, ...) {#op, results},
constexpr Signature kSignatures[] = {BARDIST_QUANTITIES(SIGNATURE)};

int64_t argument_columns(const Call& call) {
  const auto [op, results] = kSignatures[int(call.quantity)];
  if (op == "invert" || op == "evaluate") return call.columns / results;
  return op == "rebin" ? call.columns + 1 : op == "divergence" ? call.buckets : 1;
}

void declare_arrays(const Call& call) {
  const bool backward = call.grad_logits || call.grad_argument;
  const bool updates = call.accumulate || call.result.data == call.logits.data;
  const size_t logit_bytes = get_item_size(call.logits.dtype);
  emulator::forget_arrays();
  // The result comes first, as it may also be the logits.
  declare_matrix("result", call.result, call.rows, call.columns,
                 backward  ? Usage::input
                 : updates ? Usage::update
                           : Usage::output);
  declare_matrix("logits", call.logits, call.rows, call.buckets, Usage::input);
  declare_matrix("borders", call.borders, call.rows, call.buckets + 1, Usage::input);
  declare_matrix("argument", call.argument, call.rows, argument_columns(call), Usage::input);
  declare_matrix("log-weights", call.log_weights, 1, call.buckets, Usage::input);
  declare_array("logits' gradient", call.grad_logits, call.rows * call.buckets * logit_bytes,
                Usage::output);
  const size_t row_bytes = call.quantity == Quantity::divergence
                               ? call.buckets * get_item_size(call.argument.dtype)
                               : call.columns * sizeof(double);
  declare_array("argument's gradient", call.grad_argument, call.rows * row_bytes, Usage::output);
}

}  // namespace

void checked_run(const Call& call, const Launch& launch) {
  static std::mutex one_call_at_a_time;
  const std::lock_guard lock(one_call_at_a_time);
  declare_arrays(call);
  ++emulator::counters.calls;
  Launch checked = launch;
  checked.allocator = const_cast<Launch*>(&launch);
  checked.allocate = [](void* allocator, size_t bytes) {
    const Launch& original = *static_cast<const Launch*>(allocator);
    void* const workspace = original.allocate(original.allocator, bytes);
    declare_array("workspace", workspace, bytes, Usage::scratch);
    emulator::counters.workspace_bytes += bytes;
    return workspace;
  };
  unchecked_run(call, checked);
  if (const std::string fault = emulator::find_unwritten_output(); !fault.empty()) {
    throw std::runtime_error(fault);
  }
}

}  // namespace bardist
