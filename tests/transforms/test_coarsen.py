import math

import numpy as np
import pytest
import torch
from exact_distribution import ExactDistribution
from forecasts import BOTH_LAYOUTS, get_exact_rows, make_edge_case_bars

from bardist import Bars


def make_noisy_normal(device, rows=3):
    borders = torch.linspace(-8, 8, 2001, dtype=torch.float64, device=device)
    centres = (borders[1:] + borders[:-1]) / 2
    return Bars(-centres.square() / 2 + torch.rand(rows, 2000, device=device), borders)


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_coarsen_preserves_cdf_and_point_masses(layout, device):
    for seed in range(40):
        d, buckets = make_edge_case_bars(seed, layout, device), [1, 2, 5, 12][seed % 4]
        result = d.coarsen(buckets)
        for row, exact in enumerate(get_exact_rows(d)):
            actual, borders = ExactDistribution.from_bars(result[row]), result[row].borders.tolist()
            assert actual.point_masses() == pytest.approx(exact.point_masses(), rel=1e-11, abs=0)
            # A tail's outer border is its median, so the cdf is kept there too.
            np.testing.assert_allclose(actual.cdf(borders), exact.cdf(borders), atol=1e-11)
            continuous_mass = 1 - sum(exact.point_masses().values())
            max_mass = max((w for w, part in actual.parts if part.low < part.high), default=0)
            assert max_mass <= continuous_mass / buckets + 1e-11
            for end, pick in (("low", min), ("high", max)):
                ends = [
                    pick(getattr(part, end) for _, part in each.parts) for each in (actual, exact)
                ]
                assert ends[0] == ends[1]


def test_coarsen_gives_buckets_of_equal_mass(device):
    result = make_noisy_normal(device).coarsen(50)
    torch.testing.assert_close(result.probs, torch.full_like(result.probs, 0.02))
    assert result.probs.shape == (3, 50) and result.tails is True
    flat = Bars(torch.zeros(100, device=device), torch.arange(101.0, device=device), tails=False)
    assert flat.coarsen(4).borders.tolist() == pytest.approx([0, 25, 50, 75, 100])


def test_coarsen_row_is_independent_of_nan_and_bounded_rows(device):
    d = make_noisy_normal(device)
    expected = d.coarsen(20)[0]
    for column, logit in ((900, math.nan), (0, -math.inf)):
        logits = d.logits.clone()
        logits[1, column] = logit
        actual = Bars(logits, d.borders).coarsen(20)
        assert actual.mean[1].isnan() == math.isnan(logit)
        torch.testing.assert_close(
            actual[0].cdf(d.borders), expected.cdf(d.borders), rtol=0, atol=4e-6
        )


@pytest.mark.parametrize("bound", [None, 3, 8, 1e3])
@pytest.mark.parametrize("operation", ["clip", "truncate"])
def test_coarsen_splits_outer_buckets_near_distant_bound(bound, operation, device):
    d = make_noisy_normal(device)
    d = d if bound is None else getattr(d, operation)(-1, bound)
    result = d.coarsen(50)
    assert ((result.mean - d.mean).abs() < 0.01 * d.stddev).all()
    assert ((result.stddev / d.stddev - 1).abs() < 0.02).all()
    assert result.logits.shape[-1] <= 62


def test_coarsen_preserves_shape_of_rare_claims(device):
    d = make_noisy_normal(device).clip(low=2.5)
    result = d.coarsen(20)
    torch.testing.assert_close(result.cdf(2.5), d.cdf(2.5))
    torch.testing.assert_close(result.isf(1e-3), d.isf(1e-3), rtol=0.01, atol=0)


def test_coarsen_rejects_gradient():
    d = Bars(torch.zeros(4, requires_grad=True), torch.arange(5.0))
    with pytest.raises(NotImplementedError, match="borders from the logits"):
        d.coarsen(2)
    with torch.no_grad():
        assert d.coarsen(2).median.item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("buckets", "error"),
    [(0, ValueError), (2**21, ValueError), (2.5, TypeError), (math.inf, TypeError)],
)
def test_coarsen_rejects_invalid_bucket_count(buckets, error):
    with pytest.raises(error, match="buckets must be"):
        Bars(torch.zeros(1), [0, 1]).coarsen(buckets)
