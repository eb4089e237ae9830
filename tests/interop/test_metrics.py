"""The scores of `bardist.metrics`."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scoringrules
import torch
from scipy import integrate, stats
from sklearn.metrics import mean_pinball_loss

from bardist import Bars, metrics
from synchronization import count_host_waits

RNG = np.random.default_rng(0)
MEANS, SCALES, WEIGHTS = RNG.normal(size=50), RNG.uniform(0.5, 2, 50), RNG.uniform(size=50)
Y = MEANS + 1.5 * SCALES * RNG.normal(size=50)
NORMAL = stats.norm(MEANS, SCALES)

SCORES = {
    "crps": metrics.crps,
    "weighted_crps": lambda y, d, **options: metrics.crps(y, d, low=0, **options),
    "log_loss": metrics.log_loss,
    "pinball": lambda y, d, **options: metrics.pinball(y, d, [0.1, 0.7], **options),
    "interval_score": lambda y, d, **options: metrics.interval_score(y, d, 0.8, **options),
    "coverage": lambda y, d, **options: metrics.coverage(y, d, 0.8, **options),
}
each_score = pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)


def make_normals(means=MEANS, scales=SCALES, device="cpu"):
    """Two half-normal tails make an exact normal."""
    standard = Bars(torch.zeros(2, device=device), stats.norm.ppf([0.25, 0.5, 0.75]))
    return standard.affine(scales, means)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_scores_match_other_libraries(weights, device):
    low, high = NORMAL.interval(0.8)
    expected = {
        "crps": scoringrules.crps_normal(Y, MEANS, SCALES),
        "log_loss": scoringrules.logs_normal(Y, MEANS, SCALES),
        "pinball": sum(scoringrules.quantile_score(Y, NORMAL.ppf(q), q) for q in (0.1, 0.7)) / 2,
        "interval_score": scoringrules.interval_score(Y, low, high, 0.2),
        "coverage": (low <= Y) & (high >= Y),
    }
    d = make_normals(device=device)
    for name, per_row in expected.items():
        actual = SCORES[name](Y, d, sample_weight=weights)
        assert type(actual) is float
        assert actual == pytest.approx(np.average(per_row, weights=weights), rel=1e-6)
    expected = mean_pinball_loss(Y, NORMAL.ppf(0.9), alpha=0.9, sample_weight=weights)
    assert metrics.pinball(Y, d, 0.9, sample_weight=weights) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("low", "high"), [(0.5, None), (None, -1), (MEANS - 1, MEANS + SCALES)])
def test_threshold_weighted_crps_matches_quadrature(low, high, device):
    def integrate_crps(y, mean, scale, low, high):
        y, cdf = np.clip(y, low, high), stats.Normal(mu=mean, sigma=scale).cdf
        below = integrate.fixed_quad(lambda x: cdf(x) ** 2, low, y, n=200)[0]
        return below + integrate.fixed_quad(lambda x: (1 - cdf(x)) ** 2, y, high, n=200)[0]

    bounds = (-30 if low is None else low, 30 if high is None else high)
    expected = np.vectorize(integrate_crps)(Y, MEANS, SCALES, *bounds).mean()
    assert metrics.crps(Y, make_normals(device=device), low, high) == pytest.approx(
        expected, rel=1e-4
    )


def test_scores_handle_point_masses():
    d = Bars(torch.tensor([0.75, 0.25]).log().expand(2, 2), [0, 0, 2], tails=False)
    assert metrics.log_loss([0, 1], d) == pytest.approx(-math.log(0.75 * 0.125) / 2)
    assert metrics.coverage([0, 1], d, 0.4) == 0.5
    assert metrics.log_loss([0, 3], d) == math.inf
    assert metrics.log_loss([0, 3], d, sample_weight=[2, 0]) == pytest.approx(-math.log(0.75))


@each_score
def test_scores_accept_lists_tensors_and_pandas(score, device):
    d, index = make_normals(device=device), np.arange(50)[::-1]
    d.logits.requires_grad_()
    expected = score(Y, d, sample_weight=WEIGHTS)
    for form in (list, torch.tensor, lambda v: v[:, None], lambda v: pd.Series(v, index)):
        assert score(form(Y), d, sample_weight=form(WEIGHTS)) == expected
    assert score(pd.DataFrame({"y": Y}, index), d, sample_weight=WEIGHTS) == expected
    square = make_normals(MEANS.reshape(5, 10), SCALES.reshape(5, 10), device)
    assert score(Y.reshape(5, 10), square) == pytest.approx(score(Y, d))


@each_score
def test_scores_reject_invalid_outcomes_and_weights(score):
    d = make_normals()
    for y in (0.0, Y[:1], Y[:-1], Y[None], np.c_[Y, Y]):
        with pytest.raises(ValueError, match="one value for each row"):
            score(y, d)
    with pytest.raises(ValueError, match="y is NaN in 1 of 50"):
        score(np.r_[Y[1:], np.nan], d)
    with pytest.raises(TypeError, match="must be a Bars"):
        score(d, Y)
    with pytest.raises(ValueError, match="no rows"):
        score([], d[:0])
    for weights in (-WEIGHTS, 0 * WEIGHTS, WEIGHTS * np.inf, WEIGHTS[1:]):
        with pytest.raises(ValueError, match="sample_weight"):
            score(Y, d, sample_weight=weights)
    assert math.isnan(score([0.5, 0.5], Bars([[0.0], [np.nan]], [0, 1])))


def test_scores_reject_invalid_levels_and_bounds():
    d = make_normals()
    for level in (0, 1, 90, math.nan):
        for score in (metrics.pinball, metrics.interval_score, metrics.coverage):
            with pytest.raises(ValueError, match="strictly between 0 and 1"):
                score(Y, d, level)
    with pytest.raises(ValueError, match="levels must be one-dimensional"):
        metrics.pinball(Y, d, [[0.1, 0.9]])
    with pytest.raises(ValueError, match="low"):
        metrics.crps(Y, d, low=1, high=0)
    with pytest.raises(ValueError, match="high needs one value for each row"):
        metrics.crps(Y, d, high=np.ones((3, 50)))


def test_scores_import_no_optional_package():
    script = """
