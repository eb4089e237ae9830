// Integrals of the cdf below a point, or of the survival function above it, and of their squares.
//
// Each node of the sum tree gets the integrals of its `Segment`, in one pass over the row. A point
// then combines the O(log K) segments on its side. All terms are positive, so nothing cancels.

#pragma once

#include "device/node_integrals.h"
#include "device/search.h"
#include "grid/locations.h"

namespace bardist::BARDIST_TARGET {

// What `CdfIntegrals::beside` needs of the `Part` of each point's own bucket.
template <int N, bool kSquares>
struct PartIntegrals {
  double gap[N], integral[N], square_integral[kSquares ? N : 1];

  BARDIST_FN void set(int i, const Part& part) {
    gap[i] = max(part.gap(), 0.0), integral[i] = part.integral();
    if constexpr (kSquares) square_integral[i] = part.square_integral();
  }
};

template <class T, bool kSquares, Side... kSide>
struct CdfIntegrals : NodeIntegrals<T, kSquares, kSide...> {
  using NodeIntegrals<T, kSquares, kSide...>::NodeIntegrals,
      NodeIntegrals<T, kSquares, kSide...>::side;

  // The integrals on this side of finite points in buckets k, with mass 1 for the whole row: of the
  // squared function if kSquares, else of the function.
  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void beside(const Team& team, const Rows& rows, const int (&k)[N],
                                   const PartIntegrals<N, kSquares>& parts, double (&out)[N],
                                   int count) const {
    assume_batch_size<N>(count);
    Pairs<T, N> prefix;
    this->find_prefixes(team, rows, k, prefix, count);

    constexpr int kStep = Rows::kRowStep, kRows = kStep ? N : 1;
    const Grid grid = rows[0].grid();
    const int outermost = grid.outermost(side);
    double units[kRows], tail_integrals[kRows], low[kRows], high[kRows];
    const auto get_tail_integral = [](const Bucket& outer) {
      const double of_unit = kSquares ? half_normal::kSurvivalSquareIntegral : half_normal::kMean;
      return outer.is_tail ? outer.unit() * of_unit : 0;
    };
    load_length_units(rows, count, units);
    if (kRows > 1 && rows.call.borders.row_stride != 0) {
      load_buckets(rows.call, get_cells(rows, 0), count, [=](int) { return outermost; }, low, high);
      for (int i = 0; i < count; ++i) {
        tail_integrals[i] = get_tail_integral(grid.bucket(outermost, low[i], high[i]));
      }
    } else {
      const double shared = get_tail_integral(grid.bucket(outermost));
      for (int i = 0; i < kRows; ++i) tail_integrals[i] = shared;
    }
    T bucket_mass[N], outer[kRows];
    load_masses(rows, k, bucket_mass, count);
    for (int i = 0; i < (kStep ? count : 1); ++i) outer[i] = get_mass(rows, i, outermost);
    BARDIST_INDEPENDENT
    for (int i = 0; i < count; ++i) {
      const double inv_total = rows[i].inv_total, tail_integral = tail_integrals[i * kStep];
      const double p = bucket_mass[i] * inv_total, tail = outer[i * kStep] * inv_total;
      const double integral =
          prefix.second[i] * inv_total * (kSquares ? inv_total : 1) * units[i * kStep];
      const Segment<double> before{prefix.first[i] * inv_total, 0, integral, integral};
      const Segment<double> all = before.combine({0, parts.gap[i], p * parts.integral[i],
                                                  kSquares ? p * p * parts.square_integral[i] : 0});
      const double of_tail = tail * (kSquares ? tail * tail_integral : tail_integral);
      out[i] = (kSquares ? all.square_integral : all.integral) + (k[i] != outermost) * of_tail;
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
