"""`Bars` as a `torch.distributions.Distribution`, a container of rows and a Python object."""

import base64
import copy
import io
import math
import pickle
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats
from torch.autograd import gradcheck
from torch.distributions import constraints, kl_divergence

from bardist import Bars
from oracle.oracle import BarOracle
from samples import assert_same, make_random_bars, make_three_bucket_bars

pytestmark = pytest.mark.filterwarnings("error")

INF = math.inf


def test_log_probs_are_finite_where_probs_underflow(dtype, device):
    d = Bars(torch.tensor([-4000, 0, 2], dtype=dtype, device=device), range(4), True, 2, [0, 1, 0])
    assert d.log_probs.tolist() == pytest.approx(np.array([-2001, 0, 0]) - math.log(2))


@pytest.mark.parametrize("tails", [True, False, (False, True)])
def test_kl_divergence_matches_quadrature(tails, device):
    borders, (x, y) = [-2, -1, 0.5, 0.5, 3, 4], np.random.default_rng(0).normal(size=(2, 5))
    p, q = BarOracle(borders, x, tails), BarOracle(borders, y, tails)

    def integrand(point):
        log_p, log_q = float(p.log_prob(point)), float(q.log_prob(point))
        return math.exp(log_p) * (log_p - log_q) if log_p > -INF else 0

    pieces = [(-20, -2), (-2, -1), (-1, 0.5), (0.5, 3), (3, 4), (4, 20)]
    expected = integrand(0.5) + sum(integrate.quad(integrand, *piece)[0] for piece in pieces)
    actual = kl_divergence(*(Bars(torch.tensor(z, device=device), borders, tails) for z in (x, y)))
    assert actual.item() == pytest.approx(expected, rel=1e-9)


def test_kl_divergence_handles_edge_case_rows(dtype, device):
    def divergence(x, y, borders=(0, 1, 2, 3)):
        logits = torch.tensor([x, y], dtype=dtype, device=device)
        return kl_divergence(Bars(logits[0], borders), Bars(logits[1], borders)).item()

    assert divergence([0, 0, -INF], [0, 0, 0]) == pytest.approx(math.log(1.5))
    assert divergence([0, 0, -INF], [0, 0, -INF]) == 0
    assert divergence([0, 0, -2000], [0, 0, -INF]) == INF
    assert divergence([0, -INF, -INF], [-2000, 0, -INF]) == pytest.approx(2000)
    assert math.isnan(divergence([0, math.nan, 0], [0, 0, -INF]))
    assert math.isnan(divergence([0, 0, 0], [-INF, -INF, -INF]))
    # Two buckets without width at one position are one point mass.
    assert divergence([0, -INF, 0], [-INF, 0, 0], [1, 1, 1, 2]) == 0
    assert divergence([0, 0, -INF], [-2000, -2000, 0], [1, 1, 1, 2]) == pytest.approx(
        2000 - math.log(2)
    )
    assert math.isnan(divergence([0, math.nan, 0], [0, 0, 0], [1, 1, 1, 2]))


def test_kl_divergence_broadcasts_and_passes_gradcheck(device):
    borders, mask = [[0, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 2]], [0, 0, -INF, 0, -INF]

    def divergence(x, y):
        return kl_divergence(Bars(x, borders, log_weights=mask), Bars(y, borders, temperature=2))

    x, y = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((2, 5), (3, 1, 5))
    )
    assert divergence(x, y).shape == (3, 2)
    assert gradcheck(divergence, (x, y))


