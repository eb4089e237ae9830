"""`Bars.region`, and the score that is its inverse."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import sorted_region
import torch

from bardist import Bars
from bardist._core.quantities import evaluate
from bardist._core.rows import get_rows
from samples import assert_same, make_edge_case_row, make_random_bars

COVERAGES = [1e-4, 0.037, 0.413, 0.789, 0.9871, 1 - 1e-5]
INF = math.inf


def make_histogram(masses, borders, tails=False, dtype=torch.float64, device="cpu"):
    return Bars(torch.tensor(masses, dtype=dtype, device=device).log(), borders, tails=tails)


def compute_score(d, y):
    return evaluate(get_rows(d), "region_score", y)


def get_pieces(intervals):
    intervals = intervals.cpu().numpy()
    return intervals[~np.isnan(intervals[:, 0])]


def assert_matches_reference(d, logits, borders, tails):
    region = d.region(COVERAGES)
    reference = sorted_region.ReferenceRow(logits, borders, tails)
    error = 1e-10 if d.logits.dtype is torch.float64 else 2e-5
    for coverage, size, intervals in zip(COVERAGES, region.size, region.intervals, strict=True):
        expected = reference.find_region(coverage)
        # The rounding error of the mass moves an end in inverse proportion to the density there.
        perturbed = [
            reference.find_region(coverage + step * error * min(coverage, 1 - coverage))
            for step in (-1, 1)
        ]
        rounding = len(expected) * np.spacing(np.abs(expected).max())
        tolerance = np.diff(perturbed[1]).sum() - np.diff(perturbed[0]).sum() + rounding
        np.testing.assert_allclose(get_pieces(intervals), expected, rtol=0, atol=tolerance)
        assert size.item() == pytest.approx(np.diff(expected).sum(), rel=1e-12, abs=tolerance)


# The last three seeds leave a small remainder of a high-probability bucket outside.
@pytest.mark.parametrize("seed", [*range(60), 122, 152, 265])
def test_region_matches_reference_on_edge_case_rows(seed, dtype, device):
    borders, logits, has_tails = make_edge_case_row(seed)
    tails = (has_tails, has_tails != (seed % 5 == 0))
    d = Bars(torch.tensor(logits, dtype=dtype, device=device), borders, tails=tails)
    assert_matches_reference(d, logits, borders, tails)


@pytest.mark.parametrize("seed", range(20))
def test_region_matches_reference_with_tied_densities(seed, dtype, device):
    rng = np.random.default_rng(seed)
    buckets = rng.choice([6, 40, 200])
    borders = np.r_[0.0, (rng.random(buckets) > seed % 3 / 5).cumsum()]
    logits = rng.choice([-INF, 0.0, 1.0, 2.5], buckets)
    logits[0] = 1
    d = Bars(torch.tensor(logits, dtype=dtype, device=device), borders, tails=seed % 2 == 0)
    assert_matches_reference(d, logits, borders, (d.tails, d.tails))


def test_region_applies_temperature_and_log_weights(device):
    borders = np.sinh(np.linspace(-3, 3, 5001))
    logits, log_weights = np.random.default_rng(0).normal(size=(2, 5000))
    d = Bars(torch.tensor(logits, device=device), borders, True, 0.5, log_weights)
    assert d.region(0.789).intervals.shape[0] > 200
    assert_matches_reference(d, 2 * logits + log_weights, borders, (True, True))


@pytest.mark.parametrize(
    ("masses", "borders", "coverage", "expected"),
    [
        ([1], [2, 6], 0.25, [[2, 3]]),
        ([1, 1, 1, 1], [0, 1, 2, 3, 4], 0.625, [[0, 2.5]]),
        ([0.2, 0.5, 0.3], [0, 1, 2, 3], 0.9, [[0.5, 3]]),
        ([0.4, 0.2, 0.4], [0, 1, 2, 3], 0.9, [[0, 1.5], [2, 3]]),
        ([0.4, 0.2, 0.4], [0, 1, 2, 3], 0.4, [[0, 1]]),
        # Rounding neither adds part of the next bucket nor leaves a gap in the last.
        ([0.5, 0, 0.3, 0, 0.2], [0, 1, 2, 3, 4, 5], 0.8, [[0, 1], [2, 3]]),
        ([0.35, 0.25, 0.3, 0.1], [0, 1, 2, 3, 4], 0.9, [[0, 3]]),
        ([0.5, 0, 0.5], [0, 1, 2, 3], 1, [[0, 1], [2, 3]]),
        ([0.5, 0, 0.5], [0, 1, 1, 2], 1, [[0, 2]]),
        ([0.74, 0.26], [0, 0, 1], 0.5, [[0, 0]]),
        ([0.74, 0.26], [0, 0, 1], 0.87, [[0, 0.5]]),
        ([0.9, 0.1], [0, 9, 9], 0.3, [[7, 9]]),
        ([0.1, 0.8, 0.1], [0, 1, 2, 2], 0.5, [[1.5, 2]]),
        # Point masses at one position count together.
        ([0.4, 0, 0.3, 0.3], [0, 0, 1, 1, 1], 0.5, [[1, 1]]),
        ([0.5, 0, 0.2, 0, 0.3], [0, 0, 1, 1, 2, 2], 0.8, [[0, 0], [2, 2]]),
        ([1, 1], [0, 1, 2], 0, []),
    ],
)
def test_region_matches_known_pieces(masses, borders, coverage, expected, dtype, device):
    region = make_histogram(masses, borders, dtype=dtype, device=device).region(coverage)
    expected = np.reshape(expected, (-1, 2))
    np.testing.assert_allclose(region.intervals.cpu(), expected, atol=4e-6)
    assert region.size.item() == pytest.approx(np.diff(expected).sum(), abs=4e-6)


def test_region_of_two_tails_is_the_normal_interval(dtype, device):
    d = make_histogram([1, 1], [-0.6744897501960817, 0, 0.6744897501960817], True, dtype, device)
    np.testing.assert_allclose(d.region(0.95).intervals.cpu(), [[-1.959964, 1.959964]], rtol=1e-6)
    np.testing.assert_allclose(
        d.region(1 - 2**-50).intervals.cpu(), [[-8.041400, 8.041400]], rtol=1e-6
    )
    assert d.region(1).intervals.tolist() == [[-INF, INF]]
    assert compute_score(d, 30.0).item() == pytest.approx(
        math.erfc(30 / math.sqrt(2)), rel=1e-9, abs=0
    )


def test_region_of_unimodal_quantiles_has_one_piece(dtype, device):
    values = torch.randn(200, 1, dtype=dtype) + torch.tensor([-1.3, -0.5, 0, 0.6, 1.5], dtype=dtype)
    d = Bars.from_quantiles([0.1, 0.3, 0.5, 0.7, 0.9], values.to(device))
    for coverage in (0.5, 0.7, 0.9):
        assert d.region(coverage).intervals.shape == (200, 1, 2)


@pytest.mark.parametrize("seed", range(30))
def test_region_score_is_the_inverse_of_region(seed, dtype, device):
    borders, logits, tails = make_edge_case_row(seed)
    d = Bars(torch.tensor(logits, dtype=dtype, device=device), borders, tails=tails)
    y = torch.cat([d.sample((20,)), d.borders[:: len(logits) // 10 + 1]])
    outside = compute_score(d, y)
    y, outside = y[outside > 1e-6], outside[outside > 1e-6]
    assert d.region(1 - outside * (1 - 1e-5)).contains(y).all()
    # A step of the mass may be too small to move an end, so look at the neighbouring floats too.
    smaller = d.region((1 - outside * (1 + 1e-3)).clamp(min=0))
    ends = smaller.intervals.flatten(-2)
    is_an_end = (ends == y[:, None]).any(-1) & ~torch.isin(y, d.borders)
    assert not (smaller.contains(y) & ~is_an_end).any()


def test_region_score_is_zero_without_mass(device):
    d = make_histogram([0.5, 0, 0.5], [0, 1, 2, 3], device=device)
    actual = compute_score(d, [-INF, -1, 0, 1, 1.5, 2, 2.5, 3, 4, INF, math.nan]).cpu()
    np.testing.assert_allclose(actual, [0, 0, 1, 0.5, 0, 0.5, 0.25, 0, 0, 0, math.nan], atol=1e-15)


def test_regions_are_nested_and_hold_their_mass(dtype, device):
    d = make_random_bars((6,), 300, dtype, device)
    d = Bars(d.logits, d.borders.double())
    coverage = torch.linspace(0.01, 0.99, 50, dtype=torch.float64, device=device)[:, None]
    region = d.region(coverage)
    low, high = region.intervals.movedim(-2, 0).unbind(-1)
    mass = (d.cdf(high) - d.cdf(low)).nansum(0)
    torch.testing.assert_close(mass, coverage.expand(50, 6), atol=5e-6, rtol=0)
    inside = region.contains(d.sample((500, 1)))
    assert (inside[:, 1:] >= inside[:, :-1]).all()
    assert (region.contains(low) == ~low.isnan()).all()
    assert (region.contains(high) == ~high.isnan()).all()


@pytest.mark.parametrize("buckets", [7, 700])
@pytest.mark.parametrize("per_row", [False, True])
def test_region_does_not_depend_on_other_rows(buckets, per_row, dtype, device):
    logits = 2 * torch.randn(40, buckets, dtype=dtype, device=device)
    widths = torch.rand(40, buckets + 1, dtype=dtype, device=device)
    borders = widths.masked_fill(widths < 0.2, 0).cumsum(-1)
    logits[3, 2], logits[5, 0], logits[8] = math.nan, INF, -INF
    coverage = torch.rand(40, device=device)
    coverage[10], coverage[11], coverage[12] = math.nan, -0.1, 1.1
    d = Bars(logits, borders if per_row else borders[0])
    region, y = d.region(coverage), torch.rand(40, device=device) * buckets / 2
    invalid_rows = [3, 5, 8, 10, 11, 12]
    assert region.size.isnan().nonzero().flatten().tolist() == invalid_rows
    assert region.intervals[invalid_rows].isnan().all()
    assert not region.contains(y)[invalid_rows].any()
    scores = compute_score(d, y)
    for row in range(40):
        single = Bars(logits[row], borders[row if per_row else 0])
        assert_same(single.region(coverage[row]).size, region.size[row])
        assert_same(compute_score(single, y[row]), scores[row])
        np.testing.assert_array_equal(
            single.region(coverage[row]).intervals.cpu(), get_pieces(region.intervals[row])
        )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_region_accepts_strided_half_precision_logits(half, device):
    d = make_random_bars((5,), 90, device=device)
    logits = d.logits.to(half).T.contiguous().T
    assert_same(
        Bars(logits, d.borders).region(0.8).intervals,
        Bars(logits.float().contiguous(), d.borders).region(0.8).intervals,
    )


def test_region_grows_capacity_for_a_row_outside_the_sample(device):
    logits = -torch.linspace(-3, 3, 4000, device=device).square().repeat(40, 1)
    logits[7, ::2] = -INF
    d = Bars(logits, torch.arange(4001.0, device=device))
    assert d[7].region(0.9).intervals.shape[0] > 700
    assert_same(d.region(0.9).intervals[7], d[7].region(0.9).intervals)


def test_region_broadcasts_coverages_and_points(device):
    d = make_random_bars((2, 3), 20, device=device)
    region = d.region(0.8)
    assert region.size.shape == (2, 3)
    assert not region.intervals[..., -1, :].isnan().all()
    assert region.contains(d.mode).all()
    assert region.contains(np.zeros((4, 1, 1))).shape == (4, 2, 3)
    assert_same(region.contains(pd.Series([0, 1, 2])), region.contains([0.0, 1.0, 2.0]))
    assert not region.contains(math.nan).any()
    assert_same(d.region([[[0.5]], [[0.8]]]).size[1], region.size)
    assert_same(d[:1].region([[0.5], [0.8]]).size[1], region.size[0])
    assert d[:0].region(0.8).intervals.shape == (0, 3, 0, 2)
    assert d.region(np.zeros((0, 1, 1))).size.shape == (0, 2, 3)
    assert not d.region(0).contains(d.mode).any()
    assert_same(pickle.loads(pickle.dumps(region)).intervals, region.intervals)
    with pytest.raises(ValueError, match="dimension of their own"):
        d.region([0.5, 0.8])


def test_region_rejects_gradients():
    d = make_random_bars((2,), 20)
    with pytest.raises(NotImplementedError, match="region has no gradient"):
        d.region(torch.tensor(0.8, requires_grad=True)).size.sum().backward()
    d.logits.requires_grad_()
    assert d.region(0.8).contains(d.mode).all()
    with pytest.raises(NotImplementedError, match="region has no gradient"):
        d.region(0.8).intervals.nansum().backward()


def compute_size_and_contains(logits, borders):
    region = Bars(logits, borders).region(0.8)
    return region.size, region.contains(0.3)


def test_region_supports_vmap(device):
    d = make_random_bars((3, 4), 900, device=device)
    mapped = torch.vmap(compute_size_and_contains, (0, None))(d.logits, d.borders)
    assert_same(mapped, compute_size_and_contains(d.logits, d.borders))


def test_region_supports_compile(device):
    d = make_random_bars((4,), 30, device=device)
    compiled = torch.compile(
        compute_size_and_contains, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_same(compiled(d.logits, d.borders), compute_size_and_contains(d.logits, d.borders))
