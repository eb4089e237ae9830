"""`clip` and `truncate`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import threshold

from bardist._core.inputs import Values
from bardist._core.quantities import evaluate, log_probs
from bardist._core.rows import Rows
from bardist._transforms.arguments import broadcast_arguments
from bardist._transforms.buckets import (
    cast_like_logits,
    extend_tail_flags,
    get_float64_borders,
    get_tail_flags,
    join_columns,
    repeat_outer_buckets,
    scale_masses,
)
from bardist._transforms.checks import DeferredChecks, find_indices, is_vmapped
from bardist._transforms.memory import (
    allocate_if_large,
    concatenate,
    get_block_rows,
    is_large,
    split_into_blocks,
)
from bardist._transforms.tails import TAIL_BUCKETS, SplitTail, split_upper_tail

MAX_BOUND_DISTANCE = 2.0**40  # beyond the outer borders, in multiples of their span


def truncate(rows: Rows, low: Values | None = None, high: Values | None = None) -> Rows:
    """The distribution of `Y` given `low <= Y <= high`."""
    if low is None and high is None:
        return rows
    checks = DeferredChecks()
    rows, low, high = _convert_bounds(rows, low, high, checks)
    rows, log_fractions, _ = _restrict(rows, low, high, checks, includes_low=True)
    return scale_masses(rows, log_fractions)


def clip(
    rows: Rows, low: Values | None = None, high: Values | None = None, synchronize: bool = True
) -> Rows:
    """The distribution of `clamp(Y, low, high)`.

    With `synchronize=False`, bounds on a device are not checked, and every tail is split.
    """
    if low is None and high is None:
        return rows
    has_bound, had_tails = (low is not None, high is not None), get_tail_flags(rows)
    checks = DeferredChecks()
    rows, low, high = _convert_bounds(rows, low, high, checks)
    # A bound leaves a tail's outer bucket empty and without width, to take the point mass.
    rows = extend_tail_flags(rows, (had_tails[0] or has_bound[0], had_tails[1] or has_bound[1]))
    normalized = Rows(log_probs(rows), rows.borders, None, 1.0, rows.tails)
    inside, log_fractions, log_scale = _restrict(
        normalized, low, high, checks if synchronize or low.is_cpu else None, includes_low=False
    )
    logits, log_fractions = inside.logits, cast_like_logits(log_fractions, rows)
    logits = logits + log_fractions if is_vmapped(log_fractions) else logits.add_(log_fractions)
    if log_scale is not None:
        logits.add_(cast_like_logits(log_scale, rows))

    sides = (has_bound[0], 0, "log_cdf", low), (has_bound[1], -1, "log_sf", high)
    for is_bounded, outer, quantity, bound in sides:
        if is_bounded:
            log_mass = cast_like_logits(evaluate(rows, quantity, bound), rows)
            logits[..., outer] = torch.where(log_mass > -math.inf, log_mass, logits[..., outer])
    tails = (had_tails[0] and inside.tails[0], had_tails[1] and inside.tails[1])
    return inside._replace(logits=logits, tails=tails)


def _convert_bounds(
    rows: Rows, low: Values | None, high: Values | None, checks: DeferredChecks
) -> tuple[Rows, Tensor, Tensor]:
    rows, (lows, highs) = broadcast_arguments(
        rows, low=-math.inf if low is None else low, high=math.inf if high is None else high
    )
    checks.require(lows < math.inf, "low must not be NaN or +inf; for no bound, pass -inf")
    checks.require(highs > -math.inf, "high must not be NaN or -inf; for no bound, pass +inf")
    checks.require(lows <= highs, "the bounds are crossed: low must not exceed high")
    return rows, lows, highs


class _Restriction(NamedTuple):
    rows: Rows  # with the borders inside the bounds, and a tail's logit for each of its buckets
    log_fractions: Tensor  # of each logit's mass, the part inside the bounds
    log_scale: Tensor | None  # a common term of those, in rows whose bounds lie in one tail


def _restrict(
    rows: Rows, low: Tensor, high: Tensor, checks: DeferredChecks | None, includes_low: bool
) -> _Restriction:
    """`includes_low` says whether a point mass at `low` is inside the bounds."""
    source, (lower, upper) = get_float64_borders(rows), get_tail_flags(rows)
    if low.ndim or high.ndim or source.ndim > 1:
        low, high = low.expand(rows.batch_shape), high.expand(rows.batch_shape)
    low, high = _limit_distance(source, low.unsqueeze(-1), high.unsqueeze(-1))
    dtype = torch.float64 if low.ndim == 1 else torch.promote_types(rows.logits.dtype, torch.float)
    log_fractions = _compute_log_fractions(source, low, high, includes_low, dtype)

    # The lower tail is the upper tail of -Y.
    lower_tail = _Tail(-source[..., 1:2], -source[..., :1], -high, -low)
    upper_tail = _Tail(source[..., -2:-1], source[..., -1:], low, high)
    is_cut = lower_tail.contains_bound(), upper_tail.contains_bound()
    summaries = is_cut[0].sum(), is_cut[1].sum(), low == -math.inf, high == math.inf
    maxima = None if checks is None else checks.read(*summaries)
    lower_count, upper_count, has_no_low, has_no_high = maxima or (None, None, True, True)
    below = above = log_scale = None
    if lower and lower_count != 0:
        below = lower_tail.split(is_cut[0], lower_count, log_fractions[..., :1])
    if upper and upper_count != 0:
        above = upper_tail.split(is_cut[1], upper_count, log_fractions[..., -1:])

    shape = (*low.shape[:-1], source.shape[-1])
    is_copy = source is not rows.borders and source.shape == shape
    if is_copy and is_large(shape, source.dtype, source, low, high):
        out: Tensor | None = source
    else:
        out = allocate_if_large(shape, source.dtype, source, low, high)
    borders = torch.clamp(source, low, high, out=out)
    if below is not None or above is not None:
        inner = slice(int(below is not None), None if above is None else -1)
        border_parts, fraction_parts = [borders[..., inner]], [log_fractions[..., inner]]
        if below is not None:
            border_parts.insert(0, -below.borders[..., 1:].flip(-1))
            fraction_parts.insert(0, below.log_fractions.flip(-1))
        if above is not None:
            border_parts.append(above.borders[..., 1:])
            fraction_parts.append(above.log_fractions)
        borders, log_fractions = concatenate(border_parts), concatenate(fraction_parts)
        log_scale = torch.stack([t.log_survival for t in (below, above) if t is not None]).sum(0)

    added_counts = [0 if tail is None else TAIL_BUCKETS for tail in (below, above)]
    rows = repeat_outer_buckets(rows, added_counts[0], added_counts[1], borders)
    tails = (lower and bool(has_no_low), upper and bool(has_no_high))
    return _Restriction(rows._replace(tails=tails), log_fractions, log_scale)


def _limit_distance(borders: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Move a finite bound such as 1e300 inward.

    No mass lies there, but the kernels measure lengths against the borders' span, and the variance
    would underflow.
    """
    first, last = borders[..., :1], borders[..., -1:]
    distance = torch.where(last > first, MAX_BOUND_DISTANCE * (last - first), math.inf)
    return (
        torch.where(low == -math.inf, low, low.maximum(first.minimum(high) - distance)),
        torch.where(high == math.inf, high, high.minimum(last.maximum(low) + distance)),
    )


