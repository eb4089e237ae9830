"""`mix` and `rebin`, against weighted sums of the 50-digit oracle's results."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from exact_distribution import ExactDistribution
from forecasts import BOTH_LAYOUTS, ROWS, assert_matches_exact, get_exact_rows, make_edge_case_bars
from torch.autograd import gradcheck
from torch.distributions import kl_divergence

from bardist import Bars, mix
from bardist._transforms import union
from oracle.oracle import BarOracle
from samples import assert_same, make_edge_case_row, make_random_bars

INF = math.inf


def make_zero_inflated(zeros, borders, device="cpu"):
    """Rows with that mass at 0, as the estimators build them: the flags promise both tails."""
    zeros, count = np.array(zeros)[:, None], len(borders) - 2
    probs = np.c_[zeros, np.repeat((1 - zeros) / count, count, 1)]
    return Bars(torch.tensor(probs, device=device).log(), borders)


def test_mix_and_rebin_preserve_point_mass(dtype, device):
    z = Bars(torch.tensor([0.6, 0.4], dtype=dtype, device=device).log(), [0, 0, 1], tails=False)
    for same in (mix([z], z.borders), mix([z]), z.rebin([-1, 0, 0, 0, 0.5, 1])):
        assert (same.cdf(0).item(), same.mean.item()) == pytest.approx((0.6, 0.2))
    assert z.rebin([-1, 0, 0, 0, 1]).probs.tolist() == pytest.approx([0, 0.6, 0, 0.4])
    assert z.affine(-1).rebin([-1, 0, 0, 0]).probs.tolist() == pytest.approx([0.4, 0.6, 0])
    assert z.rebin([-1, 0, 1]).probs.tolist() == pytest.approx([0, 1])


def test_weighted_mix_preserves_probability_of_zero(device):
    a = make_zero_inflated([0.75, 0.2], [0, 0, 100, 900, 5000], device)
    b = make_zero_inflated([0.55, 0.9], [0, 0, 40, 700], device)
    mixture = mix([a, b], weights=[70, 30])
    assert mixture.cdf(0).tolist() == pytest.approx([0.69, 0.41], rel=1e-13)
    assert mixture.log_prob(0).exp().tolist() == pytest.approx([0.69, 0.41], rel=1e-13)
    assert mixture.cdf(-1e-300).tolist() == [0, 0]
    assert mixture.quantiles([0, 1]).tolist() == [[0, INF]] * 2


def test_mix_and_rebin_keep_bounded_side_bounded(device):
    claims, grid = make_zero_inflated([0.45], [0, 0, 500, 9000], device), np.linspace(0, 60000, 61)
    for moved in (claims.rebin(grid), mix([claims, claims], grid)):
        assert moved.probs.shape == (1, 60)
        assert moved.quantiles([0, 1]).tolist() == [[0, INF]]
    assert claims.affine(-1).rebin(-grid[::-1]).quantiles([0, 1]).tolist() == [[-INF, 0]]
    assert Bars(claims.logits[:, :1], [3, 4]).rebin(grid).tails is False
    assert mix([claims, claims.affine(-1)], grid).tails is True
    assert Bars(claims.logits.expand(2, 3), [[0, 0, 1, 2], [1, 1, 2, 3]]).rebin(grid).tails == (
        False,
        True,
    )
    for tails in (True, False, (True, False)):
        assert claims.rebin(grid, tails).tails == mix([claims], grid, tails=tails).tails == tails


def test_rebin_in_graph_raises_if_tail_flags_are_wrong():
    from torch.fx.experimental.proxy_tensor import make_fx

    def get_lowest(borders, tails=None):
        return Bars(torch.zeros(3), borders).rebin([0, 2, 4], tails).icdf(0)

    open_below, bounded = torch.tensor([0.0, 1, 2, 3]), torch.tensor([1.0, 1, 2, 3])
    traced = make_fx(lambda borders: get_lowest(borders))(open_below)
    assert traced(open_below) == -INF
    with pytest.raises(RuntimeError, match="pass tails="):
        traced(bounded)
    assert make_fx(lambda borders: get_lowest(borders, (False, True)))(open_below)(bounded) == 0


def assert_is_mixture(mixture, oracles, weights):
    """Exact where no member has a tail; within 1e-4 elsewhere."""

    def compute_average(name, *args):
        return sum(w * getattr(x, name)(*args) for w, x in zip(weights, oracles, strict=True))

    accuracy = 1e-4 if any(oracle.tail for oracle in oracles) else 1e-11
    mean = compute_average("mean")
    between = sum(w * (x.mean() - mean) ** 2 for w, x in zip(weights, oracles, strict=True))
    stddev = float((compute_average("variance") + between) ** 0.5)
    assert abs(mixture.mean.item() - mean) <= accuracy * stddev + 4 * np.spacing(abs(float(mean)))
    assert mixture.stddev.item() == pytest.approx(stddev, rel=accuracy, abs=1e-30)

    levels = (1e-6, 0.01, 0.2, 0.5, 0.7, 0.995)
    points = [float(x.icdf(q)) for x in oracles for q in levels]
    points += [float(x.b[k]) for x in oracles for k in (0, 1, x.K // 2, -2, -1)]
    points += np.nextafter(points, -INF).tolist()
    for y, actual in zip(points, mixture.cdf(points).tolist(), strict=True):
        in_tail = any(
            (0 in x.tail and y < x.b[1]) or (x.K - 1 in x.tail and y > x.b[-2]) for x in oracles
        )
        assert abs(actual - compute_average("cdf", y)) <= (1e-4 if in_tail else 1e-11)
    ends = [min(x.domain[0] for x in oracles), max(x.domain[1] for x in oracles)]
    assert mixture.quantiles([0, 1]).tolist() == ends


@pytest.mark.parametrize("seed", range(30))
def test_mix_on_union_matches_oracle(seed, device):
    rows = [make_edge_case_row(3 * seed + i) for i in range(1 + seed % 3)]
    weights = np.random.default_rng(seed).random(len(rows)) * 7
    members = [Bars(torch.tensor(x, device=device), b, tails) for b, x, tails in rows]
    mixture = mix(iter(members), weights=weights)
    assert_is_mixture(mixture, [BarOracle(*row) for row in rows], weights / weights.sum())


@pytest.mark.parametrize("tails", [False, None], ids=["bounded", "any_tails"])
def test_mix_on_union_matches_exact_distribution(tails, device):
    for seed in range(20):
        layouts = (BOTH_LAYOUTS[(seed >> i) % 2] for i in range(2))
        members = [
            make_edge_case_bars(2 * seed + i, each, device, tails=tails)
            for i, each in enumerate(layouts)
        ]
        weights = np.random.default_rng(seed).random((2, ROWS))
        mixture = mix(members, weights=weights)
        for row, exact_rows in enumerate(zip(*map(get_exact_rows, members), strict=True)):
            members_of_row = zip(weights[:, row], exact_rows, strict=True)
            exact = ExactDistribution(
                (w * float(weight), part)
                for weight, each in members_of_row
                for w, part in each.parts
            )
            assert_matches_exact(mixture[row], exact, 1e-12 if tails is False else 1e-4)


@pytest.mark.parametrize("tails", [True, False, (False, True)])
def test_mix_with_per_row_borders_and_weights_matches_oracle(tails, device):
    borders = [[0, 0, 1, 2, 2], [0, 1, 2, 3, 4], [-9, -8, 0.5, 0.5, 7], [1, 1, 1, 1, 1]]
    a = Bars(torch.randn(4, 4, dtype=torch.float64, device=device), borders, tails)
    b = Bars(torch.randn(4, 3, dtype=torch.float64, device=device), [0, 0, 2, 3], tails)
    far = Bars(a.logits, a.borders + 1e3, tails=False)
    weights = np.array([0.1, 2, 5, 1])
    for members in ([a, b], [a, far], [a, a]):
        mixture = mix(members, weights=[pd.Series(weights, index=[3, 2, 1, 0]), 1])
        for row, weight in enumerate(weights):
            single = [member[row] for member in members]
            oracles = [BarOracle(x.borders.tolist(), x.logits.tolist(), x.tails) for x in single]
            assert_is_mixture(mixture[row], oracles, [weight / (weight + 1), 1 / (weight + 1)])


def test_mix_keeps_common_borders_and_tails(device):
    a, b = (make_random_bars((3,), 9, torch.float64, device) for _ in range(2))
    mixture = mix([a, b], weights=(1, 3))
    assert mixture.borders is a.borders
    torch.testing.assert_close(mixture.probs, (a.probs + 3 * b.probs) / 4, rtol=1e-13, atol=0)
    c, d = Bars(a.logits[:, :3], [0, 1, 5, 6]), Bars(b.logits[:, :5], [0, 1, 2, 2, 5, 6])
    mixture = mix([c, d, d])
    assert mixture.borders.tolist() == [0, 1, 2, 2, 5, 6]
    torch.testing.assert_close(mixture.sf(20), (c.sf(20) + 2 * d.sf(20)) / 3, rtol=1e-12, atol=0)


def test_mix_accepts_each_type_of_weights(dtype, device):
    members = [make_random_bars((2,), 5, dtype, device) for _ in range(2)]
    expected = (members[0].probs + 3 * members[1].probs) / 4
    on_device = torch.tensor([1, 3], device=device)
    arrays = [np.array([1, 3], np.float32), pd.Series([1, 3], index=[1, 0]), [[1, 2], [3, 6]]]
    for weights in (*arrays, on_device, iter([0.5e308, 1.5e308]), [1, on_device[1]]):
        torch.testing.assert_close(mix(members, weights=weights).logits.exp(), expected)


def test_mix_ignores_member_with_zero_weight(device):
    valid = make_random_bars((2,), 5, device=device, tails=False)
    invalid = Bars(valid.logits * torch.tensor([[math.nan], [1]], device=device), valid.borders * 2)
    mixture = mix([invalid, valid], weights=[0, 2])
    assert mixture.tails is False
    assert_same(mixture.logits, mix([valid]).logits)
    assert mix([invalid, valid], weights=[[0, 1], 1]).mean.isfinite().all()
    assert mix([invalid, valid], weights=[[1, 0], 1]).mean.isnan().tolist() == [True, False]


def test_mix_gradients_in_logits_and_weights(device):
    def score(x, y, weights):
        members = [Bars(x, [0, 0, 1, 3]), Bars(y, [[-1, 0.5, 2], [0, 1, 4]])]
        return mix(members, weights=weights).crps(0.7), mix(members, weights=[1, 2]).log_prob(0.7)

    shapes = ((2, 3), (2, 2), (2, 2))
    inputs = [torch.rand(x, dtype=torch.float64, device=device, requires_grad=True) for x in shapes]
    assert gradcheck(score, inputs)


def test_mix_accepts_empty_batch(device):
    empty = Bars(torch.zeros(0, 3, device=device), np.zeros((0, 4)))
    shared = Bars(empty.logits, [0, 1, 2, 3])
    assert mix([empty, shared], weights=[np.zeros(0), 1]).mean.shape == (0,)


VALID = Bars(torch.zeros(2, 3), range(4))
LEARNED = torch.tensor([0.0, 1], requires_grad=True)
ERRORS = [
    ([1, -1], ValueError, "not negative"),
    ([1, math.nan], ValueError, "finite"),
    ([1, [1, INF]], ValueError, "finite"),
    ([1, [1, -0.5]], ValueError, "not negative"),
    ([0, 0], ValueError, "all be zero"),
    ([[1, 0], 0], ValueError, "all be zero, in any row"),
    ([1], ValueError, "more members than the 1 weights"),
    ([0, 0, 1], ValueError, "3 weights, but only 2 members"),
    ([], ValueError, "empty"),
    ([1, [1, 2, 3]], ValueError, "one value for each row"),
    ([1, np.ones((2, 1))], ValueError, "one value for each row"),
    ([1, "2"], TypeError, "real numbers"),
    (0.5, TypeError, "one entry for each member"),
    (pd.DataFrame(np.ones((2, 2))), TypeError, "not a DataFrame"),
    ({1: 0.3, 2: 0.7}, TypeError, "not a dict"),
    (LEARNED, ValueError, "no gradient in weights of exactly zero"),
]


@pytest.mark.parametrize("borders", [None, [0, 1, 5]])
@pytest.mark.parametrize(("weights", "error", "cause"), ERRORS)
def test_mix_rejects_invalid_weights(weights, error, cause, borders):
    with pytest.raises(error, match=cause):
        mix([VALID, VALID], borders, weights)


def test_mix_rejects_gradient_in_borders():
    learned = Bars(VALID.logits, VALID.borders.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="no gradient in"):
        mix([VALID.affine(2), learned])


@pytest.mark.parametrize("weight", [1e-30, 100, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["rebin", "mix", "mix per row"])
def test_gradient_of_near_underflow_bucket_is_accurate_at_any_scale(name, dtype, weight, device):
    """It is divided by the bucket's mass on the way, which may be huge or nearly underflow."""
    min_log_mass = math.log(torch.finfo(dtype).tiny) - 64 * math.log(2)
    gap = 60 if dtype is torch.float32 else 400
    logits = torch.tensor([[0, -gap]] * 2, dtype=dtype, device=device, requires_grad=True)
    row_weight = torch.ones(2, dtype=dtype, device=device, requires_grad=True)
    d = Bars(logits, [-1, 0, 1])
    # The upper tail's mass in [0, 2 * width) is lighter by about that width.
    width = math.exp(min_log_mass + 2 + gap)
    borders = [-1, 0, 2 * width, 1]
    shaped = {
        "rebin": lambda: d.rebin(borders),
        "mix": lambda: mix([d, d], borders),
        "mix per row": lambda: mix([d, d], borders, [row_weight, 1]),
    }[name]()
    selected = shaped.logits[[0, 1], [0, 1]]
    assert min_log_mass < selected[1] < min_log_mass + 3
    (weight * selected).sum().backward()
    expected = torch.tensor([[0.0, 0], [-1, 1]], dtype=dtype, device=device)
    torch.testing.assert_close(logits.grad / weight, expected)
    if name == "mix per row":
        torch.testing.assert_close(row_weight.grad / weight, torch.zeros_like(row_weight))


