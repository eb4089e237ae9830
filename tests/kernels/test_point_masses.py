"""Levels and points that meet a point mass only up to rounding."""

import math

import pytest
import torch
from scipy import stats

from bardist import Bars

DTYPE_PAIRS = pytest.mark.parametrize(
    ("logit_dtype", "border_dtype"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.float64),
    ],
    ids=["float32", "mixed", "float64"],
)


def make_counts(log_probs, logit_dtype, border_dtype, device):
    """Point masses on 1, 2, 3, ..., with empty buckets between them."""
    logits = torch.stack([log_probs, torch.full_like(log_probs, -math.inf)], -1).flatten(-2)
    borders = torch.arange(1, log_probs.shape[-1] + 1).repeat_interleave(2)
    return Bars(logits[..., :-1].to(device, logit_dtype), borders.to(device, border_dtype))


@DTYPE_PAIRS
@pytest.mark.parametrize("level_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("count", "row_count"), [(10, 1), (10, 70), (100, 3), (1000, 2)])
def test_level_at_a_cumulative_mass_gives_that_point_mass(
    logit_dtype, border_dtype, level_dtype, count, row_count, device
):
    log_probs = torch.full((row_count, count), math.log(0.1), dtype=torch.float64)
    d = make_counts(log_probs, logit_dtype, border_dtype, device)
    tenths = torch.arange(1, 10, dtype=torch.float64, device=device)
    levels, expected = (tenths / 10).to(level_dtype), (tenths * count / 10).expand(row_count, -1)
    assert d.quantiles(levels).double().equal(expected)
    assert d.isf(levels.flip(0)[:, None]).T.double().equal(expected)
    assert d.icdf(levels[7]).double().equal(expected[:, 7])
    assert d.interval(levels[7]).double().equal(expected[:, [0, 8]])
    low, high = d.interval(levels[7], shortest=True).unbind(-1)
    assert (high - low).eq(0.8 * count - 1).all()


@DTYPE_PAIRS
@pytest.mark.parametrize("count", [40, 400])
def test_quantiles_invert_the_cdf_of_counts(logit_dtype, border_dtype, count, device):
    points = torch.arange(1.0, count + 1, dtype=torch.float64)
    means = torch.linspace(0.05, 0.7, 20)[:, None] * count
    probs = torch.tensor(stats.poisson.pmf(points, means))
    d = make_counts(probs.log(), logit_dtype, border_dtype, device)
    points = points.to(device, border_dtype)[:, None].expand(-1, 20)
    is_resolved = d.probs[:, ::2].T > 2e-6  # a float32 cdf tells these from their neighbours
    assert is_resolved.sum() > 5 * count
    for invert, evaluate in [(d.icdf, d.cdf), (d.isf, d.sf)]:
        levels = evaluate(points)
        is_inner = is_resolved & (levels > 0) & (levels < 1)  # 0 and 1 give the domain's ends
        assert invert(levels)[is_inner].equal(points[is_inner])


@DTYPE_PAIRS
@pytest.mark.parametrize("level_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bucket_count", [12, 300])
def test_quantiles_do_not_cross_near_point_masses(
    logit_dtype, border_dtype, level_dtype, bucket_count, device
):
    widths = torch.rand(bucket_count).round()
    borders = torch.cat([torch.zeros(1), widths.cumsum(0)]).to(device, border_dtype)
    # Some buckets are lighter than the tolerance, and some are empty.
    logits = torch.tensor([0, 0, -13, -15, -17, -math.inf])[torch.randint(6, (4, bucket_count))]
    logits[:, 0] = 0
    d = Bars(logits.to(device, logit_dtype), borders, tails=False)
    steps = torch.arange(-8, 9, device=device) * 2.5e-7
    levels = (d.probs.double().cumsum(-1)[..., None] * (1 + steps)).flatten(1).clamp(0, 1)
    quantiles = d.icdf(levels.to(level_dtype).sort().values.T)
    assert (quantiles.diff(dim=0) >= 0).all()


def test_float64_level_resolves_point_masses_far_in_the_upper_tail(device):
    log_probs = torch.tensor([1, 1e-7, 1e-9, 1e-11], dtype=torch.float64).log()
    d = make_counts(log_probs, torch.float32, torch.float32, device)
    assert d.quantiles([1 - 2e-7, 1 - 1e-8, 1 - 1e-10, 1 - 1e-12]).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("has_per_row_borders", [False, True])
@pytest.mark.parametrize("inner_count", [3, 300])
@pytest.mark.parametrize(
    "method", [Bars.log_prob, Bars.cdf, Bars.log_sf, Bars.crps, Bars.expected_improvement]
)
def test_float32_point_lies_on_the_point_mass_that_rounds_to_it(
    method, inner_count, has_per_row_borders, dtype, device
):
    """0.7 rounds down and 1.1 up. The first also has a neighbour at its rounded value."""
    inner = torch.linspace(0.71, 1.09, inner_count, dtype=torch.float64).tolist()
    borders = [0, torch.tensor(0.7).item(), 0.7, 0.7, *inner, 1.1, 1.1]
    borders = torch.tensor(borders, dtype=torch.float64, device=device)
    logits = torch.randn(40, len(borders) - 1, dtype=dtype, device=device, requires_grad=True)
    d = Bars(logits, borders.repeat(40, 1) if has_per_row_borders else borders)
    exact = torch.tensor([0.7, 1.1], dtype=torch.float64, device=device)
    for points in (exact.repeat(20), exact[:, None]):
        actual, expected = method(d, points.float()), method(d, points)
        assert actual.equal(expected)
        assert torch.equal(*(torch.autograd.grad(x.sum(), logits)[0] for x in (actual, expected)))


def test_float32_point_lies_on_the_bound_that_rounds_to_it(device):
    borders = torch.tensor([0.7, 0.9, 1.1], dtype=torch.float64, device=device)
    d = Bars(torch.zeros(2, device=device), borders, tails=False)
    points = torch.tensor([0.7, 1.1], device=device)
    assert d.log_prob(points).tolist() == pytest.approx([math.log(2.5)] * 2)
    assert d.cdf(points).tolist() == [0, 1]
    outside = points.nextafter(torch.tensor([0.0, 2.0], device=device))
    assert d.log_prob(outside).isneginf().all()


@DTYPE_PAIRS
@pytest.mark.parametrize("bucket_count", [7, 255, 2000])
def test_moments_of_a_slice_equal_those_of_the_batch(
    logit_dtype, border_dtype, bucket_count, device
):
    borders = torch.rand(5, bucket_count + 1, dtype=torch.float64).cumsum(-1) - 3
    logits = torch.randn(5, bucket_count, dtype=logit_dtype, device=device)
    d = Bars(logits, borders.to(device, border_dtype))
    for name in ("mean", "variance", "stddev"):
        rows = [getattr(d[i : i + 1], name) for i in range(5)]
        assert torch.cat(rows).equal(getattr(d, name))
