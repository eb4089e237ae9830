// A CPU's row reader (core/reader.h).
//
// A thread reads a group of rows, if they fit its cache. The number of buckets chooses how:
// cpu/short_rows/read.h or cpu/read_long.h.
#pragma once

#include <optional>

#include "core/reader.h"
#include "cpu/row_group.h"
#include "cpu/short_rows/lanes.h"

namespace bardist::BARDIST_TARGET {

// How short rows lie in scratch.
enum class Order { row_by_row, across_lanes };

// Beyond this many buckets, the lanes outweigh their transposes only if the kernel scans the row.
constexpr int kMaxShortBuckets = 128;

inline Order choose_order(const Call& call, bool allows_lanes = true, bool scans = false) {
  const bool fits = call.buckets <= (scans ? lanes::kMaxLaneBuckets : kMaxShortBuckets);
  return allows_lanes && fits ? Order::across_lanes : Order::row_by_row;
}

struct ReadOptions {
  // A kernel that asks for lanes gets every group in `run_group` (cpu/launch.h), and there fills
  // its own tables for per-row borders.
  Order order = Order::row_by_row;
  std::optional<ScratchContents> contents = {};  // instead of the kernel's kContents
  bool sums_from_above = true;                   // whether short rows need both running sums
};

// Whether the logits can be read as they are.
template <class T>
BARDIST_FN bool needs_no_copy(const Matrix& logits) {
  return get_item_size(logits.dtype) == sizeof(T) && logits.column_stride == 1;
}

// The exponents of a vector of short rows.
template <class T>
struct LaneExponents {
  const T *x, *maxima;
  T rate, floor;

  BARDIST_FN Exponents<T, lanes::Lane<const T>> operator[](int i) const {
    return {{x + i}, maxima[i], rate, floor};
  }
};

// What to keep for a kernel that needs both a row's exponents and its masses. If the logits serve
// as the exponents, scratch is free for the masses. Otherwise the kernel computes those again.
template <class T>
ScratchContents choose_exponents_and_masses(const Call& call) {
  const bool in_place = needs_no_copy<T>(call.logits) && !call.log_weights.data;
  return in_place && call.buckets > kMaxShortBuckets ? ScratchContents::masses
                                                     : ScratchContents::total;
}

template <class T>
struct RowReader : ReaderBase<T> {
  using ReaderBase<T>::call, ReaderBase<T>::shape, ReaderBase<T>::has_log_weights;

  struct RowMaximum {
    int64_t row;  // 0 if there is none
    T value;
  };

  ScratchContents contents;
  bool is_short, sums_from_above;
  int group_rows;
  Scratch<T> nodes;               // shape.size() for each row of a group, and its running sums
  Scratch<T> copies, transposed;  // of a vector of short rows: row by row, and across the lanes

  Scratch<RowMaximum> next_maximum;

  // cpu/reader.cpp defines these three.
  RowReader(const Call& call, Layout& layout, ScratchContents default_contents,
            const ReadOptions& options);

  // Reads `count` rows, up to `group_rows`, and meanwhile prefetches the `borders`.
  void read(const Team& team, int count, RowGroup<T>& group, NextRows borders) const;

  void prepare_weights(const Team& team) const;

  BARDIST_FN RowGroup<T> make_group(const Team& team, int64_t first) const {
    return {call,
            shape,
            first,
            team[nodes],
            has_log_weights ? team[this->log_weights] : nullptr,
            this->inv_temperature};
  }

  // The length of a scratch array that holds something of each node in a group.
  int group_size() const {
    return ceil_div(group_rows, shape.step()) * shape.step() * shape.size();
  }

  // The most rows in a pass (core/passes.h).
  int count_pass_rows() const { return shape.in_lanes() ? kLanes : group_rows; }

  // Whether the loop that stores the masses also sums them. A tree has their total at its root.
  BARDIST_FN bool sums_masses() const {
    return is_one_of(contents, ScratchContents::masses, ScratchContents::leaves);
  }

  // If so, the kernel fills its tables for a vector of rows at a time (cpu/short_rows/grids.h).
  BARDIST_FN bool has_lane_grids() const { return shape.in_lanes() && this->has_per_row_borders; }

  // Calls `callback(mass)`, where `mass(k)` is bucket k's, after `choose_exponents_and_masses`.
  template <class Callback>
  BARDIST_FN void dispatch_masses(const Row<T>& row, Callback callback) const {
    if (contents == ScratchContents::masses) {
      return callback([stored = row.masses.nodes](int k) { return stored[k]; });
    }
    callback([exponents = this->get_exponents(row)](int k) { return exponents.mass(k); });
  }

  // The exponents of the vector of a group's rows from `first` on.
  BARDIST_FN LaneExponents<T> get_lane_exponents(const RowGroup<T>& rows, int first) const {
    const T* const maxima = has_log_weights ? rows.max_exponent : rows.max_logit;
    return {rows[first].masses.nodes, maxima + first, this->rate, this->floor};
  }

  // How many exponents a loop should take. Any beyond the buckets are -inf.
  BARDIST_FN int count_exponents() const { return max(call.buckets, kLanes); }

  // The logits a group after this row, and this row's own output if it is as long as the row.
  BARDIST_FN PrefetchTargets get_prefetch_targets(int64_t index) const {
    const auto rows_from = [](int64_t row, const void* data, Dtype dtype, int64_t stride) {
      const int size = get_item_size(dtype);
      return NextRows{static_cast<const char*>(data) + row * stride * size, size, stride * size};
    };
    const Matrix &logits = call.logits, &result = call.result;
    PrefetchTargets next;
    if (index + group_rows < call.rows && logits.column_stride == 1) {
      next.logits = rows_from(index + group_rows, logits.data, logits.dtype, logits.row_stride);
    }
    if (call.grad_logits) {
      next.output = rows_from(index, call.grad_logits, logits.dtype, call.buckets);
    } else if (call.columns == call.buckets) {
      next.output = rows_from(index, result.data, result.dtype, result.row_stride);
    }
    return next;
  }

  // The borders of some buckets, spread evenly over the pass along a row's logits.
  BARDIST_FN NextRows get_border_range(int64_t row, Range buckets) const {
    const int size = get_item_size(call.borders.dtype);
    const int count = min(buckets.last, call.buckets) - buckets.first;
    if (count <= 0) return {};
    return {static_cast<const char*>(get_row(call.borders, row).data) + buckets.first * size,
            ceil_div(count * size, call.buckets), 0};
  }
};

extern template struct RowReader<float>;
extern template struct RowReader<double>;

}  // namespace bardist::BARDIST_TARGET
