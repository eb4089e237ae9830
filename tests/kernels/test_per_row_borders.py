"""A batch with per-row borders gives the same results as its single rows."""

import pytest
import torch

from bardist import Bars, mix
from samples import DETERMINISTIC, DIFFERENTIABLE, assert_same, make_random_bars

TAILS = [True, False, (True, False), (False, True)]


def make_per_row_bars(batch, buckets, dtype=torch.float32, device="cpu", **options):
    """Rows with different scales and locations, and some inner buckets of zero width."""
    widths = torch.rand(*batch, buckets, dtype=torch.float64) + 0.01
    widths[..., 1:-1] *= torch.rand(*batch, 1) < torch.rand(*batch, max(buckets - 2, 0)) + 0.7
    widths *= torch.randn(*batch, 1).exp() * 6 / buckets
    borders = torch.cat([torch.randn(*batch, 1) - 2, widths], -1).cumsum(-1)
    logits = 2 * torch.randn(*batch, buckets, dtype=dtype)
    return Bars(logits.to(device), borders.to(device, dtype), **options)


def select_row(d, logits, row):
    return Bars(logits[row], d.borders[row].clone(), d.tails, d.temperature, d.log_weights)


@pytest.mark.parametrize(("rows", "buckets"), [(3, 1), (37, 3), (19, 40), (5, 700)])
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_batch_matches_single_rows(name, rows, buckets, dtype, device):
    method, tails = DETERMINISTIC[name], TAILS[(rows + len(name)) % 4]
    options = {"tails": tails, "temperature": 0.8, "log_weights": torch.randn(buckets).tolist()}
    d = make_per_row_bars((rows,), buckets, dtype, device, **options)
    logits = d.logits.requires_grad_()
    batched = method(d)
    separate = torch.stack([method(select_row(d, logits, row)) for row in range(rows)])
    assert_same(batched, separate)
    if name in DIFFERENTIABLE:
        weights = torch.rand_like(batched) * batched.isfinite()
        assert_same(*(torch.autograd.grad(x, logits, weights) for x in (batched, separate)))


@pytest.mark.parametrize("method", [Bars.cdf, Bars.crps, Bars.log_prob, Bars.icdf])
@pytest.mark.parametrize("shape", [(), (600,)], ids=["one", "many"])
def test_per_row_values_and_their_gradients_match_single_rows(method, shape, device):
    d = make_per_row_bars((2, 21), 9, device=device)
    values = torch.rand(*shape, 2, 21, device=device, requires_grad=True)
    rows = [(i, j) for i in range(2) for j in range(21)]
    separate = [method(select_row(d, d.logits, row), values[(..., *row)]) for row in rows]
    batched, separate = method(d, values), torch.stack(separate, -1).unflatten(-1, (2, 21))
    assert_same(batched, separate)
    assert_same(method(d, values.detach()), separate)
    assert_same(*(torch.autograd.grad(x.sum(), values) for x in (batched, separate)))


