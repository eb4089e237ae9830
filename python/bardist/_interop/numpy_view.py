"""Views of `Bars` and `Region` whose results are numpy arrays."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Concatenate

import numpy.typing as npt
import torch
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from bardist._bars import Bars, Forecast, as_forecast
from bardist._core.inputs import Values
from bardist._core.rows import Tails
from bardist._region import Region

type Array = npt.NDArray[Any]


def _to_array(tensor: Tensor) -> Array:
    """numpy has no bfloat16."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _forward[**P, Result, Converted](
    method: Callable[Concatenate[Bars, P], Result], convert: Callable[[Result], Converted]
) -> Callable[Concatenate[NumpyBars, P], Converted]:
    """The view's version of a method of `Bars`, with the same parameters and docstring."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: NumpyBars, /, *args: P.args, **kwargs: P.kwargs) -> Converted:
        return convert(getattr(self._viewed_bars, method.__name__)(*args, **kwargs))

    return call


def _to_view(bars: Bars) -> NumpyBars:
    return NumpyBars(bars)


def _identity[Result](result: Result) -> Result:
    return result


class NumpyRegion:
    """A `Region` whose results are numpy arrays."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def __repr__(self) -> str:
        return f"Numpy{self._region!r}"

    @property
    def size(self) -> Array:
        """`[*batch]`: the total length."""
        return _to_array(self._region.size)

    @property
    def intervals(self) -> Array:
        """`[*batch, P, 2]`: each row's pieces from left to right, padded with NaN."""
        return _to_array(self._region.intervals)

    def contains(self, value: Values) -> Array:
        """Whether each point lies in its row's region."""
        return _to_array(self._region.contains(value))


class NumpyBars:
    """What `Bars.numpy()` returns: each quantity is an ndarray, and each new distribution a view.

    bardist's functions accept it wherever they accept a `Bars`.

    Example:
        >>> d = model.predict_distribution(X_test).numpy()
        >>> residuals = y_test - d.mean  # a pandas Series, if y_test is one
    """

    __array_ufunc__ = None
    __pandas_priority__ = Bars.__pandas_priority__

    def __init__(self, bars: Bars) -> None:
        bars = as_forecast(bars)
        tensors = (bars.logits, bars.borders, bars.log_weights)
        has_gradient = any(tensor is not None and tensor.requires_grad for tensor in tensors)
        self._viewed_bars = bars.detach() if has_gradient else bars

    def __repr__(self) -> str:
        return f"Numpy{self._viewed_bars!r}"

    def numpy(self) -> NumpyBars:
        """This view."""
        return self

    def to_torch(self) -> Bars:
        """The detached `Bars` behind this view."""
        return self._viewed_bars

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self._viewed_bars.batch_shape)

    @property
    def device(self) -> torch.device:
        """The device on which the quantities are computed."""
        return self._viewed_bars.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the logits are stored."""
        return self._viewed_bars.dtype

    @property
    def tails(self) -> bool | Tails:
        return self._viewed_bars.tails

    @property
    def temperature(self) -> float:
        return self._viewed_bars.temperature

    @property
    def log_weights(self) -> Array | None:
        log_weights = self._viewed_bars.log_weights
        return None if log_weights is None else _to_array(log_weights)

    @property
    def logits(self) -> Array:
        return _to_array(self._viewed_bars.logits)

    @property
    def borders(self) -> Array:
        return _to_array(self._viewed_bars.borders)

    @property
    def mean(self) -> Array:
        return _to_array(self._viewed_bars.mean)

    @property
    def variance(self) -> Array:
        return _to_array(self._viewed_bars.variance)

    @property
    def stddev(self) -> Array:
        return _to_array(self._viewed_bars.stddev)

    @property
    def median(self) -> Array:
        return _to_array(self._viewed_bars.median)

    @property
    def mode(self) -> Array:
        return _to_array(self._viewed_bars.mode)

    @property
    def probs(self) -> Array:
        return _to_array(self._viewed_bars.probs)

    @property
    def log_probs(self) -> Array:
        return _to_array(self._viewed_bars.log_probs)

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance, from one read of the logits."""
        mean, variance = self._viewed_bars.moments()
        return _to_array(mean), _to_array(variance)

    quantiles = _forward(Bars.quantiles, _to_array)
    icdf = _forward(Bars.icdf, _to_array)
    isf = _forward(Bars.isf, _to_array)
    expected_shortfall = _forward(Bars.expected_shortfall, _to_array)
    interval = _forward(Bars.interval, _to_array)
    sample = _forward(Bars.sample, _to_array)
    rsample = _forward(Bars.rsample, _to_array)
    log_prob = _forward(Bars.log_prob, _to_array)
    cdf = _forward(Bars.cdf, _to_array)
    sf = _forward(Bars.sf, _to_array)
    log_cdf = _forward(Bars.log_cdf, _to_array)
    log_sf = _forward(Bars.log_sf, _to_array)
    log_prob_between = _forward(Bars.log_prob_between, _to_array)
    pinball_loss = _forward(Bars.pinball_loss, _to_array)
    crps = _forward(Bars.crps, _to_array)
    expected_improvement = _forward(Bars.expected_improvement, _to_array)
    log_expected_improvement = _forward(Bars.log_expected_improvement, _to_array)
    pit = _forward(Bars.pit, _to_array)
    entropy = _forward(Bars.entropy, _to_array)
    region = _forward(Bars.region, NumpyRegion)
    to_frame = _forward(Bars.to_frame, _identity)
    plot = _forward(Bars.plot, _identity)

    rebin = _forward(Bars.rebin, _to_view)
    affine = _forward(Bars.affine, _to_view)
    clip = _forward(Bars.clip, _to_view)
    truncate = _forward(Bars.truncate, _to_view)
    transform = _forward(Bars.transform, _to_view)
    round = _forward(Bars.round, _to_view)
    coarsen = _forward(Bars.coarsen, _to_view)
    expand = _forward(Bars.expand, _to_view)
    reshape = _forward(Bars.reshape, _to_view)
    detach = _forward(Bars.detach, _to_view)
    to = _forward(Bars.to, _to_view)
    __getitem__ = _forward(Bars.__getitem__, _to_view)
    __neg__ = _forward(Bars.__neg__, _to_view)
    __add__ = _forward(Bars.__add__, _to_view)
    __radd__ = _forward(Bars.__radd__, _to_view)
    __sub__ = _forward(Bars.__sub__, _to_view)
    __rsub__ = _forward(Bars.__rsub__, _to_view)
    __mul__ = _forward(Bars.__mul__, _to_view)
    __rmul__ = _forward(Bars.__rmul__, _to_view)
    __truediv__ = _forward(Bars.__truediv__, _to_view)
    __rtruediv__ = _forward(Bars.__rtruediv__, _to_view)

    def __iter__(self) -> Iterator[NumpyBars]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self._viewed_bars)

    __bool__, __array__ = Bars.__bool__, Bars.__array__


@register_kl(NumpyBars, NumpyBars)  # type: ignore[untyped-decorator]
@register_kl(NumpyBars, Bars)  # type: ignore[untyped-decorator]
@register_kl(Bars, NumpyBars)  # type: ignore[untyped-decorator]
def _kl_divergence(p: Forecast, q: Forecast) -> Array:
    return _to_array(kl_divergence(as_forecast(p), as_forecast(q)))


torch.serialization.add_safe_globals([NumpyBars])
