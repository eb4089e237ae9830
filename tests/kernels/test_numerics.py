"""Results and gradients at the ends of the range of floats."""

import math

import mpmath
import numpy as np
import pytest
import torch

from bardist import Bars
from samples import AT_POINTS, DETERMINISTIC, DIFFERENTIABLE, assert_same, make_random_bars

INF = math.inf
LOG_FORMS = [name for name in AT_POINTS if name.startswith("log_") and name != "log_prob"]


def compute_gradient(method, logits, *args, weight=1.0, **options):
    logits = logits.detach().requires_grad_()
    result = method(Bars(logits, *args, **options))
    weights = weight * torch.linspace(1, 2, result.numel()).to(result).reshape(result.shape)
    return torch.autograd.grad(result, logits, weights)[0]


def assert_near(actual, expected, tolerance):
    assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


def test_small_gradient_keeps_normaliser_term(device):
    logits = torch.tensor([0, 0, -65.0], device=device)
    actual = compute_gradient(lambda d: d.sf(2.5), logits, [0, 1, 2, 3], tails=False)
    assert (actual * 8 / math.exp(-65)).tolist() == pytest.approx([-1, -1, 2], rel=1e-5)


@pytest.mark.parametrize("name", sorted(set(DIFFERENTIABLE) - {"mode", "rebin", "mix"}))
@pytest.mark.parametrize("direction", [-1, 1])
def test_gradient_scales_with_grad_output(name, direction, dtype, device):
    d = make_random_bars((2,), 70, dtype, device)
    weight = 2.0 ** (direction * (100 if dtype == torch.float32 else 980))
    actual = compute_gradient(DIFFERENTIABLE[name], d.logits, d.borders, weight=weight) / weight
    assert_near(actual, compute_gradient(DIFFERENTIABLE[name], d.logits, d.borders).double(), 1e-6)


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize(
    ("method", "power"),
    [
        (lambda d, unit: d.mean, 1),
        (lambda d, unit: d.stddev, 1),
        (lambda d, unit: d.variance, 2),
        (lambda d, unit: d.quantiles([0.1, 0.7]), 1),
        (lambda d, unit: d.crps(0.3 * unit), 1),
        (lambda d, unit: d.expected_improvement(0.3 * unit), 1),
        (lambda d, unit: d.log_expected_improvement(0.3 * unit), 0),
        (lambda d, unit: d.expected_shortfall(0.2), 1),
    ],
)
def test_values_and_gradients_scale_with_borders(method, power, direction, dtype, device):
    d = make_random_bars((2,), 70, dtype, device)
    unit = 2.0 ** (direction * (100 if dtype == torch.float32 else 980) // max(power, 1))
    actual = compute_gradient(lambda d: method(d, unit), d.logits, d.borders * unit) / unit**power
    assert_near(
        actual, compute_gradient(lambda d: method(d, 1), d.logits, d.borders).double(), 1e-6
    )
    if power:
        scaled = method(Bars(d.logits, d.borders * unit), unit) / unit**power
        assert_near(scaled, method(d, 1).double(), 1e-6)


@pytest.mark.parametrize("target", [[0, 1, 2, 2.5, 3], [0, 1, 2, 3]])
def test_rebin_gradient_is_accurate_near_underflow(target, dtype, device):
    depth = 710 if dtype == torch.float64 else 100
    logits = torch.tensor([0, 0, -depth], dtype=dtype, device=device)
    actual = compute_gradient(
        lambda d: d.rebin(target).log_prob(2.2), logits, [0, 1, 2, 3], tails=False
    )
    assert actual.tolist() == pytest.approx([-0.5, -0.5, 1])


@pytest.mark.parametrize("count", [5, 100, 300])
@pytest.mark.parametrize("name", LOG_FORMS)
def test_log_form_gradients_are_accurate_at_many_points(name, count, dtype, device):
    borders = torch.linspace(-1, 1, 301, dtype=torch.float64, device=device)
    logits = (-4000 * (borders[1:] - 0.1).square()).to(dtype)
    points = borders[1:-1][torch.randint(299, (count,))]
    actual = compute_gradient(lambda d: AT_POINTS[name](d, points), logits, borders, tails=False)

    def compute_reference(d):
        distances = (borders[1:] + borders[:-1]) / 2 - points[:, None]
        signed_distances = (
            -distances if name in ("log_cdf", "log_improvement_minimising") else distances
        )
        c = (
            signed_distances.clamp_min(0)
            if "improvement" in name
            else (signed_distances > 0).double()
        )
        return (d.logits.log_softmax(-1) + c.log()).logsumexp(-1)

    expected = compute_gradient(compute_reference, logits.double(), borders)
    assert_near(actual, expected, 1e-5 if dtype == torch.float32 else 1e-11)


@pytest.mark.parametrize("name", ["log_prob", "cdf", "crps"])
def test_gradient_of_many_points_does_not_drift(name, device):
    d = make_random_bars((), 5, device=device)
    points = torch.full((20_000,), 0.1, device=device)
    actual = compute_gradient(lambda d: AT_POINTS[name](d, points).sum(), d.logits, d.borders)
    expected = compute_gradient(lambda d: AT_POINTS[name](d, 0.1), d.logits.double(), d.borders)
    assert_near(actual, 20_000 * expected, 2e-6)


@pytest.mark.parametrize("name", ["log_prob", "cdf", "icdf", "crps", "mean", "entropy", "probs"])
def test_infinite_grad_output_gives_non_finite_gradient(name, device):
    d = make_random_bars((2,), 9, device=device)
    actual = compute_gradient(DIFFERENTIABLE[name], d.logits, d.borders, weight=INF)
    assert not actual.isfinite().all(-1).any()


@pytest.mark.parametrize("tails", [False, True])
@pytest.mark.parametrize("start", [1000, -1024, 0])
def test_draws_do_not_round_into_empty_bucket(start, tails, dtype, device):
    step = 100 * (torch.finfo(dtype).eps * abs(start) or torch.finfo(dtype).tiny)
    borders = start + step * torch.arange(4, dtype=dtype, device=device)
    logits = torch.tensor([[-INF, 0, -INF], [-INF, -INF, 0]], dtype=dtype, device=device)
    d = Bars(logits, borders, tails)
    assert (d.log_prob(d.sample((5000,))) > -INF).all()


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_results_are_invariant_to_log_weight_offset(name, dtype, device):
    d = make_random_bars((3,), 50, dtype, device)
    # Exact in float64 with the offset, but not in float32.
    log_weights = (torch.randn(50, dtype=torch.float64, device=device) * 2**20).round() / 2**20
    plain, offset = (
        DETERMINISTIC[name](Bars(d.logits, d.borders, log_weights=log_weights + shift))
        for shift in (0, 1e4)
    )
    assert_same(offset, plain)


@pytest.mark.parametrize("position", [1e38, -1e300, 1e-300, 0])
@pytest.mark.parametrize("buckets", [1, 3])
def test_single_point_mass_is_exact_at_any_position(position, buckets, dtype, device):
    d = Bars(torch.zeros(buckets, dtype=dtype, device=device), [float(position)] * (buckets + 1))
    for value in (d.mean, d.median, d.mode, d.expected_shortfall(0.3)):
        assert value.item() == position
    for value in (d.stddev, d.crps(position), d.expected_improvement(position)):
        assert value.item() == 0


@pytest.mark.parametrize("tails", [False, True])
@pytest.mark.parametrize("unit", [1e-300, 1e300])
def test_results_scale_with_extreme_float64_borders(unit, tails, dtype, device):
    logits = torch.tensor([0.3, 0, -1], dtype=dtype, device=device)
    d, scaled = (Bars(logits, np.arange(4) * factor, tails) for factor in (1.0, unit))
    for method in (
        lambda d, unit: d.mean,
        lambda d, unit: d.stddev,
        lambda d, unit: d.mode,
        lambda d, unit: d.crps(1.2 * unit),
        lambda d, unit: d.expected_improvement(1.2 * unit),
    ):
        assert method(scaled, unit).item() / unit == pytest.approx(method(d, 1).item(), rel=1e-6)


def test_stddev_is_accurate_for_narrow_bucket_far_from_zero(device):
    borders = np.array([0, 1e9, 1e9 + 1e-3, 1e9 + 3e-3])
    d = Bars(torch.tensor([-INF, 0, 0], device=device), borders, tails=False)
    expected = Bars(d.logits.double(), borders - 1e9, tails=False)
    assert d.stddev.item() == pytest.approx(expected.stddev.item(), rel=1e-6)


@pytest.mark.parametrize("tails", [False, True])
@pytest.mark.parametrize("buckets", [5, 700])
@pytest.mark.parametrize("name", ["crps", "improvement", "log_improvement_minimising"])
def test_gradient_is_accurate_far_outside_borders(name, buckets, tails, device):
    d = make_random_bars((2,), buckets, device=device)
    method = lambda d: AT_POINTS[name](d, 1e6 if "minimising" in name else -1e6)  # noqa: E731
    actual = compute_gradient(method, d.logits, d.borders, tails)
    # There, each is a constant plus or minus the mean; the CRPS also has a dispersion term.
    expected = compute_gradient(lambda d: d.mean, d.logits.double(), d.borders, tails)
    if name == "crps":
        expected = compute_gradient(lambda d: d.crps(-50), d.logits.double(), d.borders, tails)
    assert_near(-1e6 * actual if "minimising" in name else actual, expected, 1e-5)


def test_tail_integrals_are_accurate_across_series_cutoff(device):
    depths = [1e-9, 1e-3, *np.linspace(0.05, 1.3, 26), 1 - 1e-12, 1 + 1e-12]
    logits = torch.tensor([-INF, 0], dtype=torch.float64, device=device)
    with mpmath.workdps(30):
        d = Bars(logits, [-1, 0, float(mpmath.erfinv(0.5))])
        below = [mpmath.quad(mpmath.erf, [0, z]) for z in depths]
        crps = [
            mpmath.quad(lambda t: mpmath.erf(t) ** 2, [0, z])
            + mpmath.quad(lambda t: mpmath.erfc(t) ** 2, [z, 3, 8])
            for z in depths
        ]
        above = [x - z + 1 / mpmath.sqrt(mpmath.pi) for x, z in zip(below, depths, strict=True)]
    for actual, expected in [
        (d.cdf(depths), [math.erf(z) for z in depths]),
        (d.sf(depths), [math.erfc(z) for z in depths]),
        (d.expected_improvement(depths, maximize=False), below),
        (d.expected_improvement(depths), above),
        (d.crps(depths), crps),
    ]:
        np.testing.assert_allclose(actual.cpu(), np.array(expected, dtype=float), rtol=1e-14)


@pytest.mark.parametrize("buckets", [40, 3000])
@pytest.mark.parametrize("start", [0, 2.0**23, -(2.0**23)])
def test_float32_mean_far_from_zero_is_rounded_once(start, buckets, device):
    """It may be the other neighbour of the exact mean only if that lies nearly midway."""
    borders = start + torch.arange(buckets + 1.0, device=device)
    logits = 3 * torch.randn(70, buckets, device=device)
    exact = Bars(logits.double(), borders.double(), tails=False)
    error = (Bars(logits, borders, tails=False).mean - exact.mean).abs()
    rounding = (exact.mean.float() - exact.mean).abs()
    assert (error <= rounding + 2 * 4e-6 * exact.stddev).all()
