"""`independent_sum` against known distributions, characteristic functions and convolution."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import signal, special, stats

from bardist import Bars, cat, independent_sum
from bardist._aggregation import continuous
from peak_memory import measure_peak_increase, needs_linux
from samples import make_edge_case_row

LEVELS = np.r_[0.001, 0.002, 0.005, np.linspace(0.0103, 0.9903, 197), 0.995, 0.998, 0.999]
UNIT = math.sqrt(2) * special.erfinv(0.5)  # the median of a standard half-normal


def make_bars(probs, borders, tails=False, device="cpu", dtype=torch.float32):
    logits = torch.tensor(np.asarray(probs, float)).log()
    return Bars(logits.to(device, dtype), np.asarray(borders, float), tails)


def compute_bucket_masses(distribution, borders):
    return np.maximum(np.diff(distribution.cdf(borders)), 0)


def make_counts(probs, positions, **options):
    """Point masses, with empty buckets between them."""
    padded = np.stack([probs, np.zeros_like(probs)], -1).reshape(*np.shape(probs)[:-1], -1)
    return make_bars(padded[..., :-1], np.repeat(positions, 2, -1), **options)


def make_claims(probabilities, severity, borders, **options):
    probabilities = np.asarray(probabilities)[:, None]
    probs = np.c_[1 - probabilities, probabilities * severity / severity.sum(-1, keepdims=True)]
    return make_bars(probs, np.r_[0, borders], **options)


def assert_close(total, mean, stddev, quantiles):
    assert abs(total.mean.item() - mean) < 1e-3 * stddev
    assert abs(total.stddev.item() - stddev) < 1e-3 * stddev
    assert np.abs(total.quantiles(LEVELS).cpu().numpy() - quantiles).max() < 2e-3 * stddev


def assert_follows(total, distribution):
    assert_close(total, distribution.mean(), distribution.std(), distribution.ppf(LEVELS))


def get_parameters(d):
    """Each row's probabilities and borders, and the scales of its two tails."""
    probs = special.softmax(d.logits.detach().cpu().double().numpy(), -1)
    borders = np.broadcast_to(d.borders.cpu().double().numpy(), (len(probs), probs.shape[1] + 1))
    has_tails = np.array(d.tails) & (probs.shape[1] > 1)
    return probs, borders, np.diff(borders)[:, [0, -1]] / UNIT * has_tails


def compute_moments(d):
    probs, borders, scales = get_parameters(d)
    means, variances = (borders[:, 1:] + borders[:, :-1]) / 2, np.diff(borders) ** 2 / 12
    for k, inner, sign in ((0, 1, -1), (-1, -2, 1)):
        if scales[:, k].any():
            means[:, k] = borders[:, inner] + sign * scales[:, k] * math.sqrt(2 / math.pi)
            variances[:, k] = scales[:, k] ** 2 * (1 - 2 / math.pi)
    mean = (probs * means).sum(-1, keepdims=True)
    return mean.sum(), math.sqrt((probs * (variances + (means - mean) ** 2)).sum())


