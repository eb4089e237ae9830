// The row reader that all CPU kernels share.
#include "cpu/read_long.h"
#include "cpu/short_rows/read.h"

namespace bardist::BARDIST_TARGET {

template <class T>
RowReader<T>::RowReader(const Call& call, Layout& layout, ScratchContents default_contents,
                        const ReadOptions& options)
    : ReaderBase<T>(call, layout,
                    options.order == Order::across_lanes
                        ? RowLayout::make_across_lanes(call.buckets)
                        : RowLayout(call.buckets, options.contents.value_or(default_contents) >=
                                                      ScratchContents::leaves)),
      contents(options.contents.value_or(default_contents)),
      is_short(shape.in_lanes() || call.buckets <= kMaxShortBuckets),
      sums_from_above(options.sums_from_above) {
  // A group fits the first cache, unless its rows are transposed and so share their cache lines.
  const bool is_contiguous = call.logits.column_stride == 1;
  const bool has_running_sums = shape.in_lanes() && contents >= ScratchContents::leaves;
  int max_rows = (is_contiguous ? 6 << 10 : 5 << 16) / ((has_running_sums ? 3 : 1) * shape.size());
  if (is_short) max_rows = max(max_rows, kLanes);
  if (max_rows >= kLanes) max_rows -= max_rows % kLanes;
  if (max_rows < 4 && is_contiguous) max_rows = 1;
  group_rows = int(clamp<int64_t>(min<int64_t>(max_rows, call.rows), 1, Team::kMaxRows));

  // The gap keeps the three arrays out of one another's cache sets.
  if (has_running_sums) shape.array_size = group_size() + 80;
  layout.needs_zeros = !shape.in_lanes();  // which have no padding
  nodes = layout.scratch<T>(group_size() + 2 * shape.array_size);
  next_maximum = layout.scratch<RowMaximum>(1);
  const int vector_of_rows = is_short * kLanes * (call.buckets + kLanes);
  copies = layout.scratch<T>(needs_no_copy<T>(call.logits) ? 0 : vector_of_rows);
  transposed = layout.scratch<T>(shape.in_lanes() ? 0 : vector_of_rows);
}

template <class T>
BARDIST_FLATTEN void RowReader<T>::read(const Team& team, int count, RowGroup<T>& group,
                                        NextRows borders) const {
  PrefetchTargets next = get_prefetch_targets(group.first);
  next.borders = borders;
  if (is_short) {
    read_short_rows(*this, team, count, group, next);
  } else {
    read_long_rows(*this, team, count, group, next);
  }
  if (contents == ScratchContents::tree && !shape.in_lanes()) {
    for (int height = !is_short; height < shape.depth; ++height) {
      SumTree<T>{shape, group.nodes}.sum_height(team, height, count);
    }
    for (int i = 0; i < count; ++i) group.total[i] = group[i].masses.nodes[shape.root];
  }
  if (contents == ScratchContents::exponents) return;
  for (int i = 0; i < count; ++i) group.inv_total[i] = 1 / group.total[i];
}

template <class T>
BARDIST_FLATTEN void RowReader<T>::prepare_weights(const Team& team) const {
  this->prepare(team);
}

template struct RowReader<float>;
template struct RowReader<double>;

}  // namespace bardist::BARDIST_TARGET
