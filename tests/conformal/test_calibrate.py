"""`Conformal.calibrate`: what it gains on wrong forecasts, and costs on right ones."""

import math

import numpy as np
import pytest
import torch
from forecast_pairs import (
    make_count_pair,
    make_normal_pair,
    make_zero_inflated_pair,
)
from scipy import stats

from bardist import Bars, Conformal
from samples import assert_same, make_random_bars

INF = math.inf


def compute_expected_crps(d, true):
    """For rows on the same borders and without mass in the tails, by Simpson's rule."""
    widths = d.borders.diff()
    cdf, true_cdf = (
        torch.nn.functional.pad(x.probs.double().cumsum(-1), (1, 0)) for x in (d, true)
    )
    total = 0
    for fraction, weight in [(0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6)]:
        f, t = (x[:, :-1].lerp(x[:, 1:], fraction) for x in (cdf, true_cdf))
        total += weight * (((f - t) ** 2 + t * (1 - t)) @ widths).mean().item()
    return total


@pytest.mark.parametrize(
    ("make_pair", "bias", "factor"),
    [
        (make_normal_pair, 0.5, 0.6),
        (make_normal_pair, -0.7, 1.8),
        (make_normal_pair, 1, 0.33),
        (make_count_pair, 0.7, 1),
    ],
)
def test_calibrate_approaches_true_crps(make_pair, bias, factor, device):
    wrong, true = make_pair(np.random.default_rng(1), 1100, bias, factor)
    conformal = Conformal(wrong[:1000].to(device), true[:1000].sample().to(device))
    calibrated = conformal.calibrate(wrong[1000:].to(device)).to("cpu")
    best = compute_expected_crps(true[1000:], true[1000:])
    assert compute_expected_crps(wrong[1000:], true[1000:]) > 1.15 * best
    assert compute_expected_crps(calibrated, true[1000:]) < 1.015 * best


@pytest.mark.parametrize("levels", [[0.1, 0.5, 0.9], np.arange(1, 20) / 20])
@pytest.mark.parametrize(("bias", "factor"), [(0.5, 0.6), (-0.7, 1.8), (1, 0.7)])
def test_calibrate_reshapes_a_forecast_from_few_quantiles(levels, bias, factor, device):
    rng = np.random.default_rng(4)
    mean, stddev = rng.normal(size=(5000, 1)), rng.lognormal(0, 0.3, (5000, 1))
    true = stats.norm(mean, stddev)
    y = true.rvs(random_state=rng)[:, 0]
    quantiles = stats.norm(mean + bias * stddev, factor * stddev).ppf(levels)
    wrong = Bars.from_quantiles(levels, torch.tensor(quantiles, device=device))
    calibrated = Conformal(wrong[:1000], y[:1000]).calibrate(wrong[1000:])
    fine = np.arange(1, 200) / 200
    best = Bars.from_quantiles(fine, true.ppf(fine)[1000:]).crps(y[1000:]).mean()
    assert calibrated.crps(y[1000:]).mean().cpu() < 1.015 * best


@pytest.mark.parametrize("make_pair", [make_normal_pair, make_zero_inflated_pair, make_count_pair])
@pytest.mark.parametrize("held_out", [10, 50, 1000])
def test_calibrate_keeps_crps_of_calibrated_forecast(make_pair, held_out):
    _, true = make_pair(np.random.default_rng(2), held_out + 20)
    old, new = true[:held_out], true[held_out:]
    scores = [
        compute_expected_crps(Conformal(old, y).calibrate(new), new) for y in old.sample((40,))
    ]
    assert np.mean(scores) < 1.01 * compute_expected_crps(new, new)


@pytest.fixture(scope="module")
def biased():
    wrong, true = make_normal_pair(np.random.default_rng(3), 300)
    return Conformal(wrong, true.sample(generator=torch.Generator().manual_seed(0)))


def test_calibrate_is_one_smooth_increasing_map_of_the_cdf(biased, device):
    grid = torch.linspace(0, 1, 20001, dtype=torch.float64, device=device)
    cdf_map = biased.calibrate(Bars(torch.zeros_like(grid[1:]), grid, tails=False))
    log_slope = cdf_map.probs.log()
    assert log_slope[200:-200].diff().abs().max() < 0.02
    logits = torch.randn(50, 12, dtype=torch.float64, device=device)
    borders = torch.rand(50, 13, dtype=torch.float64, device=device).cumsum(-1)
    d = Bars(logits, borders, (False, True), 1.3, torch.randn(12, device=device))
    inner = borders.T[1:-1]
    torch.testing.assert_close(
        biased.calibrate(d).cdf(inner), cdf_map.cdf(d.cdf(inner)), atol=1e-4, rtol=0
    )
    assert biased.calibrate(d).tails == (False, True)


def test_calibrate_keeps_point_masses_and_empties_no_bucket(biased, dtype, device):
    logits = [[-900, -60, 0, -40, -INF, 1, -200, -300, -900], [math.nan] * 9]
    d = Bars(torch.tensor(logits, dtype=dtype, device=device), [-3, -2, 0, 0, 1, 2, 3, 4, 5, 6])
    calibrated = biased.calibrate(d)
    assert_same(calibrated.logits.isfinite(), d.logits.isfinite())
    assert_same(calibrated.borders, d.borders)
    assert calibrated.cdf(0)[0] - calibrated.cdf(-1e-9)[0] > 0.3
    assert calibrated.mean.isnan().tolist() == [False, True]


def test_calibrate_handles_identical_outcomes_and_outcomes_outside_support():
    d = Bars(torch.zeros(100, 10), torch.linspace(0, 1, 11), tails=False)
    for y, bucket in [(0.55, 5), (7.0, 9), (-INF, 0)]:
        probs = Conformal(d, [y] * 100).calibrate(d[0]).probs
        assert probs[bucket] > 0.9
        assert (probs > 0).all()


def test_interval_and_calibrate_have_gradients(biased):
    d = make_random_bars((2,), 9, torch.float64)
    logits = d.logits.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: biased.calibrate(Bars(x, d.borders)).crps(0.3), logits
    )
    assert torch.autograd.gradcheck(lambda x: biased.interval(Bars(x, d.borders), 0.5), logits)
    with pytest.raises(NotImplementedError, match="no gradient"):
        biased.region(d, 0.5).size.sum().backward()
    with pytest.raises(NotImplementedError, match="no gradient"):
        biased.interval(d, torch.tensor(0.5, requires_grad=True))

    extreme_logits = torch.tensor([-INF, -200, -90, 0, -50, 1, -100, -INF], requires_grad=True)
    biased.calibrate(Bars(extreme_logits, torch.arange(9.0))).mean.backward()
    assert extreme_logits.grad.isfinite().all()


def test_calibrate_exports_with_dynamic_batch(biased):
    borders = torch.linspace(-4, 4, 41)

    class Calibrate(torch.nn.Module):
        def forward(self, logits):
            return biased.calibrate(Bars(logits, borders)).logits

    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(Calibrate(), (torch.randn(5, 40),), dynamic_shapes=shapes)
    for row_count in (2, 3000):
        logits = torch.randn(row_count, 40)
        torch.testing.assert_close(exported.module()(logits), Calibrate()(logits))
