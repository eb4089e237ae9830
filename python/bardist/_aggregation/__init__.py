"""Totals of several rows: independent sums, and the Gaussian copula."""

from bardist._aggregation.copula import GaussianCopula
from bardist._aggregation.correlation import estimate_correlation
from bardist._aggregation.independent import independent_sum

__all__ = ["GaussianCopula", "estimate_correlation", "independent_sum"]
