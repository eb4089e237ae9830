// The part of a row reader that both devices share.
//
// A reader loads a row's logits from memory once, and leaves in scratch what its kernel keeps of
// them. device/reader.h derives `RowReader` from this.
#pragma once

#include "core/exponents.h"
#include "core/row.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct ReaderBase {
  Call call;
  RowLayout shape;
  bool has_per_row_borders, has_log_weights;
  Table<T> log_weights;  // less their maximum
  double inv_temperature;
  T bits_per_logit;
  T rate, floor;  // of `Exponents`. With log-weights x is already a log2, and the rate is 1

  ReaderBase(const Call& call, Layout& layout, const RowLayout& shape)
      : call(call),
        shape(shape),
        has_per_row_borders(BARDIST_TARGET::has_per_row_borders(call)),
        has_log_weights(call.log_weights.data),
        log_weights(layout.table<T>(has_log_weights * call.buckets)),
        inv_temperature(
            clamp(1 / call.temperature, Precision<T>::kTrusted, 1 / Precision<T>::kTrusted)),
        bits_per_logit(T(kLog2E * inv_temperature)),
        rate(has_log_weights ? 1 : bits_per_logit),
        floor(lowest_exponent<T>() / rate) {}

  // Subtracts the largest log-weight before rounding to T, so that a common offset changes nothing.
  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team) const {
    if (!has_log_weights) return;
    dispatch_wide_type(call.log_weights, [&](const auto* input) {
      const double max_weight = team.reduce_max(call.buckets, [=](int k) { return input[k]; });
      team.each(call.buckets,
                [=, out = team[log_weights]](int k) { out[k] = T(input[k] - max_weight); });
    });
  }

  // Of a row that keeps no masses.
  BARDIST_FN Exponents<T> get_exponents(const Row<T>& row) const {
    const T max_exponent = row.max_exponent, max_logit = row.max_logit;
    return {row.exponents, has_log_weights ? max_exponent : max_logit, rate, floor};
  }
};

}  // namespace bardist::BARDIST_TARGET
