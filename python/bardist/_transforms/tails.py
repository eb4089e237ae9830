"""Discretizes a half-normal tail, or an interval of it, into uniform buckets with exact masses.

Depths are in the unit in which the tail's survival function is `erfc`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._transforms.arguments import copy_like
from bardist._transforms.buckets import join_columns

UNIT_PER_MEDIAN = 2.096716165015061  # 1 / erfinv(1/2)
PEAK_DENSITY = 2 / math.sqrt(math.pi)

# Three runs of buckets. Each ends at a cumulative hazard: minus the log of the mass beyond. The
# first run preserves the cdf and the moments, the second about halves the mass per bucket down to
# 1e-30, and the last grows geometrically up to the bound, or to where a float64 underflows.
BULK_BUCKETS, BULK_END = 256, 12.0
HALVING_BUCKETS, HALVING_END = 92, 76.0
FAR_BUCKETS, FAR_END = 20, 700.0
TAIL_BUCKETS = BULK_BUCKETS + HALVING_BUCKETS + FAR_BUCKETS

MAX_DEPTH = 1e150  # its square is still finite


class SplitTail(NamedTuple):
    """`TAIL_BUCKETS` uniform buckets and then the outer one, from the inside outward."""

    borders: Tensor  # [..., TAIL_BUCKETS + 2]
    log_fractions: Tensor  # [..., TAIL_BUCKETS + 1], of the mass beyond the first border
    log_survival: Tensor  # [..., 1]: that mass, as a fraction of the tail


def split_upper_tail(inner: Tensor, width: Tensor, start: Tensor, end: Tensor) -> SplitTail:
    """Split `[start, end]` of the tail that begins at `inner`. All are `[..., 1]`, in float64.

    The outer bucket is empty and has no width, unless `end` is infinite: then it is a tail that
    takes the remaining mass.
    """
    unit, is_unbounded = width * UNIT_PER_MEDIAN, end == math.inf
    start_depth = ((start - inner) / unit).clamp(0, MAX_DEPTH)
    length = torch.where(is_unbounded, math.inf, ((end - start) / unit).clamp_max(MAX_DEPTH))
    offsets = _compute_offsets(start_depth, length)
    borders = torch.where(offsets < length, torch.minimum(start + unit * offsets, end), end)

    # The masses follow the borders as they were rounded.
    offsets = ((borders - start) / unit).clamp_max(MAX_DEPTH)
    depths, steps = start_depth + offsets, offsets.diff()
    hazards = _compute_hazard(depths)
    log_hazards = hazards.log()
    log_survival = log_hazards[..., :1] - log_hazards - offsets * (start_depth + depths)
    # Over a short step the logarithms cancel, and the trapezoid rule is the more accurate.
    hazard_integrals = torch.where(
        steps < 1e-4,
        steps * (hazards[..., :-1] + hazards[..., 1:]) / 2,
        steps * (depths[..., :-1] + depths[..., 1:]) + log_hazards.diff(),
    )
    log_fractions = log_survival[..., :-1] + (-(-hazard_integrals).expm1()).log()

    log_remainder = torch.where(is_unbounded, log_survival[..., -1:], -math.inf)
    remainder_median = torch.where(is_unbounded, unit * math.log(2) / hazards[..., -1:], 0)
    return SplitTail(
        join_columns(borders, borders[..., -1:] + remainder_median),
        join_columns(log_fractions, log_remainder),
        math.log(PEAK_DENSITY) - log_hazards[..., :1] - start_depth.square(),
    )


def get_tail_borders(inner: Tensor, outer: Tensor) -> Tensor:
    """`[..., TAIL_BUCKETS + 1]`: borders from `inner` outward that discretize a whole tail.

    `inner` and `outer` are the borders of the tail's bucket, on either side, in float64.
    """
    return inner + (outer - inner) * UNIT_PER_MEDIAN * copy_like(_FULL_TAIL_OFFSETS, inner)


def _compute_hazard(depth: Tensor) -> Tensor:
    hazard: Tensor = PEAK_DENSITY / torch.special.erfcx(depth)
    return hazard


def _compute_offsets(start_depth: Tensor, length: Tensor) -> Tensor:
    """`[..., TAIL_BUCKETS + 1]`: borders from 0 to `length`, measured from `start_depth`."""
    slope = _compute_hazard(start_depth)

    def get_offset(cumulative_hazard: Tensor) -> Tensor:
        # The cumulative hazard is close to x * (slope + x), which suffices to choose the borders.
        return 2 * cumulative_hazard / (slope + (slope.square() + 4 * cumulative_hazard).sqrt())

    def make_fractions(count: int) -> Tensor:
        return torch.arange(count, dtype=slope.dtype, device=slope.device) / count

    length = torch.where(length == math.inf, get_offset(torch.full_like(slope, FAR_END)), length)
    end = length * (slope + length)
    bulk_end, halving_end = end.clamp_max(BULK_END), end.clamp_max(HALVING_END)
    # Widths that grow as the density to the power -1/3 minimize the error in the mean.
    bulk = -3 * (make_fractions(BULK_BUCKETS) * (-bulk_end / 3).expm1()).log1p()
    halving = bulk_end + (halving_end - bulk_end) * make_fractions(HALVING_BUCKETS)
    far_start = get_offset(halving_end)
    far = far_start * (length / far_start).pow(make_fractions(FAR_BUCKETS))
    # A run that would start beyond the bound collapses onto it.
    return join_columns(
        get_offset(bulk),
        torch.where(end > BULK_END, get_offset(halving), length),
        torch.where(end > HALVING_END, far, length),
        length,
    )


_FULL_TAIL_OFFSETS = _compute_offsets(
    *torch.tensor([[0], [math.inf]], dtype=torch.float64, device="cpu")
)
