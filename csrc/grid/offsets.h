// The borders' distances from a centre that differs from row to row, to full precision in T.
//
// Lengths are in the grid's length unit. A tail counts as a point mass at its inner border.
#pragma once

#include "grid/grid.h"

namespace bardist::BARDIST_TARGET {

// The point that lies `remainder` length units above `border`, a bucket's lower `inner_border`.
struct Centre {
  double border, remainder;
};

template <class T>
struct BorderOffsets {
  // Loops read as little as serves. A border is
  enum class Form {
    one_term,   // its `coarse` entry, if T holds it exactly;
    two_terms,  // coarse + fine, if that gives each bucket's width to the precision of T;
    original,   // else read from the call.
  };

  int buckets;
  bool is_exact;
  Table<T> coarse, fine;
  Table<Form> form;

  // It claims nothing if it is not `used`.
  BorderOffsets(const Call& call, bool is_used, Layout& layout)
      : buckets(is_used * call.buckets),
        is_exact(std::is_same_v<T, double> || call.borders.dtype == Dtype::float32),

        coarse(layout.table<T>(buckets + 1)),
        fine(layout.table<T>(is_exact ? 0 : buckets + 1)),
        form(layout.table<Form>(1)) {}

  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE void prepare(const Team& team, const Grid& grid) const {
    const double inv_unit = grid.inv_length_unit();
    const double low = grid.inner_border(0), high = grid.inner_border(buckets);
    T *const first = team[coarse], *const second = team[fine];
    if (is_exact) {
      return dispatch_wide_type(grid.borders, [&](const auto* border) {
        team.generate(buckets + 1, first,
                      [=](int k) { return T(clamp<double>(border[k], low, high) * inv_unit); });
      });
    }
    if constexpr (std::is_same_v<T, float>) {
      const double* const border = static_cast<const double*>(grid.borders.data);
      // Two floats cannot resolve a narrow grid far from zero, so they count from its nearer end.
      const auto scaled = [=, origin = clamp(0.0, low, high)](int k) {
        return (clamp(border[k], low, high) - origin) * inv_unit;
      };
      team.each(buckets + 1, [=](int k) {
        const double x = scaled(k);
        first[k] = T(x), second[k] = T(x - T(x));
      });
      const double too_narrow =
          team.reduce_max(buckets, [=, origin = clamp(0.0, low, high)](int k) {
            const double width = border[k + 1] - border[k];
            return zero_unless(width > 0, 0x1p-25 * fabs(border[k] - origin) - width);
          });
      team.once([&] { *team[form] = too_narrow > 0 ? Form::original : Form::two_terms; });
    }
  }

  // Calls `callback(centre, offset)`, where the centre is about that of the given bucket, and
  // `offset(k)` is the distance of border k from it.
  template <AnyTeam Team, class Callback>
  BARDIST_FN void about(const Team& team, const Grid& grid, int bucket, Callback callback) const {
    const T *const first = team[coarse], *const second = team[fine];

    const Form chosen = is_exact ? Form::one_term : *team[form];
    if (chosen == Form::one_term) {
      const T centre = (first[bucket] + first[bucket + 1]) / 2;
      callback(Centre{grid.inner_border(bucket), double(centre) - first[bucket]},
               [=](int k) { return first[k] - centre; });
    } else if constexpr (std::is_same_v<T, float>) {
      if (chosen == Form::two_terms) {
        const T centre = first[bucket];
        const T remainder =
            (second[bucket] + second[bucket + 1] + (first[bucket + 1] - centre)) / 2;
        callback(Centre{grid.inner_border(bucket), double(remainder) - second[bucket]},
                 [=](int k) { return (first[k] - centre) + (second[k] - remainder); });
      } else {
        const double low = grid.inner_border(0), high = grid.inner_border(buckets);
        const double border = grid.inner_border(bucket), inv_unit = grid.inv_length_unit();
        const double half = (grid.inner_border(bucket + 1) - border) * inv_unit / 2;
        callback(Centre{border, half},
                 [=, all = static_cast<const double*>(grid.borders.data)](int k) {
                   return T((clamp(all[k], low, high) - border) * inv_unit - half);
                 });
      }
    }
  }
};

}  // namespace bardist::BARDIST_TARGET
