import math

import numpy as np
import pytest
import torch
from forecasts import BOTH_LAYOUTS, get_exact_rows, make_edge_case_bars

from bardist import Bars

# Each with its numpy counterpart, and whether it increases.
FUNCTIONS = [
    (torch.exp, np.exp, True),
    (lambda y: (-2 * y).exp(), lambda y: np.exp(-2 * y), False),
    (lambda y: y**3, lambda y: y**3, True),
    (torch.sigmoid, lambda y: 1 / (1 + np.exp(-y)), True),
    (lambda y: 1 / (y + 20), lambda y: 1 / (y + 20), False),
]


def make_uniform(low, high, device="cpu"):
    return Bars(torch.zeros(1, dtype=torch.float64, device=device), [low, high])


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_transform_matches_exact_distribution(layout, device):
    for seed in range(30):
        d = make_edge_case_bars(seed, layout, device, tails=False)
        f, numpy_f, is_increasing = FUNCTIONS[seed % len(FUNCTIONS)]
        result = d.transform(f)
        assert result.borders.ndim == d.borders.ndim
        for row, exact in enumerate(get_exact_rows(d)):
            mean, stddev = exact.mean_and_stddev_after(numpy_f)
            allowed = 1e-3 * stddev + 1e-14 * abs(mean)
            assert abs(result[row].mean.item() - mean) <= allowed
            assert abs(result[row].stddev.item() - stddev) <= allowed

            borders = d[row].borders
            between = np.linspace(borders[0].item() - 0.01, borders[-1].item() + 0.011, 12)
            query = result[row].cdf if is_increasing else result[row].sf
            np.testing.assert_allclose(query(numpy_f(between)).cpu(), exact.cdf(between), atol=2e-3)
            # At the old borders it is exact, and a point mass stays one.
            past = f(borders) + (1 if is_increasing else -1) * 1e-15 * f(borders).abs()
            np.testing.assert_allclose(query(past).cpu(), exact.cdf(borders.tolist()), atol=1e-9)
            assert (result[row].entropy() == -math.inf) == bool(exact.point_masses())


@pytest.mark.parametrize(
    ("f", "low", "high", "mean", "stddev"),
    [
        (torch.exp, 0, 3, math.expm1(3) / 3, (math.expm1(6) / 6 - math.expm1(3) ** 2 / 9) ** 0.5),
        (torch.exp, 0, 600, math.exp(600) / 600, math.exp(600) * (1 / 1200 - 1 / 600**2) ** 0.5),
        (torch.sqrt, 0, 1, 2 / 3, 18**-0.5),
        (torch.log, 1e-300, 1, -1, 1),
        (torch.reciprocal, 1e-12, 1, 12 * math.log(10), 1e6),
        (torch.square, -2, 0, 4 / 3, (16 / 5 - 16 / 9) ** 0.5),
        (torch.floor, 0, 10, 4.5, (99 / 12) ** 0.5),
        (torch.relu, -9, 1, 0.05, (1 / 30 - 0.05**2) ** 0.5),
        (lambda y: (y - 1e9).square(), 1e9, 1e9 + 1, 1 / 3, (1 / 5 - 1 / 9) ** 0.5),
        (
            lambda y: y.float().exp(),
            0,
            1,
            math.e - 1,
            (math.expm1(2) / 2 - (math.e - 1) ** 2) ** 0.5,
        ),
    ],
)
def test_transform_of_one_bucket_is_accurate_for_high_curvature(f, low, high, mean, stddev, device):
    result = make_uniform(low, high, device).transform(f)
    assert abs(result.mean.item() - mean) < 1e-3 * stddev
    assert abs(result.affine(1 / stddev).stddev.item() - 1) < 1e-3
    assert result.logits.shape[-1] < 2000


def test_transform_quantiles_follow_steep_function():
    levels = torch.linspace(0.01, 0.99, 99, dtype=torch.float64)
    back = make_uniform(0, 100).transform(torch.exp).quantiles(levels).log() / 100
    assert (back - levels).abs().max() < 2e-3


def test_transform_by_linear_function_does_not_copy_logits():
    d = Bars(torch.randn(3, 50), torch.linspace(-3, 3, 51), tails=False)
    assert d.transform(lambda y: 3 * y + 1e6).logits is d.logits
    assert d.transform(torch.ones_like).cdf([[0.99], [1]]).tolist() == [[0] * 3, [1] * 3]


def test_transform_ignores_function_outside_support():
    logits = torch.tensor([[-math.inf, -math.inf, 0, -math.inf], [math.nan] * 4])
    d = Bars(logits, [-2, -1, 1, 4, 5])
    assert d.transform(torch.sqrt).mean[0].item() == pytest.approx(14 / 9, abs=2e-4)
    halves = Bars(torch.zeros(1), [[-1, 0], [0, 1]]).transform(torch.square)
    assert halves.mean.tolist() == pytest.approx([1 / 3, 1 / 3], abs=3e-4)
    counts = make_uniform(0.5, 3.5).round().transform(torch.log)
    assert counts.mean.item() == pytest.approx(math.log(6) / 3)