def assert_matches_characteristic_function(total, d, copies=1, radius=40, terms=400):
    """For a smooth total, by Gil-Pelaez's formula and the midpoint rule."""
    probs, borders, scales = get_parameters(d)
    mean, stddev = compute_moments(d) * np.array([copies, math.sqrt(copies)])
    t = (np.arange(terms) + 0.5) * math.pi / (radius * stddev)
    product = np.exp(-1j * t * mean)
    for p, b, (lower, upper) in zip(probs, borders, scales, strict=True):
        each = np.exp(0.5j * np.outer(b[1:] + b[:-1], t))
        each *= np.sinc(np.outer(np.diff(b), t) / math.tau)
        if d.tails:
            each[0] = np.exp(1j * t * b[1]) * special.wofz(-t * lower / math.sqrt(2))
            each[-1] = np.exp(1j * t * b[-2]) * special.wofz(t * upper / math.sqrt(2))
        product *= (p @ each) ** copies
    assert np.abs(product[-terms // 10 :]).max() < 1e-6
    x = np.linspace(-6, 12, 4000) * stddev
    cdf = 0.5 - (np.exp(-1j * np.outer(x, t)) * product).imag @ (t[0] * 2 / t) / math.pi
    assert_close(total, mean, stddev, mean + np.interp(LEVELS, np.maximum.accumulate(cdf), x))


def assert_matches_convolution(total, d):
    """For a few rows, each rounded to so fine a grid that the sum moves by under 1e-4 stddev."""
    probs, borders, scales = get_parameters(d)
    mean, stddev = compute_moments(d)
    step = 2e-4 * stddev / len(probs)
    masses, start = np.ones(1), 0.0
    for p, b, (lower, upper) in zip(probs, borders, scales, strict=True):
        # Beyond 60 standard deviations, only the side matters for these levels.
        centre = np.interp(0.5, np.r_[0, p.cumsum()], b)
        low = max(b[0] - 6 * lower, centre - 60 * stddev)
        high = min(b[-1] + 6 * upper, centre + 60 * stddev)
        edges = low + step * (np.arange(math.ceil((high - low) / step) + 1) + 0.5)
        cdf = np.interp(edges, b, np.r_[0, p.cumsum()])
        if lower:
            cdf[edges < b[1]] = p[0] * stats.halfnorm.sf(b[1] - edges[edges < b[1]], scale=lower)
        if upper:
            beyond = edges > b[-2]
            cdf[beyond] = 1 - p[-1] * stats.halfnorm.sf(edges[beyond] - b[-2], scale=upper)
        masses, start = signal.fftconvolve(masses, np.diff(cdf, prepend=0, append=1)), start + low
    assert_close(total, mean, stddev, start + step * np.searchsorted(masses.cumsum(), LEVELS))


def make_skewed(rows, device="cpu", buckets=300):
    rng = np.random.default_rng(rows)
    borders = np.sinh(np.linspace(-3, 5, buckets + 1))
    distribution = stats.lognorm(rng.uniform(0.3, 0.9, (rows, 1)), loc=rng.normal(size=(rows, 1)))
    probs = (
        compute_bucket_masses(distribution, borders) * rng.lognormal(0, 0.3, (rows, buckets)) + 1e-9
    )
    return make_bars(probs, borders, tails=True, device=device)


@pytest.mark.parametrize("rows", [1, 2, 3, 12, 60])
def test_sum_of_uniforms_is_irwin_hall(rows, device, dtype):
    total = independent_sum(make_bars(np.ones((rows, 1)), [0, 1], device=device, dtype=dtype))
    assert (total.batch_shape, total.logits.dtype, total.logits.device) == ((), dtype, device)
    distribution, x = stats.irwinhall(rows), np.linspace(0, rows, 2001)
    assert_close(
        total, distribution.mean(), distribution.std(), np.interp(LEVELS, distribution.cdf(x), x)
    )
    assert 0 <= total.icdf(0) < total.icdf(1) <= rows


@pytest.mark.parametrize("rows", [2, 30, 100_000])
def test_sum_of_normals_is_normal(rows, device):
    row = make_bars([0.5, 0.5], 1.7e9 + np.array([-0.5, 0, 0.5]), tails=True, device=device)
    distribution = stats.norm(1.7e9 * rows, 0.5 / UNIT * math.sqrt(rows))
    assert_follows(independent_sum(row.expand((rows,))), distribution)


@pytest.mark.parametrize("rows", [2, 7, 3000])
def test_sum_of_exponentials_is_gamma(rows, device):
    borders = np.linspace(0, 5, 3001) ** 2
    row = make_bars(compute_bucket_masses(stats.expon, borders), borders, device=device)
    assert_follows(independent_sum(row.expand((rows,))), stats.gamma(rows))


@pytest.mark.parametrize(("rows", "copies"), [(10, 1), (50, 60), (20, 1500)])
def test_sum_of_skewed_rows_matches_characteristic_function(rows, copies, device):
    d = make_skewed(rows, device, buckets=100)
    total = independent_sum(d[np.tile(np.arange(rows), copies)])
    assert_matches_characteristic_function(total, d, copies)


@pytest.mark.parametrize("sign", [1, -1])
def test_sum_of_rows_with_very_different_scales_is_accurate(sign, device):
    d = make_skewed(120, device, buckets=100)
    exposures = torch.logspace(-3, 3, 120, dtype=torch.float64, device=device)[:, None]
    d = Bars(d.logits, d.borders * exposures).affine(sign)
    assert_matches_convolution(independent_sum(d[::30]), d[::30])
    assert_matches_characteristic_function(independent_sum(d), d, radius=60, terms=900)


@pytest.mark.parametrize("seed", range(24))
def test_sum_of_edge_case_rows_matches_convolution(seed, device):
    borders, logits, tails = make_edge_case_row(seed)
    rng = np.random.default_rng(seed)
    rows = 2 + seed % 2
    shuffled = np.stack([rng.permutation(logits) for _ in range(rows)])
    scales = rng.choice([1, 0.73, 0.01], (rows, 1)) if seed % 3 == 0 else 1
    d = Bars(torch.tensor(shuffled, dtype=torch.float32, device=device), borders * scales, tails)
    if compute_moments(d)[1] == 0:
        assert independent_sum(d).interval(1).tolist() == pytest.approx([compute_moments(d)[0]] * 2)
    else:
        assert_matches_convolution(independent_sum(d), d)


@pytest.mark.parametrize("rows", [2, 500, 30_000])
def test_sum_of_counts_stays_on_integers(rows, device):
    rates, positions = np.random.default_rng(0).uniform(0.01, 2, (rows, 1)), np.arange(24)
    pmf = stats.poisson(rates[:500]).pmf(positions)
    d = make_counts(pmf, positions, device=device, dtype=torch.float64)[np.arange(rows) % 500]
    total, distribution = independent_sum(d), stats.poisson(rates[np.arange(rows) % 500].sum())
    assert total.quantiles(LEVELS).tolist() == distribution.ppf(LEVELS).tolist()
    points = np.unique(distribution.ppf([1e-6, *LEVELS, 1 - 1e-6]))
    np.testing.assert_allclose(total.log_prob(points).cpu(), distribution.logpmf(points), atol=1e-5)
    assert total.log_prob(points + 0.5).max() == -math.inf


def test_sum_of_integers_with_gaps_and_large_common_factor_is_exact(device):
    positions = 10**6 * np.array([[-3, 0, 4], [0, 4, 10], [7, 7, 7]]) + 1
    probs = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.5, 0.5, 0]])
    total = independent_sum(make_counts(probs, positions, device=device))
    expected = {4: 0.12, 7: 0.18, 8: 0.06, 11: 0.39, 14: 0.02, 15: 0.15, 17: 0.03, 21: 0.05}
    actual = total.log_prob(10**6 * np.arange(25) + 3).exp().tolist()
    assert {k: p for k, p in enumerate(actual) if p} == pytest.approx(expected)


