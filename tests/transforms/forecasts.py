"""Seeded edge-case forecasts and bounds, and comparison with the exact distribution."""

import numpy as np
import torch
from exact_distribution import ExactDistribution

from bardist import Bars

ROWS = 3
BOTH_LAYOUTS = ("shared", "per_row")


def make_edge_case_bars(seed, layout, device, dtype=torch.float64, tails=None):
    """Point masses, masked buckets, offsets, temperatures, log-weights and one-sided tails."""
    rng = np.random.default_rng(seed)
    buckets = int(rng.choice([1, 2, 3, 5, 9, 17]))
    widths = np.exp(rng.normal(size=(ROWS, buckets)) - 1)
    widths[rng.random(widths.shape) < rng.choice([0, 0.3])] = 0
    borders = np.c_[np.zeros(ROWS), widths.cumsum(-1)] - widths.sum(-1, keepdims=True) / 2
    logits = rng.normal(size=(ROWS, buckets)) * rng.choice([0.3, 3]) + rng.choice([0, 100])
    log_weights = rng.normal(size=buckets)
    masked = rng.random((ROWS + 1, buckets)) < rng.choice([0, 0.3])
    masked[:, rng.integers(buckets)] = False
    logits[masked[:-1]], log_weights[masked[-1]] = -np.inf, -np.inf
    drawn_tails = (bool(rng.random() < 0.7), bool(rng.random() < 0.7))
    return Bars(
        torch.tensor(logits, device=device).to(dtype),
        torch.tensor(borders[0] if layout == "shared" else borders, device=device),
        drawn_tails if tails is None else tails,
        temperature=rng.choice([1, 0.6]),
        log_weights=torch.tensor(log_weights, device=device) if rng.random() < 0.4 else None,
    )


def make_edge_case_bounds(rng, borders):
    """On a border, inside a bucket, in a tail near or far, or absent."""
    borders = np.array(borders.tolist())
    tail_widths = np.diff(borders)[[0, -1]]

    def draw_bound():
        depth = rng.choice([0.3, 2, 12, 60]) * rng.random()
        return rng.choice(
            [
                rng.choice(borders),
                rng.uniform(borders[0], borders[-1]),
                borders[1] - depth * tail_widths[0] - 0.01,
                borders[-2] + depth * tail_widths[1] + 0.01,
            ],
            p=[0.3, 0.3, 0.2, 0.2],
        )

    low, high = sorted([float(draw_bound()), float(draw_bound())])
    return -np.inf if rng.random() < 0.2 else low, np.inf if rng.random() < 0.2 else high


def get_exact_rows(d):
    return [ExactDistribution.from_bars(d[row]) for row in range(d.batch_shape[0])]


def assert_matches_exact(d, exact, tolerance):
    """The cdf, point masses and moments of one row. Without mass, they must be NaN."""
    if not exact.parts:
        assert d.mean.isnan() and d.cdf(0.0).isnan() and d.median.isnan()
        return
    mean, stddev = exact.mean_and_stddev()
    rounding = 1e-15 * abs(mean)
    assert abs(d.mean.item() - mean) <= tolerance * stddev + rounding
    assert abs(d.stddev.item() - stddev) <= tolerance * stddev + rounding

    point_masses = exact.point_masses()
    grid = mean + stddev * np.array([-4.1, -1.7, -0.9, -0.33, 0.07, 0.41, 1.1, 2.3, 5.2])
    points = [*(grid if stddev > 1e3 * rounding else []), *point_masses]
    np.testing.assert_allclose(d.cdf(points).cpu(), exact.cdf(points), rtol=0, atol=tolerance)
    for position, mass in point_masses.items():
        assert abs(d.log_prob(position).exp().item() - mass) <= max(tolerance, 1e-11) * mass
