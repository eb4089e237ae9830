"""Split conformal prediction, and recalibration, from held-out forecasts and their outcomes."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from bardist._aggregation.groups import Groups, encode_groups
from bardist._aggregation.independent import call_eagerly
from bardist._aggregation.pit import TailProbabilities, compute_tail_probabilities
from bardist._bars import Bars, Forecast, as_forecast, make_bars
from bardist._conformal.calibration import (
    CdfMaps,
    compute_part_count,
    compute_tail_fraction,
    fit_cdf_maps,
    split_inner_buckets,
)
from bardist._conformal.scores import (
    MAX_SCORES,
    MIN_LEVEL,
    build_threshold_table,
    compute_interval,
    compute_scores,
)
from bardist._conformal.totals import (
    ResidualStatistics,
    calibrate_total,
    compute_residual_statistics,
)
from bardist._core.inputs import Values, as_probabilities, require
from bardist._core.outcomes import as_one_per_row
from bardist._core.quantities import summarize
from bardist._core.rows import Rows, get_rows
from bardist._interop.numpy_view import Array, NumpyBars, NumpyRegion
from bardist._ops.mps import to_float64
from bardist._region import Region, find_region
from bardist._transforms.subdivision import subdivide

type Side = Literal["both", "lower", "upper"]

# `calibrate` splits the tails if they hold more than this fraction of the mass and the outcomes.
_HEAVY_TAIL_FRACTION = 1e-3


class Conformal:
    """Calibrates a model's forecasts on held-out rows.

    If a new row is exchangeable with the held-out ones, `interval` and `region` contain its outcome
    with at least the requested probability, however wrong the forecasts are.

    Only the first batch dimension is exchangeable. Each position in the others, such as a target
    or a horizon, is calibrated separately, and new forecasts must end in the same dimensions.

    Args:
        forecast: `[n, *positions]`, the forecasts of rows that the model was not fitted on. They
            are not stored.
        y: `[n, *positions]`, their outcomes.
        groups: `[n]` labels. Each group is then calibrated on its own rows, and every method
            needs the labels of the new rows.

    Example:
        >>> conformal = Conformal(model.predict_distribution(X_held_out), y_held_out)
        >>> low, high = conformal.interval(model.predict_distribution(X_new), 0.9).unbind(-1)
    """

    def __init__(self, forecast: Forecast, y: Values, *, groups: Groups | None = None) -> None:
        rows = _get_float64_rows(forecast)
        y = as_one_per_row("y", y, rows)
        if y.ndim == 0:
            rows, y = rows.select((None,)), y[None]
        self._labels, codes = None, torch.zeros(len(y), dtype=torch.int64)
        if groups is not None:
            self._labels, codes = encode_groups(groups, len(y))
        self._group_sizes = codes.bincount(minlength=1)
        self._position_shape = tuple(y.shape[1:])
        self._margin = _get_rounding_margin(rows)
        self._has_float32_outcomes = y.dtype is torch.float32

        with torch.no_grad():
            tails = compute_tail_probabilities(rows, y)
            columns = (
                *(y.double(), compute_part_count(rows), *summarize(rows, "moments").unbind(-1)),
                *(compute_tail_fraction(rows, y), *tails, *compute_scores(rows, y, tails)),
            )
        outcomes, part_count, mean, variance, tail_fraction, *others = torch.stack(columns).cpu()
        tails, scores = TailProbabilities(*others[:4]), others[4:]
        tails.check_not_nan(outcomes)

        self._thresholds = {
            kind: build_threshold_table(values, codes, max_score)
            for (kind, max_score), values in zip(MAX_SCORES.items(), scores, strict=True)
        }
        self._cdf_maps = fit_cdf_maps(tails, codes, self._group_sizes)
        # Decided here, so that a row's result does not depend on the rest of its batch.
        self._splits_tails = bool(tail_fraction.mean() > _HEAVY_TAIL_FRACTION)
        self._part_count = int(part_count.mean().nan_to_num(1))
        self._residual_statistics: ResidualStatistics | None = compute_residual_statistics(
            outcomes - mean, variance.sqrt(), tails, codes, len(self._group_sizes)
        )

    def __repr__(self) -> str:
        groups = "" if self._labels is None else f", groups={len(self._labels)}"
        positions = f", positions={self._position_shape}" if self._position_shape else ""
        return f"Conformal(held_out={int(self._group_sizes.sum())}{positions}{groups})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrate_version_0_2(state) if "_interval_scores" in state else state)

    @overload
    def interval(
        self, forecast: Bars, coverage: Values, *, side: Side = ..., groups: Groups | None = ...
    ) -> Tensor: ...

    @overload
    def interval(
        self,
        forecast: NumpyBars,
        coverage: Values,
        *,
        side: Side = ...,
        groups: Groups | None = ...,
    ) -> Array: ...

    def interval(
        self,
        forecast: Forecast,
        coverage: Values,
        *,
        side: Side = "both",
        groups: Groups | None = None,
    ) -> Tensor | Array:
        """`[*batch, 2]`: intervals that contain the outcome with probability at least `coverage`.

        With `side="both"`, equal fractions of each forecast lie below and above. `"lower"` gives
        `[low, inf]`, and `"upper"` gives `[-inf, high]`. A numpy view gets an array.
        """
        if side not in ("both", "lower", "upper"):
            raise ValueError(f"side must be 'both', 'lower' or 'upper', got {side!r}")
        if side not in self._thresholds:
            raise _make_outdated_error(f"side={side!r}")
        rows = _get_float64_rows(forecast)
        threshold = self._get_threshold(side, rows, coverage, groups)
        ends = compute_interval(rows, threshold, self._has_float32_outcomes)
        if side != "both":
            column, infinity = (1, math.inf) if side == "lower" else (0, -math.inf)
            is_open = torch.arange(2, device=ends.device) == column
            ends = ends.masked_fill(is_open & ~ends.isnan(), infinity)
        return ends.numpy(force=True) if isinstance(forecast, NumpyBars) else ends

    @overload
    def region(
        self, forecast: Bars, coverage: Values, *, groups: Groups | None = ...
    ) -> Region: ...

    @overload
    def region(
        self, forecast: NumpyBars, coverage: Values, *, groups: Groups | None = ...
    ) -> NumpyRegion: ...

    def region(
        self, forecast: Forecast, coverage: Values, *, groups: Groups | None = None
    ) -> Region | NumpyRegion:
        """Each forecast's smallest region that contains the outcome with that probability."""
        rows = _get_float64_rows(forecast)
        threshold = self._get_threshold("region", rows, coverage, groups)
        # Such a threshold is a distance, and the region is then a single interval.
        is_distance = threshold <= 0
        with torch.no_grad():
            ends = compute_interval(rows, threshold, self._has_float32_outcomes)
        region = find_region(rows, threshold.masked_fill(is_distance, 1))
        region = region._replace_rows(is_distance, ends)
        return NumpyRegion(region) if isinstance(forecast, NumpyBars) else region

    def calibrate(self, forecast: Forecast, *, groups: Groups | None = None) -> Bars:
        """The forecast with its cdf corrected by a smooth increasing map."""
        rows = get_rows(as_forecast(forecast))
        group_index = self._get_group_index(rows, groups)
        if not self._cdf_maps.is_identity:
            map_index = self._look_up(self._cdf_maps.map_indices, group_index)
            rows = subdivide(split_inner_buckets(rows, self._part_count), self._splits_tails)
            rows = self._cdf_maps.apply(rows, map_index)
        return make_bars(rows, as_forecast(forecast))

    def calibrate_sum(self, forecast: Forecast, *, groups: Groups | None = None) -> Bars:
        """The total along the first dimension, allowing for the model's bias and its uncertainty.

        With `groups`, the result has one total for each label among them, in sorted order. It is
        an approximation without a coverage guarantee, and has no gradient.
        """
        if self._residual_statistics is None:
            raise _make_outdated_error("calibrate_sum")
        rows = _get_float64_rows(forecast)
        if len(rows.batch_shape) <= len(self._position_shape):
            raise ValueError(
                "calibrate_sum needs a first batch dimension to sum, before the held-out "
                f"positions {self._position_shape}, got the batch shape {tuple(rows.batch_shape)}"
            )
        if rows.logits.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("calibrate_sum has no gradient; detach the forecast")
        codes = self._encode_groups(rows, groups)
        if codes is None:
            codes = torch.zeros(rows.batch_shape[0], dtype=torch.int64)
        totals = call_eagerly(calibrate_total, rows, self._residual_statistics, codes)
        totals = totals._replace(
            logits=totals.logits.to(torch.promote_types(rows.logits.dtype, torch.float32))
        )
        return make_bars(totals.select(0) if groups is None else totals, as_forecast(forecast))

    def _encode_groups(self, rows: Rows, groups: Groups | None) -> Tensor | None:
        """Check the batch shape, and return each row's group as a CPU tensor."""
        batch, positions = rows.batch_shape, self._position_shape
        trailing = (*[1] * len(positions), *batch)[len(batch) :]
        if any(
            size != 1 and size != other for size, other in zip(positions, trailing, strict=True)
        ):
            raise ValueError(
                f"the forecast's batch shape {tuple(batch)} must end in {positions}, since each "
                "position after the first dimension of the held-out rows is calibrated separately"
            )
        if self._labels is None:
            if groups is not None:
                raise ValueError(
                    "groups was given, but this Conformal has none; pass the held-out rows' labels "
                    "as Conformal(forecast, y, groups=...)"
                )
            return None
        if groups is None:
            raise ValueError("this Conformal was built with groups; pass the new rows' groups too")
        if not batch:
            raise ValueError("groups needs a batch dimension; give a single forecast one: d[None]")
        return encode_groups(groups, batch[0], self._labels)[1]

    def _get_group_index(self, rows: Rows, groups: Groups | None) -> Tensor:
        """Each row's group, on the rows' device and broadcastable to their batch shape."""
        codes, device = self._encode_groups(rows, groups), rows.borders.device
        if codes is None:
            return torch.zeros((), dtype=torch.int64, device=device)
        return codes.reshape(-1, *[1] * (len(rows.batch_shape) - 1)).to(device, non_blocking=True)

    def _look_up(self, table: Tensor, index: Tensor) -> Tensor:
        """`table[index[..., p], p]` for each position `p`, which `index` broadcasts against."""
        position_count = math.prod(table.shape[1:])
        flat_index = index * position_count
        if position_count != 1:
            positions = torch.arange(position_count, device=index.device)
            flat_index = flat_index + positions.reshape(table.shape[1:])
        values = table.to(index.device, non_blocking=table.is_cpu).flatten()
        return values.index_select(0, flat_index.flatten()).reshape(flat_index.shape)

    def _get_threshold(
        self, kind: str, rows: Rows, coverage: Values, groups: Groups | None
    ) -> Tensor:
        """The score that a new outcome reaches with probability `coverage`."""
        values = as_probabilities("coverage", coverage, rows.logits)
        if values.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("a conformal set has no gradient in coverage; detach it")
        if isinstance(coverage, Tensor):
            require(~((coverage < 0) | (coverage > 1)), "coverage must lie between 0 and 1")
        group_index = self._get_group_index(rows, groups)
        sizes = self._look_up(self._group_sizes, group_index)
        starts = (self._group_sizes + 2).cumsum(0) - (self._group_sizes + 2)
        # A new score is equally likely to have each rank. A coverage such as 0.9 is a rounded
        # number, and that must not raise the rank.
        ranks = (sizes + 1) * to_float64(values) * (1 - torch.finfo(values.dtype).eps)
        index = self._look_up(starts, group_index) + ranks.nan_to_num().ceil().long()
        threshold = self._look_up(self._thresholds[kind], index).masked_fill(
            ranks.isnan(), math.nan
        )
        return threshold - threshold.clamp(min=0) * max(self._margin, _get_rounding_margin(rows))


