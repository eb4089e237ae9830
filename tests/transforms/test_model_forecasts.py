"""The jobs that shaping is for, on forecasts of the small model."""

import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes

from tables import make_regressor


def predict_forecast(X, y, new, device):
    return make_regressor(device=device).fit(X, y).predict_distribution(new)


def test_bounds_keep_forecast_within_unit_interval(device):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = 1 / (1 + np.exp(-3 * X[:, 0] - rng.normal(size=300)))
    d = predict_forecast(X[:200], y[:200], X[200:], device)

    def is_outside(values):
        return (values < 0) | (values > 1)

    assert is_outside(d.interval(0.95)).any(-1).sum() > 10
    for bounded in (d.truncate(0, 1), d.clip(0, 1)):
        assert not is_outside(bounded.interval(0.95)).any()
        assert not is_outside(bounded.interval(1 - 1e-12, shortest=True)).any()
        assert not is_outside(bounded.sample((2000,))).any()
    assert (d.clip(0, 1).crps(y[200:]) <= d.crps(y[200:]) + 1e-6).all()


def test_transform_inverts_log_target(device):
    X, y = load_diabetes(return_X_y=True)
    logs = predict_forecast(X[:300], np.log(y[:300]), X[300:], device).truncate(
        math.log(10), math.log(1000)
    )
    d = logs.transform(torch.exp)
    assert d.mean.mean().item() == pytest.approx(157, abs=0.2)
    assert d.crps(y[300:]).mean().item() == pytest.approx(29.7, abs=0.1)

    levels = (torch.arange(20_000, dtype=torch.float64, device=logs.logits.device) + 0.5) / 20_000
    assert ((d.mean - logs.quantiles(levels).exp().mean(-1)).abs() < 1e-3 * d.stddev).all()