def test_sum_of_integers_becomes_density_beyond_bucket_limit():
    positions = np.array([[0, 10**7 + 1], [0, 3 * 10**7]])
    d = make_counts(np.array([[0.7, 0.3], [0.55, 0.45]]), positions)
    total = independent_sum(d)
    assert_matches_convolution(total, d)
    assert total.cdf(0) == pytest.approx(0.7 * 0.55)


@pytest.mark.parametrize("width", [0, 1e-6])
@pytest.mark.parametrize(("rows", "rate"), [(20, 400), (300, 0.5), (600, 1), (400, 0.05)])
def test_sum_of_scaled_counts_keeps_their_step(rows, rate, width):
    positions = np.arange(stats.poisson(rate).isf(1e-12) + 2)
    row = make_counts(stats.poisson(rate).pmf(positions), 0.37 * positions)
    row = Bars(
        row.logits, row.borders + width * torch.tensor([-1, 1]).repeat(len(positions)), False
    )
    distribution = stats.poisson(rows * rate)
    expected = (
        0.37 * each for each in (distribution.mean(), distribution.std(), distribution.ppf(LEVELS))
    )
    assert_close(independent_sum(row.expand((rows,))), *expected)


def make_exponential_claims(probabilities, device="cpu"):
    """Their total is a gamma distribution, given the number of claims."""
    borders = np.linspace(0, 5, 501) ** 2
    d = make_claims(
        probabilities, compute_bucket_masses(stats.expon, borders), borders, device=device
    )
    count_pmf = np.ones(1)
    for probability, rows in zip(*np.unique(probabilities, return_counts=True), strict=True):
        count_pmf = np.convolve(count_pmf, stats.binom(rows, probability).pmf(np.arange(100)))[:100]
    x = np.linspace(0, 9, 3000) ** 2
    cdf = count_pmf[0] + stats.gamma(np.arange(1, 100)).cdf(x[:, None]) @ count_pmf[1:]
    return d, count_pmf[0], np.interp(LEVELS, cdf, x)