@pytest.mark.parametrize("buckets", [1, 3, 51, 128, 129, 5000])
def test_kl_divergence_and_its_gradients_match_torch(buckets, dtype, device):
    p, q = (make_random_bars((19,), buckets, dtype, device, temperature=t) for t in (0.8, 1))
    inputs = p.logits.requires_grad_(), q.logits.requires_grad_()
    log_p, log_q = (p.logits.double() / 0.8).log_softmax(-1), q.logits.double().log_softmax(-1)
    actual, expected = kl_divergence(p, q), (log_p.exp() * (log_p - log_q)).sum(-1).to(dtype)
    error = 4e-6 if dtype is torch.float32 else 1e-13
    torch.testing.assert_close(actual, expected, rtol=error, atol=error)
    weights = torch.rand_like(actual)
    gradients = (torch.autograd.grad(each, inputs, weights) for each in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=error, atol=error)
    assert not kl_divergence(p, p).any()
    both = torch.autograd.grad(kl_divergence(p, q), inputs, weights)
    for variable, other in ((0, 1), (1, 0)):
        inputs[variable].requires_grad_(), inputs[other].requires_grad_(False)
        (single_gradient,) = torch.autograd.grad(kl_divergence(p, q), inputs[variable], weights)
        assert torch.equal(single_gradient, both[variable])
    assert torch.equal(kl_divergence(p[7], q[7]), actual[7])


def test_kl_divergence_supports_mixed_dtypes_and_vmap(device):
    p, q = make_random_bars((4, 3), 9, device=device), make_random_bars((4, 3), 9, device=device)
    expected = kl_divergence(p, q)
    for one, other in ((p.to(torch.float64), q), (p, q.to(torch.float64))):
        mixed = kl_divergence(*(Bars(d.logits, p.borders) for d in (one, other)))
        torch.testing.assert_close(mixed, expected.double(), rtol=1e-5, atol=1e-5)

    def divergence(x, y):
        return kl_divergence(Bars(x, p.borders), Bars(y, p.borders))

    assert torch.equal(torch.vmap(divergence)(p.logits, q.logits), expected)
    over_q = torch.vmap(divergence, (None, 0))(p.logits[0], q.logits[:, 0])
    assert torch.equal(over_q, kl_divergence(p[0], q[:, :1]))


def test_kl_divergence_requires_equal_borders_and_tails():
    d = make_random_bars((2,), 5)
    for other in (make_random_bars((2,), 6), d.affine(2), Bars(d.logits, d.borders, (True, False))):
        with pytest.raises(ValueError, match="equal borders and tails; replace q"):
            kl_divergence(d, other)
    with pytest.raises(ValueError, match="do not broadcast"):
        kl_divergence(d, make_random_bars((3,), 5))
    bounded = [Bars(d.logits, [0, 0, 1, 2, 3, 4], tails) for tails in (True, (False, True))]
    assert kl_divergence(*bounded).tolist() == [0, 0]


def test_pit_is_uniform_with_74_percent_zeros(dtype, device):
    zeros = 0.54 + 0.4 * torch.rand(20_000, 1, dtype=dtype, device=device)
    d = Bars(torch.cat([zeros, (1 - zeros).expand(-1, 2) / 2], 1).log(), [0, 0, 100, 1000])
    y = d.sample()
    assert (y == 0).double().mean().item() == pytest.approx(0.74, abs=0.01)
    assert stats.kstest(d.pit(y).cpu(), "uniform").pvalue > 0.01
    assert stats.kstest(d.cdf(y).cpu(), "uniform").pvalue < 1e-9


def test_pit_is_the_cdf_away_from_point_masses(device):
    d = make_random_bars((2, 3), 9, device=device)
    for y in (0.3, [[[-INF]], [[INF]], [[math.nan]], [[0]]], torch.randn(3, device=device)):
        torch.testing.assert_close(d.pit(y), d.cdf(y), equal_nan=True)


