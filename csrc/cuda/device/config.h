// What the shared code needs to know of a GPU; see cpu/device/config.h.
#pragma once

#include "core/platform.h"

namespace bardist::BARDIST_TARGET {

constexpr int kLanes = 1;
// Shared memory is scarcer than arithmetic.
constexpr size_t kScratchAlignment = 32;
constexpr int kLowestStoredHeight = 2;
constexpr bool kHasHardwareExp2 = true;  // for float32

}  // namespace bardist::BARDIST_TARGET
