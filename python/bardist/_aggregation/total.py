"""Computes all the totals of a call together, and assembles them into one batch."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._aggregation.continuous import sum_continuous
from bardist._aggregation.decimals import sum_positions
from bardist._aggregation.discrete import find_row_steps, find_total_steps, sum_discrete
from bardist._aggregation.histogram import make_bounded_rows
from bardist._aggregation.summands import Summands, compute_row_statistics, gather_summands
from bardist._core.rows import Rows
from bardist._ops.mps import get_value_device


def sum_along_dim(rows: Rows, dim: int, codes: Tensor | None = None, group_count: int = 1) -> Rows:
    """`dim` gets one total for each group. `codes` has each row's group, and is on the CPU."""
    if codes is None:
        codes = torch.zeros(rows.batch_shape[dim], dtype=torch.int64)
    counts = codes.bincount(minlength=group_count)
    return sum_segments(rows, dim, codes.argsort(stable=True), counts.cumsum(0) - counts, counts)


def sum_segments(rows: Rows, dim: int, order: Tensor, starts: Tensor, counts: Tensor) -> Rows:
    """Entry `t` along `dim` is the sum of the rows `order[starts[t] : starts[t] + counts[t]]`.

    The three index tensors are on the CPU, and `dim` is not negative.
    """
    shape, device = rows.batch_shape, rows.logits.device
    result_shape = (*shape[:dim], len(counts), *shape[dim + 1 :])
    dtype = torch.promote_types(rows.logits.dtype, torch.float32)
    if shape.numel() == 0:
        logits = rows.logits.sum().to(dtype).expand(*result_shape, 1)
        return make_bounded_rows(logits, rows.borders.new_zeros(2, dtype=torch.float64))

    flat = rows.to(get_value_device(rows.logits)).reshape((shape.numel(),))
    statistics = compute_row_statistics(flat)
    row_steps = find_row_steps(flat, statistics)
    row_numbers = torch.arange(shape.numel()).reshape(shape).movedim(dim, -1)
    total_numbers = torch.arange(math.prod(result_shape)).reshape(result_shape).movedim(dim, -1)
    # Segments are padded to the longest in their size class, which is at most 1.5 times as long.
    size_classes = (counts.log() / math.log(1.5)).floor()
    batches = []
    for size_class in size_classes.unique():
        segments = (size_classes == size_class).nonzero()[:, 0]
        columns = torch.arange(int(counts[segments].max()))
        is_row = columns < counts[segments, None]
        index = row_numbers[..., order[starts[segments, None] + columns * is_row]]
        index, is_row, numbers = (
            each.to(flat.logits.device)
            for each in (
                index.flatten(0, -2),
                is_row.expand_as(index).flatten(0, -2),
                total_numbers[..., segments].flatten(),
            )
        )
        summands = gather_summands(flat, statistics, index, is_row)
        for totals, result in _sum_by_kind(summands, row_steps[index]):
            batches.append((numbers[totals], result._replace(logits=result.logits.to(dtype))))
    result = _assemble(batches).reshape(result_shape)
    return result._replace(logits=result.logits.to(device)).broadcast()


def _sum_by_kind(summands: Summands, row_steps: Tensor) -> Iterator[tuple[Tensor, Rows]]:
    """The totals in batches, each with its indices."""
    mean, stddev = summands.mean, summands.stddev
    is_nan = summands.means.isnan().any(1)
    is_constant = is_nan | ((stddev == 0) & (summands.get_ranges(5).diff() == 0).all((1, 2)))
    if not (is_constant | (mean.isfinite() & (stddev > 1e-150) & stddev.isfinite())).all():
        raise ValueError("the sum's variance is beyond the range of a float64; rescale the rows")
    if len(totals := is_constant.nonzero()[:, 0]):
        position = sum_positions(summands.medians[totals].masked_fill(is_nan[totals, None], 0))
        # The empty sum makes the gradient 0 instead of absent.
        logits = summands.rows.logits[:, :0].sum() + mean[totals] * 0
        yield totals, make_bounded_rows(logits[:, None], position[:, None].expand(-1, 2))

    if not len(varying := (~is_constant).nonzero()[:, 0]):
        return
    (summands,) = summands.split([varying])
    steps = find_total_steps(summands, row_steps[varying])
    if len(totals := (~steps.isnan()).nonzero()[:, 0]):
        (part,) = summands.split([totals])
        for batch, result in sum_discrete(part, steps[totals]):
            yield varying[totals[batch]], result
    if len(totals := steps.isnan().nonzero()[:, 0]):
        (part,) = summands.split([totals])
        for batch, result in sum_continuous(part):
            yield varying[totals[batch]], result


def _assemble(batches: Sequence[tuple[Tensor, Rows]]) -> Rows:
    """The totals in the order of their numbers, padded with empty buckets."""
    bucket_count = max(rows.buckets for _, rows in batches)
    numbers = torch.cat([numbers for numbers, _ in batches])
    logits = torch.cat(
        [
            F.pad(rows.logits, (0, bucket_count - rows.buckets), value=-math.inf)
            for _, rows in batches
        ]
    )
    borders = logits.new_empty((len(numbers), bucket_count + 1), dtype=torch.float64)
    for index, rows in batches:
        borders[index] = F.pad(rows.borders, (0, bucket_count - rows.buckets), mode="replicate")
    return make_bounded_rows(logits[numbers.argsort()], borders)