import sys, bardist
assert bardist.metrics.crps([0], bardist.Bars([[0.0]], [0, 0])) == 0
assert not {"sklearn", "matplotlib", "pandas", "tabpfn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@each_score
def test_reduction_none_returns_each_rows_score(score, device):
    d = make_normals(MEANS.reshape(5, 10), SCALES.reshape(5, 10), device)
    y = Y.reshape(5, 10)
    actual = score(y, d, reduction="none")
    assert (type(actual), actual.dtype, actual.shape) == (np.ndarray, np.float64, (5, 10))
    assert actual[3] == pytest.approx([score(y[3, i], d[3, i]) for i in range(10)])
    assert score(y[:0], d[:0], reduction="none").shape == (0, 10)
    with pytest.raises(ValueError, match="reduction must be 'mean' or 'none', not 'sum'"):
        score(y, d, reduction="sum")
    with pytest.raises(ValueError, match="sample_weight needs reduction='mean'"):
        score(y, d, sample_weight=y**2, reduction="none")


@each_score
def test_row_weight_applies_to_each_target(score):
    d = make_normals(MEANS[:49].reshape(7, 7), SCALES[:49].reshape(7, 7))
    y = Y[:49].reshape(7, 7)
    expected = np.average(score(y, d, reduction="none").mean(1), weights=WEIGHTS[:7])
    for weights in (WEIGHTS[:7], WEIGHTS[:7, None], WEIGHTS[:7, None].repeat(7, 1)):
        assert score(y, d, sample_weight=weights) == pytest.approx(expected)


@each_score
def test_scores_accept_numpy_view(score):
    assert score(Y, make_normals().numpy()) == score(Y, make_normals())


@each_score
def test_float32_outcomes_lie_on_point_masses_that_round_to_them(score, device):
    d, y = make_normals(device=device).clip(1.1, 2.7), Y.clip(1.1, 2.7)
    actual, expected = (score(each, d, reduction="none") for each in (y.astype(np.float32), y))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@each_score
def test_scores_reject_dates_and_missing_outcomes(score):
    d, dates = make_normals()[:2], np.arange(2).astype("datetime64[ns]")
    for y in (dates, np.ma.array(dates), np.array(list(dates), dtype=object), pd.Series(dates)):
        with pytest.raises(TypeError, match="y must be"):
            score(y, d)
    for y in (np.ma.array([1, 2], mask=[0, 1]), pd.DataFrame({"y": [1, pd.NA]})):
        with pytest.raises(ValueError, match="y is NaN in 1 of 2"):
            score(y, d)


@each_score
@pytest.mark.parametrize("as_tensors", [False, True], ids=["numpy", "tensors"])
def test_score_waits_for_device_once(score, as_tensors, device):
    d = make_normals(device=device)
    y, weights = (torch.tensor(v, device=device) if as_tensors else v for v in (Y, WEIGHTS))
    for options in ({}, {"sample_weight": weights}, {"reduction": "none"}):
        with count_host_waits(device) as waits:
            score(y, d, **options)
        assert len(waits) == 1, waits
