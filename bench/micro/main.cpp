// Every kernel on each instruction set and on CUDA, in bytes of logits per second, beside a plain
// read. The rows have 5,000 float32 buckets, and the CPU uses one thread.
#include <benchmark/benchmark.h>

#include <cmath>
#include <cstdio>
#include <functional>
#include <random>

#include "device.h"

using bardist::Call;
using bardist::Quantity;

namespace {

constexpr int kBuckets = 5000;

struct Cpu : Device {
  bardist::InstructionSet set;

  explicit Cpu(bardist::InstructionSet set) : Device(set.name, 4000), set(set) {}

  std::shared_ptr<void> upload(const std::vector<float>& values) override {
    const auto copy = std::make_shared<std::vector<float>>(values);
    return {copy, copy->data()};
  }

  void run(const Call& call) override { set.run(call, {}); }

  // One value of every cache line, so that memory and not the instruction set sets the pace.
  void read(const void* values, size_t count) override {
    uint32_t bits = 0;
    for (size_t i = 0; i < count; i += 16) bits ^= static_cast<const uint32_t*>(values)[i];
    benchmark::DoNotOptimize(bits);
  }
};

std::vector<float> tabulate(int64_t count, const std::function<double(int64_t)>& value) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = float(value(i));
  return values;
}

struct Arrays {
  std::shared_ptr<void> logits, borders, new_borders, levels, result, gradient;

  explicit Arrays(Device& device) {
    std::minstd_rand random;
    const auto border = [](int64_t k) { return std::sinh(8.0 * k / kBuckets - 4); };
    // Positive, so that they also serve as masses and as a result's gradient.
    const auto values =
        tabulate(device.rows * kBuckets, [&](int64_t) { return 1 + random() % 1000 / 100.; });
    logits = device.upload(values), result = device.upload(values),
    gradient = device.upload(values);
    borders = device.upload(tabulate(kBuckets + 1, border));
    new_borders = device.upload(tabulate(kBuckets + 1, [&](int64_t k) { return 0.9 * border(k); }));
    // These are also the points, and their bits the seed.
    levels =
        device.upload(tabulate(100, [](int64_t i) { return (i * 37 + 80) % 100 / 100. + 0.005; }));
  }
};

int results_per_row(Quantity quantity) {
  if (quantity >= Quantity::probs) return kBuckets;
  const bool is_pair = quantity == Quantity::central_interval ||
                       quantity == Quantity::shortest_interval || quantity == Quantity::moments;
  return is_pair ? 2 : 1;
}

bool has_backward_kernel(Quantity quantity) {
#define BARDIST_GRADIENT(name, op, results, gradient, ...) #gradient,
  const std::string gradients[] = {BARDIST_QUANTITIES(BARDIST_GRADIENT)};
  return gradients[int(quantity)] == "kernel";
}

void add_benchmarks(const std::shared_ptr<Device>& device) {
  const auto arrays = std::make_shared<Arrays>(*device);
  const auto add = [&](const std::string& name, std::function<void()> work) {
    benchmark::RegisterBenchmark(
        (device->name + "/" + name).c_str(),
        [=](benchmark::State& state) {
          for (auto _ : state) work();
          state.SetBytesProcessed(state.iterations() * device->rows * kBuckets * sizeof(float));
        })
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  };
  add("read", [=] { device->read(arrays->logits.get(), device->rows * kBuckets); });

  const auto add_kernel = [&](const std::string& name, Quantity quantity, int columns) {
    Call call;
    call.quantity = quantity, call.rows = device->rows, call.buckets = kBuckets;
    call.columns = call.result.row_stride = columns, call.lower_tail = call.upper_tail = true;
    call.logits.data = arrays->logits.get(), call.logits.row_stride = kBuckets;
    call.borders.data = arrays->borders.get(), call.result.data = arrays->result.get();
    call.argument.data = (quantity == Quantity::rebin ? arrays->new_borders : arrays->levels).get();
    if (quantity == Quantity::divergence) call.argument = call.logits;
    add(name, [=] { device->run(call); });
    if (!has_backward_kernel(quantity)) return;
    call.result.data = call.logits.data, call.grad_logits = arrays->gradient.get();
    add(name + "/backward", [=] { device->run(call); });
  };
#define BARDIST_ADD(name, ...) add_kernel(#name, Quantity::name, results_per_row(Quantity::name));
  BARDIST_QUANTITIES(BARDIST_ADD)
  add_kernel("icdf/9", Quantity::icdf, 9);
  add_kernel("icdf/99", Quantity::icdf, 99);
  add_kernel("draws/100", Quantity::draws, 100);
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  for (const auto& set : bardist::list_instruction_sets())
    add_benchmarks(std::make_shared<Cpu>(set));
#ifdef BARDIST_CUDA_ARCHITECTURES
  if (const char* reason = bardist::cuda::find_unusable_reason(0)) {
    std::printf("Skipping CUDA: %s\n", reason);
  } else {
    add_benchmarks(make_gpu());
  }
#endif
  benchmark::RunSpecifiedBenchmarks();
}
