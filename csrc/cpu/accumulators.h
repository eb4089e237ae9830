// All backward kernels of a CPU share the accumulators that cpu/kernels/accumulators.cpp compiles.
#pragma once

#include "cpu/team.h"
#include "kernels/backward/accumulator.h"

namespace bardist::BARDIST_TARGET {

#define BARDIST_ACCUMULATOR(declare, T, shape)                                                   \
  declare void TermAccumulator<T, shape>::prepare(const Team&, const Grid&) const;               \
  declare void TermAccumulator<T, shape>::begin(const Team&, bool) const;                        \
  declare void TermAccumulator<T, shape>::record(const Team&, const Row<T>&, int,                \
                                                 const Terms<Team::kBatch>&, Range, bool) const; \
  declare double TermAccumulator<T, shape>::end_round(const Team&, const Row<T>&, int, bool)     \
      const;                                                                                     \
  declare void TermAccumulator<T, shape>::finish(const Team&, const Row<T>&, int, double, bool,  \
                                                 bool) const;

#define BARDIST_ACCUMULATORS(declare, T)        \
  BARDIST_ACCUMULATOR(declare, T, Shape::spike) \
  BARDIST_ACCUMULATOR(declare, T, Shape::step)  \
  BARDIST_ACCUMULATOR(declare, T, Shape::ramp)

BARDIST_ACCUMULATORS(extern template, float)
BARDIST_ACCUMULATORS(extern template, double)

}  // namespace bardist::BARDIST_TARGET
