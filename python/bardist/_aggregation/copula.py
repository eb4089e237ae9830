"""`bardist.GaussianCopula`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bardist._aggregation.dependence import as_dependence
from bardist._aggregation.independent import call_eagerly, independent_sum
from bardist._aggregation.paths import Reduction, compute_levels, find_point_masses
from bardist._aggregation.reductions import reduce_series
from bardist._aggregation.total import sum_segments
from bardist._bars import Bars, Forecast, as_forecast, make_bars
from bardist._core.broadcast import broadcast
from bardist._core.inputs import Values, as_values, check_generator, may_have_point_masses, require
from bardist._core.quantities import evaluate
from bardist._core.rows import Rows, get_rows
from bardist._ops.mps import get_value_device, to_float64


class GaussianCopula(Distribution):
    """The joint distribution with the marginals `d`, whose normal scores are correlated.

    The last batch dimension of `d`, of size `H`, becomes the event: a series' horizons, say.

    Args:
        d: `[*batch, H]`, the marginals.
        correlation: An `[H, H]` correlation matrix, which may be singular, or a number in [0, 1]
            for the same correlation between any two rows. A number needs no matrix in memory.

    Example:
        >>> steps = Bars(torch.zeros(12, 2), [-1.0, 0.0, 1.0])
        >>> joint = GaussianCopula(steps, 0.5)
        >>> joint.sample((100,)).shape, joint.cumsum().batch_shape
        (torch.Size([100, 12]), torch.Size([12]))
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, d: Forecast, correlation: Values) -> None:
        d = as_forecast(d, "d")
        shape = d.batch_shape
        if not shape or shape[-1] == 0:
            raise ValueError(
                f"d needs a last batch dimension with at least one row, got shape {tuple(shape)}"
            )
        self.marginals, self.correlation = d, correlation
        self._dependence = as_dependence(correlation, shape[-1])
        super().__init__(shape[:-1], shape[-1:], validate_args=False)

    def __repr__(self) -> str:
        return (
            f"GaussianCopula(batch_shape={tuple(self.batch_shape)}, "
            f"event_shape={tuple(self.event_shape)})"
        )

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> GaussianCopula:
        """The same series, broadcast to a larger batch shape without a copy."""
        expanded: GaussianCopula = self._get_checked_instance(GaussianCopula, _instance)
        vars(expanded).update(vars(self), _batch_shape=torch.Size(batch_shape))
        expanded.marginals = self.marginals.expand((*batch_shape, *self.event_shape))
        return expanded

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.marginals.support, 1)

    @property
    def mean(self) -> Tensor:
        return self.marginals.mean

    @property
    def variance(self) -> Tensor:
        return self.marginals.variance

    def rsample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """`[*sample_shape, *batch, H]`: paths that are differentiable in the logits."""
        if not isinstance(sample_shape, (tuple, list)):
            raise TypeError(f"sample_shape must be a tuple such as (100,), got {sample_shape!r}")
        check_generator(generator)
        shape = (*sample_shape, *self.batch_shape)
        scores = self._dependence.draw(shape, get_value_device(self.marginals.logits), generator)
        return self.marginals.icdf(compute_levels(scores))

    def sample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """`[*sample_shape, *batch, H]`: paths."""
        with torch.no_grad():
            return self.rsample(sample_shape, generator=generator)

    def log_prob(self, value: Values) -> Tensor:
        """The joint log density of `[..., H]` paths. It raises at a point mass."""
        rows = get_rows(self.marginals)
        y = as_values("value", value, rows.logits)
        if y.shape[-1:] != self.event_shape:
            raise ValueError(
                f"value must end in the event shape {tuple(self.event_shape)}, got {tuple(y.shape)}"
            )
        marginal = evaluate(rows, "log_prob", y)
        rows = rows._replace(borders=to_float64(rows.borders))
        if may_have_point_masses(rows.borders):
            require(
                ~_is_on_point_mass(rows, y.detach()),
                "value lies on a point mass, where the copula has no density; score sum() or the "
                "marginals instead",
            )
        log_cdf, log_sf = evaluate(rows, "log_cdf", y), evaluate(rows, "log_sf", y)
        scores = _invert_log_ndtr(torch.minimum(log_cdf, log_sf)) * torch.where(
            log_cdf < log_sf, 1, -1
        )
        return marginal.sum(-1) + self._dependence.compute_log_density_ratio(scores).to(marginal)

    def sum(self, sample_count: int = 4096) -> Bars:
        """`[*batch]`: the total of each series, from that many quasi-random paths."""
        return self._reduce("sum", sample_count)

    def cumsum(self, sample_count: int = 4096) -> Bars:
        """`[*batch, H]`: the running total of each series."""
        return self._reduce("cumsum", sample_count)

    def max(self, sample_count: int = 4096) -> Bars:
        """`[*batch]`: the largest value of each series."""
        return self._reduce("max", sample_count)

    def min(self, sample_count: int = 4096) -> Bars:
        """`[*batch]`: the smallest value of each series."""
        return self._reduce("min", sample_count)

    def _reduce(self, reduction: Reduction, sample_count: int) -> Bars:
        return call_eagerly(self._reduce_eagerly, reduction, sample_count)

    def _reduce_eagerly(self, reduction: Reduction, sample_count: int) -> Bars:
        if operator.index(sample_count) < 2:
            raise ValueError(f"sample_count must be at least 2, got {sample_count}")
        d, rows, (size,) = self.marginals, get_rows(self.marginals), self.event_shape
        shape = d.batch_shape if reduction == "cumsum" else self.batch_shape
        if size == 1:
            return make_bars(rows.reshape(shape), d)
        if self._dependence.is_identity and reduction == "sum":
            return independent_sum(d, -1)
        if self._dependence.is_identity and reduction == "cumsum":
            order = torch.arange(size)
            return make_bars(sum_segments(rows, len(shape) - 1, order, 0 * order, order + 1), d)
        if rows.logits.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"GaussianCopula.{reduction} has no gradient; detach the marginals, or reduce the "
                "paths of rsample"
            )

        series = rows.to(get_value_device(rows.logits)).reshape((self.batch_shape.numel(), size))
        if len(series.logits):
            series = reduce_series(series, self._dependence, reduction, sample_count)
        result = series.reshape(shape)
        return make_bars(result._replace(logits=result.logits.to(rows.logits.device)), d)


