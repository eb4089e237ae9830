"""Quantiles, cdf, draws and scores of TabPFN's predictive distributions, on fused kernels."""

from importlib.metadata import version

from bardist import losses, metrics
from bardist._aggregation import GaussianCopula, estimate_correlation, independent_sum
from bardist._bars import Bars, cat, stack
from bardist._conformal import Conformal
from bardist._interop.numpy_view import NumpyBars, NumpyRegion
from bardist._region import Region
from bardist._transforms.mixture import mix

__all__ = [
    "Bars",
    "Conformal",
    "GaussianCopula",
    "NumpyBars",
    "NumpyRegion",
    "Region",
    "cat",
    "estimate_correlation",
    "independent_sum",
    "losses",
    "metrics",
    "mix",
    "stack",
]
__version__ = version("bardist")
