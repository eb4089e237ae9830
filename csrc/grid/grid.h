// The borders of a row: its buckets, and the search for a point's bucket.
#pragma once

#include "core/team.h"
#include "math/bucket.h"

namespace bardist::BARDIST_TARGET {

// The buckets [first, last).
struct Range {
  int first, last;
};

// A power of two, for a grid with these outer borders. Lengths measured in it stay below 2^18, so
// that their squares, times a row's mass, neither overflow nor underflow a float.
BARDIST_FN double length_unit_between(double low, double high) {
  // The two lower limits serve a grid without width, and keep the unit and its inverse normal.
  const double size = max(max(high - low, 0x1p-60 * fabs(low)), 0x1p-1005);
  const uint64_t exponent = bit_cast<uint64_t>(size) & uint64_t{0x7FF} << 52;
  return bit_cast<double>(exponent) * 0x1p-17;
}

BARDIST_FN double inverse_of_unit(double unit) {
  return bit_cast<double>((uint64_t{2 * 1023} << 52) - bit_cast<uint64_t>(unit));
}

struct Grid {
  Matrix borders;
  int buckets;
  bool lower_tail, upper_tail;

  BARDIST_FN Grid(const Call& call, int64_t row)
      : Grid(get_row(call.borders, row), call.buckets, call.lower_tail, call.upper_tail) {}
  BARDIST_FN Grid(const Matrix& borders, int buckets, bool lower_tail, bool upper_tail)
      : borders(borders),
        buckets(buckets),
        lower_tail(lower_tail && buckets > 1),
        upper_tail(upper_tail && buckets > 1) {}

  BARDIST_FN double border(int index) const { return load(borders, index); }
  BARDIST_PREFETCH_FN void prefetch([[maybe_unused]] int index) const {
#ifndef __CUDACC__
    __builtin_prefetch(static_cast<const char*>(borders.data) +
                       index * get_item_size(borders.dtype));
#endif
  }
  // Border k, with each tail's outer border moved onto its inner one.
  BARDIST_FN double inner_border(int k) const {
    return border(clamp(k, int(lower_tail), buckets - upper_tail));
  }
  BARDIST_FN double span() const { return border(buckets) - border(0); }
  BARDIST_FN int outermost(Side side) const { return side == Side::below ? 0 : buckets - 1; }

  // Whether bucket k is a tail, provided that it has a width.
  BARDIST_FN bool may_be_tail(int k) const {
    return (k == (lower_tail ? 0 : -1)) | (k == (upper_tail ? buckets - 1 : -1));
  }

  BARDIST_FN Bucket bucket(int k) const { return bucket(k, border(k), border(k + 1)); }

  // The same from borders that are already loaded, perhaps those of another row.
  BARDIST_FN Bucket bucket(int k, double low, double high) const {
    return {low, high, bool(may_be_tail(k) & (high > low)), k == 0 ? Side::below : Side::above};
  }

  // A collective that calls `callback(k, bucket)` for each bucket of a range. The outer two may be
  // tails, and have a loop of their own, so that the loop over the rest vectorises.
  template <class Loop, class Callback>
  BARDIST_FN void each_bucket(const Loop& team, Range range, Callback callback) const {
    const bool tails = lower_tail || upper_tail;
    const int first = max(range.first, int(tails)), last = min(range.last, buckets - tails);
    dispatch_wide_type(borders, [&](const auto* border) {
      team.each(last - first, [=](int i) {
        callback(first + i, Bucket{border[first + i], border[first + i + 1], false, Side::below});
      });
    });
    if (!tails || (range.first > 0 && range.last < buckets)) return;
    team.each(2, [&](int i) {
      const int k = outermost(Side(i));
      if (k >= range.first && k < range.last) callback(k, bucket(k));
    });
  }

  // The same without a team, for a batch of up to N buckets.
  template <int N, class Callback>
  BARDIST_FN void each_bucket_in_batch(int first, int count, Callback callback) const {
    if constexpr (N == 1) {
      callback(first, bucket(first));
    } else {
      each_bucket(SerialLoop(), {first, first + count}, callback);
    }
  }

  template <AnyTeam Team, class Callback>
  BARDIST_FN void each_bucket(const Team& team, Callback callback) const {
    each_bucket(team, {0, buckets}, callback);
  }

  BARDIST_FN double end(Side side) const {
    const Bucket outer = bucket(outermost(side));
    return outer.is_tail ? sign(side) * kInf : outer.border(side);
  }

  // Some of the buckets, as a grid without tails.
  BARDIST_FN Grid part(Range range) const {
    Matrix from = borders;
    from.data = static_cast<char*>(from.data) + range.first * get_item_size(from.dtype);
    return {from, range.last - range.first, false, false};
  }

