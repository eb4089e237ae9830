"""`Bars.log_prob_between` and `Bars.pinball_loss`."""

import math

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_pinball_loss
from torch.autograd import gradcheck

from bardist import Bars
from bardist._core import derived
from oracle.oracle import BarOracle
from samples import assert_same, make_edge_case_row, make_random_bars

pytestmark = pytest.mark.filterwarnings("error")

INF = math.inf
CENTRES = torch.arange(60, dtype=torch.float64) + 0.5
NORMAL_LOGITS = -(((CENTRES - 30) / 2) ** 2) / 2
BIMODAL_LOGITS = torch.logaddexp(-((CENTRES - 10) ** 2) / 2, -((CENTRES - 50) ** 2) / 2)


def assert_within_error_unit(actual, expected, dtype):
    """The bound that docs/accuracy.md gives for the log forms."""
    error = 4e-6 if dtype is torch.float32 else 1e-13
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=error, atol=error)


@pytest.mark.parametrize("logits", [NORMAL_LOGITS, BIMODAL_LOGITS], ids=["normal", "bimodal"])
def test_log_prob_between_and_its_gradient_match_a_sum_over_buckets(logits, dtype, device):
    logits = logits.to(device, dtype, copy=True).requires_grad_()
    d, reference = Bars(logits, range(61), tails=False), logits.double().log_softmax(-1)
    for low, high in [(2, 4), (44, 46), (29, 31), (22, 38), (0, 60), (58, 60), (19, 20)]:
        actual, expected = d.log_prob_between(low, high), reference[low:high].logsumexp(-1)
        assert_within_error_unit(actual, expected.item(), dtype)
        (actual_gradient,) = torch.autograd.grad(actual, logits)
        (expected_gradient,) = torch.autograd.grad(expected, logits, retain_graph=True)
        tolerance = 1e-4 if dtype is torch.float32 else 1e-11
        torch.testing.assert_close(actual_gradient, expected_gradient, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(25))
def test_log_prob_between_matches_oracle_on_edge_case_rows(seed, dtype, device):
    borders, logits, tails = make_edge_case_row(seed)
    d = Bars(torch.tensor(logits, dtype=dtype, device=device), borders, tails)
    oracle, rng = BarOracle(borders, logits, tails), np.random.default_rng(seed)
    span = borders[-1] - borders[0]
    candidates = np.r_[borders, (borders[1:] + borders[:-1]) / 2, borders[[0, -1]] + [-span, span]]
    candidates = np.sort(candidates)
    start = rng.integers(len(candidates), size=12)
    stop = np.minimum(start + rng.choice([1, 2, 5, 50], size=12), len(candidates) - 1)
    low, high = candidates[start], candidates[stop]

    def compute_expected(low, high):
        is_below = oracle.cdf(high) < oracle.sf(low)
        mass = oracle.cdf(high) - oracle.cdf(low) if is_below else oracle.sf(low) - oracle.sf(high)
        return float(mpmath.log(mass))

    with mpmath.workdps(50):
        expected = [compute_expected(*bounds) for bounds in zip(low, high, strict=True)]
    assert_within_error_unit(d.log_prob_between(low, high), expected, dtype)


def test_log_prob_between_is_accurate_for_narrow_float32_intervals(device):
    d = make_random_bars((5,), 200, device=device)
    low = torch.randn(5, dtype=torch.float64, device=device)
    for width in (1e-2, 1e-4, 1e-7):
        precise = d.to(torch.float64)
        expected = (precise.cdf(low + width) - precise.cdf(low)).log()
        assert_within_error_unit(d.log_prob_between(low, low + width), expected.cpu(), d.dtype)


@pytest.mark.parametrize("span", [1, 29, 30, 31, 32, 33, 90])
def test_log_prob_between_is_accurate_in_a_valley_of_any_width(span, device):
    logits = torch.randn(100, 100 + span, device=device)
    low = torch.arange(100, device=device)
    index = torch.arange(100 + span, device=device) - low[:, None]
    in_valley = (index >= 0) & (index < span)
    logits -= 200 * in_valley
    masses = logits.double().softmax(-1) * in_valley
    masses[0, 0] /= 2  # half of the lower tail lies inside the borders
    actual = Bars(logits, range(101 + span)).log_prob_between(low, low + span)
    assert_within_error_unit(actual, masses.sum(-1).log().cpu(), torch.float32)


def test_log_prob_between_handles_infinite_empty_and_nan_bounds(device):
    d = make_random_bars((3,), 20, device=device)
    torch.testing.assert_close(d.log_prob_between(-INF, 0.3), d.log_cdf(0.3))
    torch.testing.assert_close(d.log_prob_between(40, INF), d.log_sf(40))
    assert d.log_prob_between(-INF, INF).tolist() == [0] * 3
    for bounds in ((1, 1), (2, 1), (INF, INF), (-INF, -INF), (INF, -INF)):
        assert d.log_prob_between(*bounds).tolist() == [-INF] * 3
    assert d.log_prob_between([math.nan, 0, 0], [1, math.nan, 1]).isnan().tolist() == [1, 1, 0]


