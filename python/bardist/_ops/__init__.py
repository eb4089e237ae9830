"""The kernels as torch ops. docs/api.md describes each op."""

from bardist._ops.in_place import add_masses, take_log_mass
from bardist._ops.library import (
    divergence,
    evaluate,
    invert,
    log_mass,
    rebin,
    region,
    reweight,
    sample,
    summarize,
)
from bardist._ops.loss import mean_loss
from bardist._ops.queries import query, query_single

__all__ = [
    "add_masses",
    "divergence",
    "evaluate",
    "invert",
    "log_mass",
    "mean_loss",
    "query",
    "query_single",
    "rebin",
    "region",
    "reweight",
    "sample",
    "summarize",
    "take_log_mass",
]