def test_mix_supports_vectorized_jacobian(device):
    borders = torch.linspace(-2, 2, 8, device=device)

    def mix_logits(logits):
        return mix([Bars(logits, borders), Bars(2 * logits, borders)], [-3, 0, 1, 3]).logits

    logits = torch.randn(3, 7, device=device)
    expected = torch.autograd.functional.jacobian(mix_logits, logits)
    actual = torch.autograd.functional.jacobian(mix_logits, logits, vectorize=True)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("targets", [3, 4, 40, 150, 900])
def test_rebin_gradient_of_batch_matches_single_rows(targets, device):
    """A batch takes a vectorized path, which buckets that reach many targets must leave."""
    borders = torch.linspace(-3, 3, 62, device=device).sinh()
    target = torch.linspace(-12, 8, targets + 1, device=device)
    logits, weights = torch.randn(3, 61, device=device), torch.randn(3, targets, device=device)

    def compute_gradient(rows):
        leaf = logits[rows].requires_grad_()
        return torch.autograd.grad(Bars(leaf, borders).rebin(target).logits, leaf, weights[rows])[0]

    assert torch.equal(
        compute_gradient(slice(None)), torch.stack([compute_gradient(row) for row in range(3)])
    )


@pytest.mark.parametrize(
    "borders", [[0.3, 0.7], [0.7, 0.3], np.array([0.3, 0.7]), [[0.3, 0.4, 0.5], [0.7, 0.6, 0.5]]]
)
def test_mix_rejects_weights_in_the_position_of_borders(borders):
    members = [Bars(torch.zeros(3, 1), [0, 100]), Bars(torch.zeros(3, 1), [50, 113])]
    with pytest.raises(ValueError, match="pass weights by keyword"):
        mix(members, borders)
    with pytest.raises(ValueError, match="pass weights by keyword"):
        mix(iter(members), [0.3, 0.7], tails=False)
    assert mix(members, [0, 120], weights=[1, 1]).mean.tolist() == [60] * 3


