"""Scores of whole forecasts, and their use in scikit-learn. docs/scoring.md describes them.

Each score takes one outcome for each row, matched by position. It returns the mean over the rows,
weighted by `sample_weight`, or with `reduction="none"` an ndarray of the batch shape. The scores
need only torch; the rest needs the `metrics` extra.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from bardist._bars import Bars, Forecast, as_forecast, make_bars
from bardist._core.inputs import Values, as_number, as_values
from bardist._core.outcomes import as_one_per_row, as_outcomes
from bardist._core.rows import get_rows
from bardist._interop.scorer import Scorer
from bardist._transforms.bounds import clip

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "coverage",
    "cross_val_distribution",
    "crps",
    "interval_score",
    "log_loss",
    "neg_crps_scorer",
    "neg_log_loss_scorer",
    "pinball",
    "plot_calibration",
]

type Floats = npt.NDArray[np.float64]

neg_crps_scorer: Scorer
"""Minus `crps`, for `scoring=` in scikit-learn."""
neg_log_loss_scorer: Scorer
"""Minus `log_loss`, for `scoring=` in scikit-learn. It lifts the zero-inflated preset's cap."""


def __getattr__(name: str) -> Scorer:
    """Each access makes a new scorer, as `get_scorer` does: `set_score_request` mutates it."""
    if name == "neg_crps_scorer":
        return Scorer(crps)
    if name == "neg_log_loss_scorer":
        return Scorer(log_loss, cap=math.inf)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


@overload
def crps(
    y: Values,
    d: Forecast,
    low: Values | None = None,
    high: Values | None = None,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["mean"] = "mean",
) -> float: ...
@overload
def crps(
    y: Values,
    d: Forecast,
    low: Values | None = None,
    high: Values | None = None,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["none"],
) -> Floats: ...
@torch.no_grad()
def crps(
    y: Values,
    d: Forecast,
    low: Values | None = None,
    high: Values | None = None,
    *,
    sample_weight: Values | None = None,
    reduction: str = "mean",
) -> float | Floats:
    """The continuous ranked probability score, in the units of `y`; lower is better.

    With bounds, which are numbers or one for each row, it is the threshold-weighted score: the
    integral of the Brier score runs only from `low` to `high`.
    """
    scoring = _Scoring(y, d, sample_weight, reduction)
    forecast, outcomes = scoring.forecast, scoring.outcomes
    if low is not None or high is not None:
        lows, highs = scoring.convert_bounds(low, high)
        bounds = None if low is None else lows, None if high is None else highs
        forecast = make_bars(clip(get_rows(forecast), *bounds, synchronize=False))
        outcomes = outcomes.double().clamp(lows, highs)
    return scoring.reduce(forecast.crps(outcomes))


@overload
def log_loss(
    y: Values,
    d: Forecast,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["mean"] = "mean",
) -> float: ...
@overload
def log_loss(
    y: Values, d: Forecast, *, sample_weight: Values | None = None, reduction: Literal["none"]
) -> Floats: ...
@torch.no_grad()
def log_loss(
    y: Values, d: Forecast, *, sample_weight: Values | None = None, reduction: str = "mean"
) -> float | Floats:
    """The negative log density, or log mass at a point mass; lower is better."""
    scoring = _Scoring(y, d, sample_weight, reduction)
    return scoring.reduce(-scoring.forecast.log_prob(scoring.outcomes))


@overload
def pinball(
    y: Values,
    d: Forecast,
    levels: Values,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["mean"] = "mean",
) -> float: ...
@overload
def pinball(
    y: Values,
    d: Forecast,
    levels: Values,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["none"],
) -> Floats: ...
@torch.no_grad()
def pinball(
    y: Values,
    d: Forecast,
    levels: Values,
    *,
    sample_weight: Values | None = None,
    reduction: str = "mean",
) -> float | Floats:
    """The pinball loss of the quantiles, averaged over the levels; lower is better."""
    scoring = _Scoring(y, d, sample_weight, reduction)
    losses = scoring.forecast.pinball_loss(scoring.outcomes, scoring.convert_levels(levels))
    return scoring.reduce(losses.to(scoring.outcomes.device).double().mean(0))


@overload
def interval_score(
    y: Values,
    d: Forecast,
    coverage: float,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["mean"] = "mean",
) -> float: ...
@overload
def interval_score(
    y: Values,
    d: Forecast,
    coverage: float,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["none"],
) -> Floats: ...
@torch.no_grad()
def interval_score(
    y: Values,
    d: Forecast,
    coverage: float,
    *,
    sample_weight: Values | None = None,
    reduction: str = "mean",
) -> float | Floats:
    """The central interval's width, plus `2 / (1 - coverage)` times the distance it misses by."""
    scoring, coverage = _Scoring(y, d, sample_weight, reduction), _as_coverage(coverage)
    width, distance = _compare_with_interval(scoring.outcomes, scoring.forecast, coverage)
    return scoring.reduce(width + 2 / (1 - coverage) * distance)


