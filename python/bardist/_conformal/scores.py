"""Conformity scores, their thresholds, and the interval that a threshold defines.

A score is a tail probability where that is at least `MIN_LEVEL`. Otherwise it is minus the distance
from the outcome to the range in which the forecast has mass, so it is 0 or negative. A threshold of
`-inf` selects the whole line.
"""

import math

import torch
from torch import Tensor

from bardist._aggregation.pit import TailProbabilities
from bardist._core.quantities import evaluate
from bardist._core.rows import Rows

MIN_LEVEL = 1e-290  # smaller probabilities lose precision
# The largest score of each kind. Every row has a point that scores 1/2, so no interval is empty.
MAX_SCORES = {"both": 0.5, "lower": 1.0, "upper": 1.0, "region": 1.0}


def compute_scores(rows: Rows, y: Tensor, tails: TailProbabilities) -> Tensor:
    """`[len(MAX_SCORES), *batch]`: the outcomes' scores of each kind; NaN for a NaN row."""
    zero = rows.borders.new_zeros(())
    low, high = compute_interval(rows, zero, y.dtype is torch.float32).unbind(-1)
    shortfall, excess = (low - y).clamp(min=0), (y - high).clamp(min=0)
    two_sided = torch.minimum(tails.at_most, tails.at_least).clamp(max=MAX_SCORES["both"])
    levels = torch.stack(
        [two_sided, tails.at_most, tails.at_least, evaluate(rows, "region_score", y)]
    )
    distances = torch.stack([shortfall + excess, shortfall, excess, shortfall + excess])
    return torch.where((levels >= MIN_LEVEL) & (distances == 0), levels, -distances)


def build_threshold_table(scores: Tensor, codes: Tensor, max_score: float) -> Tensor:
    """`[n + 2 * groups, ...]`: for each group `max_score`, its scores descending, and `-inf`."""
    group_count = int(codes.max()) + 1 if len(codes) else 1
    sentinels = scores.new_ones(group_count, *scores.shape[1:])
    scores = torch.cat([max_score * sentinels, scores, -math.inf * sentinels])
    codes = torch.cat([torch.arange(group_count), codes, torch.arange(group_count)])
    scores, order = scores.sort(dim=0, descending=True, stable=True)
    return scores.gather(0, codes[order].argsort(dim=0, stable=True))


def compute_interval(rows: Rows, threshold: Tensor, has_float32_outcomes: bool) -> Tensor:
    """`[*batch, 2]`: the range of the points whose score is at least `threshold`."""
    level, distance = threshold.clamp(min=MIN_LEVEL), (-threshold).clamp(min=0)
    low, high = evaluate(rows, "icdf", level), evaluate(rows, "isf", level)
    # The upper end is negated, so that the same operations move both ends outward.
    ends = torch.stack([low, -high], -1)
    # At a bound of 0, the quantile at `MIN_LEVEL` is tiny but not 0.
    span = rows.borders[..., -1:] - rows.borders[..., :1]
    ends = ends.masked_fill((threshold <= 0)[..., None] & (ends.abs() < 1e-100 * span), 0)
    if has_float32_outcomes:  # such an outcome lies on a point mass or bound that rounds to it
        ends = torch.minimum(ends, ends.float().double())
    distance = distance[..., None]
    rounding_error = 4 * torch.finfo(ends.dtype).eps * (distance + ends.detach().abs())
    ends = ends - torch.where(distance > 0, distance + rounding_error, 0)
    ends = ends.masked_fill(ends == -math.inf, -math.inf)  # an infinite end has no gradient
    return torch.stack([ends[..., 0], 0 - ends[..., 1]], -1)
