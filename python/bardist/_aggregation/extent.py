"""Where the rows of a total may be cut, and the range that the total then hardly ever leaves."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._aggregation.decimals import sum_positions
from bardist._aggregation.summands import TAIL_LEVELS, Summands

# The fraction of a total's variance that cutting or wrapping around may lose on each side.
_LOST_VARIANCE = 4e-4


class Extent(NamedTuple):
    cuts: Tensor  # [G, n, 2]: the mass beyond these may be moved onto them
    low: Tensor  # [G]
    high: Tensor  # [G]


def compute_extent(summands: Summands, lost_mass: float, keeps_variance: bool = True) -> Extent:
    """The cuts that move about `lost_mass` and, if `keeps_variance`, little of the variance."""
    lost_variance = _LOST_VARIANCE if keeps_variance else math.inf
    lower, below = _compute_side(summands, summands.lower_quantiles, -1, lost_mass, lost_variance)
    upper, above = _compute_side(summands, summands.upper_quantiles, 1, lost_mass, lost_variance)
    return Extent(
        torch.stack([lower, upper], -1),
        sum_positions(lower).maximum(summands.mean - below),
        sum_positions(upper).minimum(summands.mean + above),
    )


def _compute_side(
    summands: Summands, quantiles: Tensor, sign: int, lost_mass: float, lost_variance: float
) -> tuple[Tensor, Tensor]:
    """Each row's cut, and a Chernoff bound on the total's distance from its mean."""
    stddev, levels = summands.stddev, quantiles.new_tensor(TAIL_LEVELS)
    distances = (quantiles - summands.means[..., None]).mul_(sign / stddev[:, None, None])
    squares = distances.clamp_(min=0).square()
    # The mass between each quantile and the one before it is taken to lie at that quantile.
    masses = -levels.diff(prepend=levels.new_ones(1))
    square_sums = squares.sum(1)
    second_moments = (masses * square_sums).flip(-1).cumsum(-1).flip(-1)
    variance_beyond = second_moments[:, 1:] - levels[:-1] * square_sums[:, :-1]
    mass_beyond = levels[:-1] * summands.is_row.sum(1, keepdim=True)
    last = ((variance_beyond > lost_variance) | (mass_beyond > lost_mass)).sum(-1, keepdim=True)
    cuts = quantiles.take_along_dim(last[:, None], -1)[..., 0]

    # After its quadratic term, `exp(s * x) / x**3` increases with `x`, so each level's farthest row
    # bounds it for all rows.
    farthest = distances.amax(1).clamp(min=1e-3)
    max_distance = farthest.gather(-1, last)
    farthest = farthest.minimum(max_distance)
    is_inside = torch.arange(len(levels), device=last.device) <= last
    cubes = (masses * squares.mul_(distances).sum(1)).where(is_inside, 0) / farthest**3
    slopes = torch.logspace(-0.3, 2, 60, dtype=cubes.dtype, device=cubes.device)
    slopes = slopes / max_distance.clamp(min=10)
    x = slopes[..., None] * farthest[:, None]
    log_mgf = slopes**2 / 2 + ((x.expm1() - x - x**2 / 2) * cubes[:, None]).sum(-1)
    wrapped_mass = (_LOST_VARIANCE / 2 / (10 + 2 * max_distance) ** 2).clamp(max=lost_mass / 10)
    return cuts, stddev * ((log_mgf - wrapped_mass.log()) / slopes).amin(-1)