@overload
def coverage(
    y: Values,
    d: Forecast,
    coverage: float,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["mean"] = "mean",
) -> float: ...
@overload
def coverage(
    y: Values,
    d: Forecast,
    coverage: float,
    *,
    sample_weight: Values | None = None,
    reduction: Literal["none"],
) -> Floats: ...
@torch.no_grad()
def coverage(
    y: Values,
    d: Forecast,
    coverage: float,
    *,
    sample_weight: Values | None = None,
    reduction: str = "mean",
) -> float | Floats:
    """The fraction of outcomes in the central interval of that coverage, its ends included."""
    scoring = _Scoring(y, d, sample_weight, reduction)
    width, distance = _compare_with_interval(
        scoring.outcomes, scoring.forecast, _as_coverage(coverage)
    )
    return scoring.reduce((distance == 0).double().masked_fill(width.isnan(), torch.nan))


@overload
def cross_val_distribution(
    estimator: Any,
    X: Any,
    y: Any,
    cv: Any = 5,
    n_jobs: int | None = None,
    *,
    groups: Any = None,
    params: Mapping[str, Any] | None = None,
    cap: float | None = None,
    return_indices: Literal[False] = False,
    show_progress_bar: bool = True,
) -> Bars: ...
@overload
def cross_val_distribution(
    estimator: Any,
    X: Any,
    y: Any,
    cv: Any = 5,
    n_jobs: int | None = None,
    *,
    groups: Any = None,
    params: Mapping[str, Any] | None = None,
    cap: float | None = None,
    return_indices: Literal[True],
    show_progress_bar: bool = True,
) -> tuple[Bars, npt.NDArray[np.intp]]: ...
def cross_val_distribution(
    estimator: Any,
    X: Any,
    y: Any,
    cv: Any = 5,
    n_jobs: int | None = None,
    *,
    groups: Any = None,
    params: Mapping[str, Any] | None = None,
    cap: float | None = None,
    return_indices: bool = False,
    show_progress_bar: bool = True,
) -> Bars | tuple[Bars, npt.NDArray[np.intp]]:
    """Each row's forecast from a clone of the estimator that was not fitted on it, in `X`'s order.

    `cv`, `n_jobs`, `groups` and `params` are as in scikit-learn's `cross_val_predict`, and `cap` is
    as in `TabPFNRegressor.predict_distribution`. Each row must be in exactly one test fold, unless
    `return_indices`: then the result is `(forecast, indices)`, where `forecast[i]` is that of row
    `indices[i]`, and a row appears once for each test fold that contains it.
    """
    from bardist._interop.sklearn import predict_out_of_fold

    forecast, indices = predict_out_of_fold(
        estimator,
        X,
        y,
        cv=cv,
        n_jobs=n_jobs,
        groups=groups,
        params=params or {},
        cap=cap,
        needs_partition=not return_indices,
        show_progress_bar=show_progress_bar,
    )
    return (forecast, indices) if return_indices else forecast


@torch.no_grad()
def plot_calibration(
    y: Values, d: Forecast, axes: Sequence[Axes] | None = None, *, bins: int = 10, **style: Any
) -> tuple[Axes, Axes]:
    """Draw the PIT histogram, and the observed against the nominal coverage of central intervals.

    An outcome on a point mass is placed at random within it, so a true forecast is flat and
    diagonal. `style` is matplotlib's. Pass the axes again, with a `label`, to compare forecasts.
    """
    from bardist._interop.plot import plot_pit

    forecast = as_forecast(d)
    # A fixed seed makes the plot reproducible. Simulated outcomes are unlikely to use this one.
    generator = torch.Generator().manual_seed(0x5EED_BA25)
    pit = forecast.pit(as_outcomes(y, forecast), generator=generator)
    return plot_pit(pit.flatten().cpu().double().numpy(), axes, bins, style)


