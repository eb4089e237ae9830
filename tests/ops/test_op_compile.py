"""The ops under `torch.compile` and `torch.export`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from bardist import Bars, losses, mix
from samples import assert_same, make_random_bars

OPS = torch.ops.bardist


@pytest.fixture(autouse=True)
def fast_inductor_startup():
    """Inductor would first probe each instruction set, by compiling and loading a program."""
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True, "compile_threads": 1}):
        yield


def compute_many_quantities(logits, borders, y):
    d = Bars(logits, borders, temperature=0.9)
    mixed = mix([d, d.affine(-2, 1)], borders)
    scores = d.crps(y) + d.log_prob(y) + d.expected_shortfall(0.1) + mixed.mean + d.entropy()
    per_row = Bars(logits, borders + y[:, None], (False, True)).rebin(2 * borders - y[:, None])
    scores = scores + per_row.crps(y) + mix([d, per_row], borders, [y.exp(), 1]).mean / len(d)
    scores = scores + d.pit(y) + d.to(torch.float64).log_probs[:, 0].float()
    scores = scores + d[1:].interval(0.5).sum() + d.expand((2, *y.shape))[0].stddev
    return scores + d.quantiles([0.1, 0.9]).sum(-1) + d.cdf(y[:2, None]).sum(0) + d.probs[:, 0]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_compile_matches_eager_with_dynamic_shapes(requires_grad, device):
    torch.compiler.reset()
    compiled = torch.compile(compute_many_quantities, fullgraph=True, dynamic=True)
    for rows, buckets in ((5, 9), (7, 30)):
        d = make_random_bars((rows,), buckets, device=device)
        args = (d.logits.requires_grad_(requires_grad), d.borders, torch.randn(rows, device=device))
        actual, expected = compiled(*args), compute_many_quantities(*args)
        torch.testing.assert_close(actual, expected)
        if requires_grad:
            torch.testing.assert_close(
                *(torch.autograd.grad(x.sum(), d.logits) for x in (actual, expected))
            )
    with pytest.raises(ValueError, match="sorted"):
        Bars(d.logits, d.borders.flip(0))


def test_compiled_draws_differ_between_calls(device):
    d = make_random_bars((3,), 9, device=device)
    draw = torch.compile(lambda: (d.sample((4,)), d.sample((4,))), fullgraph=True)
    first, second = draw()
    assert not torch.equal(first, second)
    assert not torch.equal(first, draw()[0])


def test_compiled_autograd_follows_eager_forward(device):
    d = make_random_bars((3,), 9, device=device)
    logits, y = d.logits.requires_grad_(), torch.randn(3, device=device, requires_grad=True)

    def compute_loss():
        op = OPS.summarize(logits, d.borders, None, 1.0, True, "mean")
        return d.crps(y).sum() + mix([d, d], [-1, 0, 1]).mean.sum() + d.mode.sum() + op.sum()

    expected, eager = torch.autograd.grad(compute_loss(), (logits, y)), compute_loss()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: eager.backward(), backend="aot_eager")()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] > 0
    torch.testing.assert_close((logits.grad, y.grad), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_program_exported_without_gradient_is_differentiable(strict, device):
    class Pool(torch.nn.Module):
        def forward(self, logits, borders):
            members = [Bars(logits, borders), Bars(2 * logits, borders + 1)]
            return mix(members, borders, weights=[1, 2]).mean + members[1].rebin(borders).mean

    d = make_random_bars((3,), 9, device=device)
    exported = torch.export.export(Pool(), (d.logits, d.borders), strict=strict).module()
    logits = d.logits.requires_grad_()
    results = [module(logits, d.borders).sum() for module in (exported, Pool())]
    torch.testing.assert_close(*(torch.autograd.grad(result, logits) for result in results))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_float_temperature_does_not_recompile(requires_grad, device):
    d = make_random_bars((3,), 9, device=device)
    logits, y = d.logits.requires_grad_(requires_grad), torch.randn(3, device=device)

    def compute_score(temperature):
        bars = Bars(logits, d.borders, temperature=temperature)
        return losses.crps(y, bars) + bars.mean + bars.probs[:, 0]

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(compute_score, backend=counter, fullgraph=True)
    for step in range(12):
        results = [function(0.5 + step / 7) for function in (compiled, compute_score)]
        torch.testing.assert_close(*results)
        if requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in results))
    assert counter.frame_count <= 2  # one static graph, and one with a symbolic temperature


@pytest.mark.parametrize("strict", [False, True])
def test_ops_export_with_dynamic_batch_and_per_row_borders(strict, device):
    class Scores(torch.nn.Module):
        def forward(self, logits, borders, y):
            rows = (logits, borders, None, 1.0, [1, 1])
            masses = OPS.rebin(*rows, 2 * borders, 1.0)
            return OPS.evaluate(*rows, y, "crps") + OPS.divergence(logits, None, 1.0, masses)

    def make_inputs(row_count):
        d = make_random_bars((row_count,), 9, device=device)
        shifts = torch.randn(row_count, 1, device=device)
        return d.logits, d.borders + shifts, -shifts

    shapes = [{0: torch.export.Dim("batch")}] * 3
    exported = torch.export.export(Scores(), make_inputs(3), dynamic_shapes=shapes, strict=strict)
    for row_count in (2, 9, 10):  # which include the numbers of buckets and of borders
        inputs = make_inputs(row_count)
        assert_same(exported.module()(*inputs), Scores()(*inputs))