def test_draws_equal_shifted_draws_on_shared_borders(device):
    d = make_random_bars((7,), 30, torch.float64, device)
    shifts = torch.arange(7.0, device=device)
    logits, results = d.logits.requires_grad_(), []
    for bars, shift in ((d, shifts), (Bars(d.logits, d.borders + shifts[:, None]), 0)):
        draws = bars.rsample((50,), generator=torch.manual_seed(1)) + shift
        results.append((draws, *torch.autograd.grad(draws.square().sum(), logits)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("logits_batch", "borders_batch"),
    [
        ((3, 4), (4,)),
        ((3, 4), (3, 1)),
        ((), (3,)),
        ((3, 1), (2, 1, 4)),
        ((3,), (1, 1)),
        ((0,), (0,)),
    ],
)
def test_borders_broadcast_against_logits(logits_batch, borders_batch, device):
    logits = torch.randn(*logits_batch, 6, device=device, requires_grad=True)
    borders = make_per_row_bars(borders_batch, 6, device=device).borders
    batch = torch.broadcast_shapes(logits_batch, borders_batch)
    d = Bars(logits, borders)
    dense = Bars(logits.expand(*batch, 6).contiguous(), borders.expand(*batch, 7).contiguous())
    assert d.batch_shape == batch
    assert_same(d.crps(0.1), dense.crps(0.1))
    assert_same(*(torch.autograd.grad(x.crps(0.1).sum(), logits) for x in (d, dense)))
    target = make_random_bars(logits_batch, 6, device=device)
    assert_same(target.rebin(borders).probs, target.expand(batch).rebin(dense.borders).probs)
    assert_same(mix([target, target], borders).mean, target.rebin(borders).mean)


def test_strided_borders_match_contiguous_ones(device):
    d = make_per_row_bars((5,), 8, device=device)
    wider = torch.cat([d.borders, d.borders], -1)
    for borders in (
        d.borders.T.contiguous().T,
        wider[:, :9],
        wider.repeat_interleave(2, 0)[::2, 9:],
    ):
        assert_same(Bars(d.logits, borders).crps(0.1), d.crps(0.1))
        assert_same(d.rebin(borders).logits, d.rebin(d.borders).logits)


@pytest.mark.parametrize("shared", [False, True])
def test_rebin_onto_per_row_borders_matches_single_rows(shared, dtype, device):
    d = (make_random_bars if shared else make_per_row_bars)((9,), 40, dtype, device)
    target, logits = make_per_row_bars((9,), 40, dtype, device).borders, d.logits.requires_grad_()
    target[4] = d[4].borders
    batched = d.rebin(target).probs
    separate = torch.stack([d[row].rebin(target[row]).probs for row in range(9)])
    assert_same(batched, separate)
    weights = torch.rand_like(batched)
    assert_same(*(torch.autograd.grad(x, logits, weights) for x in (batched, separate)))


def test_indexing_expand_and_to_keep_per_row_borders(device):
    d = make_per_row_bars((4, 3), 6, device=device, tails=(False, True))
    for rows in (1, slice(1, 3), [3, 0], (1, 2), (..., 0), None, d.mean > d.mean.median()):
        assert_same(d[rows].mean, d.mean[rows])
    assert_same(d[:, :1].expand((2, 4, 5)).mean, d.mean[:, :1].expand(2, 4, 5))
    torch.testing.assert_close(d.to("cpu").mean, d.mean.cpu())


def test_expanded_borders_are_not_copied():
    d = make_random_bars((8, 8), 2000)
    with torch.profiler.profile(profile_memory=True) as profile:
        median = Bars(d.logits, d.borders.expand(8, 8, -1)).median
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 1000
    assert_same(median, d.median)
    assert d.expand((3, 8, 8))[1:].borders is d.borders


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_vmap_maps_logits_and_borders(name, device):
    d = make_per_row_bars((4, 3), 9, device=device, tails=(False, True))

    def method(logits, borders):
        return DETERMINISTIC[name](Bars(logits, borders, d.tails))

    logits, borders = d.logits, d.borders
    assert_same(torch.vmap(method, 1, 1)(logits, borders), method(logits, borders))
    assert_same(torch.vmap(method, (0, None))(logits, borders[0]), method(logits, borders[0]))
    mapped = torch.vmap(method, (None, 0))(logits[0], borders[:, 0])
    assert_same(mapped, method(logits[0], borders[:, :1]))


def test_vmap_of_grad_maps_and_validates_borders(device):
    d = make_per_row_bars((4,), 9, device=device)

    def compute_score(logits, borders):
        return Bars(logits, borders).crps(0.3).sum()

    mapped_gradient = torch.vmap(torch.func.grad(compute_score))
    assert_same(
        mapped_gradient(d.logits, d.borders), torch.func.grad(compute_score)(d.logits, d.borders)
    )
    d.borders[2, 3] = -100
    with pytest.raises(ValueError, match="sorted"):
        mapped_gradient(d.logits, d.borders)


def test_ops_accept_tails_as_bool_or_pair(device):
    d = make_per_row_bars((2, 3), 5, device=device)
    for tails in TAILS:
        actual = torch.ops.bardist.summarize(d.logits, d.borders[0], None, 1.0, tails, "mean")
        assert_same(actual[..., 0], Bars(d.logits, d.borders[0], tails).mean)
    with pytest.raises(ValueError, match="pair"):
        torch.ops.bardist.summarize(d.logits, d.borders, None, 1.0, [True], "mean")
    with pytest.raises(ValueError, match="do not broadcast"):
        torch.ops.bardist.summarize(d.logits[0], d.borders, None, 1.0, True, "mean")
