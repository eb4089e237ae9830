"""`coarsen`."""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._C import MAX_BUCKETS
from bardist._core.inputs import may_have_point_masses
from bardist._core.quantities import evaluate_columns
from bardist._core.rows import Rows
from bardist._transforms.arguments import copy_like
from bardist._transforms.buckets import (
    cast_like_logits,
    get_float64_borders,
    get_tail_flags,
    has_mass,
    scale_masses,
)
from bardist._transforms.checks import DeferredChecks, find_indices
from bardist._transforms.rebin import rebin

# Fractions of an outer bucket's mass: its median, all of it, and then the points at which it is
# split if its density falls toward a distant bound.
_OUTER_FRACTIONS = torch.tensor(
    [0.5, *(16.0**-power for power in range(9))], dtype=torch.float64, device="cpu"
)


def coarsen(rows: Rows, buckets: int) -> Rows:
    """The point masses, and the remainder of each row in about `buckets` buckets of equal mass."""
    buckets = _check_arguments(rows, buckets)
    batch_shape = rows.batch_shape
    rows = rows._replace(borders=get_float64_borders(rows)).reshape((math.prod(batch_shape),))
    if rows.logits.numel() == 0:
        return rows.reshape(batch_shape)
    if any(get_tail_flags(rows)):
        buckets = max(buckets, 2)

    is_point_mass = _find_point_masses(rows)
    counts = is_point_mass.sum(-1)
    has_lower, has_upper = (_has_tail_mass(rows, upper) for upper in (False, True))
    total_count, max_count, any_lower, any_upper, *lacks_tail = DeferredChecks().read_sizes(
        "coarsen", counts.sum(), counts, has_lower, has_upper, ~has_lower, ~has_upper
    )
    if not (total_count or any(lacks_tail)):  # as for TabPFN's forecasts
        return _split_at_quantiles(rows, buckets).reshape(batch_shape).broadcast()

    # Borders that a row does not need are NaN until they are sorted.
    points, continuous = rows.borders.new_full((len(counts), int(max_count)), math.nan), rows
    if total_count:
        row, column = find_indices(is_point_mass, total_count)
        rank = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
        points[row, rank] = rows.borders.expand(len(counts), -1)[row, column]
        has_no_width = rows.borders[..., 1:] == rows.borders[..., :-1]
        continuous = scale_masses(rows, torch.where(has_no_width, -math.inf, 0.0))
    levels = torch.arange(1, buckets, dtype=torch.float64, device=points.device) / buckets
    inner = evaluate_columns(continuous, "icdf", levels)
    below = _compute_side(continuous, points, inner, has_lower, bool(lacks_tail[0]), upper=False)
    above = _compute_side(continuous, points, inner, has_upper, bool(lacks_tail[1]), upper=True)
    borders = _sort_borders(torch.cat([points, points, inner, below.borders, above.borders], -1))

    # Among rows with a tail, the outer bucket of a bounded row has no width.
    if any_lower:
        borders = torch.cat([torch.fmin(below.tail_border, borders[:, :1]), borders], -1)
    if any_upper:
        borders = torch.cat([borders, torch.fmax(above.tail_border, borders[:, -1:])], -1)
    tails = (bool(any_lower), bool(any_upper))
    return rebin(rows, borders, tails, uses_float64=True).reshape(batch_shape).broadcast()


def _check_arguments(rows: Rows, buckets: int) -> int:
    try:
        buckets = operator.index(buckets)
    except TypeError:
        raise TypeError(f"buckets must be an integer, not {buckets!r}") from None
    if not 1 <= buckets <= MAX_BUCKETS:
        raise ValueError(f"buckets must be between 1 and 2**20, not {buckets}")
    if rows.logits.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "coarsen takes its borders from the logits, so it has no gradient; call it under "
            "torch.no_grad(), or rebin onto fixed borders"
        )
    return buckets


def _find_point_masses(rows: Rows) -> Tensor:
    """`[rows, K]`: the zero-width buckets with mass; `[rows, 0]` if there are known to be none."""
    if rows.borders.is_cpu and not may_have_point_masses(rows.borders):
        return rows.borders.new_zeros(len(rows.logits), 0, dtype=torch.bool)
    return has_mass(rows) & (rows.borders[..., 1:] == rows.borders[..., :-1])


