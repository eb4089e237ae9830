"""A float32 point lies on a float64 point mass or bound that rounds to it."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import biject_to, transform_to

from bardist import Bars
from bardist._core.quantities import widen_points
from bardist._core.rows import get_rows
from samples import make_random_bars

# float32 rounds 1.1 and 2.7 up, and 0.7 and 2.3 down.
BOUNDS = [(1.1, 2.7), (0.7, 2.3)]


def make_clipped(low, high, row_count, per_row, device):
    """The masses 0.3 on `low`, 0.5 between the bounds and 0.2 on `high`."""
    logits = torch.tensor([0.3, 0.5, 0.2], device=device).log().expand(row_count, 3)
    borders = np.array([low, low, high, high])
    return Bars(logits, np.tile(borders, (row_count, 1)) if per_row else borders)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("bounds", BOUNDS)
def test_float32_outcomes_lie_on_point_masses(bounds, per_row, device):
    d = make_clipped(*bounds, 3000, per_row, device)
    y = d.sample().float()
    assert stats.kstest(d.pit(y).cpu(), "uniform").pvalue > 0.01
    assert d.support.check(y).all()
    assert d.region(1).contains(y).all()
    assert d.region(0.5).contains(y).double().mean().item() == pytest.approx(0.5, abs=0.03)
    low, high = np.float32(bounds)
    assert d.log_prob_between(low, high).exp()[0].item() == pytest.approx(0.7)
    assert d.log_prob_between(-math.inf, low).exp()[0].item() == pytest.approx(0.3)


@pytest.mark.parametrize("bounds", BOUNDS)
def test_float64_points_and_float32_neighbours_miss_point_masses(bounds, device):
    d = make_clipped(*bounds, 1, False, device)
    rounded = torch.tensor(bounds, device=device)
    neighbours = rounded.nextafter(torch.tensor([0.0, 9], device=device))
    assert not d.support.check(neighbours).any()
    assert not d.region(0.5).contains(rounded.double()).any()
    assert d.pit(neighbours).tolist() == [0, 1]


@pytest.mark.parametrize(
    "convert", [np.ma.array, pd.Series, lambda y: pd.DataFrame({"y": y}, dtype="Float32")]
)
def test_containers_keep_points_in_float32(convert):
    region = make_clipped(1.1, 2.7, 2, False, "cpu").region(0.5)
    assert region.contains(convert(np.float32([1.1, 2.7]))).all()


def test_pit_of_float32_points_is_the_cdf_away_from_point_masses(device):
    d = make_random_bars((40,), 9, torch.float64, device).affine(1, 1e6 + np.arange(40) / 7)
    y = d.sample().float()
    torch.testing.assert_close(d.pit(y), d.cdf(y.double()), rtol=0, atol=1e-9)


def test_widen_points_rounds_ties_to_even():
    odd, even = 2.0**24 + 2, 2.0**24 + 4
    rows = get_rows(Bars([0.0, 0, 0], [0, odd + 1, odd + 1, 1e9]))
    points = torch.tensor([odd, even, math.inf, -math.inf, 0])
    for result in widen_points(rows, points):
        assert result.tolist() == [odd, odd + 1, math.inf, -math.inf, 0]


@pytest.mark.parametrize("registry", [biject_to, transform_to], ids=["biject_to", "transform_to"])
def test_support_has_registered_transforms(registry):
    for d in (Bars([0.0, 0], [1, 2, 3], False), Bars([0.0, 0], [1, 2, 3], (False, True))):
        assert d.support.check(registry(d.support)(torch.randn(9, dtype=torch.float64))).all()
