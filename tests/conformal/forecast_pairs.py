"""Wrong forecasts paired with the true distributions."""

import math

import numpy as np
import torch
from scipy import stats

from bardist import Bars

INF = math.inf


def make_bars_from_scipy(distribution, borders, **options):
    """Float32 rows with the masses of a frozen scipy distribution, whose parameters are columns."""
    cdf, sf = distribution.cdf(borders), distribution.sf(borders)
    masses = np.where(cdf[:, 1:] < 0.5, np.diff(cdf), -np.diff(sf))
    return Bars(torch.tensor(masses).log().float(), borders, **options)


def make_normal(mean, stddev):
    return make_bars_from_scipy(
        stats.norm(mean[:, None], stddev[:, None]), np.linspace(-16, 16, 161)
    )


def make_zero_inflated(zero_probability, scale):
    borders = np.r_[0, np.geomspace(0.01, 100, 100)]
    positive = make_bars_from_scipy(stats.lognorm(0.8, scale=scale[:, None]), borders).probs.numpy()
    masses = np.c_[zero_probability, positive * (1 - zero_probability[:, None])]
    return Bars(torch.tensor(masses).log().float(), np.r_[0, borders])


def make_poisson(rate):
    logits = np.full((len(rate), 59), -INF, np.float32)
    logits[:, ::2] = stats.poisson(rate[:, None]).logpmf(np.arange(30))
    return Bars(logits, np.arange(30.0).repeat(2))


def make_normal_pair(rng, rows, bias=0.5, factor=0.6):
    """A wrong forecast, and the true distribution."""
    mean, stddev = rng.normal(size=rows), rng.lognormal(0, 0.3, rows)
    return make_normal(mean + bias * stddev, factor * stddev), make_normal(mean, stddev)


def make_zero_inflated_pair(rng, rows, bias=0.5, factor=0.6):
    latent, scale = rng.normal(0.7, 0.4, rows), rng.lognormal(0, 0.3, rows)
    wrong = make_zero_inflated(stats.norm.cdf(latent - bias), scale / factor)
    return wrong, make_zero_inflated(stats.norm.cdf(latent), scale)


def make_count_pair(rng, rows, bias=0.5, factor=0.6):
    rate = rng.gamma(5, 0.8, rows)
    return make_poisson(rate + bias * rate**0.5), make_poisson(rate)


def make_bounded_pair(rng, rows):
    """One outcome in twenty lies beyond the forecast's support."""
    mean = rng.normal(size=rows) / 4
    wrong = make_bars_from_scipy(
        stats.norm(mean[:, None], 0.7), np.linspace(-2, 2, 41), tails=False
    )
    return wrong, make_normal(mean, np.ones(rows))


def make_tail_pair(rng, rows):
    """Nearly all outcomes lie in a tail, and many where float32 probabilities underflow."""
    wrong = Bars(torch.randn(rows, 3), torch.tensor([-0.15, -0.05, 0.05, 0.15]))
    return wrong, make_normal(np.zeros(rows), np.ones(rows))