@pytest.mark.parametrize(
    ("rows", "expected_count"),
    [(2, 0.5), (200, 0.02), (200, 1), (3000, 4), (3000, 30), (10_000, 2)],
)
def test_sum_of_rare_claims_matches_gamma_mixture(rows, expected_count, device):
    d, no_claim, quantiles = make_exponential_claims(
        np.resize([0.5, 1.5], rows) * expected_count / rows, device
    )
    total = independent_sum(d)
    assert_close(total, *compute_moments(d), quantiles)
    assert total.icdf(0) == 0
    assert total.cdf(0).item() == pytest.approx(no_claim, rel=1e-4)


@pytest.mark.parametrize("has_per_row_borders", [False, True])
def test_sum_of_rare_and_common_claims_of_fixed_sizes_matches_enumeration(
    has_per_row_borders, device
):
    rng, sizes = np.random.default_rng(0), np.array([0, 1, math.sqrt(2), math.pi])
    probabilities = np.r_[[[0.2, 0, 0.3]], rng.uniform(0, 0.1, (60, 3)) ** 2]
    probs = np.c_[1 - probabilities.sum(-1), probabilities]
    d = make_counts(probs, np.tile(sizes, (61, 1)) if has_per_row_borders else sizes, device=device)
    # The distribution of how many claims there are of each size.
    count_pmf = np.zeros((12, 12, 12))
    count_pmf[0, 0, 0] = 1
    for no_claim, *each in probs:
        count_pmf = no_claim * count_pmf + sum(
            p * np.roll(count_pmf, 1, k) for k, p in enumerate(each)
        )
    totals = np.tensordot(sizes[1:], np.indices(count_pmf.shape), 1).ravel()
    order = totals.argsort()
    quantiles = totals[order][np.searchsorted(count_pmf.ravel()[order].cumsum(), LEVELS)]
    assert_close(independent_sum(d), *compute_moments(d), quantiles)


def test_sum_of_extremely_rare_claims_keeps_their_probability():
    d = make_claims(np.full(5, 1e-14), np.ones(1), [0, 1])
    total = independent_sum(d)
    assert_close(total, *compute_moments(d), 0)
    assert total.sf([0, 0.5]).tolist() == pytest.approx([5e-14, 2.5e-14], rel=1e-3, abs=0)


def test_sum_of_claims_with_limits_matches_convolution(device):
    limits = np.array([[1.0], [1.0], [2.5], [0.31]])
    d = make_bars(np.tile([0.7, 0.2, 0.1], (4, 1)), limits * [0, 0, 1, 1], device=device)
    total = independent_sum(d)
    assert_matches_convolution(total, d)
    assert total.cdf(0).item() == pytest.approx(0.7**4)
    assert total.icdf(1) <= limits.sum()


def test_sum_of_bounded_rows_has_same_bounds_in_any_order(device):
    for limits in itertools.permutations([1, 1, 2.5, 0.31]):
        d = make_bars(np.tile([0.3, 0.7], (4, 1)), np.outer(limits, [0, 1, 1]), device=device)
        total = independent_sum(d)
        assert total.icdf(1) == 4.81
        assert total.log_prob(4.81).exp().item() == pytest.approx(0.7**4)


def test_sum_of_zero_inflated_rows_keeps_atom_inside_or_outside_density():
    gains = make_bars(np.tile([0.2, 0.5, 0.3], (3, 1)), [-1, 0, 0, 2])
    total = independent_sum(gains)
    assert_matches_convolution(total, gains)
    assert total.log_prob(0).exp() == pytest.approx(0.125)
    for sign in (1, -1):
        total = independent_sum(make_bars([0.5, 0.5], [0, 0, 1]).expand((2000,)).affine(sign))
        assert total.log_prob(0) == pytest.approx(2000 * math.log(0.5))


def test_sum_of_claims_ignores_rows_that_are_always_zero():
    d = make_claims(np.r_[0.5, np.zeros(30)], np.ones(1), [0, 1])
    assert_close(independent_sum(d), *compute_moments(d), np.maximum(2 * LEVELS - 1, 0))


