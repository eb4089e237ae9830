"""`round`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bardist._core.rows import Rows
from bardist._transforms.buckets import (
    MAX_POINT_MASSES,
    get_float64_borders,
    get_tail_flags,
    make_point_masses,
)
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.rebin import MassSum
from bardist._transforms.tails import UNIT_PER_MEDIAN

TAIL_END = 5.05 * UNIT_PER_MEDIAN  # in widths of the outer bucket: erfc(5.05) is below 1e-12
MAX_MAGNITUDE = 2.0**52  # beyond it, a float64 has no half-integers


def round_to_integers(rows: Rows) -> Rows:
    """The distribution of `round(Y)`: a point mass at each integer. Ties go to the even one."""
    borders = get_float64_borders(rows)
    first, last = (end.round() + 0.0 for end in _find_ends(borders, rows))  # without -0.0
    span, magnitude, may_have_ties = DeferredChecks().read_sizes(
        "round", last - first, torch.maximum(-first, last), _find_ties(borders)
    )
    if not span < MAX_POINT_MASSES:
        raise ValueError(
            f"round would need {span + 1:,.0f} integers in a row, but the limit is "
            f"{MAX_POINT_MASSES:,}; clip the distribution first"
        )
    if not magnitude < MAX_MAGNITUDE:
        raise ValueError(
            f"round needs values between -2**52 and 2**52, got a magnitude of {magnitude:g}; "
            "clip or shift the distribution first"
        )
    integers = first + torch.arange(int(span) + 1, dtype=first.dtype, device=first.device)

    def round_ties_to_even(masses: Tensor) -> Tensor:
        between, ties = masses[..., ::2], masses[..., 1::2]
        is_even = (integers % 2 == 0).to(masses.device)
        return torch.where(is_even, between + pad(ties, (1, 0)) + pad(ties, (0, 1)), between)

    # The outer two of these buckets take all that lies beyond.
    target = torch.cat([integers - 0.5, integers[..., -1:] + 0.5], -1)
    if may_have_ties:  # a zero-width bucket at each half-integer takes a point mass there
        target = target.repeat_interleave(2, -1)[..., 1:-1]
    # With per-row borders, short rows end in empty buckets, which float32 would compute twice.
    total = MassSum(target, uses_float64=not rows.shares_borders)
    total.add(rows)
    logits = total.compute_logits(combine=round_ties_to_even if may_have_ties else None)
    return make_point_masses(integers.minimum(last), logits)  # a short row repeats its last


def _find_ends(borders: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    low, high = borders[..., :1], borders[..., -1:]
    lower, upper = get_tail_flags(rows)
    if lower:
        low = low - (TAIL_END - 1) * borders[..., :2].diff()
    if upper:
        high = high + (TAIL_END - 1) * borders[..., -2:].diff()
    return low, high


def _find_ties(borders: Tensor) -> Tensor:
    """A mask with a true entry if there may be a point mass at a half-integer."""
    if borders.ndim > 1:  # searching per-row borders takes longer than allowing for ties
        return borders.new_ones((), dtype=torch.bool)
    return (borders[1:].frac().abs() == 0.5) & (borders[1:] == borders[:-1])