def test_log_prob_between_excludes_low_and_includes_high(device):
    counts = Bars.from_samples(torch.tensor([1.0, 2, 2, 3], device=device))
    actual = counts.log_prob_between([0, 1, 1, 2, 2.2], [1, 2, 3, 2.5, 2.8]).exp()
    assert actual.tolist() == pytest.approx([0.25, 0.5, 0.75, 0, 0])


def test_log_prob_between_has_zero_gradient_in_masked_and_constant_entries(device):
    logits = torch.tensor([[0, -INF, 0, 1]] * 4, device=device, requires_grad=True)
    result = Bars(logits, range(5)).log_prob_between([1.2, 3, math.nan, 0], [1.8, 2, 1, 3])
    assert result[:2].tolist() == [-INF, -INF]
    result[[0, 1, 3]].sum().backward()
    assert not logits.grad[:3].any()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("per_row", [False, True])
def test_log_prob_between_passes_gradcheck_in_logits_and_bounds(per_row, device):
    options = {"dtype": torch.float64, "device": device}
    borders = torch.arange(7, **options) + per_row * torch.rand(3, 1, **options) / 10
    low = torch.tensor([[-1.5, 2.3, 7.5], [0.4, 3.5, 4.2]], **options)
    high = low + torch.tensor([[0.9], [1e-3]], **options)

    def compute(logits, low, high):
        return Bars(logits, borders if per_row else borders[0], True, 2).log_prob_between(low, high)

    inputs = [tensor.requires_grad_() for tensor in (torch.randn(3, 6, **options), low, high)]
    assert gradcheck(compute, inputs, eps=1e-7)


def test_log_prob_between_agrees_across_chunks_vmap_and_compile(device, monkeypatch):
    logits = (BIMODAL_LOGITS + torch.randn(4, 60)).to(device, torch.float32)
    low = torch.tensor([[8.0], [28], [49.5]], device=device)

    def compute(logits, low=low):
        return Bars(logits, torch.arange(61.0, device=device)).log_prob_between(low, low + 2)

    expected = compute(logits)
    assert expected.shape == (3, 4)
    assert expected.isfinite().all()
    assert_same(compute(logits[1], low[1, 0]), expected[1, 1])
    torch.testing.assert_close(torch.vmap(compute, out_dims=1)(logits)[..., 0], expected)
    compiled = torch.compile(compute, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(logits), expected)
    monkeypatch.setattr(derived, "MAX_CHUNK_LOGITS", 180)
    assert_same(compute(logits), expected)


@pytest.mark.parametrize("level", [0.1, 0.5, 0.93])
def test_pinball_loss_matches_scikit_learn(level, dtype, device):
    d, y = make_random_bars((30,), 20, dtype, device), pd.Series(np.linspace(-4, 4, 30))
    actual = d.pinball_loss(y, level)
    assert actual.dtype is dtype
    expected = mean_pinball_loss(y, d.icdf(level).cpu(), alpha=level)
    assert actual.mean().item() == pytest.approx(expected, rel=1e-6)


def test_pinball_loss_integrates_to_half_the_crps(device):
    d, y = make_random_bars((3,), 20, torch.float64, device), [-1, 0.2, 3]
    losses = d.pinball_loss(y, (np.arange(4000)[:, None] + 0.5) / 4000)
    assert losses.shape == (4000, 3)
    torch.testing.assert_close(2 * losses.mean(0), d.crps(y), rtol=1e-3, atol=0)


def test_pinball_loss_is_zero_at_infinite_quantiles_and_propagates_nan(device):
    d = make_random_bars((2,), 20, device=device)
    np.testing.assert_array_equal(
        d.pinball_loss([1, math.nan], [[0], [1]]).cpu(), [[0, np.nan]] * 2
    )


def test_pinball_loss_passes_gradcheck(device):
    inputs = torch.randn(3, 6), torch.randn(3), torch.tensor([[0.2], [0.9]])
    inputs = [tensor.to(device, torch.float64).requires_grad_() for tensor in inputs]
    assert gradcheck(lambda logits, *rest: Bars(logits, range(-3, 4)).pinball_loss(*rest), inputs)


def test_derived_quantities_name_shapes_that_do_not_broadcast():
    d = make_random_bars((2,), 20)
    with pytest.raises(ValueError, match=r"y of shape \(3,\) and quantiles of shape \(2,\)"):
        d.pinball_loss([1, 2, 3], 0.5)
    with pytest.raises(ValueError, match=r"low of shape \(2,\) and high of shape \(3,\)"):
        d.log_prob_between([1, 2], [1, 2, 3])
