"""The ops and their gradients under `torch.vmap`."""

import pytest
import torch

from bardist import Bars
from bardist._ops import registration
from samples import DETERMINISTIC, DIFFERENTIABLE, assert_same, make_random_bars


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_vmap_over_logits_matches_batch(name, device):
    d = make_random_bars((4, 3), 9, device=device)
    mapped = torch.vmap(lambda x: DETERMINISTIC[name](Bars(x, d.borders)), in_dims=1, out_dims=1)
    assert_same(mapped(d.logits), DETERMINISTIC[name](d))


def test_vmap_maps_points_borders_and_draws(device):
    d = make_random_bars((3,), 9, device=device)
    points = torch.randn(5, device=device)
    assert_same(torch.vmap(d.cdf)(points), d.cdf(points[:, None]))
    shifted = torch.vmap(lambda b: Bars(d.logits, b, validate_args=False).cdf(0))
    assert_same(shifted(torch.stack([d.borders, d.borders + 1]))[0], d.cdf(0))
    nested = torch.vmap(lambda x: torch.vmap(Bars(x, d.borders).cdf)(points), out_dims=1)
    assert_same(nested(d.logits), d.cdf(points[:, None]))
    repeated = d.logits[:1].expand(2, -1)
    for randomness, equal in (("same", True), ("different", False)):
        draws = torch.vmap(lambda x: Bars(x, d.borders).sample((4,)), randomness=randomness)(
            repeated
        )
        assert torch.equal(*draws) == equal


@pytest.fixture
def launches(monkeypatch):
    """The requests that reach the kernels."""
    requests = []

    def record_launch(request, *args, launch=registration.launch, **options):
        requests.append(request)
        launch(request, *args, **options)

    monkeypatch.setattr(registration, "launch", record_launch)
    return requests


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_vmap_of_grad_matches_loop_without_looping(name, launches, device):
    d = make_random_bars((5, 2), 9, device=device)
    gradient = torch.func.grad(lambda x: DIFFERENTIABLE[name](Bars(x, d.borders)).sin().sum())
    expected = torch.stack([gradient(logits) for logits in d.logits])
    loop_launch_count = len(launches)
    launches.clear()
    torch.testing.assert_close(torch.vmap(gradient, randomness="same")(d.logits), expected)
    if name != "rsample":  # a draw depends on its row's index
        assert 0 < len(launches) == loop_launch_count / 5


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("argnums", [0, 1, (0, 1)], ids=str)
@pytest.mark.parametrize("shape", [(), (2,), (3, 1)], ids=str)
@pytest.mark.parametrize("method", [Bars.crps, Bars.interval])
def test_vmap_of_grad_maps_points_and_levels(method, shape, argnums, in_dims, device):
    d = make_random_bars((4, 2), 9, device=device)
    inputs = (d.logits, torch.rand(4, *shape, device=device))
    gradient = torch.func.grad(lambda x, y: method(Bars(x, d.borders), y).sin().sum(), argnums)
    assert_vmap_matches_loop(gradient, inputs, in_dims)


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_of_grad_maps_log_q_and_target(in_dims, device):
    d = make_random_bars((4, 2), 9, device=device)
    ops = torch.ops.bardist
    gradient = torch.func.grad(lambda x, q: ops.divergence(x, None, 1.0, q).sin().sum(), (0, 1))
    assert_vmap_matches_loop(gradient, (d.logits, torch.randn(4, 9, device=device)), in_dims)
    targets = d.borders[::3] + torch.randn(4, 1, device=device)
    gradient = torch.func.grad(
        lambda x, target: ops.rebin(x, d.borders, None, 1.0, True, target, 1.0).sin().sum()
    )
    assert_vmap_matches_loop(gradient, (d.logits, targets), in_dims)


def test_jacrev_launches_one_backward_kernel(launches, device):
    d = make_random_bars((3,), 9, device=device)
    jacobian = torch.func.jacrev(lambda x: Bars(x, d.borders).probs)(d.logits)
    torch.testing.assert_close(jacobian, torch.func.jacrev(lambda x: x.softmax(-1))(d.logits))
    assert len(launches) == 2


def assert_vmap_matches_loop(function, inputs, in_dims):
    inputs = [x[0] if dim is None else x for x, dim in zip(inputs, in_dims, strict=True)]
    actual = torch.vmap(function, in_dims)(*inputs)
    for index in range(4):
        entry = [x if dim is None else x[index] for x, dim in zip(inputs, in_dims, strict=True)]
        selected = [x[index] for x in actual] if isinstance(actual, tuple) else actual[index]
        torch.testing.assert_close(selected, function(*entry))