def test_sum_of_claim_and_constant_has_shifted_atom():
    total = independent_sum(make_bars([[0.9, 0.1], [1, 0]], [[0, 0, 1], [2.5, 2.5, 2.5]]))
    assert total.cdf([2.499, 2.5, 3]).tolist() == pytest.approx([0, 0.9, 0.95], abs=1e-5)


def test_sum_of_half_precision_rows_applies_temperature_and_weights():
    d, weights = make_skewed(2), torch.linspace(1, -1, 300)
    logits = d.logits.bfloat16()
    total = independent_sum(Bars(logits, d.borders.float(), True, 0.7, weights))
    assert_matches_convolution(total, Bars(logits.double() / 0.7 + weights, d.borders.float()))


def test_sum_of_batch_equals_separate_sums(device):
    flat = make_skewed(12, device)
    scales = torch.arange(1, 13, device=device).reshape(2, 3, 2, 1) ** 2
    for borders in (flat.borders, flat.borders * scales):
        d = Bars(flat.logits.reshape(2, 3, 2, -1), borders)
        totals = independent_sum(d, dim=-2)
        assert totals.batch_shape == (2, 2)
        for i, j in np.ndindex(2, 2):
            single = independent_sum(d[i, :, j])
            torch.testing.assert_close(totals[i, j].quantiles(LEVELS), single.quantiles(LEVELS))


def test_sum_of_one_row_no_rows_and_constants_is_exact():
    d = make_skewed(3)
    assert torch.equal(independent_sum(d[:1]).quantiles(LEVELS), d[0].quantiles(LEVELS))
    assert independent_sum(d[:0]).interval(1).tolist() == [0, 0]
    assert independent_sum(d.expand((0, 3)), 1).batch_shape == (0,)
    assert independent_sum(d.affine(0, 0.25)).interval(1).tolist() == [0.75, 0.75]


def test_sum_of_nan_row_is_nan_in_its_total_only():
    d = make_skewed(4)
    logits = d.logits.reshape(2, 2, -1).clone()
    logits[0, 1, 5] = math.nan
    assert independent_sum(Bars(logits, d.borders)).mean.isnan().tolist() == [False, True]


def test_sum_rejects_invalid_arguments():
    d = make_skewed(2)
    with pytest.raises(TypeError, match="takes a Bars"):
        independent_sum([d, d])
    for forecast, dim in ((d, 1), (d, -2), (d[0], 0)):
        with pytest.raises(IndexError, match="batch shape"):
            independent_sum(forecast, dim)
    for scale in (1e-200, 1e200):
        with pytest.raises(ValueError, match="rescale"):
            independent_sum(d.affine(scale))
    with pytest.raises(ValueError, match="offsets"):
        independent_sum(d.affine(1, 1e15))
    with pytest.raises(ValueError, match="clip or truncate"):
        independent_sum(make_bars([[1, 1e-16]] * 2, [0, 1, 1e12]))


GRADIENT_CASES = {
    "smooth": lambda: make_skewed(40, buckets=12),
    "two": lambda: make_skewed(2, buckets=12),
    "claims": lambda: make_claims([0.1, 0.3, 0.2], np.array([3.0, 1.0]), [0, 1, 3]),
    "pooled": lambda: make_claims(np.linspace(0.01, 0.2, 40), np.array([3.0, 1.0]), [0, 1, 3]),
    "pooled_per_row": lambda: GRADIENT_CASES["pooled"]().affine(np.linspace(1, 2, 40)),
    "coins": lambda: make_counts(np.full((4, 2), 0.5), [0, 1]),  # whose spectra have zeros
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_sum_of_rows_has_gradient_of_finite_differences(case, device):
    d = GRADIENT_CASES[case]().to(device)
    logits = d.logits.double().requires_grad_()
    y = d.mean.sum().item() + 0.1

    def compute_quantities(logits):
        total = independent_sum(Bars(logits, d.borders, d.tails))
        shortfall = total.expected_shortfall(0.1, upper=True)
        return torch.stack([total.mean, total.variance, total.cdf(y), total.cdf(0), shortfall])

    jacobian = torch.autograd.functional.jacobian(compute_quantities, logits)
    for actual, moment in zip(jacobian, Bars(logits, d.borders, d.tails).moments(), strict=False):
        (expected,) = torch.autograd.grad(moment.sum(), logits, retain_graph=True)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=1e-3 * expected.abs().max().item() + 1e-12
        )
    direction = 1e-6 * torch.randn_like(logits)
    change = (compute_quantities(logits + direction) - compute_quantities(logits - direction)) / 2
    torch.testing.assert_close((jacobian * direction).sum((1, 2)), change, rtol=1e-3, atol=1e-12)
    functional = torch.func.grad(lambda logits: compute_quantities(logits)[-1])(logits.detach())
    torch.testing.assert_close(functional, jacobian[-1])