def test_mix_accepts_per_row_borders_for_as_many_rows_as_members():
    assert mix([VALID, VALID], [[0, 1, 3], [0, 2, 3]]).borders.shape == (2, 3)


def test_mix_and_rebin_do_not_give_a_bounded_row_a_tail(device):
    logits, grid = torch.zeros(2, 3, device=device), [0, 1, 2, 3, 4]
    d = Bars(logits, [[0, 0, 1, 2], [0, 1, 2, 3]])
    for result in (d.rebin(d.borders), mix([d, d], d.borders), mix([d, d.affine(2)])):
        assert result.quantiles([0, 1]).tolist() == [[0, INF], [-INF, INF]]
    for operation in (lambda: d.rebin(grid), lambda: mix([d, d], grid)):
        with pytest.raises(ValueError, match=r"a lower tail.*pass tails="):
            operation()
    assert d.rebin(grid, tails=(False, True)).icdf(0).tolist() == [0, 0]


def test_rebin_infers_tails_despite_nan_row():
    d = Bars.from_quantiles([0.1, 0.9], [[0, 1], [0, math.nan], [2, 3]])
    assert d.rebin([-1, 1, 4]).tails is True


@pytest.mark.parametrize("borders", [None, [0, 1, 2, 3]])
def test_mix_takes_no_tails_from_member_whose_weights_are_all_zero(borders, device):
    bounded = Bars(torch.zeros(2, 3, device=device), [0, 1, 2, 3], tails=False)
    result = mix([bounded, Bars(bounded.logits, [-5, 1, 2, 9])], borders, [1, np.zeros(2)])
    assert result.tails is False and result.quantiles([0, 1]).tolist() == [[0, 3]] * 2
    assert result.mean.tolist() == pytest.approx([1.5, 1.5])