def _compute_log_fractions(
    borders: Tensor, low: Tensor, high: Tensor, includes_low: bool, dtype: torch.dtype
) -> Tensor:
    """The log fraction of each bucket that lies between the bounds, if it is uniform."""
    bucket_count, borders = borders.shape[-1] - 1, borders.contiguous()
    first = torch.searchsorted(borders, low.contiguous(), right=not includes_low)
    last = torch.searchsorted(borders, high.contiguous(), right=True)
    ends = torch.cat([first, last], -1).sub_(1)
    log_fractions = _make_log_indicator(ends.to(dtype), bucket_count)

    # Only the two buckets that contain the bounds are split.
    index = ends.clamp(0, bucket_count - 1)
    borders = borders.expand(*index.shape[:-1], -1)
    left, right = borders.gather(-1, index), borders[..., 1:].gather(-1, index)
    inner_width = right.clamp(low, high) - left.clamp(low, high)
    partial = torch.where(right > left, inner_width.log() - (right - left).log(), 0)
    partial.select(-1, 1).masked_fill_(torch.eq(*index.unbind(-1)), 0)  # one bucket counts once
    return log_fractions.scatter_add_(-1, index, partial.to(dtype))


def _make_log_indicator(ends: Tensor, bucket_count: int) -> Tensor:
    """0 from bucket `ends[..., 0]` to bucket `ends[..., 1]`, and -inf elsewhere."""
    columns = torch.arange(bucket_count, dtype=ends.dtype, device=ends.device)

    def fill_block(out: Tensor | None, ends: Tensor) -> Tensor:
        # Masks would take several times as long.
        first, last = ends.split(1, -1)
        margin = torch.sub(columns, first, out=out).clamp_max_(last - columns)
        return threshold(margin, -0.5, -math.inf, inplace=True).clamp_max_(0)

    out = allocate_if_large((*ends.shape[:-1], bucket_count), ends.dtype, ends)
    if out is None or out.ndim == 1:
        return fill_block(out, ends)
    for block, block_ends in split_into_blocks(out, ends):
        fill_block(block, block_ends)
    return out


class _Tail(NamedTuple):
    """The two borders of an upper tail's bucket, and the bounds. All are `[..., 1]`."""

    inner: Tensor
    outer: Tensor
    low: Tensor
    high: Tensor

    def contains_bound(self) -> Tensor:
        inner, outer, low, high = self
        return (outer > inner) & (high > inner) & ((low > inner) | (high < math.inf))

    def split(self, is_cut: Tensor, cut_count: float | None, log_fraction: Tensor) -> SplitTail:
        """Split the tail in the rows of the mask `is_cut`, whose sum `cut_count` may be unknown.

        In the other rows the new buckets are empty, and the outer one keeps its `log_fraction`.
        """
        inner, outer, low, high = self
        start = inner.clamp(low, high)
        result = SplitTail(
            join_columns(start.expand(*start.shape[:-1], TAIL_BUCKETS + 1), outer.clamp(low, high)),
            join_columns(log_fraction.new_full((TAIL_BUCKETS,), -math.inf), log_fraction),
            torch.zeros_like(log_fraction),
        )
        arguments = torch.broadcast_tensors(inner, outer - inner, start, high)
        if cut_count is None or is_vmapped(is_cut) or is_cut.ndim == 1:
            pairs = zip(split_upper_tail(*arguments), result, strict=True)
            return SplitTail(*(torch.where(is_cut, new.to(old.dtype), old) for new, old in pairs))
        block_rows = 4 * get_block_rows(TAIL_BUCKETS, inner)  # bounds the working memory
        blocks = (index.split(block_rows) for index in find_indices(is_cut[..., 0], cut_count))
        for index in zip(*blocks, strict=True):
            block = split_upper_tail(*(values[index] for values in arguments))
            for new, old in zip(block, result, strict=True):
                old[index] = new.to(old.dtype)
        return result
