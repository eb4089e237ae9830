"""`bardist.losses` equal the means of the methods, although a CPU fuses their two passes."""

import math

import pandas as pd
import pytest
import torch
from torch.autograd import forward_ad, grad

from bardist import Bars, losses
from samples import assert_same, make_edge_case_row, make_random_bars, make_three_bucket_bars

MEANS = {
    losses.log_loss: lambda y, d: -d.log_prob(y).mean(),
    losses.crps: lambda y, d: d.crps(y).mean(),
}


@pytest.fixture(params=MEANS, ids=lambda loss: loss.__name__)
def loss(request):
    return request.param


def make_batch(rows=(70,), buckets=51, dtype=torch.float32, device="cpu"):
    d = make_random_bars(rows, buckets, dtype, device)
    d.logits.requires_grad_()
    return 2 * torch.randn(rows, dtype=dtype, device=device), d


def assert_matches_method(loss, y, d, factor=1):
    actual, expected = loss(y, d), MEANS[loss](y, d)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert_same(*(grad(each, d.logits, each.new_tensor(factor)) for each in (actual, expected)))


def test_losses_match_known_values(device):
    d = make_three_bucket_bars(device=device, batch=(2,))
    d = Bars(d.logits.clone().requires_grad_(), d.borders, tails=False)
    value = losses.log_loss([0.0, 1.5], d)  # both densities are 1/4
    assert value.item() == pytest.approx(math.log(4))
    expected = d.logits.new_tensor([[1, -2, 1], [1, 2, -3]]) / 8
    torch.testing.assert_close(grad(value, d.logits)[0], expected)
    # The distribution is uniform on [-2, 2], whose CRPS is 1/3 + y^2 / 4.
    assert losses.crps([0.0, 1.5], d).item() == pytest.approx(1 / 3 + 1.5**2 / 8)


@pytest.mark.parametrize("buckets", [1, 2, 7, 8, 51, 128, 129, 256, 257, 1024, 5000])
@pytest.mark.parametrize("rows", [(), (1,), (3, 23)])
def test_loss_matches_method_for_each_bucket_count(loss, device, dtype, buckets, rows):
    assert_matches_method(loss, *make_batch(rows, buckets, dtype, device))


@pytest.mark.parametrize("buckets", [11, 200, 600])
def test_loss_matches_method_with_per_row_borders_weights_and_strides(loss, device, buckets):
    y, d = make_batch(buckets=buckets, device=device)
    borders = d.borders.double() + torch.rand(70, 1, device=device)
    assert_matches_method(loss, y, Bars(d.logits, borders))
    log_weights = torch.randn(buckets, device=device)
    assert_matches_method(loss, y, Bars(d.logits, d.borders, True, 0.7, log_weights))
    strided = y.repeat_interleave(2)[::2]
    assert_matches_method(loss, strided, Bars(d.logits.T.contiguous().T, d.borders))
    assert_matches_method(loss, y, Bars(d.logits[0], d.borders).expand((70,)))


@pytest.mark.parametrize("seed", range(40))
def test_loss_matches_method_on_edge_case_rows(loss, device, dtype, seed):
    borders, logits, tails = (
        torch.tensor(x, dtype=dtype, device=device) if index < 2 else x
        for index, x in enumerate(make_edge_case_row(seed))
    )
    y = borders[torch.randint(len(borders), (16,))].lerp(borders[0], 0.25 * (seed % 2))
    assert_matches_method(loss, y, Bars(logits.repeat(16, 1).requires_grad_(), borders, tails))


