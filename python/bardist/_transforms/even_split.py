"""Maps borders by a function with little curvature, as a smooth one has over narrow buckets.

All rows then split each bucket into the same few equal parts, which needs no list of pieces.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bardist._C import MAX_BUCKETS
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.memory import allocate_if_large, concatenate, get_block_rows
from bardist._transforms.refine import GAUSS_NODES, LINEAR_TOLERANCE, Function

# Over a bucket that needs no more parts, f's standard deviation is close to that of its chord.
MAX_PARTS = 8
ERROR_MARGIN = 1.05  # so that the parts pass their own check
# Relative to a row's largest border. Equal parts of a narrower bucket would be rounded too much.
MIN_RELATIVE_WIDTH = 1e-10


class EvenSplit(NamedTuple):
    values: Tensor  # [rows, n + 1]: the function at the new borders
    parts: Tensor | None  # [K]: the number of new buckets in each old one, unless all are 1
    directions: list[float]  # whether the values descend in any row, and ascend in any


def split_evenly(f: Function, borders: Tensor, has_tail: Tensor) -> EvenSplit | None:
    """None unless `f` is finite, monotone and nearly linear over all `[rows, K + 1]` borders.

    It is also None if any of `has_tail` is true. `f` may overwrite its argument.
    """
    if len(borders) == 0:
        return None
    values, errors = _map_points(f, borders, None)
    needs_split, is_descending = errors > 1, values[:, -1] < values[:, 0]
    # Splitting a bucket in n divides the error in its mean by n squared.
    parts = torch.where(needs_split, errors * ERROR_MARGIN, 1).sqrt_().ceil_()
    parts = parts.clamp_max_(MAX_PARTS).long()
    is_unsuitable = ~(errors <= MAX_PARTS**2 / ERROR_MARGIN).all() | has_tail.any()
    leading, trailing = (mask.byte().argmax() for mask in (needs_split, needs_split.flip(0)))
    failed, bucket_count, first, trailing_count, *directions = DeferredChecks().read_sizes(
        "transform", is_unsuitable, parts.sum(), leading, trailing, is_descending, ~is_descending
    )
    if failed or bucket_count > MAX_BUCKETS:
        return None
    if bucket_count == len(parts):
        return EvenSplit(values, None, directions)

    start, stop = int(first), len(parts) - int(trailing_count)
    inner_parts, piece_count = parts[start:stop], int(bucket_count) - len(parts) + stop - start
    source = torch.repeat_interleave(inner_parts, output_size=piece_count)
    counts = inner_parts.index_select(0, source).double()
    # Each piece's upper border, as a fraction of its bucket, after the first one's lower border.
    ranks = torch.arange(1, piece_count + 1, device=parts.device)
    remaining = inner_parts.cumsum(0).index_select(0, source) - ranks
    positions = pad(source, (1, 0)), pad(1 - remaining / counts, (1, 0))
    inner_values, errors = _map_points(f, borders[:, start : stop + 1], positions)
    # A piece has 1/n of the mass, so its error may be n times as large for its own increment.
    is_inaccurate = ~(errors <= counts)
    # A vectorized f may round one point differently in two calls, which would widen a point mass.
    ends_differ = inner_values[:, ::piece_count] != values[:, start : stop + 1 : stop - start]
    if any(DeferredChecks().read_flags(is_inaccurate, ends_differ)):
        return None
    values = concatenate([values[:, :start], inner_values, values[:, stop + 1 :]])
    return EvenSplit(values, parts, directions)


def _map_points(
    f: Function, borders: Tensor, positions: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """`f` at the borders, or at `positions` between them: a bucket and a fraction of it for each.

    Also returns the maximum of `_compute_errors` over all rows.
    """
    shape = len(borders), borders.shape[-1] if positions is None else len(positions[0])
    values = allocate_if_large(shape, torch.float64, borders)
    if values is None:
        values = borders.new_empty(shape, dtype=torch.float64)
    max_errors, block_rows = values.new_zeros(shape[1] - 1), get_block_rows(shape[1], borders)
    for block, out in zip(borders.split(block_rows), values.split(block_rows), strict=True):
        points = block.double()
        if positions is not None:
            source = positions[0].expand(len(points), -1)
            points = points.gather(1, source).lerp_(points[:, 1:].gather(1, source), positions[1])
        errors = _compute_errors(f, points, out.copy_(f(out.copy_(points))))
        max_errors = max_errors.maximum(errors)
    return values, max_errors


def _compute_errors(f: Function, points: Tensor, values: Tensor) -> Tensor:
    """Each column's largest mean distance of `f` from its chord, over `LINEAR_TOLERANCE`.

    It is NaN if `f` is not finite, is not monotone, or changes over a bucket of negligible width.
    """
    low, high, f_low, f_high = points[:, :-1], points[:, 1:], values[:, :-1], values[:, 1:]
    span = values[:, -1:] - values[:, :1]
    increment = (f_high - f_low).mul_(torch.ones_like(span).copysign_(span))
    magnitude = torch.maximum(-points[:, :1], points[:, -1:])
    missing_width = torch.add(low, magnitude, alpha=MIN_RELATIVE_WIDTH).sub_(high)
    is_valid = span.isfinite().all() & (increment.amin() >= 0)
    is_valid &= missing_width.clamp_max_(increment).amax() <= 0
    first, second = (
        f_low.lerp(f_high, node).sub_(f(low.lerp(high, node))).abs_() for node in GAUSS_NODES
    )
    increment.clamp_min_(torch.finfo(increment.dtype).tiny)
    errors = first.add_(second).div_(increment).amax(0) / (2 * LINEAR_TOLERANCE)
    return torch.where(is_valid, errors, math.nan)