def test_mix_on_union_takes_each_row_support_from_its_weighted_members(device):
    bounded = Bars(torch.zeros(3, 3, device=device), [0, 1, 2, 3], tails=False)
    members, weights = [bounded, Bars(bounded.logits, [0, 1, 2, 3])], [[1, 1, 0], [0, 1, 1]]
    result = mix(members, weights=weights)
    assert result.quantiles([0, 1]).tolist() == [[0, 3], [-INF, INF], [-INF, INF]]
    assert result.variance[0].item() == pytest.approx(0.75)
    with pytest.raises(ValueError, match="pass tails="):
        mix(members, bounded.borders, weights)


def test_mix_on_union_in_blocks_matches_one_block(device, monkeypatch):
    a = make_random_bars((2, 40), 5, device=device).affine(torch.rand(40, device=device) + 1)
    members = [a, a.clip(0, 1), make_random_bars((2, 40), 7, device=device)]
    weights = [torch.rand(2, 1, device=device), 1, 2]
    expected = mix(members, weights=weights)
    monkeypatch.setattr(union, "MIN_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(union, "BLOCKS_PER_MEMBER", 4)
    actual = mix(members, weights=weights)
    assert_same((actual.logits, actual.borders), (expected.logits, expected.borders))


@pytest.mark.parametrize("has_tails", [False, True])
def test_mix_on_union_of_per_row_borders_peaks_below_twice_the_result(has_tails, monkeypatch):
    monkeypatch.setattr(union, "MIN_BLOCK_ELEMENTS", 2**12)  # as for a large batch
    members = [
        Bars(torch.randn(128, 500), torch.rand(128, 501).cumsum(-1), has_tails) for _ in range(2)
    ]
    with torch.profiler.profile(profile_memory=True) as profile:
        result = mix(members)
    events = (event for event in profile.profiler.kineto_results.events() if event.nbytes())
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    result_bytes = result.logits.nbytes + result.borders.nbytes
    assert result_bytes <= np.cumsum(changes).max() <= 2 * result_bytes


def test_kl_divergence_error_gives_advice_that_works():
    p = Bars(torch.randn(3), [0, 1, 2, 3], tails=False)
    q = Bars(torch.randn(2), [0, 1.5, 3])
    with pytest.raises(ValueError, match=r"q\.rebin\(p\.borders, tails=p\.tails\)"):
        kl_divergence(p, q)
    assert kl_divergence(p, q.rebin(p.borders, tails=p.tails)) > 0
    assert kl_divergence(q, p.rebin(q.borders, tails=q.tails)) > 0


def test_mix_accepts_numpy_views():
    assert_same(mix([VALID.numpy(), VALID]).mean, VALID.mean)


def test_mix_and_rebin_reject_repeated_half_precision_borders():
    borders = torch.linspace(0, 3, 501).bfloat16()
    for operation in (VALID.rebin, lambda borders: mix([VALID], borders)):
        with pytest.raises(ValueError, match="must not repeat"):
            operation(borders)
