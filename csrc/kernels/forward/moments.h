// The mean, the variance, its root, or the first two together.
#pragma once

#include "core/kernel.h"
#include "device/search.h"
#include "kernels/forward/moment_sums.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct MomentsBase : Kernel<T> {
  BorderOffsets<T> offsets;

  MomentsBase(const Call& call, Layout& layout, const ReadOptions& options = {},
              bool uses_offsets = true)
      : Kernel<T>(call, layout, options), offsets(call, uses_offsets, layout) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, int64_t row) const {
    offsets.prepare(team, Grid(this->reader.call, row));
  }

  template <class Rows, int N>
  static BARDIST_CPU_NOINLINE void find_medians(const Rows& rows, int (&k)[N], int count) {
    assume_batch_size<N>(count);
    T target[N];
    int from_above[N];
    for (int i = 0; i < count; ++i) target[i] = T(rows[i].total / 2), from_above[i] = 0;
    search_masses(rows, target, from_above, k, count);
  }

  // A collective.
  template <AnyTeam Team>
  static BARDIST_FN int find_median(const Team& team, const Row<T>& row) {
    return team.broadcast([&] {
      int median[] = {0};
      if (row.valid()) find_medians(row, median, 1);
      return median[0];
    });
  }

  struct Sums {
    Centre centre;
    Pair<double> uniform;
  };

  // A collective: `moments::sum_uniform` about the median's bucket.
  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE Sums sum_about(const Team& team, const Row<T>& row, int median) const {
    Sums sums;
    offsets.about(team, row.grid(), median, [&](Centre centre, auto offset) {
      sums = {centre, moments::sum_uniform(team, row, offset)};
    });
    return sums;
  }
};

template <class T>
struct Moments : MomentsBase<T> {
  using MomentsBase<T>::MomentsBase;

  template <AnyTeam Team>
  BARDIST_FN void run(const Team& team, const Row<T>& row, Columns) const {
    const auto sums = this->sum_about(team, row, this->find_median(team, row));
    team.once([&] {
      const moments::Summary summary = moments::summarize(row, sums.centre, sums.uniform);
      moments::store_result(row, moments::make_result(row.call.quantity, summary, sums.centre,
                                                      row.grid().length_unit()));
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
