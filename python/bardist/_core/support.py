"""The support of a batch of distributions, as a torch constraint."""

import math

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from bardist._core.inputs import read_flag
from bardist._core.rows import Rows


def get_support(rows: Rows) -> constraints.Constraint:
    low = rows.borders[..., 0].masked_fill(rows.has_tail(upper=False), -math.inf)
    high = rows.borders[..., -1].masked_fill(rows.has_tail(upper=True), math.inf)
    if not read_flag(high.isinf()):
        return _Interval(low, high)
    return constraints.real if read_flag(low.isinf()) else _GreaterThanEq(low)


class _Interval(constraints.interval):
    def check(self, value: Tensor) -> Tensor:
        low, high = _round_bound(self.lower_bound, value), _round_bound(self.upper_bound, value)
        return (low <= value) & (value <= high)


class _GreaterThanEq(constraints.greater_than_eq):
    def check(self, value: Tensor) -> Tensor:
        return _round_bound(self.lower_bound, value) <= value


def _round_bound(bound: Tensor, value: Tensor) -> Tensor:
    """A float32 point lies on a bound that rounds to it."""
    return bound.float() if getattr(value, "dtype", None) is torch.float32 else bound


# The registries look up a constraint's exact type.
for _registry in (biject_to, transform_to):
    _registry.register(
        _Interval,
        lambda c, make=_registry: make(constraints.interval(c.lower_bound, c.upper_bound)),
    )
    _registry.register(
        _GreaterThanEq, lambda c, make=_registry: make(constraints.greater_than_eq(c.lower_bound))
    )
