// How a CPU thread reads short rows (device/reader.h): across its lanes (cpu/short_rows/lanes.h).
// For a kernel that works row by row, it then transposes them back.
#pragma once

#include "cpu/copy.h"

namespace bardist::BARDIST_TARGET {

// Up to a vector of rows.
template <class T>
struct ShortRows {
  int rows, buckets;
  T* items;  // the logits, then the exponents, and then perhaps the masses
  alignas(4 * kLanes) T max_logit[kLanes], max_exponent[kLanes], total[kLanes];

  BARDIST_FN ShortRows(int rows, int buckets, T* items)
      : rows(rows), buckets(buckets), items(items) {
    lanes::each([&](int i) { max_logit[i] = T(-kInf), max_exponent[i] = total[i] = 0; });
  }

  BARDIST_FN T& at(int i, int k) const { return (items + k * kLanes)[i]; }

  BARDIST_FN void load(const T* logits, int64_t stride) {
    T maximum[kLanes];
    lanes::each([&](int i) { maximum[i] = T(-kInf); });
    lanes::load(logits, stride, rows, buckets, [&, out = items](int i, int k, T logit) {
      lanes::Lane<T>{out + i}[k] = logit, maximum[i] = max(maximum[i], logit);
    });
    lanes::each([&](int i) { max_logit[i] = maximum[i]; });
  }

  BARDIST_FN void add_log_weights(const T* log_weights, T bits_per_logit) {
    lanes::each([&](int i) { max_logit[i] = max_exponent[i] = T(-kInf); });
    lanes::each(buckets, [&](int i, int k) {
      max_logit[i] = max(max_logit[i], mask_logit(at(i, k), log_weights[k]));
    });
    lanes::each(buckets, [&](int i, int k) {
      at(i, k) = weighted_exponent(at(i, k), max_logit[i], bits_per_logit, log_weights[k]);
      max_exponent[i] = max(max_exponent[i], at(i, k));
    });
  }

  // Finds the `total` if kSums, and leaves the masses in `items` if kStores.
  template <bool kStores, bool kSums>
  BARDIST_NOINLINE void exponentiate(const T (&maxima)[kLanes], T rate, T floor, Prefetcher logits,
                                     Prefetcher output) {
    constexpr int kUnroll = 4;
    T maximum[kLanes], all[kLanes];
    lanes::each([&](int i) { maximum[i] = maxima[i], all[i] = 0; });
    T* item = items;
    const auto take = [&](T(&sum)[kLanes]) {
      lanes::each([&](int i) {
        const auto [power, fraction] = factors_of_mass(max(item[i] - maximum[i], floor), rate);
        if constexpr (kStores) item[i] = power * fraction;
        if constexpr (kSums) sum[i] = multiply_add(power, fraction, sum[i]);
      });
      item += kLanes;
    };
    for (int left = buckets; left > 0;) {
      T even[kLanes] = {}, odd[kLanes] = {};
      for (int n = 0; n < lanes::kBlock / 2 && left >= kUnroll; ++n, left -= kUnroll) {
        logits.fetch<kUnroll * kLanes * sizeof(T)>(), output.fetch<kUnroll * kLanes * sizeof(T)>();
        take(even), take(odd), take(even), take(odd);
      }
      for (; left > 0 && left < kUnroll; --left) take(even);
      lanes::each([&](int i) { all[i] += even[i] + odd[i]; });
    }
    lanes::each([&](int i) { total[i] = all[i]; });
  }

  // The running sums from below and, unless that is null, from above.
  BARDIST_NOINLINE void fill_running_sums(T* below, T* above) {
    using Lane = lanes::Lane<T>;
    const auto scan = [&](T* mass, int direction, T* out) {
      lanes::Sum<T> sum;
      lanes::each([=](int i) { out[i] = 0; });
      const auto add = [&](int i, int rank) {
        sum.add(i, Lane{mass + i}[rank * direction]), Lane{out + i}[rank + 1] = sum[i];
      };
      lanes::scan(buckets, add, sum);
    };
    scan(items, 1, below);
    if (above) scan(&at(0, buckets - 1), -1, above);
    lanes::each([&](int i) { total[i] = Lane{below + i}[buckets]; });
  }
};

template <class T>
BARDIST_CPU_NOINLINE void read_short_rows(const RowReader<T>& reader, const Team& team, int rows,
                                          RowGroup<T>& group, PrefetchTargets next) {
  const Call& call = reader.call;
  const RowLayout& shape = reader.shape;
  const ScratchContents contents = reader.contents;
  const int buckets = call.buckets;
  const bool stores_masses =
      contents != ScratchContents::exponents && contents != ScratchContents::total;
  // Row by row, the logits themselves serve as exponents, unless they are weighted below.
  if (!shape.in_lanes() && !stores_masses) find_exponents(reader, team, rows, group);

  // Read once here: the compiler cannot tell that the loop's stores leave these as they are.
  const bool in_place = needs_no_copy<T>(call.logits), in_lanes = shape.in_lanes();
  const bool has_log_weights = reader.has_log_weights;
  const int64_t stride = in_place ? call.logits.row_stride : count_padded_buckets(buckets);
  const T* const input = static_cast<const T*>(call.logits.data) + in_place * group.first * stride;
  T* const nodes = group.nodes;
  const int size = shape.size();

  for (int first = 0; first < rows; first += kLanes) {
    T* const local = nodes + first * size;
    ShortRows<T> block(min(kLanes, rows - first), buckets,
                       in_lanes ? local : team[reader.transposed]);
    if (!in_place) {
      copy_rows(team, call, group.first + first, block.rows, team[reader.copies], int(stride));
    }
    const T* const logits = in_place ? input + first * stride : team[reader.copies];
    block.load(logits, stride);
    if (has_log_weights) block.add_log_weights(group.log_weights, reader.bits_per_logit);

    const auto& maxima = has_log_weights ? block.max_exponent : block.max_logit;
    const Prefetcher prefetcher(next.logits, first, buckets), output(next.output, first, buckets);
    if (contents == ScratchContents::total) {
      block.template exponentiate<false, true>(maxima, reader.rate, reader.floor, prefetcher,
                                               output);
    } else if (reader.sums_masses()) {
      block.template exponentiate<true, true>(maxima, reader.rate, reader.floor, prefetcher,
                                              output);
    } else if (stores_masses) {
      block.template exponentiate<true, false>(maxima, reader.rate, reader.floor, prefetcher,
                                               output);
    }
    if (contents == ScratchContents::tree && in_lanes) {
      block.fill_running_sums(local + shape.array_size,
                              reader.sums_from_above ? local + 2 * shape.array_size : nullptr);
    }
    lanes::each([&](int i) {
      group.max_logit[first + i] = block.max_logit[i];
      group.max_exponent[first + i] = block.max_exponent[i];
    });
    if (contents != ScratchContents::exponents) {
      lanes::each([&](int i) { group.total[first + i] = block.total[i]; });
    }
    if (!in_lanes && (stores_masses || has_log_weights)) {
      // The padding is zero, and makes a whole vector of the shortest rows.
      lanes::store(block.items, block.rows, stores_masses ? max(buckets, kLanes) : buckets, local,
                   size);
    }
  }
}

}  // namespace bardist::BARDIST_TARGET
