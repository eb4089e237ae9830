import math

import numpy as np
import pytest
import torch
from forecasts import BOTH_LAYOUTS, ROWS, assert_matches_exact, get_exact_rows, make_edge_case_bars

from bardist import Bars, independent_sum
from bardist._core.rows import get_rows
from bardist._transforms.affine import affine


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_affine_matches_exact_distribution(layout, device):
    for seed in range(40):
        d, rng = make_edge_case_bars(seed, layout, device), np.random.default_rng(seed + 100)
        scales = rng.choice([-300, -0.7, 0, 0.01, 1, 2.5], ROWS)
        shifts = rng.normal(size=ROWS) * np.maximum(np.abs(scales), 0.01)
        per_row, with_numbers = d.affine(scales, shifts), d.affine(scales[0], shifts[0])
        assert with_numbers.borders.ndim == d.borders.ndim
        exact_rows = get_exact_rows(d)
        assert_matches_exact(with_numbers[0], exact_rows[0].affine(scales[0], shifts[0]), 1e-12)
        for row, exact in enumerate(exact_rows):
            assert_matches_exact(per_row[row], exact.affine(scales[row], shifts[row]), 1e-12)


def test_affine_mirrors_one_sided_tail_per_row():
    d = Bars(torch.zeros(3, 2), [0, 1, 2], tails=(False, True))
    ends = d.affine([1, -1, 0], 5).quantiles([0, 1])
    assert ends.tolist() == [[5, math.inf], [-math.inf, 5], [5, 5]]
    assert d.affine(-1).tails == (True, False)


def test_affine_with_nonnegative_scales_does_not_copy_logits():
    d = Bars(torch.randn(3, 5), torch.arange(6.0))
    assert d.affine([1, 0, 3], [0, -1, 2]).logits is d.logits


def test_affine_arguments_broadcast_the_batch():
    d = Bars(torch.zeros(3, 1), [0, 1])
    assert d.affine([[1], [-2]], [0, 1, 2]).mean.tolist() == [[0.5, 1.5, 2.5], [-1, 0, 1]]
    assert d[0].affine(1, [0, 1]).mean.tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("scale", "shift", "cause"),
    [
        (math.nan, 0, "must be finite"),
        ([1, 2, math.inf], 0, "must be finite.*index 2"),
        (1, [0, math.nan, 0], "must be finite"),
        (1e308, 0, "beyond the range"),
        ([1, 1e308, 1], 0, "beyond the range"),
        ([1, 2], 0, r"scale of shape \(2,\) does not broadcast against the batch shape \(3,\)"),
        (1, np.ones((3, 1)), "shift is a column"),
    ],
)
def test_affine_rejects_invalid_arguments(scale, shift, cause):
    with pytest.raises(ValueError, match=cause):
        Bars(torch.zeros(3, 2), [0, 1, 2]).affine(scale, shift)


def test_affine_raises_on_overflow_of_float32_borders():
    d = Bars(torch.zeros(1), torch.tensor([-3.4e38, 3.4e38]))
    assert d.affine(-9e259).borders.diff().isfinite().all()
    with pytest.raises(ValueError, match="beyond the range"):
        d.affine(1e270)


def test_affine_does_not_modify_input_borders(device, dtype):
    borders = torch.arange(4, dtype=dtype, device=device)
    moved = Bars(torch.zeros(3, device=device), borders).affine(2, 1)
    assert moved.borders.tolist() == [1, 3, 5, 7]
    assert borders.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["affine", "clip", "truncate"])
def test_argument_with_one_value_keeps_its_dimensions(name):
    d, value = Bars(torch.zeros(2), [0, 1, 2]), torch.tensor([0.5])
    result = getattr(d, name)(value)
    assert result.batch_shape == (1,) and result.borders.ndim == 1
    assert result.mean.item() == getattr(d, name)(0.5).mean.item()
    assert getattr(d.expand([3]), name)(value[None]).batch_shape == (1, 3)
    assert getattr(d.expand([1]), name)(value[None]).batch_shape == (1, 1)


def test_portfolio_of_one_can_be_summed():
    policies = Bars(torch.zeros(1), [0, 1]).affine(torch.tensor([1000.0]))
    assert independent_sum(policies).mean.item() == pytest.approx(500)


def test_affine_divides_without_rounding_the_reciprocal(device):
    rows = get_rows(Bars(torch.zeros(2, 1, device=device), [3, 3]))
    assert affine(rows, 10, divide=True).borders.tolist() == [0.3, 0.3]
    assert affine(rows, [10, -10], divide=True).borders.tolist() == [[0.3, 0.3], [-0.3, -0.3]]
    for divisor in (0, [1, 0]):
        with pytest.raises(ValueError, match="must not be zero"):
            affine(rows, divisor, divide=True)
