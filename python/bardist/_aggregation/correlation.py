"""`bardist.estimate_correlation`."""

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from bardist._aggregation.pit import TailProbabilities, compute_tail_probabilities
from bardist._bars import Forecast, as_forecast
from bardist._core.inputs import Values
from bardist._core.outcomes import as_one_per_row
from bardist._core.rows import get_rows
from bardist._ops.mps import to_float64

_MAX_SCORE = 5.0  # so that an outcome outside its forecast's support does not decide the result
# Of the Gibbs sampler: its sweeps, and how many of the last ones are averaged.
_SWEEP_COUNT, _AVERAGED_SWEEP_COUNT = 30, 15


@torch.no_grad()
def estimate_correlation(held_out: Forecast, y: Values) -> Tensor:
    """The correlation matrix of a `GaussianCopula`, from held-out forecasts and their outcomes.

    It correlates the normal scores of the PIT values, and shrinks the result toward the identity,
    so that it is positive definite. The score of an outcome on a point mass is imputed from the
    row's other scores, with a fixed seed.

    Args:
        held_out: `[n, H]`, such as `n` past windows of `H` horizons.
        y: `[n, H]`, their outcomes.

    Returns:
        A float64 tensor of shape `[H, H]`.

    Example:
        >>> joint = GaussianCopula(forecast, estimate_correlation(held_out, y))
    """
    rows = get_rows(as_forecast(held_out, "held_out"))
    if len(rows.batch_shape) != 2 or rows.batch_shape[0] < 2 or rows.batch_shape[1] < 1:
        raise ValueError(
            "held_out must have the batch shape [n, H] with at least 2 rows, got "
            f"{tuple(rows.batch_shape)}; reshape(-1, H) joins several series"
        )
    rows = rows._replace(borders=to_float64(rows.borders))
    y = as_one_per_row("y", y, rows)
    outcomes, *columns = torch.stack([y.double(), *compute_tail_probabilities(rows, y)]).cpu()
    tails = TailProbabilities(*columns)
    tails.check_not_nan(outcomes)
    low, high = tails.compute_normal_scores(_MAX_SCORE)
    if (high - low).max() < 1e-3:
        correlation = _shrink(*_correlate(high))
    else:
        correlation = _correlate_ranges(low, high)
    return correlation.to(rows.borders.device, non_blocking=True)


def _correlate(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The sample correlations of `[n, H]` scores, and the weight to give the identity.

    The weight is the correlations' summed sampling variance over their summed squares.
    """
    row_count = len(scores)
    centred = scores - scores.mean(0)
    norms = centred.norm(dim=0)
    # A constant column is uncorrelated with the others.
    standardized = (centred / norms).where(norms > 1e-9, 0)
    correlations = (standardized.T @ standardized).fill_diagonal_(0)
    variances = standardized.T.square() @ standardized.square() - correlations**2 / row_count
    noise = variances.fill_diagonal_(0).sum() * row_count / (row_count - 1)
    # With few rows that estimate can be near 0, so the minimum keeps the result well conditioned.
    weight = (noise / correlations.square().sum()).nan_to_num(1).clamp(1 / row_count, 1)
    return correlations, weight


def _shrink(correlations: Tensor, weight: Tensor) -> Tensor:
    return ((correlations + correlations.T) * ((1 - weight) / 2)).fill_diagonal_(1)


def _correlate_ranges(low: Tensor, high: Tensor) -> Tensor:
    """By stochastic EM, for scores that are known only to lie between `low` and `high`."""
    generator = torch.Generator().manual_seed(0)
    scores = _draw_truncated_normal(low, high, generator)
    estimates = [_correlate(scores)]
    for _ in range(_SWEEP_COUNT):
        # Shrinking in every sweep would compound, so this only makes the matrix invertible.
        correlations, weight = estimates[-1]
        precision = _shrink(
            correlations, weight.clamp(max=scores.shape[1] / len(scores) / 8)
        ).inverse()
        for column, weights in enumerate(precision):
            mean, stddev = (
                scores[:, column] - scores @ weights / weights[column],
                weights[column].rsqrt(),
            )
            lower, upper = ((end[:, column] - mean) / stddev for end in (low, high))
            drawn = mean + stddev * _draw_truncated_normal(lower, upper, generator)
            scores[:, column] = drawn.clamp(low[:, column], high[:, column])
        estimates.append(_correlate(scores))
    averaged = zip(*estimates[-_AVERAGED_SWEEP_COUNT:], strict=True)
    return _shrink(*(torch.stack(each).mean(0) for each in averaged))


def _draw_truncated_normal(low: Tensor, high: Tensor, generator: torch.Generator) -> Tensor:
    sign = torch.where(low + high > 0, -1, 1)  # the cdf is accurate only below the median
    uniform = torch.rand(low.shape, dtype=low.dtype, generator=generator)
    drawn: Tensor = sign * ndtri(torch.lerp(ndtr(sign * low), ndtr(sign * high), uniform))
    return drawn.clamp(low, high)
