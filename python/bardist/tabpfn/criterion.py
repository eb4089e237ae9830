"""TabPFN's bar distributions, evaluated by the kernels."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from bardist._bars import Bars
from bardist._core.inputs import (
    Values,
    as_borders,
    as_logits,
    as_probabilities,
    as_values,
    get_value_device,
    validate_borders,
)
from bardist._core.quantities import evaluate_columns, rebin_masses
from bardist._core.rows import get_rows
from bardist._transforms.mixture import arithmetic_mix, geometric_mix
from bardist.tabpfn._internals import UpstreamBarDistribution, UpstreamFullSupportBarDistribution
from bardist.tabpfn._zero_inflated import count_zero_buckets, pool_and_cap


class BarDistribution(UpstreamBarDistribution):
    """TabPFN's criterion without tails. Each method is a call on `bardist.Bars`."""

    borders: Tensor
    _has_tails: ClassVar[bool] = False
    # What `predict` knows beyond the borders; it sets these on the criterion that it returns.
    _count_below_cap: int | None = None
    _upper_bound: float | None = None
    _constant_target: float | None = None

    def bars(self, logits: Values, temperature: float = 1.0) -> Bars:
        """The distribution that these logits describe, with all that `Bars` offers."""
        logits, borders = as_logits(logits), self.borders
        if not (borders.is_cpu and logits.is_cpu):
            borders = borders.to(get_value_device(logits))
        # TabPFN's constructor has checked the borders.
        return Bars(logits, borders, self._has_tails, temperature, validate_args=False)

    def predictive_distribution(self, logits: Values) -> Bars:
        """What the regressor's `predict_distribution` gives, for the logits of its `"full"` output.

        It differs from `bars(logits)` under the zero-inflated preset, with a `cap`, and for a
        constant target.
        """
        bars = self.bars(logits)
        if self._constant_target is not None:
            return Bars(bars.logits, [self._constant_target] * 2)
        if self._count_below_cap is not None:
            counts = count_zero_buckets(bars.borders), self._count_below_cap
            bars = pool_and_cap(bars.logits, bars.borders, *counts, fill_gap=True)
        return bars if self._upper_bound is None else bars.truncate(high=self._upper_bound)

    def _make_promoted_bars(self, logits: Tensor, points: Values) -> Bars:
        """As in TabPFN, a float64 tensor of points with a dimension gives float64 results."""
        bars = self.bars(logits)
        if isinstance(points, Tensor) and points.ndim and points.dtype is torch.float64:
            return Bars(bars.logits, bars.borders.double(), self._has_tails, validate_args=False)
        return bars

    def cdf(self, logits: Tensor, ys: Values) -> Tensor:
        """`[*batch, n]`: the cdf at `ys`, which is `[n]` for all rows or `[*batch, n]`."""
        bars = self._make_promoted_bars(logits, ys)
        points = as_values("ys", ys, bars.logits)
        return evaluate_columns(get_rows(bars), "cdf", points) if points.ndim else bars.cdf(points)

    def icdf(self, logits: Tensor, left_prob: Values) -> Tensor:
        """`[*batch]` for one level; `[*batch, n]` for levels of shape `[n]` or `[*batch, n]`.

        As in TabPFN, a tensor of shape `[1]` is one level. A list of one level keeps its dimension.
        """
        if isinstance(left_prob, Tensor) and left_prob.shape == (1,):
            left_prob = left_prob[0]
        bars = self.bars(logits)
        levels = as_probabilities("left_prob", left_prob, bars.logits)
        return (
            evaluate_columns(get_rows(bars), "icdf", levels) if levels.ndim else bars.icdf(levels)
        )

    def median(self, logits: Tensor) -> Tensor:
        return self.bars(logits).median

    def quantile(self, logits: Tensor, center_prob: float = 0.682) -> Tensor:
        return self.bars(logits).interval(center_prob)

    def ucb(
        self,
        logits: Tensor,
        best_f: float,
        rest_prob: float = (1 - 0.682) / 2,
        *,
        maximize: bool = True,
    ) -> Tensor:
        bars = self.bars(logits)
        return bars.isf(rest_prob) if maximize else bars.icdf(rest_prob)

    def sample(
        self,
        logits: Tensor,
        t: float | Tensor = 1.0,
        count: int | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`[*batch]`, or `[count, *batch]`: draws at temperature `t`.

        A tensor `t` broadcasts against the logits, so `[*batch, 1]` gives each row its own.
        """
        if isinstance(t, Tensor) and t.ndim > 0:
            logits, t = _apply_temperatures(as_logits(logits), t), 1.0
        bars = self.bars(logits, t.item() if isinstance(t, Tensor) else t)
        return bars.sample(() if count is None else (count,), generator=generator)

    def forward(
        self, logits: Tensor, y: Tensor, mean_prediction_logits: Tensor | None = None
    ) -> Tensor:
        """The negative log density of `y`; 0 for a NaN target if `ignore_nan_targets`."""
        bars = self.bars(logits)
        y = _reshape_targets(bars, y)
        missing = y.isnan()
        if not self.ignore_nan_targets and missing.any():
            raise ValueError("y has NaN, and this criterion has ignore_nan_targets=False")
        loss = bars.log_prob(y).neg()
        loss = loss.masked_fill(missing.to(loss.device), 0)
        if mean_prediction_logits is None:
            return loss
        return torch.cat((loss, self.mean_loss(logits, mean_prediction_logits)))

    def pdf(self, logits: Tensor, y: Tensor) -> Tensor:
        """The density at `y`, or the mass at a point mass."""
        bars = self.bars(logits)
        return bars.log_prob(_reshape_targets(bars, y)).exp()

    def pi(self, logits: Tensor, best_f: float | Tensor, *, maximize: bool = True) -> Tensor:
        """The probability of a value above `best_f`, or strictly below it when minimising."""
        bars = self._make_promoted_bars(logits, best_f)
        if maximize:
            return bars.sf(best_f)
        # A point mass at the best value is no improvement.
        best = as_values("best_f", best_f, bars.logits)
        best = best.to(get_value_device(best)).double()
        step = torch.nextafter(best.detach(), best.new_full((), -torch.inf)) - best.detach()
        return bars.cdf(best + step.nan_to_num(0, 0, 0))

    def ei(self, logits: Tensor, best_f: float | Tensor, *, maximize: bool = True) -> Tensor:
        return self._make_promoted_bars(logits, best_f).expected_improvement(best_f, maximize)

    def mean(self, logits: Tensor) -> Tensor:
        return self.bars(logits).mean

    def variance(self, logits: Tensor) -> Tensor:
        return self.bars(logits).variance

    def mean_of_square(self, logits: Tensor) -> Tensor:
        mean, variance = self.bars(logits).moments()
        return variance + mean.square()

    def mode(self, logits: Tensor) -> Tensor:
        return self.bars(logits).mode.detach()

    def get_probs_for_different_borders(self, logits: Tensor, new_borders: Tensor) -> Tensor:
        """Each new bucket's probability; the outer two take all that lies beyond them."""
        bars = self.bars(logits)
        target = as_borders(new_borders, bars.logits)
        validate_borders(target)
        return _promote_rebinned(rebin_masses(get_rows(bars), target), [bars.borders], target)

    def average_bar_distributions_into_this(
        self,
        list_of_bar_distributions: Sequence[UpstreamBarDistribution],
        list_of_logits: Sequence[Tensor],
        *,
        average_logits: bool = False,
    ) -> Tensor:
        """The log-probabilities, on these borders, of the members' mean or geometric mean."""
        members = [
            criterion.bars(logits)
            if isinstance(criterion, BarDistribution)
            else Bars.from_output({"criterion": criterion, "logits": logits})
            for criterion, logits in zip(list_of_bar_distributions, list_of_logits, strict=True)
        ]
        borders = self.borders.to(get_value_device(members[0].logits)) if members else self.borders
        average = geometric_mix if average_logits else arithmetic_mix
        logits = average(members, borders, tails=self._has_tails).logits
        return _promote_rebinned(logits, [member.borders for member in members], borders)


class FullSupportBarDistribution(BarDistribution, UpstreamFullSupportBarDistribution):
    """TabPFN's criterion with half-normal tails. Each method is a call on `bardist.Bars`."""

    _has_tails = True


def _promote_rebinned(result: Tensor, sources: Sequence[Tensor], target: Tensor) -> Tensor:
    """In TabPFN's dtype: float64 if mass moved between different borders, one of them float64."""
    is_promoted = any(
        torch.float64 in (source.dtype, target.dtype) and not torch.equal(source, target)
        for source in sources
    )
    return result.to(get_value_device(result), torch.float64) if is_promoted else result


def _apply_temperatures(logits: Tensor, temperatures: Tensor) -> Tensor:
    if temperatures.shape == logits.shape[:-1] and temperatures.shape[-1] != logits.shape[-1]:
        temperatures = temperatures[..., None]  # these can only be one for each row
    if not (temperatures > 0).all():
        raise ValueError("every temperature in t must be positive")
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return logits.to(dtype) / temperatures.to(logits.device, dtype)


def _reshape_targets(bars: Bars, y: Values) -> Tensor:
    targets = as_values("y", y, bars.logits)
    if targets.numel() != bars.batch_shape.numel():
        raise ValueError(
            f"y needs one target for each row of the batch shape {tuple(bars.batch_shape)}, "
            f"not the shape {tuple(targets.shape)}"
        )
    return targets.reshape(bars.batch_shape)
