// A straight line.
#pragma once

#include "core/platform.h"

namespace bardist::BARDIST_TARGET {

struct Line {
  double constant = 0, slope = 0;

  BARDIST_FN double at(double x) const { return multiply_add(slope, x, constant); }
  BARDIST_FN Line operator+(const Line& other) const {
    return {constant + other.constant, slope + other.slope};
  }
  BARDIST_FN Line operator*(double factor) const { return {constant * factor, slope * factor}; }
};

}  // namespace bardist::BARDIST_TARGET
