// The factors that turn a row's masses into densities.
#pragma once

#include "core/row.h"

namespace bardist::BARDIST_TARGET {

// Each bucket's highest density for a unit of mass, in the length unit; 0 for a point mass.
template <AnyTeam Team, class T>
BARDIST_CPU_NOINLINE void fill_peak_densities(const Team& team, const Grid& grid, T* peak) {
  const double unit = grid.length_unit();
  grid.each_bucket(team, [=](int k, const Bucket& bucket) {
    const double limit = Precision<T>::kLargest / (2 * Precision<T>::kMaxMass);
    const T density = T(min(bucket.peak_density() * unit, limit));
    peak[k] = bucket.width() > 0 ? density : 0;
  });
}

}  // namespace bardist::BARDIST_TARGET