def _has_tail_mass(rows: Rows, upper: bool) -> Tensor:
    """`[rows, 1]`: whether each row has a tail on that side that is not masked."""
    outer = slice(-1, None) if upper else slice(1)
    log_weights = None if rows.log_weights is None else rows.log_weights[outer]
    bucket = rows._replace(logits=rows.logits[:, outer], log_weights=log_weights)
    return has_mass(bucket) & rows.has_tail(upper)[..., None]


def _split_at_quantiles(rows: Rows, buckets: int) -> Rows:
    """Buckets of equal mass. A tail's outer border is its median."""
    ranks = torch.arange(buckets + 1, dtype=torch.float64, device=rows.borders.device)
    borders = evaluate_columns(rows, "icdf", ranks.clamp_(0.5, buckets - 0.5) / buckets)
    is_valid = borders[:, :1].isfinite()
    logit = cast_like_logits(torch.where(is_valid, -math.log(buckets), borders[:, :1]), rows)
    logits = logit.expand(-1, buckets).contiguous()
    return Rows(logits, borders.nan_to_num_(0), None, 1.0, rows.tails)


class _Side(NamedTuple):
    borders: Tensor  # [rows, n]: those needed beyond the outer quantile
    tail_border: Tensor  # [rows, 1]: the outer border of each row's tail, or NaN


def _compute_side(
    rows: Rows, points: Tensor, inner: Tensor, has_tail: Tensor, any_bounded: bool, upper: bool
) -> _Side:
    """`rows` lack the point masses at `points`. `sign` turns the lower side into an upper one."""
    sign, outer = (1, -1) if upper else (-1, 0)
    inverse, survival = ("isf", "sf") if upper else ("icdf", "cdf")
    levels = min(1 / (inner.shape[-1] + 1), 0.5) * copy_like(_OUTER_FRACTIONS, inner)
    median, quantiles = (sign * evaluate_columns(rows, inverse, levels)).tensor_split([1], -1)
    start = sign * inner[:, outer, None] if inner.shape[-1] else quantiles[:, :1]
    borders = rows.borders.expand(len(inner), -1)

    # A tail begins beyond all point masses, and its median is that of the mass it replaces.
    end = torch.cat([start, (sign * points).nan_to_num(-math.inf)], -1).amax(-1, keepdim=True)
    if points.shape[-1] and get_tail_flags(rows)[upper]:
        level = evaluate_columns(rows, survival, sign * end) / 2
        exact = sign * evaluate_columns(rows, inverse, level)
        exact = torch.where(exact < math.inf, exact, sign * borders[:, outer, None])
        median = torch.where(end > start, exact, median)
    if any_bounded:
        end = torch.where(has_tail, end, sign * _find_end_of_support(rows, borders, upper))

    # A fraction is split off if it covers more than half of the remaining width.
    widths = end - quantiles
    is_split = widths[:, 1:] > widths[:, :-1].clamp_min(0) / 2
    splits = torch.where(is_split, quantiles[:, 1:], math.nan)
    end = torch.where((end > start) | ~has_tail & start.isfinite(), end, math.nan)
    tail_border = torch.where(has_tail, median, math.nan)
    return _Side(sign * torch.cat([splits, end], -1), sign * tail_border)


def _find_end_of_support(rows: Rows, borders: Tensor, upper: bool) -> Tensor:
    is_unmasked = has_mass(rows).view(torch.uint8)
    if upper:
        return borders.gather(-1, rows.buckets - is_unmasked.flip(-1).argmax(-1, keepdim=True))
    return borders.gather(-1, is_unmasked.argmax(-1, keepdim=True))


def _sort_borders(borders: Tensor) -> Tensor:
    """Sort each row's finite values, with none more than twice. A short row repeats its last."""
    borders = borders.sort(-1).values
    is_needed = borders.isfinite()
    is_needed[:, 2:] &= borders[:, 2:] != borders[:, :-2]
    (width,) = DeferredChecks().read_sizes("coarsen", is_needed.sum(-1))
    last = torch.where(is_needed, borders, -math.inf).amax(-1, keepdim=True).nan_to_num(neginf=0)
    return torch.where(is_needed, borders, last).sort(-1).values[:, : max(int(width), 2)].clone()
