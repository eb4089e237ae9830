"""Each gradient is correct, or raises."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck

from bardist import Bars
from samples import (
    AT_LEVELS,
    AT_POINTS,
    DIFFERENTIABLE,
    LEVELS,
    POINTS,
    make_column,
    make_random_bars,
    make_three_bucket_bars,
)

INF = float("inf")


def compute_gradient(method, logits, *args, **options):
    logits = logits.detach().requires_grad_()
    result = method(Bars(logits, *args, **options))
    weights = torch.linspace(0.5, 1.5, result.numel()).to(result).reshape(result.shape)
    return torch.autograd.grad(result, logits, weights * result.isfinite())[0]


@pytest.mark.parametrize("buckets", [2, 6, 70])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_logit_gradient_passes_gradcheck(name, buckets, device):
    d = make_random_bars((2,), buckets, torch.float64, device)
    log_weights = torch.randn(buckets, dtype=torch.float64, device=device)

    def method(logits):
        return DIFFERENTIABLE[name](Bars(logits, d.borders, True, 1.3, log_weights))

    assert gradcheck(method, d.logits.requires_grad_())


@pytest.mark.parametrize("name", sorted(set(DIFFERENTIABLE) - {"entropy", "mix"}))
def test_logit_gradient_passes_gradcheck_with_point_masses(name, device):
    borders = [-10, -3, -3, -1, 0.1, 0.1, 0.1, 2, 12]
    logits = torch.randn(2, 8, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(lambda x: DIFFERENTIABLE[name](Bars(x, borders, tails=False)), logits)


@pytest.mark.parametrize("name", [*AT_POINTS, *AT_LEVELS])
def test_point_and_level_gradients_pass_gradcheck(name, device):
    d = make_random_bars((3,), 9, torch.float64, device)
    method = {**AT_POINTS, **AT_LEVELS}[name]
    shared = make_column(d, POINTS if name in AT_POINTS else [1e-3, 0.21, 0.6, 0.999])
    for values in (shared, shared.repeat(1, 3)):
        assert gradcheck(lambda v: method(d, v), values.requires_grad_(), eps=1e-7)


@pytest.mark.parametrize("upper", [False, True])
def test_shortfall_at_level_1_has_gradient_of_mean(upper, device):
    d = make_random_bars((2,), 40, torch.float64, device)
    actual = compute_gradient(lambda d: d.expected_shortfall(1, upper), d.logits, d.borders)
    torch.testing.assert_close(actual, compute_gradient(lambda d: d.mean, d.logits, d.borders))


@pytest.mark.parametrize("name", [name for name in AT_POINTS if name.startswith("log")])
def test_log_forms_pass_gradcheck_where_masses_underflow(name, device):
    logits = -1500 * torch.linspace(-2, 2, 41, dtype=torch.float64, device=device).abs().round()
    logits = logits + torch.randn_like(logits)
    borders = torch.linspace(-4, 4, 42, dtype=torch.float64, device=device)
    points = torch.tensor([-9, -3.3, -2.1, 0.2, 2.5, 3.4, 9], dtype=torch.float64, device=device)
    inputs = (logits.requires_grad_(), points.requires_grad_())
    assert gradcheck(lambda x, y: AT_POINTS[name](Bars(x, borders), y), inputs)


@pytest.mark.parametrize("maximize", [True, False])
@pytest.mark.parametrize("mass_index", [20, 31, 32])
def test_log_improvement_gradient_is_accurate_at_dominant_point_mass(
    mass_index, maximize, dtype, device
):
    borders = torch.linspace(-1.3, 2.9, 101, dtype=torch.float64, device=device)
    borders[mass_index + 1] = best = borders[mass_index]
    depth = 55 if dtype == torch.float32 else 300
    logits = torch.randn(100, dtype=dtype, device=device) - depth
    logits[mass_index] = 0
    actual = compute_gradient(lambda d: d.log_expected_improvement(best, maximize), logits, borders)

    def compute_reference(d):
        means = Bars(torch.eye(100, device=device).double().log(), borders).mean
        gains = (means - best if maximize else best - means).clamp_min(0)
        return (d.logits.softmax(-1) * gains).sum().log()

    expected = compute_gradient(compute_reference, logits.double(), borders)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)


def test_gradients_of_many_points_accumulate(device):
    d = make_random_bars((), 200, torch.float64, device)
    points = 2 * torch.randn(150, dtype=torch.float64, device=device)
    assert gradcheck(lambda x: Bars(x, d.borders).crps(points).sum(), d.logits.requires_grad_())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_float32_gradient_matches_float64(name, device):
    d = make_random_bars((2,), 1000, torch.float32, device)
    logits = d.logits / 4
    actual = compute_gradient(DIFFERENTIABLE[name], logits, d.borders)
    expected = compute_gradient(DIFFERENTIABLE[name], logits.double(), d.borders)
    assert (actual - expected).abs().max() <= 2e-4 * expected.abs().max()


@pytest.mark.parametrize("name", [*AT_POINTS, "mean", "variance"])
def test_gradient_is_accurate_for_narrow_off_centre_peak(name, device):
    borders = torch.cat([torch.arange(100.0) - 1e4, torch.linspace(0, 1e-2, 21)]).to(device)
    logits = torch.cat([torch.full((100,), -INF), torch.randn(19), torch.tensor([-INF])]).to(device)
    method = (lambda d: AT_POINTS[name](d, 4.2e-3)) if name in AT_POINTS else DIFFERENTIABLE[name]
    actual, expected = (
        compute_gradient(method, logits, borders),
        compute_gradient(method, logits.double(), borders),
    )
    assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gradient_is_rounded_once(half_dtype, device):
    d = make_random_bars((3,), 300, device=device)
    logits = (3 * d.logits).to(half_dtype)
    for name in ("log_prob", "crps", "probs"):
        expected = compute_gradient(DIFFERENTIABLE[name], logits.float(), d.borders).to(half_dtype)
        assert torch.equal(compute_gradient(DIFFERENTIABLE[name], logits, d.borders), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_masked_buckets_have_zero_gradient(name, dtype, device):
    d = make_random_bars((2,), 12, dtype, device)
    masked = [0, 4, 5, 10, 11]
    d.logits[:, masked] = -INF
    actual = compute_gradient(DIFFERENTIABLE[name], d.logits, d.borders)
    assert actual.isfinite().all()
    assert (actual[:, masked] == 0).all()


@pytest.mark.parametrize("target", [[0, 1, 2, 3], [0, 1, 3]])
def test_rebin_gradient_is_accurate_for_subnormal_float32_mass(target, device):
    logits = torch.tensor([-100.0, 0, 0], device=device)
    actual = compute_gradient(
        lambda d: d.rebin(target).log_prob(0.5), logits, [0, 1, 2, 3], tails=False
    )
    assert (actual / actual[0]).tolist() == pytest.approx([1, -0.5, -0.5])


def test_isf_gradient_is_accurate_in_far_tail(device):
    d = make_three_bucket_bars(torch.float32, device)
    actual = compute_gradient(lambda d: d.isf(1e-30), d.logits, d.borders)
    mirrored = compute_gradient(lambda d: -d.icdf(1e-30), d.logits.double(), d.borders).flip(0)
    torch.testing.assert_close(actual, mirrored.float())


def test_nan_point_gives_nan_gradient_only_in_its_row_unless_masked(device):
    d = make_random_bars((3,), 9, device=device)
    logits = d.logits.requires_grad_()
    points = torch.tensor([0.1, float("nan"), 0.3], device=device)
    for compute_score in (d.log_prob, d.crps):
        (unmasked,) = torch.autograd.grad(compute_score(points).sum(), logits)
        assert unmasked.isnan().all(-1).tolist() == [False, True, False]
        (masked,) = torch.autograd.grad(compute_score(points).nansum(), logits)
        assert torch.equal(masked, unmasked.nan_to_num())


def test_reweight_op_passes_gradcheck(device):
    logits = torch.randn(2, 7, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(lambda x: torch.ops.bardist.reweight(x, None, 0.7, True), logits)


def test_sample_has_no_gradient():
    d = make_random_bars((2,), 5)
    d.logits.requires_grad_()
    assert d.rsample().requires_grad
    assert not d.sample().requires_grad


def test_constants_that_require_grad_raise():
    d = make_random_bars((2,), 5)
    learned = d.borders.clone().requires_grad_()
    calls = [
        lambda: Bars(d.logits, learned).mean,
        lambda: Bars(d.logits, d.borders, log_weights=learned[1:]).probs,
        lambda: Bars(d.logits, d.borders, temperature=learned[-1]),
        lambda: d.rebin(learned),
        lambda: d.affine(learned[-1]),
    ]
    for call in calls:
        with pytest.raises(NotImplementedError, match="no gradient in"):
            call()


def test_shortest_interval_gradient_raises():
    d = make_random_bars((2,), 5)
    d.logits.requires_grad_()
    with pytest.raises(NotImplementedError, match="shortest"):
        d.interval(0.5, shortest=True).sum().backward()


@pytest.mark.parametrize("name", ["cdf", "icdf", "mean", "probs", "rebin", "rsample"])
def test_second_derivatives_and_forward_mode_raise(name):
    d = make_random_bars((2,), 5)

    def method(logits):
        return DIFFERENTIABLE[name](Bars(logits, d.borders))

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(method, (d.logits,), (torch.ones_like(d.logits),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        method(forward_ad.make_dual(d.logits, torch.ones_like(d.logits)))
    logits = d.logits.requires_grad_()
    (first,) = torch.autograd.grad(method(logits).sum(), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first.square().sum().backward()


def test_torch_func_transforms_match_autograd(device):
    d = make_random_bars((3,), 9, device=device)

    def compute_score(logits):
        return Bars(logits, d.borders).rebin(LEVELS).crps(0.3).sum()

    logits = d.logits.clone().requires_grad_()
    (expected,) = torch.autograd.grad(compute_score(logits), logits)
    torch.testing.assert_close(torch.func.grad(compute_score)(d.logits), expected)
    torch.testing.assert_close(torch.vmap(torch.func.grad(compute_score))(d.logits), expected)
    torch.testing.assert_close(torch.func.jacrev(compute_score)(d.logits), expected)
    torch.testing.assert_close(
        torch.autograd.grad(torch.vmap(compute_score)(logits).sum(), logits)[0], expected
    )
