// What the shared code needs to know of a CPU.
//
// The shared code includes "device/NAME.h", and the include path chooses between this directory and
// cuda/device/. Both have the same headers, which define the same names.
#pragma once

#include "core/platform.h"

namespace bardist::BARDIST_TARGET {

constexpr int kLanes = BARDIST_LANES;     // the items that one member of a team processes at once
constexpr size_t kScratchAlignment = 64;  // a cache line
constexpr int kLowestStoredHeight = 1;  // of the nodes whose integrals are stored (scan/segment.h)
constexpr bool kHasHardwareExp2 = false;

}  // namespace bardist::BARDIST_TARGET
