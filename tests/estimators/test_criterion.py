"""The criterion classes: TabPFN's interface and values, without its faults."""

import copy
import math
import pickle

import pytest
import torch
from tabpfn.architectures.shared import bar_distribution as upstream

from bardist.tabpfn import BarDistribution, FullSupportBarDistribution
from samples import THREE_BORDERS, THREE_LOGITS, make_random_bars

INF, NAN = math.inf, math.nan
Y = torch.linspace(-3, 3, 6, dtype=torch.float64).reshape(2, 3)
CALLS = {
    "cdf_shared": lambda c, x: c.cdf(x, Y[0].to(x)),
    "cdf_per_row": lambda c, x: c.cdf(x, torch.stack([Y, -Y], -1).to(x)),
    "cdf_one_row": lambda c, x: c.cdf(x[0, 0], Y[0].to(x)),
    "icdf": lambda c, x: c.icdf(x, 0.375),
    "median": lambda c, x: c.median(x),
    "quantile": lambda c, x: c.quantile(x, 0.75),
    "ucb": lambda c, x: c.ucb(x, 0.0, 0.125),
    "lcb": lambda c, x: c.ucb(x, 0.0, 0.125, maximize=False),
    "forward": lambda c, x: c(x, Y[..., None].to(x)),
    "forward_nan": lambda c, x: c(x, Y.masked_fill(Y > 2, NAN).to(x)),
    "pi": lambda c, x: c.pi(x, Y.to(x)),
    "mean": lambda c, x: c.mean(x),
    "mean_of_square": lambda c, x: c.mean_of_square(x),
    "variance": lambda c, x: c.variance(x),
    "mode": lambda c, x: c.mode(x),
    "rebin": lambda c, x: c.get_probs_for_different_borders(x, 1.5 * Y.flatten().to(x)),
    "average": lambda c, x: compute_average(c, x, False),
    "average_logits": lambda c, x: compute_average(c, x, True),
}


def compute_average(criterion, logits, average_logits):
    wider = type(criterion)(criterion.borders * 1.1)
    return criterion.average_bar_distributions_into_this(
        [criterion, wider], [logits, -logits], average_logits=average_logits
    )


