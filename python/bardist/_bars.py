"""The bar distribution."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from bardist._core import quantities as _quantities
from bardist._core.derived import compute_log_prob_between, compute_pinball_loss
from bardist._core.inputs import (
    Values,
    as_borders,
    as_dim,
    as_logits,
    as_number,
    as_tails,
    as_values,
    validate_borders,
)
from bardist._core.quantities import evaluate, summarize
from bardist._core.rows import Rows, Tails, compact_storage, get_rows
from bardist._core.support import get_support
from bardist._interop import frame as _frame
from bardist._interop.pytree import register_pytree
from bardist._ops.checks import check_rows
from bardist._ops.mps import get_value_device
from bardist._region import Region, compute_region
from bardist._transforms import divergence as _divergence
from bardist._transforms.affine import affine
from bardist._transforms.bounds import clip, truncate
from bardist._transforms.cat import cat as cat_rows
from bardist._transforms.coarsen import coarsen
from bardist._transforms.quantiles import from_quantiles
from bardist._transforms.rebin import rebin_onto
from bardist._transforms.rounding import round_to_integers
from bardist._transforms.samples import from_samples
from bardist._transforms.transform import transform

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame  # type: ignore[import-untyped, unused-ignore]

    from bardist._interop.numpy_view import NumpyBars

type Forecast = Bars | NumpyBars  # what `as_forecast` accepts

_SCALAR_SHAPE = torch.Size()


class Bars(Distribution):
    """A batch of histograms, with half-normal tails if `tails`.

    Bucket `k` has probability `softmax(logits / temperature + log_weights)[k]`. It is uniform
    between `borders[k]` and `borders[k + 1]`, or a point mass if these are equal. With tails, each
    outer bucket is instead the half-normal whose median is that bucket's width.

    Args:
        logits: `[*batch, K]`, in any float dtype. They are referenced, not copied.
        borders: `[K + 1]`, or `[..., K + 1]` to broadcast against the batch; finite, ascending.
        tails: Whether the outer buckets are half-normal: a bool, or a pair `(lower, upper)`.
        temperature: A positive number that divides the logits.
        log_weights: `[K]`, added after the temperature.
        validate_args: `False` skips the check of the borders' values, which waits for a GPU.

    Example:
        >>> d = Bars(torch.randn(4, 50), torch.linspace(-3, 3, 51))
        >>> d.quantiles([0.1, 0.9]).shape
        torch.Size([4, 2])
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True
    # With these, numpy and pandas defer to the reflected operators, as in `array * d`.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    def __init__(
        self,
        logits: Values,
        borders: Values,
        tails: bool | Tails = True,
        temperature: float = 1.0,
        log_weights: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        logits = as_logits(logits)
        borders = as_borders(borders, logits)
        if log_weights is not None:
            log_weights = as_values("log_weights", log_weights, logits)
        if type(temperature) is not float:
            temperature = as_number("temperature", temperature)
        # Not torch's global default, which `torch.compile` switches off for the whole process.
        validate_args = validate_args is None or validate_args
        self._set_rows(logits, borders, log_weights, temperature, as_tails(tails), validate_args)
        if validate_args:
            validate_borders(borders)

    def _set_rows(
        self,
        logits: Tensor,
        borders: Tensor,
        log_weights: Tensor | None,
        temperature: float,
        tails: Tails,
        validate_args: bool,
    ) -> None:
        """Check and store the rows, and set what `Distribution.__init__` would."""
        if borders.ndim > 1:
            logits, borders, *_ = Rows(logits, borders, None, 1.0, tails).broadcast().arguments()
        check_rows(logits, borders, log_weights, temperature)
        self.logits, self.borders, self.log_weights = logits, borders, log_weights
        self.temperature = temperature
        self.tails: bool | Tails = tails[0] if tails[0] == tails[1] else tails
        self._batch_shape, self._event_shape = logits.shape[:-1], _SCALAR_SHAPE
        self._validate_args = validate_args

    @classmethod
    def from_output(cls, output: Mapping[str, Any], *, tails: bool | Tails | None = None) -> Bars:
        """Wrap `predict(X, output_type="full")` of any TabPFN release or of its cloud client.

        `tails` defaults to those of the output's criterion. An output with only `logits` and
        `borders` gets both tails, so pass `tails=False` if its model is bounded.
        """
        has_grid = isinstance(output, Mapping) and ("criterion" in output or "borders" in output)
        if not has_grid or "logits" not in output:
            raise ValueError('from_output needs the result of predict(X, output_type="full")')
        logits = as_logits(output["logits"])
        criterion = output.get("criterion")
        # bardist's own criterion knows a preset's point mass and cap.
        if criterion is not None and hasattr(criterion, "predictive_distribution"):
            bars: Bars = criterion.predictive_distribution(logits)
            if tails is None:
                return bars
            return make_bars(get_rows(bars)._replace(tails=as_tails(tails)), bars)
        borders = output["borders"] if criterion is None else criterion.borders
        if isinstance(borders, Tensor):
            borders = borders.detach().to(get_value_device(logits))
        if tails is None:
            names = [base.__name__ for base in type(criterion).__mro__]
            tails = "BarDistribution" not in names or "FullSupportBarDistribution" in names
        return cls(logits, borders, tails=tails)

    @classmethod
    def from_quantiles(
        cls, levels: Values, values: Values, tails: bool | Tails = True, *, dim: int | None = None
    ) -> Bars:
        """Forecasts that pass through `values` at `levels`, and are uniform in between.

        Args:
            levels: `[Q]`, ascending. The levels 0 and 1 are bounds.
            values: The quantiles, with `Q` entries along `dim`.
            tails: Whether exponential tails extend beyond the outer quantiles.
            dim: The last one by default. A square list of arrays is ambiguous without it.
        """
        dim = None if dim is None else as_dim(dim)
        return make_bars(from_quantiles(levels, values, as_tails(tails), dim))

    @classmethod
    def from_samples(cls, samples: Values, weights: Values | None = None, dim: int = 0) -> Bars:
        """The empirical distribution of the samples along `dim`: a point mass at each.

        `weights` is a vector along `dim`, or has the shape of `samples`.
        """
        return make_bars(from_samples(samples, weights, as_dim(dim)))

    def __repr__(self) -> str:
        return (
            f"Bars(batch_shape={tuple(self.batch_shape)}, buckets={self.logits.shape[-1]}, "
            f"tails={self.tails}, device={self.logits.device})"
        )

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """From the lowest border to the highest, or on to infinity on a side with a tail."""
        return get_support(get_rows(self))

    @property
    def device(self) -> torch.device:
        """The device of the logits."""
        return self.logits.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the logits. Results have the wider of it and the borders' dtype."""
        return self.logits.dtype

    def numpy(self) -> NumpyBars:
        """A detached view whose quantities are numpy arrays. The logits stay on their device."""
        from bardist._interop.numpy_view import NumpyBars  # it imports this module

        return NumpyBars(self)

    # At levels

    def quantiles(self, levels: Values) -> Tensor:
        """`[*batch, Q]`: every row's quantiles at the same `Q` levels."""
        return _quantities.quantiles(get_rows(self), levels)

    def icdf(self, value: Values) -> Tensor:
        """The smallest `y` with `cdf(y) >= value`."""
        return evaluate(get_rows(self), "icdf", value)

    def isf(self, value: Values) -> Tensor:
        """The smallest `y` with `sf(y) <= value`; accurate for the smallest levels."""
        return evaluate(get_rows(self), "isf", value)

    def expected_shortfall(self, q: Values, upper: bool = False) -> Tensor:
        """The mean of the lowest fraction `q` of the mass, or of the highest if `upper`."""
        return evaluate(get_rows(self), "shortfall_above" if upper else "shortfall_below", q)

    def interval(self, coverage: Values, shortest: bool = False) -> Tensor:
        """`[*batch, 2]`: the central interval that holds `coverage`, or the shortest one."""
        quantity = "shortest_interval" if shortest else "central_interval"
        return evaluate(get_rows(self), quantity, coverage)

    def region(self, coverage: Values) -> Region:
        """The smallest set that holds `coverage`: point masses first, then by falling density."""
        return compute_region(get_rows(self), coverage)

    def rsample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """`[*sample_shape, *batch]`: draws that are differentiable in the logits."""
        return _quantities.draw_samples(get_rows(self), sample_shape, generator)

    def sample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """`[*sample_shape, *batch]`: draws."""
        with torch.no_grad():
            return self.rsample(sample_shape, generator=generator)

    # At points

    def log_prob(self, value: Values) -> Tensor:
        """The log density, or the log mass at a point mass."""
        return evaluate(get_rows(self), "log_prob", value)

    def cdf(self, value: Values) -> Tensor:
        """`P(Y <= value)`."""
        return evaluate(get_rows(self), "cdf", value)

    def sf(self, value: Values) -> Tensor:
        """`P(Y > value)`, accurate in the upper tail."""
        return evaluate(get_rows(self), "sf", value)

    def log_cdf(self, value: Values) -> Tensor:
        """`log(cdf(value))`, finite where the cdf underflows."""
        return evaluate(get_rows(self), "log_cdf", value)

    def log_sf(self, value: Values) -> Tensor:
        """`log(sf(value))`, finite where the survival function underflows."""
        return evaluate(get_rows(self), "log_sf", value)

    def log_prob_between(self, low: Values, high: Values) -> Tensor:
        """`log P(low < Y <= high)`, accurate in both tails. The bounds may be infinite."""
        return compute_log_prob_between(get_rows(self), low, high)

    def pinball_loss(self, y: Values, level: Values) -> Tensor:
        """`(y - q) * (level - (y < q))` for the quantile `q` at `level`; lower is better."""
        return compute_pinball_loss(get_rows(self), y, level)

    def crps(self, value: Values) -> Tensor:
        """The continuous ranked probability score of an observation; lower is better."""
        return evaluate(get_rows(self), "crps", value)

    def expected_improvement(self, best: Values, maximize: bool = True) -> Tensor:
        """`E[max(Y - best, 0)]`, or `E[max(best - Y, 0)]` when minimising."""
        return evaluate(get_rows(self), "excess_above" if maximize else "excess_below", best)

    def log_expected_improvement(self, best: Values, maximize: bool = True) -> Tensor:
        """The logarithm of `expected_improvement`, finite where that underflows."""
        return evaluate(
            get_rows(self), "log_excess_above" if maximize else "log_excess_below", best
        )

    def pit(self, value: Values, *, generator: torch.Generator | None = None) -> Tensor:
        """`cdf(value)`, drawn uniformly across the jump at a point mass."""
        return _quantities.compute_pit(get_rows(self), value, generator)

    # Of whole rows

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance, from one read of the logits."""
        moments = summarize(get_rows(self), "moments")
        return moments.select(-1, 0), moments.select(-1, 1)

    @property
    def mean(self) -> Tensor:
        return summarize(get_rows(self), "mean")

    @property
    def variance(self) -> Tensor:
        return summarize(get_rows(self), "variance")

    @property
    def stddev(self) -> Tensor:
        return summarize(get_rows(self), "stddev")

    @property
    def median(self) -> Tensor:
        return self.icdf(0.5)

    @property
    def mode(self) -> Tensor:
        """The heaviest point mass if there is one, else the centre of the densest bucket."""
        return summarize(get_rows(self), "mode")

    def entropy(self) -> Tensor:
        """The differential entropy in nats; `-inf` with a point mass."""
        return summarize(get_rows(self), "entropy")

    @property
    def probs(self) -> Tensor:
        """`[*batch, K]`: each bucket's probability, after the temperature and the log-weights."""
        return _quantities.probs(get_rows(self))

    @property
    def log_probs(self) -> Tensor:
        """`[*batch, K]`: the logarithm of `probs`, finite where that underflows."""
        return _quantities.log_probs(get_rows(self))

    def to_frame(self, levels: Values = (0.05, 0.5, 0.95), index: Any = None) -> DataFrame:
        """A pandas table of each row's mean, standard deviation and quantiles."""
        return _frame.to_frame(get_rows(self), levels, index)

    # New distributions

    def rebin(self, borders: Values, tails: bool | Tails | None = None) -> Bars:
        """The mass moved onto other borders; their outer buckets take all that lies beyond.

        By default each row keeps its tails. If that is impossible, it raises and needs `tails`.
        """
        return make_bars(rebin_onto(get_rows(self), borders, tails, self._validate_args), self)

    def affine(self, scale: Values, shift: Values = 0.0) -> Bars:
        """The distribution of `scale * Y + shift`, for numbers or one value for each row."""
        return make_bars(affine(get_rows(self), scale, shift, self._validate_args), self)

    def clip(self, low: Values | None = None, high: Values | None = None) -> Bars:
        """The distribution of `clamp(Y, low, high)`: what lies beyond becomes a point mass."""
        return make_bars(clip(get_rows(self), low, high), self)

    def truncate(self, low: Values | None = None, high: Values | None = None) -> Bars:
        """The distribution of `Y` given `low <= Y <= high`; NaN in a row without mass there."""
        return make_bars(truncate(get_rows(self), low, high), self)

    def transform(self, f: Callable[[Tensor], Tensor]) -> Bars:
        """The distribution of `f(Y)`, for a monotone, elementwise `f` and a bounded `Y`."""
        return make_bars(transform(get_rows(self), f), self)

    def round(self) -> Bars:
        """The distribution of `round(Y)`: a point mass at each integer."""
        return make_bars(round_to_integers(get_rows(self)), self)

    def coarsen(self, buckets: int) -> Bars:
        """The point masses, and the remainder in about `buckets` of equal mass. No gradient."""
        return make_bars(coarsen(get_rows(self), buckets), self)

    # Arithmetic with numbers and arrays

    def __neg__(self) -> Bars:
        return self.affine(-1.0)

    def __add__(self, shift: Values) -> Bars:
        return self.affine(1.0, _check_operand("+", shift))

    def __sub__(self, shift: Values) -> Bars:
        shift = _check_operand("-", shift)
        if not isinstance(shift, (int, float)):  # negating an unsigned array would overflow
            shift = as_values("shift", shift, self.logits)
        return self.affine(1.0, -shift)

    def __rsub__(self, shift: Values) -> Bars:
        return self.affine(-1.0, _check_operand("-", shift))

    def __mul__(self, scale: Values) -> Bars:
        return self.affine(_check_operand("*", scale))

    def __truediv__(self, divisor: Values) -> Bars:
        divisor = _check_operand("/", divisor)  # its reciprocal would move the point masses
        rows = affine(get_rows(self), divisor, 0.0, self._validate_args, divide=True)
        return make_bars(rows, self)

    def __rtruediv__(self, numerator: Values) -> NoReturn:
        raise TypeError(
            "cannot divide by a forecast; bound it away from 0 and use d.transform(lambda y: 1 / y)"
        )

    __radd__, __rmul__ = __add__, __mul__

    # As a container of rows

    def __len__(self) -> int:
        if not self._batch_shape:
            raise TypeError("a single distribution has no len()")
        return self._batch_shape[0]

    def __bool__(self) -> bool:
        return True  # also without rows or a batch dimension

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """A scalar object array. numpy would otherwise iterate over it as a sequence."""
        if dtype is not None and np.dtype(dtype) != object:
            raise TypeError("a Bars is not a numeric array; use its mean, quantiles or to_frame")
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def __getitem__(self, rows: Any) -> Bars:
        """Index the batch as one would a tensor of its shape."""
        return make_bars(get_rows(self).select(rows), self)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Bars:
        """The same rows, broadcast to a larger batch shape without a copy."""
        expanded = make_bars(get_rows(self).expand(batch_shape), self)
        if _instance is None and type(self) is Bars:
            return expanded
        new: Bars = self.__copy__() if _instance is None else _instance
        vars(new).update(vars(expanded))
        return new

    def reshape(self, *shape: int | Sequence[int]) -> Bars:
        """The same rows in another batch shape: `d.reshape(-1, 12)` or `d.reshape((3, 4))`."""
        sizes: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        return make_bars(get_rows(self).reshape(sizes), self)

    def detach(self) -> Bars:
        """The same distribution, sharing its memory, without a gradient."""
        return make_bars(get_rows(self).detach(), self)

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Bars:
        """The same distribution on another device, or with logits of another dtype, or both."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        return make_bars(get_rows(self).to(device, dtype), self)

    def __copy__(self) -> Bars:
        new = type(self).__new__(type(self))
        vars(new).update(vars(self))
        return new

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: compact_storage(value) if isinstance(value, Tensor) else value
            for name, value in vars(self).items()
        }

    def plot(
        self,
        /,
        ax: Axes | None = None,
        *,
        x: Any = None,
        observed: Values | None = None,
        **style: Any,
    ) -> Axes:
        """Draw the densities of up to six rows, or a fan chart of more or along `x`.

        `x` and `observed` have one value for each row. `style` is matplotlib's, for the lines.
        """
        from bardist._interop.plot import plot  # matplotlib is optional

        return plot(get_rows(self), ax, x, observed, style)


def make_bars(rows: Rows, source: Forecast | None = None) -> Bars:
    """Wrap rows whose borders are known to be valid, keeping the source's `validate_args`."""
    bars = object.__new__(Bars)
    bars._set_rows(*rows.arguments(), source is None or as_forecast(source)._validate_args)
    return bars