class _Scoring:
    """The arguments of one call of a score.

    Checking their values would wait for a GPU, so the checks are deferred: their results reach the
    host in the same copy as the scores.
    """

    def __init__(
        self, y: Values, d: Forecast, sample_weight: Values | None, reduction: str
    ) -> None:
        if reduction not in ("mean", "none"):
            raise ValueError(f"reduction must be 'mean' or 'none', not {reduction!r}")
        if reduction == "none" and sample_weight is not None:
            raise ValueError(
                "sample_weight needs reduction='mean'; weight the rows' scores yourself"
            )
        self.forecast = as_forecast(d)
        self.outcomes = as_one_per_row("y", y, get_rows(self.forecast))
        self._weights = None if sample_weight is None else self._convert_weights(sample_weight)
        self._reduction = reduction
        self._checks: list[tuple[Tensor, Callable[[], str]]] = []
        is_nan = self.outcomes.isnan()
        self._require(
            ~is_nan.any(),
            lambda: f"y is NaN in {is_nan.sum()} of {is_nan.numel()} rows; leave those out",
        )

    def convert_levels(self, levels: Values) -> Tensor:
        """The levels, along a dimension in front of the batch shape."""
        q = torch.atleast_1d(self._convert("levels", levels))
        if q.ndim > 1:
            raise ValueError(f"levels must be one-dimensional, not of shape {tuple(q.shape)}")
        self._require(
            ((q > 0) & (q < 1)).all() & (q.numel() > 0),
            lambda: f"levels must lie strictly between 0 and 1, such as 0.9, but are {q.tolist()}",
        )
        return torch.reshape(q, (len(q), *[1] * self.outcomes.ndim))

    def convert_bounds(self, low: Values | None, high: Values | None) -> tuple[Tensor, Tensor]:
        lows = self._convert_bound("low", -math.inf if low is None else low)
        highs = self._convert_bound("high", math.inf if high is None else high)
        self._require(
            (highs - lows >= 0).all(),
            lambda: (
                "low and high must not be NaN or the same infinity, and low must not exceed high"
            ),
        )
        return lows, highs

    def reduce(self, scores: Tensor) -> float | Floats:
        """Run the deferred checks, and return the scores or their mean."""
        flags = torch.stack([flag for flag, _ in self._checks])
        parts = [flags, scores] if self._weights is None else [flags, scores, self._weights]
        copied = torch.cat([part.to(flags.device).double().flatten() for part in parts]).cpu()
        passed, values, weights = np.split(
            copied.numpy(), [len(flags), len(flags) + scores.numel()]
        )
        for has_passed, (_, make_message) in zip(passed, self._checks, strict=True):
            if not has_passed:
                raise ValueError(make_message())
        if self._reduction == "none":
            return values.reshape(scores.shape)
        if scores.numel() == 0:
            raise ValueError("there are no rows to score")
        with np.errstate(all="ignore"):  # infinite scores are valid
            if self._weights is None:
                return float(values.mean())
            if (weights < 0).any() or not 0 < weights.sum() < math.inf:
                raise ValueError("sample_weight must be finite, not negative and not all zero")
            is_counted = weights > 0  # a row of weight 0 is left out, even if its score is infinite
            return float((values[is_counted] * (weights[is_counted] / weights.sum())).sum())

    def _require(self, flag: Tensor, make_message: Callable[[], str]) -> None:
        self._checks.append((flag, make_message))

    def _convert(self, name: str, values: Values) -> Tensor:
        tensor = as_values(name, values, self.forecast.logits)
        return tensor.to(self.outcomes.device, non_blocking=tensor.is_cpu).double()

    def _convert_bound(self, name: str, bound: Values) -> Tensor:
        values = self._convert(name, bound)
        return values if values.ndim == 0 else as_one_per_row(name, values, get_rows(self.forecast))

    def _convert_weights(self, sample_weight: Values) -> Tensor:
        """One weight for each forecast. With several targets, a row's weight applies to all."""
        weights, batch = self._convert("sample_weight", sample_weight), self.outcomes.shape
        if len(batch) > 1 and weights.shape in (batch[:1], (batch[0], 1)):
            return weights.reshape(-1, *[1] * (len(batch) - 1)).expand(batch)
        return as_one_per_row("sample_weight", weights, get_rows(self.forecast))


def _as_coverage(coverage: float) -> float:
    coverage = as_number("coverage", coverage)
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie strictly between 0 and 1, such as 0.9, not {coverage}")
    return coverage


def _compare_with_interval(
    outcomes: Tensor, forecast: Bars, coverage: float
) -> tuple[Tensor, Tensor]:
    """The central interval's width, and each outcome's distance from that interval."""
    low, high = forecast.interval(coverage).to(outcomes.device).double().unbind(-1)
    # As in the kernels, a float32 outcome lies on an end that rounds to it.
    is_inside = (low.to(outcomes.dtype) <= outcomes) & (outcomes <= high.to(outcomes.dtype))
    return high - low, torch.maximum(low - outcomes, outcomes - high).masked_fill(is_inside, 0)