@pytest.mark.parametrize("case", ["smooth", "pooled"])
def test_sum_is_unchanged_by_inference_mode_and_autocast(case, device):
    d = GRADIENT_CASES[case]().to(device)
    expected = independent_sum(d).logits
    for mode in (torch.inference_mode(), torch.autocast(device.type)):
        with mode:
            assert torch.equal(independent_sum(d).logits, expected)


def test_sum_runs_inside_compiled_function():
    d = make_skewed(3)
    compiled = torch.compile(lambda d: independent_sum(d).mean, backend="eager")
    assert compiled(d) == independent_sum(d).mean


def test_sum_of_heavy_tailed_rows_keeps_variance(device):
    borders = np.sinh(np.linspace(-6.5, 6.5, 201))
    d = make_bars(compute_bucket_masses(stats.t(3), borders)[None], borders, device=device)
    total = independent_sum(d.expand((300,)))
    assert_matches_characteristic_function(total, d, 300)


@pytest.mark.parametrize("step", [0.1, 0.01, 0.37, 1 / 12])
@pytest.mark.parametrize("offset", [0, 7])
def test_sum_of_decimal_counts_lies_on_decimals(step, offset, dtype, device):
    numerator, denominator = Fraction(step).limit_denominator().as_integer_ratio()
    borders = torch.tensor([0, 0, 1, 1], dtype=torch.float64).add(offset) * numerator / denominator
    logits = torch.tensor([0, -math.inf, 0], device=device)
    total = independent_sum(Bars(logits, borders.to(device, dtype), tails=False).expand((10,)))
    points = (10 * offset + np.arange(11)) * numerator / denominator
    np.testing.assert_allclose(
        total.log_prob(points).cpu(), stats.binom(10, 0.5).logpmf(range(11)), rtol=1e-5
    )
    assert total.cdf(points[3]).item() == pytest.approx(0.171875)


def test_sum_of_fixed_costs_has_atom_at_their_decimal_sum():
    d = make_bars([[0.9, 0.1]] * 2, [[0.1, 0.1, 1], [0.2, 0.2, 1]])
    assert independent_sum(d).log_prob(0.3).exp() == pytest.approx(0.81)
    assert independent_sum(d.clip(high=[0.1, 0.2])).cdf(0.3) == 1


def make_mixed_groups(device):
    """Rows and labels whose totals need every method, and several size classes."""
    severity, borders = np.array([3.0, 1.0]), [0, 1, 3]
    members = {
        "smooth": make_skewed(7, buckets=20),
        "smooth, padded": make_skewed(6, buckets=20),
        "single": make_skewed(1, buckets=20),
        "counts": make_counts(np.full((6, 3), 1 / 3), [0, 0.1, 0.3]),
        "constant": make_counts(np.ones((7, 1)), [2.5]),
        "claims": make_claims(np.linspace(0.1, 0.4, 6), severity, borders),
        "rare claims": make_claims(np.linspace(0.01, 0.05, 20), severity, borders),
        "rare claims, padded": make_claims(np.linspace(0.01, 0.05, 19), severity, borders),
    }
    labels = np.repeat(list(members), [len(d) for d in members.values()])
    order = np.random.default_rng(0).permutation(len(labels))
    return cat(members.values())[order].to(device, torch.float64), labels[order]


def test_sum_by_group_equals_separate_sums(device):
    d, labels = make_mixed_groups(device)
    d = Bars(d.logits.requires_grad_(), d.borders, d.tails)
    totals = independent_sum(d, groups=labels)
    assert totals.batch_shape == (8,)
    separate = [independent_sum(d[labels == label]) for label in sorted(set(labels))]
    for label, actual, expected in zip(sorted(set(labels)), totals, separate, strict=True):
        tolerance = 2e-3 * expected.stddev.item() if label == "single" else 1e-7
        torch.testing.assert_close(
            actual.quantiles(LEVELS), expected.quantiles(LEVELS), atol=tolerance, rtol=0
        )
    (actual,) = torch.autograd.grad(totals.mean.sum(), d.logits)
    (expected,) = torch.autograd.grad(d.mean.sum(), d.logits)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