def as_forecast(forecast: object, name: str = "the forecast") -> Bars:
    """The `Bars` itself, or the one behind a numpy view."""
    bars = unwrap_view(forecast)
    if not isinstance(bars, Bars):
        raise TypeError(
            f"{name} must be a Bars, such as predict(X, output_type='distribution') gives, "
            f"not {type(forecast).__name__}"
        )
    return bars


def unwrap_view(value: object) -> object:
    """The `Bars` behind a numpy view; any other value unchanged."""
    return value if isinstance(value, Bars) else getattr(value, "_viewed_bars", value)


def cat(members: Iterable[Forecast], dim: int = 0) -> Bars:
    """The members' rows, joined along a batch dimension. No row's distribution changes."""
    forecasts = _as_members("cat", members)
    return make_bars(cat_rows([get_rows(each) for each in forecasts], as_dim(dim)), forecasts[0])


def stack(members: Iterable[Forecast], dim: int = 0) -> Bars:
    """The members, which have one batch shape, joined along a new batch dimension."""
    forecasts, dim = _as_members("stack", members), as_dim(dim)
    shape = forecasts[0].batch_shape
    for member in forecasts:
        if member.batch_shape != shape:
            raise ValueError(
                f"stack needs members of one batch shape, got {tuple(shape)} and "
                f"{tuple(member.batch_shape)}; cat joins batches of different lengths"
            )
    if not -len(shape) - 1 <= dim <= len(shape):
        raise IndexError(f"dim={dim} is out of range for members of batch shape {tuple(shape)}")
    dim %= len(shape) + 1
    member_shape = (*shape[:dim], 1, *shape[dim:])
    rows = [get_rows(member).reshape(member_shape) for member in forecasts]
    return make_bars(cat_rows(rows, dim), forecasts[0])