@pytest.mark.parametrize("cls", [BarDistribution, FullSupportBarDistribution])
@pytest.mark.parametrize("name", CALLS)
def test_criterion_matches_upstream_on_ordinary_input(name, cls, device):
    upstream_cls = getattr(upstream, cls.__name__)
    assert issubclass(cls, upstream_cls)
    d = make_random_bars((2, 3), 20, torch.float64, device)
    actual, expected = (CALLS[name](each(d.borders), d.logits) for each in (cls, upstream_cls))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "border_dtype", "argument_dtype"),
    [
        *((name, torch.float32, torch.float64) for name in ("cdf", "ei", "pi")),
        ("ei", torch.float32, torch.float32),
        ("get_probs_for_different_borders", torch.float32, torch.float32),
        ("get_probs_for_different_borders", torch.float32, torch.float64),
        ("get_probs_for_different_borders", torch.float64, torch.float32),
    ],
)
def test_result_dtype_matches_upstream(name, border_dtype, argument_dtype, device):
    d = make_random_bars((3,), 20, torch.float32, device)
    borders, argument = d.borders.to(border_dtype), Y[0].to(device, argument_dtype)
    actual, expected = (
        getattr(cls(borders), name)(d.logits, argument)
        for cls in (BarDistribution, upstream.BarDistribution)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_average_dtype_matches_upstream():
    d = make_random_bars((3,), 20, torch.float32)
    actual, expected = (
        compute_average(cls(d.borders.double()), d.logits, False)
        for cls in (BarDistribution, upstream.BarDistribution)
    )
    torch.testing.assert_close(actual.exp(), expected.exp(), rtol=1e-5, atol=1e-6)


def test_mode_requires_no_gradient():
    criterion, logits = make_criterion()
    assert not criterion.mode(logits.requires_grad_()).requires_grad


def test_forward_at_repeated_border_is_negative_log_mass():
    borders, logits = torch.tensor([0.0, 2, 2, 3]), torch.tensor([[0.25, 0.5, 0.25]]).log()
    losses = [
        cls(borders)(logits, torch.tensor([2.0])).item()
        for cls in (BarDistribution, upstream.BarDistribution)
    ]
    assert losses == pytest.approx([-math.log(0.5), -math.log(0.125)])


def test_second_derivative_and_jvp_raise():
    criterion, logits = make_criterion()
    with pytest.raises((NotImplementedError, RuntimeError), match="bardist"):
        torch.autograd.functional.hessian(criterion.mean, logits)
    with pytest.raises(NotImplementedError, match="bardist"):
        torch.func.jvp(criterion.mean, (logits,), (torch.ones(3),))


def test_forward_gradient_matches_upstream(device):
    d = make_random_bars((2, 3), 20, torch.float64, device)
    logits, y = d.logits.requires_grad_(), Y.masked_fill(Y > 2, NAN).to(device)
    actual, expected = (
        torch.autograd.grad(cls(d.borders)(logits, y).mean(), logits)
        for cls in (FullSupportBarDistribution, upstream.FullSupportBarDistribution)
    )
    torch.testing.assert_close(actual, expected)
    with pytest.raises(ValueError, match="NaN"):
        FullSupportBarDistribution(d.borders, ignore_nan_targets=False)(logits, y)


def test_forward_appends_mean_prediction_loss():
    d = make_random_bars((2, 3), 20, torch.float64)
    criterion = FullSupportBarDistribution(d.borders)
    auxiliary = upstream.FullSupportBarDistribution(d.borders).mean_loss(d.logits, d.logits[0])
    expected = torch.cat([criterion(d.logits, Y), auxiliary])
    torch.testing.assert_close(criterion(d.logits, Y, d.logits[0]), expected)


def make_criterion(borders=THREE_BORDERS, logits=THREE_LOGITS, border_dtype=torch.float32):
    criterion = FullSupportBarDistribution(torch.tensor(borders, dtype=border_dtype))
    return criterion, torch.tensor(logits, dtype=torch.float32)


# Where TabPFN's class is wrong: borders and logits, the call, and the expected value.
FAULTS = {
    "lower tail quantile": (make_criterion(), lambda c, x: c.icdf(x, 0.125), -2),
    "upper tail quantile": (make_criterion(), lambda c, x: c.ucb(x, 0.0, 0.125), 2),
    "expected improvement": (make_criterion(), lambda c, x: c.ei(x, 0.0), 0.6707),
    "far quantile": (make_criterion(), lambda c, x: c.icdf(x, 1e-8), -9.141),
    "far cdf": (make_criterion(), lambda c, x: c.cdf(x, torch.tensor([-10.0])), 3.19e-10),
    "float64 borders": (
        make_criterion(border_dtype=torch.float64),
        lambda c, x: c.pi(x, 0.3),
        0.425,
    ),
    "crps": (make_criterion(), lambda c, x: c.bars(x).crps(0), 0.3783),
    "offset variance": (
        make_criterion([1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3], [-INF, 0, -INF]),
        lambda c, x: c.variance(x),
        1 / 12,
    ),
    "masked point mass": (
        make_criterion([0, 1, 1, 2, 3], [0, -INF, 3, 0]),
        lambda c, x: c.ei(x, 0.5),
        1.034,
    ),
    "tiny scale": (
        make_criterion([-1e-9, 0, 1e-9], [0, 0]),
        lambda c, x: -c(x, torch.tensor(1e-9)),
        19.18,
    ),
    "mode": (make_criterion([0, 1, 2, 3], [0.5, 0, -5]), lambda c, x: c.mode(x), 1.5),
}


@pytest.mark.parametrize(("subject", "call", "expected"), FAULTS.values(), ids=FAULTS)
def test_criterion_is_correct_where_upstream_is_not(subject, call, expected, device):
    criterion, logits = copy.deepcopy(subject)
    with torch.device(device):
        actual = call(criterion.to(device), logits.to(device))
    assert actual.item() == pytest.approx(expected, rel=2e-4, abs=0)


def test_median_has_finite_gradient():
    criterion, logits = make_criterion([0, 1, 2, 3, 4], [0, 0, 0, 0])
    (actual,) = torch.autograd.grad(criterion.median(logits.requires_grad_()), logits)
    # The median lies on a border, and takes the density on its left.
    assert actual.tolist() == pytest.approx([-0.5, -0.5, 0.5, 0.5])


@pytest.mark.parametrize("level", [95, -0.1, [0.5, 95]], ids=str)
def test_icdf_rejects_levels_outside_unit_interval(level):
    criterion, logits = make_criterion()
    with pytest.raises(ValueError, match="between 0 and 1"):
        criterion.icdf(logits, level)


def test_nan_affects_only_its_own_row():
    criterion, logits = make_criterion(logits=[THREE_LOGITS, [0, NAN, 0], THREE_LOGITS])
    assert criterion.cdf(logits, torch.zeros(1)).isnan().flatten().tolist() == [False, True, False]
    assert criterion.pdf(logits[::2], torch.tensor([NAN, 0])).tolist() == pytest.approx(
        [NAN, 0.25], nan_ok=True
    )


def test_criterion_rejects_mismatched_sizes():
    criterion, logits = make_criterion()
    with pytest.raises(ValueError, match="2 buckets"):
        criterion.icdf(logits[:2], 0.5)
    with pytest.raises(ValueError, match="one target for each row"):
        criterion(logits, torch.zeros(2))


def test_forward_leaves_losses_per_bucket_zero():
    criterion, logits = make_criterion()
    for _ in range(130):
        criterion(logits, torch.tensor(0.5))
    assert not criterion.losses_per_bucket.any()


def test_pi_and_ei_support_minimisation():
    criterion, logits = make_criterion([0, 1, 1, 2, 3], [0, 0, 0, 0])
    assert criterion.pi(logits, 1.0, maximize=False).item() == pytest.approx(0.25)
    assert criterion.pi(logits, 1.0).item() == pytest.approx(0.5)
    assert criterion.pi(logits, torch.tensor([-INF, INF]), maximize=False).tolist() == [0, 1]
    gain = criterion.ei(logits, 0.3) - criterion.ei(logits, 0.3, maximize=False)
    assert gain.item() == pytest.approx(criterion.mean(logits).item() - 0.3)


def test_icdf_and_sample_take_many_levels_and_draws(dtype, device):
    d = make_random_bars((2, 3), 20, dtype, device)
    criterion = FullSupportBarDistribution(d.borders)
    assert torch.equal(criterion.icdf(d.logits, [0.1, 0.9])[..., 1], criterion.icdf(d.logits, 0.9))
    one = criterion.sample(d.logits)
    assert (one.shape, one.dtype, one.device) == ((2, 3), dtype, device)
    draws = [criterion.sample(d.logits, count=7, generator=torch.manual_seed(1)) for _ in range(2)]
    assert draws[0].shape == (7, 2, 3)
    assert torch.equal(*draws)


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
def test_icdf_of_single_level_tensor_has_upstream_shape(batch):
    d, level = make_random_bars(batch, 20, torch.float64), torch.tensor([0.3], dtype=torch.float64)
    expected = upstream.BarDistribution(d.borders).icdf(d.logits, level if batch else 0.3)
    torch.testing.assert_close(BarDistribution(d.borders).icdf(d.logits, level), expected)
    assert BarDistribution(d.borders).icdf(d.logits, [0.3]).shape == (*batch, 1)


@pytest.mark.parametrize("shape", [(2, 1), (2,), (2, 3)])
def test_sample_takes_per_row_temperatures(shape, device):
    criterion, logits = make_criterion([0, 1, 2, 3], [[0, 1, 0], [0, 1, 0]])
    t = torch.tensor([0.25, 4], device=device)
    each = t if len(shape) == 1 else t[:, None].expand(shape)
    draws = criterion.to(device).sample(logits.to(device), t=each, count=20_000)
    in_the_middle = ((draws > 1) & (draws < 2)).float().mean(0)
    torch.testing.assert_close(in_the_middle, 1 / (1 + 2 * (-1 / t).exp()), rtol=0, atol=0.012)
    assert criterion.sample(logits.to(device), t=each).shape == (2,)
    with pytest.raises(ValueError, match="positive"):
        criterion.sample(logits.to(device), t=each - 0.25)


def test_criterion_subclasses_module():
    criterion, logits = make_criterion()
    assert set(criterion.state_dict()) == {"borders", "losses_per_bucket"}
    restored = pickle.loads(pickle.dumps(copy.deepcopy(criterion)))
    restored.to(torch.float64)
    restored.borders += 1
    assert restored.mean(logits).dtype == torch.float64
    assert restored.mean(logits).item() == pytest.approx(1)
