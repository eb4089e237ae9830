"""Distributions, and a call of every method, shared by the tests."""

import math

import numpy as np
import torch

from bardist import Bars, mix

THREE_BORDERS = [-2.0, -1.0, 1.0, 2.0]
THREE_LOGITS = [0.0, math.log(2), 0.0]


def make_three_bucket_bars(dtype=torch.float64, device="cpu", batch=()):
    """Probabilities 1/4, 1/2 and 1/4 between the borders -2, -1, 1 and 2."""
    logits = torch.tensor(THREE_LOGITS, dtype=dtype, device=device).expand(*batch, 3)
    return Bars(logits, torch.tensor(THREE_BORDERS, dtype=dtype, device=device))


def make_random_bars(batch, buckets, dtype=torch.float32, device="cpu", **options):
    logits = 2 * torch.randn(*batch, buckets, dtype=torch.float64)
    borders = torch.linspace(-2, 2, buckets + 1, dtype=torch.float64).sinh()
    border_dtype = torch.promote_types(dtype, torch.float32)  # half precision would merge borders
    return Bars(logits.to(device, dtype), borders.to(device, border_dtype), **options)


def make_edge_case_row(seed):
    """Borders and logits, exact in float32, with offsets, point masses, gaps and peaks."""
    rng = np.random.default_rng(seed)
    buckets = int(rng.choice([1, 2, 3, 4, 5, 7, 16, 17, 33, 64, 65, 130, 300]))
    widths = np.exp(rng.normal(size=buckets) * rng.choice([0, 1, 3]))
    if rng.random() < 0.4:
        widths[rng.random(buckets) < 0.3] = 0
    scale = 10.0 ** rng.choice([0, 0, -9, 9])
    borders = (np.r_[0, widths.cumsum()] - rng.choice([0, widths.sum() / 2, -1e4])) * scale
    logits = rng.normal(size=buckets) * rng.choice([0.1, 3, 10]) + rng.choice([0, 1e4])
    if rng.random() < 0.4:
        masked = rng.random(buckets) < 0.5
        masked[rng.integers(buckets)] = False
        logits[masked] = -np.inf
    exact = (values.astype(np.float32).astype(np.float64) for values in (borders, logits))
    tails = bool(rng.random() < 0.7)
    return *exact, (tails, not tails) if rng.random() < 0.3 else tails


def make_column(bars, values):
    """The values as a column that broadcasts against the batch."""
    column = torch.tensor(values, dtype=torch.float64, device=bars.logits.device)
    return column.reshape(-1, *[1] * len(bars.batch_shape))


POINTS = [-9.0, -0.7, 0.1, 0.83, 11.0]
LEVELS = [1e-7, 0.21, 0.6, 1 - 1e-7]
NEW_BORDERS = [-7.0, -5.0, -0.9, 0.05, 0.15, 3.0, 8.0, 9.0]

AT_POINTS = {
    "cdf": Bars.cdf,
    "sf": Bars.sf,
    "log_cdf": Bars.log_cdf,
    "log_sf": Bars.log_sf,
    "log_prob": Bars.log_prob,
    "crps": Bars.crps,
    "improvement": Bars.expected_improvement,
    "improvement_minimising": lambda d, y: d.expected_improvement(y, maximize=False),
    "log_improvement": Bars.log_expected_improvement,
    "log_improvement_minimising": lambda d, y: d.log_expected_improvement(y, maximize=False),
}
AT_LEVELS = {
    "icdf": Bars.icdf,
    "isf": Bars.isf,
    "shortfall": Bars.expected_shortfall,
    "shortfall_upper": lambda d, q: d.expected_shortfall(q, upper=True),
    "interval": Bars.interval,
}


def _bind_values(method, values):
    return lambda d: method(d, make_column(d, values)).movedim(0, -1)


def _draw_seeded(d):
    generator = torch.Generator().manual_seed(1)
    return d.rsample((5,), generator=generator).movedim(0, -1)


# Each result starts with the batch shape.
DIFFERENTIABLE = {
    **{name: _bind_values(method, POINTS) for name, method in AT_POINTS.items()},
    **{name: _bind_values(method, LEVELS) for name, method in AT_LEVELS.items()},
    "quantiles": lambda d: d.quantiles(LEVELS),
    "mean": lambda d: d.mean,
    "variance": lambda d: d.variance,
    "stddev": lambda d: d.stddev,
    "moments": lambda d: torch.stack(d.moments(), -1),
    "median": lambda d: d.median,
    "mode": lambda d: d.mode,
    "entropy": Bars.entropy,
    "probs": lambda d: d.probs,
    "rebin": lambda d: d.rebin(NEW_BORDERS).logits,
    "mix": lambda d: mix([d, d.affine(-0.5, 1), d.affine(2)], d.borders, [1] * 3).logits,
    "rsample": _draw_seeded,
}
METHODS = {**DIFFERENTIABLE, "shortest": lambda d: d.interval(0.8, shortest=True)}
DETERMINISTIC = {name: method for name, method in METHODS.items() if name != "rsample"}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