def test_transform_in_blocks_matches_single_rows(device):
    d = Bars(
        torch.randn(2, 150, 500, device=device), torch.linspace(0, 1, 501, device=device), False
    )
    d = d.affine(torch.linspace(-9, 9, 150, device=device))
    result = d.transform(torch.exp)
    assert result.batch_shape == (2, 150)
    for index in [(0, 0), (0, 140), (1, 75), (1, 149)]:
        torch.testing.assert_close(
            result.mean[index], d[index].transform(torch.exp).mean, rtol=4e-6, atol=0
        )


def test_transform_accepts_in_place_and_numpy_functions():
    d = make_uniform(0, 1)
    for f in (torch.Tensor.exp_, lambda y: np.exp(y.numpy())):
        assert d.transform(f).mean.item() == pytest.approx(d.transform(torch.exp).mean.item())
    assert d.borders.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (torch.square, "monotone"),
        (torch.abs, "monotone"),
        (lambda y: y + (8 * y).sin(), "monotone"),
        (torch.log, r"finite wherever there is mass, but f\(-1\) is nan"),
        (lambda y: (1e3 * y).exp(), r"f\(1\) is inf"),
        (lambda y: torch.where(y.abs() < 0.7, math.nan, y), "finite"),
        (torch.sum, "must be elementwise"),
    ],
)
def test_transform_rejects_invalid_functions(f, cause):
    with pytest.raises(ValueError, match=cause):
        make_uniform(-1, 1).transform(f)


def test_transform_rejects_tails_gradients_and_too_many_buckets():
    d = Bars(torch.zeros(3), [0, 1, 2, 3])
    with pytest.raises(ValueError, match=r"tail below.*truncate or clip"):
        d.transform(torch.exp)
    with pytest.raises(ValueError, match="tail above"):
        d.clip(low=0).transform(torch.exp)
    with pytest.raises(TypeError, match="function of tensors"):
        d.transform("exp")
    weight = torch.ones((), requires_grad=True)
    with pytest.raises(NotImplementedError, match="no gradient in the result of f"):
        make_uniform(0, 1).transform(lambda y: weight * y)
    with pytest.raises(ValueError, match="more than 1048576 buckets"):
        Bars(torch.zeros(2**20), torch.arange(2**20 + 1.0), False).transform(torch.sqrt)


def make_narrow_buckets(device):
    """Rows with point masses and a single heavy bucket each, so that no error averages out."""
    borders = torch.linspace(-1, 1, 41, dtype=torch.float64, device=device).repeat(40, 1)
    borders[::3, 5:8] = borders[::3, 5, None]
    logits = 60 * torch.eye(40, dtype=torch.float64, device=device)
    return Bars(logits, borders * torch.linspace(0.1, 0.9, 40, device=device)[:, None], False)


@pytest.mark.parametrize(
    ("f", "numpy_f", "max_buckets"),
    [
        (torch.exp, np.exp, 8 * 40),
        (lambda y: (-y).exp(), lambda y: np.exp(-y), 8 * 40),
        (
            lambda y: y + 0.03 * (y - 0.2).relu(),
            lambda y: y + 0.03 * np.maximum(y - 0.2, 0),
            8 * 40,
        ),
        (lambda y: y + (y - 0.2).relu(), lambda y: y + np.maximum(y - 0.2, 0), 1000),
    ],
    ids=["rising", "falling", "slight kink", "kink"],
)
def test_transform_is_accurate_for_low_curvature(f, numpy_f, max_buckets, device):
    d = make_narrow_buckets(device)
    result = d.transform(f)
    assert 40 < result.logits.shape[-1] <= max_buckets
    assert (result.borders.diff() >= 0).all()
    assert (result.entropy() == -math.inf).tolist() == [row % 3 == 0 for row in range(40)]
    for row, exact in enumerate(get_exact_rows(d)):
        mean, stddev = exact.mean_and_stddev_after(numpy_f)
        assert abs(result[row].mean.item() - mean) <= 1e-3 * stddev + 1e-14


def test_even_split_creates_no_point_mass_from_narrow_bucket():
    borders = torch.tensor([[0, 0.05], [1, math.nextafter(1, 2)]], dtype=torch.float64)
    result = Bars(torch.zeros(2, 1), borders).transform(lambda y: y + y.clamp_max(0.5).square())
    assert result.entropy().isfinite().all()


def test_transform_allows_opposite_directions_per_row(device):
    d = Bars(torch.zeros(2, 100, device=device), torch.linspace(1, 2, 101, device=device), False)
    result = d.affine(torch.tensor([1, -1], device=device)).transform(torch.square)
    assert result.mean.tolist() == pytest.approx([7 / 3] * 2, abs=1e-4)
    assert result.median.tolist() == pytest.approx([2.25] * 2, abs=1e-6)
