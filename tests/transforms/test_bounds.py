import math

import numpy as np
import pytest
import torch
from exact_distribution import ExactDistribution
from forecasts import (
    BOTH_LAYOUTS,
    ROWS,
    assert_matches_exact,
    get_exact_rows,
    make_edge_case_bars,
    make_edge_case_bounds,
)
from scipy import stats

from bardist import Bars, mix

for_both_operations = pytest.mark.parametrize("operation", ["clip", "truncate"])


def make_standard_normal(device, dtype=torch.float64):
    quartile = stats.norm.ppf(0.75)
    borders = torch.tensor([-quartile, 0, quartile], dtype=torch.float64, device=device)
    return Bars(torch.zeros(2, dtype=dtype, device=device), borders)


def has_bound_in_tail(exact, low, high):
    ends = [(part.low, part.high) for _, part in exact.parts if part.sigma is not None]
    return any(start < bound < end for start, end in ends for bound in (low, high))


@for_both_operations
@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
@pytest.mark.parametrize("per_row", [False, True], ids=["numbers", "bounds_per_row"])
def test_bounds_match_exact_distribution(operation, layout, per_row, device):
    for seed in range(40):
        d, rng = make_edge_case_bars(seed, layout, device), np.random.default_rng([seed, per_row])
        bounds = [make_edge_case_bounds(rng, d[row].borders) for row in range(ROWS)]
        bounds = bounds if per_row else bounds[:1] * ROWS
        result = getattr(d, operation)(*(np.transpose(bounds) if per_row else bounds[0]))
        assert (result.borders.ndim == 1) == (layout == "shared" and not per_row)
        for row, exact in enumerate(get_exact_rows(d)):
            tolerance = 1e-4 if has_bound_in_tail(exact, *bounds[row]) else 1e-12
            assert_matches_exact(result[row], getattr(exact, operation)(*bounds[row]), tolerance)


@pytest.mark.parametrize(
    ("low", "high"),
    [
        (0, 1e-9),
        (0, 0.3),
        (-1, 2),
        (0.5, math.inf),
        (6, 9),
        (6, math.inf),
        (-math.inf, -40),
        (300, 300.001),
        (1e4, 1e5),
        (-1e9, 1e9),
        (0, 1e38),
        (-1e308, 1e308),
    ],
)
def test_truncate_inside_tail_matches_exact_distribution(low, high, device, dtype):
    d = make_standard_normal(device, dtype)
    exact = ExactDistribution.from_bars(d).truncate(low, high)
    assert_matches_exact(d.truncate(low, high), exact, 1e-4)
    assert_matches_exact(d.expand([2]).truncate([low, -1], [high, 1])[0], exact, 1e-4)


def test_truncate_preserves_cdf_throughout_split_tail(device):
    for low, high in [(0, 50), (3, 4), (25, math.inf)]:
        exact = stats.truncnorm(low, high)
        points = exact.ppf(np.linspace(0, 1, 20_001)[1:-1])
        actual = make_standard_normal(device).truncate(low, high).cdf(points).cpu().numpy()
        assert np.abs(actual - exact.cdf(points)).max() < 2e-5


def test_split_tail_scores_distant_outcomes(device):
    d = make_standard_normal(device)
    far = torch.tensor([5.0, 11.0], dtype=torch.float64, device=device)
    torch.testing.assert_close(d.truncate(-99, 99).log_sf(far), d.log_sf(far), rtol=0.01, atol=0)
    assert d.truncate(-99, 99).log_prob([-99, 60, 99]).isfinite().all()
    assert d.truncate(low=1).log_prob(1e3).isfinite()
    assert d.clip(high=50).log_prob(50).item() == pytest.approx(stats.norm.logsf(50), rel=1e-12)


def test_bound_splits_its_bucket():
    d = Bars(torch.zeros(2, dtype=torch.float64), [0, 1, 2], tails=False)
    assert d.clip(low=0.5).mean.item() == pytest.approx(0.25 * 0.5 + 0.25 * 0.75 + 0.5 * 1.5)
    assert d.truncate(low=0.5).mean.item() == pytest.approx(1.25)
    assert d.truncate(0.5, 1.5).log_prob([0.5, 1.5]).tolist() == pytest.approx([0, 0])
    assert d.truncate(0.5, 1.5).entropy().item() == pytest.approx(0)


