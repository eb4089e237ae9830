// log(masses / scale), where the call's logits hold the masses. It may work in place.
#pragma once

#include "core/kernel.h"

namespace bardist::BARDIST_TARGET {

// Elementwise, so it takes both arrays as flat, a few rows at a time.
template <class T>
struct LogMass {
  using Sum = T;
  static constexpr bool kSplitsRows = false, kNeedsManyRegisters = false, kIsTuned = true;
  static constexpr ScratchContents kContents = ScratchContents::nothing;
  Call call;

  T power, factor;  // 1 / scale is factor / 2^power, and the power comes off exactly

  LogMass(const Call& call, const Layout&)
      : call(call),

        power(T(ilogb(call.scale))),
        factor(T(exp2(double(power)) / call.scale)) {}

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, int64_t first, int count, Columns) const {
    const T* const mass = static_cast<const T*>(call.logits.data) + first * call.buckets;
    T* const out = static_cast<T*>(call.result.data) + first * call.buckets;
    if (out != mass) team.generate(count * call.buckets, out, [=](int k) { return mass[k]; });
    team.update(count * call.buckets, out, [power = power, factor = factor](int, T x) {
      return log_over_power_of_two(x * factor, power);
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