@pytest.mark.parametrize("buckets", [51, 600])
@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, -math.inf])
def test_invalid_row_or_outcome_affects_only_its_gradient(loss, device, buckets, invalid_value):
    y, d = make_batch(buckets=buckets, device=device)
    assert_matches_method(loss, y.index_fill(0, torch.tensor([3], device=device), invalid_value), d)
    d.logits.data[5] = invalid_value
    assert_matches_method(loss, y, d)
    value = loss(y, d)
    assert value.isnan()
    assert grad(value, d.logits)[0].isnan().any(-1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("factor", [1, -0.25, 0, 2.0**16, 2.0**-100, math.inf, math.nan])
@pytest.mark.parametrize("logit_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_scaled_loss_matches_scaled_method(loss, device, logit_dtype, factor):
    y, d = make_batch((64,), device=device)
    assert_matches_method(loss, y, d.to(logit_dtype), factor)


def test_large_factor_recovers_underflowed_gradient(device):
    logits = torch.tensor([[0.0, -100]], device=device, requires_grad=True)
    (actual,) = grad(1e30 * losses.log_loss([0.5], Bars(logits, [0, 1, 2])), logits)
    assert actual[0, 1].item() == pytest.approx(1e30 * math.exp(-100), rel=1e-5, abs=0)


@pytest.mark.parametrize("factor", [1, -0.25])
def test_two_pass_loss_of_gpus_matches_method(loss, factor, monkeypatch):
    monkeypatch.setattr("bardist._ops.loss.EMULATES_CUDA", True)
    assert_matches_method(loss, *make_batch(), factor)


def test_repeated_backward_accumulates(loss, device):
    y, d = make_batch(device=device)
    value = loss(y, d)
    for factor in (2, 1, 4):
        (factor * value).backward(retain_graph=True)
    torch.testing.assert_close(d.logits.grad, 7 * grad(MEANS[loss](y, d), d.logits)[0])


def test_loss_is_independent_of_thread_count(loss):
    y, d = make_batch((5000,))
    results, default_threads = [], torch.get_num_threads()
    for threads in (1, 3, default_threads):
        torch.set_num_threads(threads)
        results.append(grad(loss(y, d), d.logits))
    assert_same(*results[:2])


def test_loss_is_differentiable_in_outcomes(loss, device):
    y, d = make_batch(device=device)
    inputs = y.requires_grad_(), d.logits
    assert_same(grad(loss(y, d), inputs), grad(MEANS[loss](y, d), inputs))


def test_loss_accepts_array_like_outcomes(loss):
    y, d = make_batch(dtype=torch.float64)
    for outcomes in (y[:, None], y.numpy(), y.tolist(), pd.Series(y), pd.DataFrame({"y": y})):
        assert_same(loss(outcomes, d), loss(y, d))


def test_loss_handles_no_grad_and_empty_batch(loss, device):
    y, d = make_batch(device=device)
    with torch.no_grad():
        assert_same(loss(y, d), MEANS[loss](y, d))
    assert loss(y[:0], d[:0]).isnan()


def test_loss_rejects_unsupported_input_and_derivatives(loss, device):
    y, d = make_batch(device=device)
    for invalid in (y[:-1], y[0], y.expand(2, -1)):
        with pytest.raises(ValueError, match="one value for each row"):
            loss(invalid, d)
    with pytest.raises(TypeError, match="must be a Bars"):
        loss(d, y)
    with pytest.raises(NotImplementedError, match="no gradient in borders"):
        loss(y, Bars(d.logits, d.borders.clone().requires_grad_()))
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad(loss(y, d), d.logits, create_graph=True)[0].sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loss(forward_ad.make_dual(y, y), d)
    value = loss(y, d)
    y.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        value.backward()


def test_loss_works_under_torch_func_and_checkpointing(loss, device):
    y, d = make_batch(device=device)
    (expected,) = grad(loss(y, d), d.logits)

    def compute_loss(logits):
        return loss(y, Bars(logits, d.borders))

    torch.testing.assert_close(torch.func.grad(compute_loss)(d.logits), expected)
    checkpointed = torch.utils.checkpoint.checkpoint(compute_loss, d.logits, use_reentrant=False)
    torch.testing.assert_close(grad(checkpointed, d.logits)[0], expected)
    value = compute_loss(d.logits)
    (both,) = torch.vmap(lambda factor: grad(value, d.logits, factor))(y.new_tensor([1, 2]))
    torch.testing.assert_close(both, torch.stack([expected, 2 * expected]))


def test_loss_works_with_compiled_forward_or_backward(loss, device):
    y, d = make_batch(device=device)
    (expected,) = grad(loss(y, d), d.logits)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda logits: loss(y, Bars(logits, d.borders)), backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(grad(compiled(d.logits), d.logits)[0], expected)
    eager = loss(y, d)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: eager.backward(), backend="aot_eager")()
    torch.testing.assert_close(d.logits.grad, expected)
