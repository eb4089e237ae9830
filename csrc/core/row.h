// A row that has been read: its masses, kMaxMass * exp(tempered and weighted logit - their
// maximum).
#pragma once

#include "scan/tree.h"

namespace bardist::BARDIST_TARGET {

// Code that evaluates a batch of queries takes `rows`, and finds the i-th query's row at `rows[i]`.
// That is a `Row` if all are on one row, and a `RowGroup` (cpu/row_group.h) if each is on another.
template <class T>
struct Row {
  static constexpr int kRowStep = 0;

  const Call& call;
  int64_t index;
  int offset;          // of this row in scratch arrays that hold a tree for each row of a group
  SumTree<T> masses;   // the leaves alone, unless the kernel keeps the tree
  const T* exponents;  // the logits with their weights, if it keeps no masses

  const T* log_weights;       // less their maximum; null without any
  T max_logit, max_exponent;  // what was subtracted, before and after adding the log-weights
  double inv_temperature;
  double total, inv_total;

  // False for a row with NaN, +inf or no finite logit. Its total is NaN.
  BARDIST_FN bool valid() const { return total > 0; }
  BARDIST_FN Grid grid() const { return Grid(call, index); }
  BARDIST_FN T mass(int k) const { return masses.nodes[k * masses.shape.step()]; }
  BARDIST_FN double probability(int k) const { return mass(k) * inv_total; }
  BARDIST_FN double log_normaliser() const { return log_of_total<T>(total); }

  BARDIST_FN const Row& operator[](int) const { return *this; }

  BARDIST_FN double log_mass(int k) const {
    double out[1];
    log_masses(*this, 1, [=](int) { return k; }, out);
    return out[0];
  }

  BARDIST_FN double log_probability(int k) const { return log_mass(k) - log_normaliser(); }
};

template <class Rows>
BARDIST_FN int offset_from_first(const Rows& rows, int i) {
  return Rows::kRowStep * rows[i].offset;
}

// The mass of bucket k in the i-th row. With one base for all rows, a loop over them vectorises.
template <class Rows>
BARDIST_FN auto get_mass(const Rows& rows, int i, int k) {
  const auto first = rows[0].masses;
  return first.nodes[offset_from_first(rows, i) + k * first.shape.step()];
}

// log(mass / kMaxMass), from the logits themselves: it stays finite where the mass underflows.
template <class Rows, class BucketOf, int N>
BARDIST_FN void log_masses(const Rows& rows, int count, BucketOf bucket, double (&out)[N]) {
  using T = decltype(rows[0].mass(0));
  const Matrix& logits = rows.call.logits;
  dispatch_logit_type<T>(logits.dtype, logits.data, [&](const auto* data) {
    const int64_t row_step = logits.row_stride, step = logits.column_stride;
    for (int i = 0; i < count; ++i) out[i] = T(data[rows[i].index * row_step + bucket(i) * step]);
  });
  for (int i = 0; i < count; ++i) out[i] = (out[i] - rows[i].max_logit) * rows.inv_temperature;
  if (const T* const log_weight = rows.log_weights) {
    for (int i = 0; i < count; ++i) {
      out[i] = out[i] + log_weight[bucket(i)] - rows[i].max_exponent * kLn2;
    }
  }
}

}  // namespace bardist::BARDIST_TARGET