@for_both_operations
def test_support_ends_at_bounds(operation, device):
    shape = getattr(make_standard_normal(device), operation)
    assert shape(-0.1, 0.3).quantiles([0, 1]).tolist() == [-0.1, 0.3]
    assert shape(low=0.1).quantiles([0, 1]).tolist() == [0.1, math.inf]
    assert shape(high=0.1).tails == (True, False)
    per_row = shape([-math.inf, 2, 0], [1, math.inf, 0.5]).quantiles([0, 1])
    assert per_row.tolist() == [[-math.inf, 1], [2, math.inf], [0, 0.5]]
    uniform = Bars(torch.zeros(1, device=device), [0, 1])
    assert getattr(uniform, operation)(-5, 5).quantiles([0, 1]).tolist() == [0, 1]


def test_bounds_include_point_masses_on_them():
    d = Bars(torch.tensor([0.3, 0.5, 0.2], dtype=torch.float64).log(), [0, 0, 1, 1])
    assert d.truncate(0, 1).log_prob([0, 1]).exp().tolist() == pytest.approx([0.3, 0.2])
    assert d.truncate(1, 1).cdf([0.99, 1]).tolist() == [0, 1]
    assert d.clip(0, 0.5).log_prob([0, 0.5]).exp().tolist() == pytest.approx([0.3, 0.45])
    assert d.clip(0.5, 0.5).log_prob(0.5).item() == pytest.approx(0)
    assert d.affine(0, 2).clip(-5, 5).log_prob(2).item() == pytest.approx(0)


def test_truncate_without_mass_invalidates_only_that_row(device):
    logits = torch.tensor([[0, 0.0], [0, -math.inf]], device=device)
    d = Bars(logits, [0, 1, 2], tails=False)
    assert d.truncate(1.2, 1.4).mean.isnan().tolist() == [False, True]
    assert d.truncate([3, 0], [4, 1]).mean.isnan().tolist() == [True, False]
    assert d.truncate(0.5, 0.5).mean.isnan().all()


def test_truncate_keeps_precision_of_low_probability_buckets(device):
    logits = torch.tensor([[0, -3e4, -3e4 + 0.5]] * 2, device=device)
    d = Bars(logits, [0, 1, 2, 3], tails=False, temperature=0.7)
    exact = ExactDistribution.from_bars(d[0]).truncate(1.3, 2.9)
    assert_matches_exact(d.truncate(1.3, 2.9)[0], exact, 4e-6)
    assert_matches_exact(d.truncate([1.3, 0], 2.9)[0], exact, 4e-6)


def test_truncate_at_numbers_does_not_copy_logits():
    d = Bars(torch.randn(4, 50), torch.linspace(-3, 3, 51))
    assert d.truncate(0, 1).logits is d.logits


@for_both_operations
@pytest.mark.parametrize(
    ("low", "high", "cause"),
    [
        (1, 0, "crossed"),
        ([0, 2, 0], 1, "crossed.*index 1"),
        (math.nan, None, "low must not be NaN"),
        (None, [1, math.nan, 1], "high must not be NaN"),
        (math.inf, None, r"low must not be NaN or \+inf"),
        ([0, 1], None, r"low of shape \(2,\) does not broadcast"),
        (None, np.ones((3, 1)), "high is a column"),
    ],
)
def test_bounds_reject_invalid_values(operation, low, high, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(Bars(torch.zeros(3, 2), [0, 1, 2]), operation)(low, high)


@pytest.mark.parametrize("low", [1.2, [1.2, 1.2]], ids=["number", "per_row"])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["single", "mixed"])
def test_row_emptied_by_truncate_adds_no_gradient_to_shared_parameters(low, is_mixed, device):
    offsets = torch.tensor([[0, 0, 0], [0, -math.inf, -math.inf]], device=device)
    borders = torch.arange(4.0, device=device)

    def compute_loss(parameters, offsets, low):
        d = Bars(parameters + offsets, borders, tails=False).truncate(low)
        if is_mixed:
            other = Bars(parameters.expand_as(offsets), borders, tails=False)
            d = mix([d, other], borders, weights=[parameters[0].exp(), 1])
        return d.crps(2.2)[0]

    parameters = torch.randn(3, device=device, requires_grad=True)
    expected = torch.autograd.grad(compute_loss(parameters, offsets[:1], 1.2), parameters)[0]
    actual = torch.autograd.grad(compute_loss(parameters, offsets, low), parameters)[0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.func.grad(compute_loss)(parameters, offsets, low), expected)
