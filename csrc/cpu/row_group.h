// The rows that a CPU thread reads together.
#pragma once

#include "core/row.h"
#include "cpu/team.h"

namespace bardist::BARDIST_TARGET {

// Up to Team::kMaxRows consecutive rows that were read together.
template <class T>
struct RowGroup {
  static constexpr int kRowStep = 1;

  const Call& call;
  const RowLayout& shape;
  int64_t first;
  T* nodes;
  const T* exponents;
  int64_t exponent_stride;
  const T* log_weights;
  double inv_temperature;
  T max_logit[Team::kMaxRows], max_exponent[Team::kMaxRows];
  double total[Team::kMaxRows], inv_total[Team::kMaxRows];

  BARDIST_FN RowGroup(const Call& call, const RowLayout& shape, int64_t first, T* nodes,
                      const T* log_weights, double inv_temperature)
      : call(call),
        shape(shape),
        first(first),
        nodes(nodes),
        exponents(nodes),
        exponent_stride(shape.size()),
        log_weights(log_weights),
        inv_temperature(inv_temperature) {}

  BARDIST_FN bool are_valid(int count) const {
    int invalid = 0;
    for (int i = 0; i < count; ++i) invalid |= !(*this)[i].valid();
    return !invalid;
  }

  BARDIST_FN Row<T> operator[](int i) const {
    const int offset = shape.offset(i);
    return {call,
            first + i,
            offset,
            {shape, nodes + offset},
            exponents + i * exponent_stride,
            log_weights,
            max_logit[i],
            max_exponent[i],
            inv_temperature,
            total[i],
            inv_total[i]};
  }
};

}  // namespace bardist::BARDIST_TARGET