def _as_members(function: str, members: Iterable[Forecast]) -> list[Bars]:
    if isinstance(unwrap_view(members), Bars):
        raise TypeError(f"{function} takes a sequence of Bars, not one Bars")
    forecasts = []
    for member in map(unwrap_view, members):
        if not isinstance(member, Bars):
            raise TypeError(f"{function} takes Bars, not {type(member).__name__}")
        forecasts.append(member)
    if not forecasts:
        raise ValueError(f"{function} needs at least one member")
    return forecasts


def _check_operand(operator: str, operand: Values) -> Values:
    if isinstance(unwrap_view(operand), Distribution):
        raise TypeError(
            f"d {operator} e is undefined for two forecasts, since it depends on their joint "
            "distribution. Sum them with independent_sum(stack([d, e])), or with "
            "GaussianCopula(stack([d, e], -1), correlation).sum(); mix([d, e]) pools two forecasts "
            "of one outcome"
        )
    return operand


@register_kl(Bars, Bars)  # type: ignore[untyped-decorator]
def _kl_divergence(p: Bars, q: Bars) -> Tensor:
    return _divergence.kl_divergence(get_rows(p), get_rows(q))


register_pytree(Bars)
# It holds only tensors and numbers, so `torch.load` may build it with its safe defaults.
torch.serialization.add_safe_globals([Bars])