@pytest.mark.parametrize(
    "groups",
    [
        ["b", "a", "b"],
        torch.tensor([7, -1, 7]),
        np.array(["2024-02", "2024-01", "2024-02"], "datetime64[ns]"),
        pd.Series(["b", "a", "b"], index=[2, 1, 0], dtype="category"),
        pd.DataFrame({"region": [True, False, True]}),
        pd.MultiIndex.from_tuples([("a", 2), ("a", 1), ("a", 2)]),
    ],
    ids=["list", "tensor", "dates", "categorical", "frame", "multi_index"],
)
def test_sum_by_group_sorts_labels_of_any_type(groups):
    d = make_counts(np.full((2, 3, 2), 0.5), [0, 1])
    assert independent_sum(d.numpy(), -1, groups=groups).icdf(0.99).tolist() == [[1, 2], [1, 2]]


def test_sum_by_group_of_single_rows_and_no_rows_is_exact():
    d = make_skewed(3)
    assert torch.equal(independent_sum(d, groups=[2, 0, 1]).logits, d.logits[[1, 2, 0]])
    assert independent_sum(d[:0], groups=[]).batch_shape == (0,)


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        ([0, 1], ValueError, "each of the 3 rows, got 2"),
        (np.zeros((3, 2)), ValueError, "one-dimensional"),
        (["a", None, "b"], ValueError, "missing labels"),
        (["a", math.nan, "b"], ValueError, "missing labels"),
        (pd.Series([1, pd.NA, 2], dtype="Int64"), ValueError, "missing labels"),
        (pd.Series(["a", pd.NA, "b"], dtype="string"), ValueError, "missing labels"),
        (pd.to_datetime(["2024-01-01", None, None]), ValueError, "missing labels"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), ValueError, "missing labels"),
        (["a", 1, 1], TypeError, "sortable"),
        ("abc", TypeError, "one label for each row"),
    ],
)
def test_sum_rejects_invalid_groups(groups, error, message):
    with pytest.raises(error, match=message):
        independent_sum(make_skewed(3), groups=groups)


@pytest.fixture
def lattice_sizes(monkeypatch):
    """The number of totals and of lattice points in each batch that is evaluated."""
    sizes, evaluate_batch = [], continuous._evaluate_batch

    def record_size(summands, is_rare, lattice, configuration, corrections):
        sizes.append((len(is_rare), lattice.length * configuration.main_factor))
        return evaluate_batch(summands, is_rare, lattice, configuration, corrections)

    monkeypatch.setattr(continuous, "_evaluate_batch", record_size)
    return sizes


def test_sum_by_group_evaluates_smooth_totals_together(lattice_sizes):
    d = make_bars(
        compute_bucket_masses(stats.t(6), borders := np.sinh(np.linspace(-5, 5, 201))), borders
    )
    totals = independent_sum(d.expand((300,)), groups=np.arange(300) % 50)
    assert len(lattice_sizes) <= 4, lattice_sizes
    assert totals.logits.shape[-1] <= 4096


@pytest.mark.parametrize("sigma", [2.2, 2.5, 4])
def test_sum_rejects_wide_lognormal_rows_without_refining(sigma, lattice_sizes):
    borders = np.exp(np.linspace(-25, 25, 501))
    d = make_bars(-np.diff(stats.lognorm(sigma).sf(borders)), borders).expand((20,))
    with pytest.raises(ValueError, match="clip or truncate"):
        independent_sum(d)
    assert sum(length for _, length in lattice_sizes) < 2**17


@needs_linux
def test_sum_of_many_rows_uses_bounded_memory():
    setup = """
import torch, bardist
borders = torch.linspace(-6, 6, 1001)
d = bardist.Bars(-borders[1:] ** 2 / 2, borders)
bardist.independent_sum(d.expand((100,)))
"""
    (increase,) = measure_peak_increase(setup, "bardist.independent_sum(d.expand((100_000,)))")
    assert increase < 200e6  # a copy of the logits would take 400 MB
