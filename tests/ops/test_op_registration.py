"""The ops' schemas, argument checks and dispatch."""

import pytest
import torch

from bardist import Bars
from bardist._core.rows import get_rows
from bardist._ops.table import QUANTITIES
from samples import METHODS, assert_same, make_random_bars

OPS = torch.ops.bardist


def make_op_arguments(device):
    d = make_random_bars((2, 3), 9, device=device)
    logits, log_weights = d.logits.requires_grad_(), torch.randn(9, device=device)
    rows = (logits, d.borders.double(), log_weights, 0.9, True)
    frozen = (logits.detach(), *rows[1:])
    values = torch.rand(2, 3, 4, device=device, requires_grad=True)
    shared = torch.rand(4, device=device, requires_grad=True)
    target = torch.linspace(-3, 3, 6, device=device)
    grad = torch.rand(2, 3, 4, dtype=torch.float64, device=device)
    return {
        "invert": (*rows, shared, "central_interval"),
        "evaluate": (*rows, values, "crps"),
        "sample": (*rows, torch.tensor(7, device=device), 5),
        "region": (*frozen, values.detach()[..., :1], 0),
        "summarize": (*rows, "moments"),
        "reweight": (logits, log_weights, 0.9, True),
        "divergence": (logits, log_weights, 0.9, torch.randn(3, 9, device=device).requires_grad_()),
        "rebin": (*rows, target, 2.0),
        "rebin_add_": (torch.rand(2, 3, 5, device=device), *frozen, target, 2.0),
        "log_mass": (values, 2.0),
        "log_mass_": (torch.rand(2, 5, device=device), 2.0),
        "backward": (grad, *frozen, values.detach(), "cdf", 4, 1.0, True, True),
    }


def test_every_op_has_test_arguments():
    names = torch._C._dispatch_get_all_op_names()
    registered = {
        name.split("::")[1].split(".")[0] for name in names if name.startswith("bardist::")
    }
    assert registered == set(make_op_arguments("cpu"))


@pytest.mark.parametrize("name", make_op_arguments("cpu"))
def test_op_passes_opcheck(name, device):
    results = torch.library.opcheck(getattr(OPS, name).default, make_op_arguments(device)[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", make_op_arguments("cpu"))
def test_op_rejects_each_invalid_tensor(name):
    args = make_op_arguments("cpu")[name]
    for index, tensor in enumerate(args):
        if isinstance(tensor, torch.Tensor):
            invalid_tensors = [tensor.int(), tensor.new_zeros(5, 5, 0)]
            for invalid in invalid_tensors:
                with pytest.raises((TypeError, ValueError)):
                    getattr(OPS, name)(*args[:index], invalid, *args[index + 1 :])


def test_op_rejects_quantity_of_another_op():
    rows = get_rows(make_random_bars((2,), 9)).arguments()
    with pytest.raises(ValueError, match="quantity must be one of"):
        OPS.evaluate(*rows, torch.zeros(1), "rebin")
    with pytest.raises(ValueError, match="no backward kernel"):
        OPS.backward(torch.zeros(2, 1), *rows, None, "mode", 1, 1.0, True, False)


def test_every_quantity_has_an_op():
    assert {quantity.op for quantity in QUANTITIES.values()} <= set(make_op_arguments("cpu"))


def test_in_place_ops_match_functional_ops(device):
    rows = get_rows(make_random_bars((2, 3), 9, device=device)).arguments()
    target = torch.linspace(-3, 3, 6, device=device)
    masses = OPS.rebin(*rows, target, 2.0)
    for total in (masses.clone(), masses.mT.contiguous().mT):
        OPS.rebin_add_(total, *rows, target, 2.0)
        assert_same(total, 2 * masses)
        OPS.log_mass_(total, 4.0)
        assert_same(total, OPS.log_mass(2 * masses, 4.0))


@pytest.mark.parametrize("name", METHODS)
def test_results_are_unchanged_by_inference_mode_and_autocast(name, device):
    d = make_random_bars((3,), 9, device=device)
    expected = METHODS[name](d)
    with torch.inference_mode():
        assert_same(METHODS[name](Bars(d.logits.clone(), d.borders)), expected)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(METHODS[name](d), expected)


def test_tracers_and_profiler_see_ops():
    from torch.fx.experimental.proxy_tensor import make_fx

    d = make_random_bars((3,), 9)
    traced = make_fx(lambda x: Bars(x, d.borders, validate_args=False).mean)(torch.zeros(3, 9))
    assert_same(traced(d.logits), d.mean)
    with torch.profiler.profile() as profile:
        d.entropy()
    assert "bardist::summarize" in {event.name for event in profile.events()}
    assert Bars(d.logits.to("meta"), d.borders.to("meta")).quantiles([0.5]).shape == (3, 1)


def test_zero_negated_and_sparse_tensors_are_dispatched(device):
    d = make_random_bars((3,), 8, device=device)
    logits = d.logits.requires_grad_()
    # The gradient of `sgn` is a zero tensor, which has no memory.
    for result in (d.mean, d.cdf(0.1), d.quantiles([0.3, 0.6]), d.probs, d.rebin([0, 1, 2]).logits):
        assert not torch.autograd.grad(result.sgn().sum(), logits)[0].any()
    (zeros,) = torch.autograd.grad(logits.sgn().sum(), logits)
    dense = torch.zeros_like(logits)
    assert_same(Bars(zeros[1:], d.borders).crps(zeros[1:, 0]), Bars(dense[1:], d.borders).crps(0))
    assert Bars(dense[:, 1:], zeros[1]).rebin(zeros[2]).cdf(0).tolist() == [1, 1, 1]
    negated = (1j * logits.detach()).conj().imag
    assert_same(Bars(negated, d.borders).mean, Bars(-logits, d.borders).mean)
    with pytest.raises((NotImplementedError, RuntimeError)):
        Bars(logits.detach().to_sparse(), d.borders).entropy()


def test_tensor_subclass_is_preserved(device):
    class Marked(torch.Tensor):
        pass

    d = make_random_bars((3,), 9, device=device)
    actual = Bars(d.logits.as_subclass(Marked), d.borders.as_subclass(Marked)).rebin([0, 1, 2]).mean
    assert type(actual) is Marked
    assert actual.tolist() == d.rebin([0, 1, 2]).mean.tolist()


@pytest.mark.parametrize("name", sorted(set(make_op_arguments("cpu")) - {"log_mass", "log_mass_"}))
def test_tensor_temperature_overload_matches_default(name, device):
    op, outputs = getattr(OPS, name), []
    index = [argument.name for argument in op.default._schema.arguments].index("temperature")
    temperature = torch.tensor(0.9, dtype=torch.float64)
    for overload, value in ((op.default, 0.9), (op.tensor_temperature, temperature)):
        torch.manual_seed(0)
        args = list(make_op_arguments(device)[name])
        args[index] = value
        outputs.append((overload(*args), args[0]))
    assert_same(*outputs)
    args[index] = -temperature
    with pytest.raises(ValueError, match="temperature must be positive"):
        op.tensor_temperature(*args)
