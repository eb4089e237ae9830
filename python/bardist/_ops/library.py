"""The ops of `torch.ops.bardist`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bardist._ops.autograd import record_backward, record_forward, reject_recording
from bardist._ops.launch import launch_backward
from bardist._ops.mps import get_value_device
from bardist._ops.registration import Arguments, Implementation, Launcher, Op, register_op
from bardist._ops.request import Request, make_request
from bardist._ops.table import DIFFERENTIABLE_ARGUMENT_OPS, QUANTITIES, get_quantity

# torch reads one bool as a pair of equal ones only if the type is `int[2]`.
_ROWS = "Tensor logits, Tensor borders, Tensor? log_weights, float temperature, int[2] tails"


def _execute_functional(launcher: Launcher, request: Request, _: Arguments) -> Tensor:
    result = request.allocate_result()
    launcher(request, result)
    return result


def record_functional(run: Callable[[], Tensor], request: Request, _: Arguments) -> Tensor:
    return record_forward(run, request, backward)


def _define_functional_op(parameters: str) -> Callable[[Callable[..., Request]], Op]:
    """Turns a function from these parameters to a request into the op of the same name."""

    def decorate(parse: Callable[..., Request]) -> Op:
        implementation = Implementation(parse, _execute_functional, record_functional)
        return register_op(parse.__name__, parameters, "Tensor", implementation)

    return decorate


@_define_functional_op(f"{_ROWS}, Tensor levels, str quantity")
def invert(*args: Any) -> Request:
    return make_request(get_quantity(args[-1], "invert"), *args[:-1])


@_define_functional_op(f"{_ROWS}, Tensor points, str quantity")
def evaluate(*args: Any) -> Request:
    return make_request(get_quantity(args[-1], "evaluate"), *args[:-1])


@_define_functional_op(f"{_ROWS}, str quantity")
def summarize(*args: Any) -> Request:
    return make_request(get_quantity(args[-1], "summarize"), *args[:-1])


@_define_functional_op(f"{_ROWS}, Tensor seed, SymInt count")
def sample(*args: Any) -> Request:
    return make_request(QUANTITIES["draws"], *args)


@_define_functional_op(f"{_ROWS}, Tensor outside, SymInt pieces")
def region(*args: Any) -> Request:
    return make_request(QUANTITIES["region"], *args)


@_define_functional_op("Tensor logits, Tensor? log_weights, float temperature, bool log")
def reweight(logits: Tensor, log_weights: Tensor | None, temperature: float, log: bool) -> Request:
    quantity = QUANTITIES["log_probs" if log else "probs"]
    return make_request(quantity, logits, None, log_weights, temperature)


@_define_functional_op("Tensor logits, Tensor? log_weights, float temperature, Tensor log_q")
def divergence(
    logits: Tensor, log_weights: Tensor | None, temperature: float, log_q: Tensor
) -> Request:
    quantity = QUANTITIES["divergence"]
    return make_request(quantity, logits, None, log_weights, temperature, argument=log_q)


def _parse_rebin(*args: Any) -> Request:
    logits, borders, log_weights, temperature, tails, target, scale = args
    quantity = QUANTITIES["rebin"]
    return make_request(
        quantity, logits, borders, log_weights, temperature, tails, target, 0, scale
    )


@_define_functional_op(f"{_ROWS}, Tensor target, float scale")
def rebin(*args: Any) -> Request:
    return _parse_rebin(*args)


def _parse_log_mass(masses: Tensor, scale: float) -> Request:
    return make_request(QUANTITIES["log_mass"], masses, scale=scale)


@_define_functional_op("Tensor masses, float scale")
def log_mass(masses: Tensor, scale: float) -> Request:
    return _parse_log_mass(masses, scale)


def _parse_rebin_add(total: Tensor, *args: Any) -> Request:
    request = _parse_rebin(*args)
    request.check_like_result("total", total)
    return request


def _execute_in_place(launcher: Launcher, request: Request, args: Arguments) -> None:
    destination = args[0]
    contiguous = destination.contiguous()
    launcher(request, contiguous, accumulate=request.quantity.op == "rebin")
    if contiguous is not destination:
        destination.copy_(contiguous)


rebin_add_ = register_op(
    "rebin_add_",
    f"Tensor(a!) total, {_ROWS}, Tensor target, float scale",
    "()",
    Implementation(_parse_rebin_add, _execute_in_place, reject_recording),
)
log_mass_ = register_op(
    "log_mass_",
    "Tensor(a!) masses, float scale",
    "()",
    Implementation(_parse_log_mass, _execute_in_place, reject_recording),
)


def _parse_backward(
    grad: Tensor,
    logits: Tensor,
    borders: Tensor | None,
    log_weights: Tensor | None,
    temperature: float,
    tails: Sequence[int],
    argument: Tensor | None,
    name: str,
    columns: int,
    scale: float,
    for_logits: bool,
    for_argument: bool,
) -> Request:
    quantity = QUANTITIES.get(name)
    if quantity is None or quantity.gradient != "kernel":
        raise ValueError(f"there is no backward kernel for quantity={name!r}")
    if for_argument and quantity.op not in DIFFERENTIABLE_ARGUMENT_OPS:
        raise ValueError(f"for_argument must be False: quantity={name!r} has no levels or points")
    request = make_request(
        quantity, logits, borders, log_weights, temperature, tails, argument, columns, scale
    )
    request.check_like_result("grad", grad)
    return request


def _execute_backward(
    launcher: Launcher, request: Request, args: Arguments
) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so a gradient that is not requested has no elements."""
    grad_logits, grad_argument = launch_backward(launcher, request, args[0], *args[-2:])
    if grad_argument is None:
        grad_argument = torch.empty(0, dtype=torch.float64, device=get_value_device(request.logits))
    return request.logits.new_empty(0) if grad_logits is None else grad_logits, grad_argument


backward = register_op(
    "backward",
    "Tensor grad, Tensor logits, Tensor? borders, Tensor? log_weights, float temperature, "
    "int[2] tails, Tensor? argument, str quantity, SymInt columns, float scale, bool for_logits, "
    "bool for_argument",
    "(Tensor, Tensor)",
    Implementation(_parse_backward, _execute_backward, record_backward),
)
