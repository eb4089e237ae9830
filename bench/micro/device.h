// Where a microbenchmark runs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/targets.h"

struct Device {
  std::string name;
  int64_t rows;  // enough not to fit in its cache

  Device(std::string name, int64_t rows) : name(std::move(name)), rows(rows) {}
  virtual ~Device() = default;

  virtual std::shared_ptr<void> upload(const std::vector<float>& values) = 0;
  // Both return when the work is done.
  virtual void run(const bardist::Call& call) = 0;
  virtual void read(const void* values, size_t count) = 0;
};

std::unique_ptr<Device> make_gpu();  // for a GPU that `find_unusable_reason` accepts
