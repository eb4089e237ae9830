"""Estimates a model's bias from held-out residuals, and applies it to a total of new rows.

docs/sums.md gives the formulas.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._aggregation.decimals import ROUNDING_ERROR, round_to_decimal
from bardist._aggregation.pit import TailProbabilities
from bardist._aggregation.total import sum_along_dim
from bardist._core.quantities import evaluate_columns, summarize
from bardist._core.rows import Rows
from bardist._transforms.bounds import clip
from bardist._transforms.cat import cat

# The estimation error is discretized at these normal scores.
_MAX_NORMAL_SCORE, _ERROR_BUCKETS = 4.0, 128
_MAX_SKEW_COEFFICIENT = 0.35


class ResidualStatistics(NamedTuple):
    """Each field is `[groups, *positions]`, on the CPU."""

    row_count: Tensor
    bias: Tensor  # in units of a forecast's standard deviation
    bias_stddev: Tensor
    scale: Tensor  # the ratio of the residuals' standard deviation to the forecasts'
    degrees_of_freedom: Tensor  # of `bias_stddev` and `scale`
    skewness: Tensor  # of `bias`


def compute_residual_statistics(
    residuals: Tensor, stddevs: Tensor, tails: TailProbabilities, codes: Tensor, group_count: int
) -> ResidualStatistics:
    """From `[n, *positions]` CPU tensors, and each row's group."""

    def sum_groups(values: Tensor) -> Tensor:
        return _sum_groups(values, codes, group_count)

    stddev_sum, variance_sum = sum_groups(stddevs), sum_groups(stddevs.square())
    bias = sum_groups(residuals) / stddev_sum
    errors = residuals - bias[codes] * stddevs
    # If nearly every outcome lies on a point mass, as when no policy had a claim, the residuals
    # understate the variance. The variance that the model expects of one claim is then the minimum.
    other_mass = tails.below + tails.above
    claim_variance = variance_sum / sum_groups(other_mass).clamp(min=1)
    min_error_sum = claim_variance / (1 + sum_groups((other_mass > 0.5).double()))
    error_sum = sum_groups(errors.square()).maximum(min_error_sum)

    standardized = errors / error_sum.sqrt()[codes]
    # The part of `error_sum` that the minimum added counts as one more residual.
    added = (1 - sum_groups(standardized.square())).clamp(min=0)
    effective_count = 1 / (sum_groups(standardized**4) + added**2)
    direction = sum_groups(tails.above - tails.below).sign()
    row_count = sum_groups(torch.ones_like(stddevs))
    return ResidualStatistics(
        row_count=row_count,
        bias=bias,
        bias_stddev=error_sum.sqrt() / stddev_sum,
        scale=(error_sum / variance_sum).sqrt(),
        degrees_of_freedom=2 * effective_count + 3,
        skewness=sum_groups(standardized**3) + direction * added**1.5,
    )


def calibrate_total(rows: Rows, statistics: ResidualStatistics, codes: Tensor) -> Rows:
    """`[groups, *batch[1:]]`: the total of each group that occurs in `codes`, in sorted order."""
    present, codes = codes.unique(return_inverse=True)
    if len(statistics.bias) == 1:  # no rows still have a total
        present = codes.new_zeros(1)
    position_dims = statistics.bias.ndim - 1
    index = (present, *[None] * (len(rows.batch_shape) - 1 - position_dims))
    statistics = ResidualStatistics(*(field[index] for field in statistics))
    _check_statistics(statistics)

    moments, support = summarize(rows, "moments"), evaluate_columns(rows, "icdf", [0.0, 1.0])
    by_row = torch.cat([moments, moments[..., 1:].sqrt(), support, support.abs()], -1).cpu()
    sums = _sum_groups(by_row, codes, len(present))
    mean, variance, stddev_sum = sums[..., :3].nan_to_num(0).unbind(-1)
    tolerance = 2 * ROUNDING_ERROR * sums[..., 5:]
    low, high = round_to_decimal(sums[..., 3:5], tolerance).unbind(-1)

    device = rows.borders.device
    independent = sum_along_dim(rows, 0, codes, len(present))
    scale = statistics.scale[..., None].to(device)
    shift = (mean * (1 - statistics.scale) + statistics.bias * stddev_sum)[..., None].to(device)
    noise = independent._replace(borders=independent.borders * scale + shift)
    error = _make_estimation_error(
        statistics, statistics.bias_stddev * stddev_sum, statistics.scale**2 * variance
    ).to(noise.logits.device)
    terms = cat([term.select((None,)) for term in (noise, error)])
    total = sum_along_dim(terms, 0).select(0)
    low, high = low.nan_to_num(-math.inf, neginf=-math.inf), high.nan_to_num(math.inf, math.inf)
    return clip(total, low.to(device), high.to(device))


def _check_statistics(statistics: ResidualStatistics) -> None:
    if (statistics.row_count < 2).any():
        raise ValueError(
            "calibrate_sum needs at least 2 held-out rows in each group, got "
            f"{statistics.row_count.min():.0f}"
        )
    if not torch.stack(statistics).isfinite().all():
        raise ValueError(
            "calibrate_sum needs finite held-out outcomes, and held-out forecasts whose standard "
            "deviations are not all 0"
        )


def _make_estimation_error(
    statistics: ResidualStatistics, stddev: Tensor, noise_variance: Tensor
) -> Rows:
    """A skewed Student's t distribution with mean 0 and the scale `stddev`."""
    z = torch.linspace(-1, 1, _ERROR_BUCKETS + 1, dtype=torch.float64) * _MAX_NORMAL_SCORE
    masses = torch.special.ndtr(z).diff()
    masses = masses / masses.sum()
    dof = statistics.degrees_of_freedom[..., None]
    t = z.sign() * (dof * (z.square() * (dof - 1.5) / (dof - 1) ** 2).expm1()).sqrt()
    # With skewed residuals, a sample that understates the bias understates the variance too. The
    # Cornish-Fisher expansion of the studentized total gives this coefficient of `t**2`.
    variance_ratio = (noise_variance / stddev.square()).nan_to_num(0)
    skew = statistics.skewness * (1 / 3 + variance_ratio / 2).clamp(max=1.5)
    skew = skew.clamp(-_MAX_SKEW_COEFFICIENT, _MAX_SKEW_COEFFICIENT)[..., None]
    borders = t + skew * t**2 + skew**2 * t**3 / 3  # the cubic term makes it monotone
    mean = (borders[..., 1:] + borders[..., :-1]) @ masses / 2
    borders = (borders - mean[..., None]) * stddev[..., None]
    return Rows(masses.log().expand(*stddev.shape, -1), borders, None, 1.0, (False, False))


def _sum_groups(values: Tensor, codes: Tensor, group_count: int) -> Tensor:
    return values.new_zeros(group_count, *values.shape[1:]).index_add_(0, codes, values)
