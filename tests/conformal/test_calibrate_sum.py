"""`Conformal.calibrate_sum`: its moments, and its coverage in simulations of a biased model."""

import math

import numpy as np
import pytest
import torch
from forecast_pairs import make_normal_pair, make_zero_inflated
from scipy import stats

from bardist import Bars, Conformal, independent_sum


def test_calibrate_sum_has_documented_moments(dtype, device):
    wrong, true = make_normal_pair(np.random.default_rng(0), 1500)
    d, y = wrong.to(device, dtype), true.sample().to(device)
    total = Conformal(d[:1000], y[:1000]).calibrate_sum(d[1000:])
    assert (total.batch_shape, total.logits.dtype, total.logits.device) == ((), dtype, device)

    residuals, s, t = (y - d.mean)[:1000], d.stddev[:1000], d.stddev[1000:]
    bias = residuals.sum() / s.sum()
    error_sum = (residuals - bias * s).square().sum()
    stddev = (error_sum * (t.square().sum() / s.square().sum() + (t.sum() / s.sum()) ** 2)).sqrt()
    assert abs(total.mean - d[1000:].mean.sum() - bias * t.sum()) < 2e-3 * stddev
    assert total.stddev.item() == pytest.approx(stddev.item(), rel=5e-3)


def test_calibrate_sum_gives_one_total_for_each_group_and_position(device):
    wrong, true = make_normal_pair(np.random.default_rng(0), 240)
    d = Bars(wrong.logits.reshape(120, 2, -1), wrong.borders).to(device)
    y, labels = true.sample().reshape(120, 2).to(device), np.resize(["c", "a", "b"], 120)
    conformal = Conformal(d, y, groups=labels)
    totals = conformal.calibrate_sum(d[labels != "a"], groups=labels[labels != "a"])
    assert totals.batch_shape == (2, 2)
    for index, column in np.ndindex(2, 2):
        mask = labels == "bc"[index]
        expected = Conformal(d[mask, column], y[mask, column]).calibrate_sum(d[mask, column])
        levels = [0.005, 0.5, 0.995]
        torch.testing.assert_close(
            totals[index, column].quantiles(levels), expected.quantiles(levels)
        )


def test_calibrate_sum_stays_inside_summed_support(device):
    policy = Bars(torch.tensor([0.6, 0.4], device=device).log(), [0, 0, 0.1], tails=False)
    total = Conformal(policy.expand((5,)), [0, 0, 0.1, 0.09, 0]).calibrate_sum(policy.expand((3,)))
    assert total.interval(1).tolist() == [0, 0.3]
    assert total.cdf(0) > 0.05


def test_calibrate_sum_allows_claims_after_held_out_rows_without_any():
    d = make_zero_inflated(np.full(100, 0.98), np.ones(100))
    total = Conformal(d, np.zeros(100)).calibrate_sum(d)
    assert total.icdf(0.05) == 0
    assert total.icdf(0.95) > independent_sum(d).mean


def test_calibrate_sum_handles_empty_constant_and_nan_rows():
    wrong, true = make_normal_pair(np.random.default_rng(0), 20)
    conformal = Conformal(wrong, true.sample())
    assert conformal.calibrate_sum(wrong[:0]).interval(1).tolist() == [0, 0]
    assert conformal.calibrate_sum(wrong.affine(0, 0.5)).interval(1).tolist() == [10, 10]
    logits = wrong.logits.reshape(10, 2, -1).clone()
    logits[3, 0] = math.nan
    assert conformal.calibrate_sum(Bars(logits, wrong.borders)).mean.isnan().tolist() == [
        True,
        False,
    ]


def test_calibrate_sum_rejects_invalid_arguments():
    d, true = make_normal_pair(np.random.default_rng(0), 3)
    conformal = Conformal(d, true.sample())
    with pytest.raises(ValueError, match="first batch dimension to sum"):
        conformal.calibrate_sum(d[0])
    with pytest.raises(NotImplementedError, match="no gradient"):
        conformal.calibrate_sum(Bars(d.logits.clone().requires_grad_(), d.borders))
    with pytest.raises(ValueError, match="at least 2 held-out rows in each group, got 1"):
        Conformal(d, [0, 1, 2], groups=[0, 0, 1]).calibrate_sum(d, groups=[0, 0, 1])
    with pytest.raises(ValueError, match="finite held-out outcomes"):
        Conformal(d, [0, 1, math.inf]).calibrate_sum(d)


def make_normal_model():
    """A row's forecast, and a function that draws outcomes with a bias and a larger variance."""
    d = Bars(torch.zeros(2), [-0.6745, 0, 0.6745])
    return d, lambda rng, shape: rng.normal(0.3, 1.3, shape)


def make_claims_model():
    """Claims occur in 5% of the rows, and the forecast expects 3.5%."""
    borders = np.linspace(0, 12, 25)
    masses = np.r_[0.965, 0.035 * np.diff(stats.gamma(2).cdf(borders))]
    d = Bars(np.log(masses), np.r_[0, borders], tails=False)
    return d, lambda rng, shape: (rng.random(shape) < 0.05) * rng.gamma(2, 1, shape)


@pytest.mark.parametrize("make_model", [make_normal_model, make_claims_model])
@pytest.mark.parametrize(("held_out_count", "new_count"), [(100, 500), (300, 100), (2000, 100)])
def test_calibrate_sum_covers_totals_of_biased_model(make_model, held_out_count, new_count):
    """Each position is a trial with its own held-out rows, and is scored on many new totals."""
    rng, (row, draw_outcomes), trial_count = np.random.default_rng(0), make_model(), 40
    # Stratifying the trials by their mean outcome removes most of the sampling error.
    y = draw_outcomes(rng, (held_out_count, 50 * trial_count))
    y = y[:, y.mean(0).argsort()[25::50]]
    conformal = Conformal(row.expand(y.shape), y)
    totals = conformal.calibrate_sum(row.expand((new_count, trial_count)))
    observed = draw_outcomes(rng, (1000, new_count)).sum(1)[:, None]
    low, high, value_at_risk = totals.quantiles([0.05, 0.95, 0.995]).numpy().T
    assert 0.86 <= np.mean((low <= observed) & (observed <= high)) <= 0.94
    if held_out_count >= 300:
        assert np.mean(observed > value_at_risk) <= 0.015
