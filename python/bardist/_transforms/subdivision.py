"""Splits coarse buckets, so that a map of the cdf can change the shape within them.

A forecast from a few quantiles has wide buckets, and much of its mass in its tails.
"""

import math

import torch
from torch import Tensor

from bardist._core.quantities import log_probs
from bardist._core.rows import Rows
from bardist._transforms.buckets import (
    cast_like_logits,
    get_float64_borders,
    get_tail_flags,
    join_columns,
)
from bardist._transforms.tails import split_upper_tail

MIN_BUCKETS = 16  # a row with at most half as many is split into about as many
MERGE_FACTOR = 8  # a split tail's buckets are finer than calibration needs


def subdivide(rows: Rows, split_tails: bool) -> Rows:
    """Nearly the same distribution, on borders that include the original inner ones."""
    parts = max(MIN_BUCKETS // rows.buckets, 1)
    lower, upper = get_tail_flags(rows)
    if parts == 1 and not (split_tails and (lower or upper)):
        return rows
    logits, borders = log_probs(rows), get_float64_borders(rows)
    first, last = int(lower), rows.buckets - int(upper)
    fractions = torch.arange(parts, dtype=borders.dtype, device=borders.device) / parts
    lows, highs = borders[..., first:last, None], borders[..., first + 1 : last + 1, None]
    all_borders = [torch.lerp(lows, highs, fractions).flatten(-2), borders[..., last, None]]
    all_logits = [logits[..., first:last].repeat_interleave(parts, -1) - math.log(parts)]

    depths, log_fractions = _make_tail_buckets(borders, split_tails)
    log_fractions = cast_like_logits(log_fractions, rows)
    if lower:
        all_borders.insert(0, torch.lerp(borders[..., 1:2], borders[..., :1], depths.flip(0)))
        all_logits.insert(0, logits[..., :1] + log_fractions.flip(0))
    if upper:
        all_borders.append(torch.lerp(borders[..., -2:-1], borders[..., -1:], depths))
        all_logits.append(logits[..., -1:] + log_fractions)
    return Rows(join_columns(*all_logits), join_columns(*all_borders), None, 1.0, (lower, upper))


def _make_tail_buckets(like: Tensor, split: bool) -> tuple[Tensor, Tensor]:
    """Each bucket's outer border, in units of the tail's width, and its log fraction."""
    zero, one = like.new_zeros(1), like.new_ones(1)
    if not split:
        return one, zero
    depths, log_fractions, _ = split_upper_tail(zero, one, zero, one * math.inf)
    merged = log_fractions[:-1].unflatten(0, (-1, MERGE_FACTOR)).logsumexp(-1)
    return join_columns(depths[MERGE_FACTOR::MERGE_FACTOR], depths[-1:]), join_columns(
        merged, log_fractions[-1:]
    )