  BARDIST_FN Range beside(Side side, int k) const {
    return side == Side::below ? Range{0, k} : Range{k + 1, buckets};
  }

  BARDIST_FN double length_unit() const { return length_unit_between(border(0), border(buckets)); }
  BARDIST_FN double inv_length_unit() const { return inverse_of_unit(length_unit()); }

  // The bucket [low, high) of each point; the outer two extend to infinity. The searches advance in
  // step, so that one's loads hide the others' latency. Search i is in the borders `i * stride` on.
  template <int N>
  BARDIST_FN void find(const double (&y)[N], int (&k)[N], int count = N, int64_t stride = 0) const {
    dispatch_wide_type(borders, [&](const auto* border) { search(border, y, k, count, stride); });
  }

  // The same where the points and the borders are both float32, of which a vector holds more.
  template <int N>
  BARDIST_FN void find(const float (&y)[N], int (&k)[N], int count) const {
    search(static_cast<const float*>(borders.data), y, k, count, 0);
  }

  BARDIST_FN int find(double point) const {
    const double y[] = {point};
    int k[1];
    find(y, k);
    return k[0];
  }

  // Moves a float32 point in bucket k onto the nearest point mass or bound that rounds to it. Only
  // the borders around that bucket are candidates.
  BARDIST_FN double snap_float32(int k, double y) const {
    double nearest = y, distance = kInf;
    BARDIST_NO_UNROLL
    for (int j = max(k - 2, 0); j <= min(k + 3, buckets); ++j) {
      const double x = border(j);
      const bool is_edge = (j == 0 ? !lower_tail : border(j - 1) == x) ||
                           (j == buckets ? !upper_tail : border(j + 1) == x);
      if (is_edge && float(x) == y && fabs(x - y) < distance) nearest = x, distance = fabs(x - y);
    }
    return nearest;
  }

  // The bucket (low, high] of a point that lies in bucket k by the rule above.
  BARDIST_FN int left_of_border(int k, double y) const {
    if (k == 0 || border(k) != y) return k;
    return border(k - 1) != y ? k - 1 : find(nextafter(y, -kInf));
  }

  // The point masses at a point that lies in bucket k.
  BARDIST_FN Range atoms_at(int k, double y) const {
    if (border(k) != y) return {0, 0};
    const int left = left_of_border(k, y);
    return {border(left) == y ? left : left + 1, border(k + 1) == y ? k + 1 : k};
  }

 private:
  template <class Point>
  static constexpr int kInVector = BARDIST_LANES * 4 / sizeof(Point);

  template <class Border, class Point, int N>
  BARDIST_FN void search(const Border* border, const Point (&y)[N], int (&k)[N], int count,
                         int64_t stride) const {
    int size = buckets;
    for (int i = 0; i < count; ++i) k[i] = 0;
    if constexpr (N >= 2 * kInVector<Point>) {
      if (stride == 0 && count >= 2 * kInVector<Point>) size = find_segments(border, y, k, count);
    }
    BARDIST_NO_UNROLL
    for (; size > 1; size -= size / 2) {
      const int half = size / 2;
      for (int i = 0; i < count; ++i)
        k[i] += half & -int(border[i * stride + (k[i] + half)] <= y[i]);
    }
  }

  // On a CPU, counting the borders below many points vectorises, and so beats the first steps of a
  // bisection. It leaves each point in the segment of buckets from k on, whose length it returns.
  template <class Border, class Point>
  BARDIST_FN int find_segments(const Border* border, const Point* y, int* k, int count) const {
    constexpr int kWidth = kInVector<Point>, kCounted = 2 * kWidth;
    const int length = ceil_div(buckets, 256 / int(sizeof(Point)));
    for (int next = 0; next < count; next += kCounted) {
      const int first = min(next, count - kCounted);
      std::conditional_t<sizeof(Point) == 4, int32_t, int64_t> below[kCounted] = {};
      for (int at = length; at < buckets; at += length) {
        const Point pivot = border[at];
        const auto take = [&](int start) {
          BARDIST_ONE_VECTOR
          for (int i = start; i < start + kWidth; ++i) below[i] -= pivot <= y[first + i] ? -1 : 0;
        };
        take(0), take(kWidth);
      }
      BARDIST_ONE_VECTOR
      for (int i = 0; i < kCounted; ++i) {
        k[first + i] = min(int(below[i]) * length, buckets - length);
      }
    }
    return length;
  }
};

}  // namespace bardist::BARDIST_TARGET
