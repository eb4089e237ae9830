"""The class that a `Conformal` pickled by version 0.2.0 names. `Conformal` converts it on load."""

from typing import NamedTuple

from torch import Tensor


class CdfMap(NamedTuple):
    log_odds: Tensor
    least_slope: float
