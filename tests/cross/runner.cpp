// Runs kernel calls that arrive on standard input, for a processor that has no Python here.
//
// A call is a `Header`, then each array as an `ArrayHeader` and its bytes. The result and the two
// gradients are sent back. remote.py writes the fields in the order that they have here.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "core/targets.h"

using namespace bardist;

namespace {

struct Header {
  int64_t quantity, rows, buckets, columns, lower_tail, upper_tail, accumulate, fills_result;
  double temperature, scale;
};

struct ArrayHeader {
  int64_t dtype, row_stride, bytes;
};

// Reads itself from standard input.
class Array {
 public:
  Array() {
    if (std::fread(&header, sizeof header, 1, stdin) != 1) std::exit(1);
    bytes.resize(header.bytes);
    if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(1);
  }

  Matrix matrix() { return {bytes.data(), Dtype(header.dtype), header.row_stride, 1}; }
  void send() const { std::fwrite(bytes.data(), 1, bytes.size(), stdout); }

 private:
  ArrayHeader header;
  std::vector<char> bytes;
};

}  // namespace

int main() {
  for (Header header; std::fread(&header, sizeof header, 1, stdin) == 1;) {
    Array logits, borders, log_weights, argument, result, grad_logits, grad_argument;
    Call call;
    call.quantity = Quantity(header.quantity);
    call.rows = header.rows;
    call.buckets = int(header.buckets);
    call.columns = header.columns;
    call.logits = logits.matrix();
    call.borders = borders.matrix();
    call.log_weights = log_weights.matrix();
    call.temperature = header.temperature;
    call.lower_tail = header.lower_tail != 0;
    call.upper_tail = header.upper_tail != 0;
    call.argument = argument.matrix();
    call.result = result.matrix();
    call.scale = header.scale;
    call.accumulate = header.accumulate != 0;
    call.fills_result = header.fills_result != 0;
    call.grad_logits = grad_logits.matrix().data;
    call.grad_argument = static_cast<double*>(grad_argument.matrix().data);
    list_instruction_sets().back().run(call, {.thread_count = 2});
    for (const Array* output : {&result, &grad_logits, &grad_argument}) output->send();
    std::fflush(stdout);
  }
}