def test_pit_follows_its_generator_and_has_a_gradient(device):
    def pit(logits):
        d = Bars(logits, [0, 0.1, 0.1, 1])
        return d.pit([[0.1], [0.5]], generator=torch.Generator().manual_seed(1))

    logits = torch.zeros(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    state, (first, second) = torch.get_rng_state(), pit(logits)[0].tolist()
    assert first != second
    assert 1 / 3 < min(first, second) < max(first, second) < 2 / 3
    assert torch.equal(torch.get_rng_state(), state)
    assert gradcheck(pit, logits)


def test_to_frame_labels_summaries_and_quantiles(device):
    d = make_random_bars((2, 3), 9, device=device)
    d.logits.requires_grad_()
    frame = d[0].to_frame(index=pd.Index(list("abc"), name="policy"))
    assert list(frame.columns) == ["mean", "stddev", "5%", "50%", "95%"]
    expected = [d.mean, d.stddev, d.icdf(0.05), d.median, d.icdf(0.95)]
    assert frame.loc["b"].tolist() == [column[0, 1].item() for column in expected]
    assert frame.index.name == "policy"
    assert d.to_frame(np.float32([0.07, 0.995])).loc[(1, 2)].index.tolist()[2:] == ["7%", "99.5%"]
    assert d.to_frame().loc[(1, 0), "mean"] == d.mean[1, 0].item()
    assert (d[0, 0].to_frame(0.5).shape, d[0, :0].to_frame([]).shape) == ((1, 3), (0, 2))
    with pytest.raises(ValueError, match="2 labels, but there are 3 rows"):
        d[0].to_frame(index=[1, 2])
    with pytest.raises(ValueError, match="between 0 and 1"):
        d.to_frame([5, 95])


def test_to_casts_logits_and_never_rounds_borders(device):
    d = make_random_bars((3,), 9, temperature=2, log_weights=range(9), tails=(True, False))
    expected = Bars(d.logits.double(), d.borders.double(), (True, False), 2, range(9)).mean
    for wide in (d.to(torch.float64), d.to(dtype=torch.float64), d.to(device, torch.float64)):
        assert wide.logits.dtype == wide.borders.dtype == torch.float64
        torch.testing.assert_close(wide.mean.cpu(), expected, rtol=1e-12, atol=0)
    timestamps = d.affine(1, 1.7e9)
    assert timestamps.to(torch.bfloat16).logits.dtype == torch.bfloat16
    assert_same(timestamps.to(torch.float32).stddev, timestamps.stddev)
    with pytest.raises(TypeError, match="logits must be float"):
        d.to(torch.int64)


def test_support_follows_borders_and_tails(device):
    def check_support(d):
        points = torch.tensor([-9, -2, 2, 9], device=device).view(4, *[1] * len(d.batch_shape))
        return d.support.check(points).int().tolist()

    d = make_three_bucket_bars(device=device)
    assert d.support is constraints.real
    assert check_support(Bars(d.logits, d.borders, False)) == [0, 1, 1, 0]
    assert check_support(Bars(d.logits, d.borders, (True, False))) == [1, 1, 1, 0]
    assert check_support(Bars(d.logits[:1], [-2, 2])) == [0, 1, 1, 0]
    claims = Bars(d.logits, [-2, -2, 0, 1])
    assert check_support(claims) == [0, 1, 1, 1]
    assert isinstance(claims.support, constraints.greater_than_eq)
    per_row = Bars(d.logits, [[-2, -2, 0, 1], [0, 1, 2, 2]])
    assert check_support(per_row) == [[0, 1], [1, 1], [1, 1], [1, 0]]


class Named(Bars):
    def __init__(self, name):
        super().__init__(torch.zeros(1, 3), range(4))
        self.name = name


def test_expand_keeps_a_subclass_and_fills_an_instance():
    d = Named("claims")
    expanded = d.expand((2, 4))
    assert (type(expanded), expanded.name, expanded.mean.shape) == (Named, "claims", (2, 4))
    assert d.batch_shape == (1,)
    instance = Named.__new__(Named)
    assert d.expand((5,), instance) is instance
    assert_same(instance.mean, d.mean.expand(5))


def test_bars_has_len_but_is_a_truthy_scalar_object():
    d = make_random_bars((3, 2), 5)
    assert (len(d), len(d[0]), len(d[:0]), len(list(d))) == (3, 2, 0, 3)
    with pytest.raises(TypeError, match="no len"):
        len(d[0, 0])
    assert d[:0]
    assert d[0, 0]
    assert np.asarray(d).item() is d
    for holder in (np.array([d, d], object), np.array([d, d[0]], object), pd.Series([d, d])):
        assert holder.shape == (2,)
        assert holder[0] is d
    with pytest.raises(TypeError, match="not a numeric array"):
        np.asarray(d, float)
    with pytest.raises(TypeError, match="points must be an array of real numbers"):
        d.cdf(d)


def test_pickle_excludes_rows_outside_the_view():
    d = make_random_bars((2000,), 50)
    per_row = Bars(d.logits, d.borders + torch.rand(2000, 1))
    trainable = Bars(d.logits[:2].requires_grad_(), d.borders)
    for part in (d[:2], per_row[5], d[::1000], per_row[:1].expand((9000,)), trainable):
        saved = pickle.dumps(part)
        assert len(saved) < 3000
        assert_same(pickle.loads(saved).mean, part.mean)
    assert copy.deepcopy(trainable).logits.requires_grad
    assert copy.copy(d[:2]).logits.data_ptr() == d.logits.data_ptr()


def test_torch_load_accepts_bars_with_weights_only():
    d = make_random_bars((3,), 9, temperature=2, log_weights=range(9), tails=(False, True))
    torch.save({"forecast": d}, file := io.BytesIO())
    file.seek(0)
    assert_same(torch.load(file, weights_only=True)["forecast"].crps(0.3), d.crps(0.3))


@pytest.mark.filterwarnings("ignore:You are using `torch.load`")
def test_pickle_of_release_0_1_0_loads():
    d = pickle.loads(zlib.decompress(base64.b64decode(PICKLE_OF_0_1_0)))
    expected = Bars(torch.tensor([[0.0, 1, 2], [3, 1, 0]]), [0, 1, 2, 4], False, 2, [0, 0.5, 0])
    assert len(d) == 2
    assert_same(d[1].crps(0.3), expected[1].crps(0.3))
    assert d.rebin([0, 2, 4]).tails is False


PICKLE_OF_0_1_0 = """
eNrVlDtv2zAQx/WyXdhxEDRdCnToqCxCo9hJPMUwgnQQ+koWLQWhB2uxUESTOrlIAQPu4CAptJXd+gH6Sfo5unbrWqBDT34U
Dep8gBwE8nj6H3X8keLU+vzN0uZWtsNAxiwHh6CTq9IaVN0ntfNBTZRd1lM+ZIDxDeAyShxSAEtxeJ9IGhYsjQnQLOeSjF1M
ssv2QpZjFwypKrdIyoOYvJH8nIQXQKupB9u6pk2Nj83095eTX4/ffn350Jkaz36Y2E6EZvtbWNhIcuART8mYypzxTOgo8Nv4
JmUAKSU0i1mQCePKb2IQLkaU5Ow9zYU5EZbt1zCYJ1yCqHmGb+KIZSDqnuVXK095NhQNzyoK/KbtNyrxomShRfMlNE+wcDhb
BJtC9zdR0+t0Dne7nd1ex32y3xGLeaNRIUyv/hyE9Qpney20dVo9cOravzY9wqaPT3/pa2qmTpWneYZnXirP9PRLdV22kEFK
I0AEiL31QsZU0viYRVBt0qkCzCkbIa/iuUru2Ulr8Ogu8D3mRZjS9YDdrts7cA9vALZuAbzSImBLW2c/j5ZOf9Ft9VegrZny
9Jm6TrZXIGsQVMcbsQM9H1EZQCGperrM1MoW/g7kHWXDBFawH9x52Ht7+wdd9wZs8zbYSy3CNtfC/r6C/fc0m/9B3sCrBqKE
5EkwohXzqkS8ec5wxXioPWM2z0UdHdMMlrrE2ZlHN8k4SFkcACWBHObqqgidP6C3YpA=
"""