def _is_on_point_mass(rows: Rows, y: Tensor) -> Tensor:
    """A float32 point lies on a point mass that rounds to it."""
    positions = rows.borders[..., 1:].where(find_point_masses(rows), -math.inf)
    positions = positions.cummax(-1).values.to(y.dtype)

    def look_up(columns: Tensor) -> Tensor:
        columns = columns.expand(*rows.batch_shape, -1).contiguous()
        index = torch.searchsorted(positions, columns).clamp(max=rows.buckets - 1)
        return (positions.gather(-1, index) == columns) & columns.isfinite()

    return broadcast(look_up, y, rows.batch_shape)


def _invert_log_ndtr(log_level: Tensor) -> Tensor:
    """The normal score of a level up to 1/2, from its logarithm. It is finite for `-inf` too."""
    log_level = log_level.where(log_level != -math.inf, -700)
    with torch.no_grad():
        asymptote = -(-2 * log_level - (-4 * math.pi * log_level).log()).sqrt()
        score: Tensor = torch.special.ndtri(log_level.exp()).where(log_level > -700, asymptote)
        slope = (2 / math.pi) ** 0.5 / torch.special.erfcx(-score * 0.5**0.5)
    # One Newton step refines the asymptote, and supplies the gradient.
    step: Tensor = (log_level - torch.special.log_ndtr(score)) / slope
    return score + step