def _get_float64_rows(forecast: Forecast) -> Rows:
    """With float64 borders, so that no small score and no end of a set is rounded to float32."""
    rows = get_rows(as_forecast(forecast))
    return rows._replace(borders=to_float64(rows.borders))


def _get_rounding_margin(rows: Rows) -> float:
    """Lowering a threshold by this fraction keeps the outcomes that tie with it inside the set."""
    return 1e-9 if rows.logits.dtype is torch.float64 else 1e-5


def _make_outdated_error(feature: str) -> ValueError:
    return ValueError(
        f"this Conformal was saved by bardist 0.2.0 and lacks the statistics that {feature} needs; "
        "build a new one from the held-out rows"
    )


def _migrate_version_0_2(state: dict[str, Any]) -> dict[str, Any]:
    """It pooled all batch dimensions, and stored no distances, one-sided scores or residuals."""
    scores = {"both": state["_interval_scores"], "region": state["_region_scores"]}
    codes = torch.zeros(len(scores["both"]), dtype=torch.int64)
    log_odds, min_slope = state["_cdf_map"]
    return {
        "_labels": None,
        "_group_sizes": codes.bincount(minlength=1),
        "_position_shape": (),
        "_margin": state["_margin"],
        "_has_float32_outcomes": False,
        "_thresholds": {
            kind: build_threshold_table(
                values.masked_fill(values < MIN_LEVEL, -math.inf), codes, MAX_SCORES[kind]
            )
            for kind, values in scores.items()
        },
        "_cdf_maps": CdfMaps.collect([None if min_slope == 1 else (log_odds, min_slope)], (1,)),
        "_splits_tails": state["_splits_tails"],
        "_part_count": 1,
        "_residual_statistics": None,
    }
