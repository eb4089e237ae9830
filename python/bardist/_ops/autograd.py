"""The ops' gradients, by the rules in the table of quantities. An unsupported gradient raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bardist._ops.request import Request
from bardist._ops.table import DIFFERENTIABLE_ARGUMENT_OPS
from bardist._ops.torch_private import SingleLevelFunction, apply_on_this_level, is_in_forward_mode


def needs_recording(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether autograd records an op on these tensors. Raises if one has a tangent."""
    if is_in_forward_mode() and any(map(_has_tangent, tensors)):
        raise NotImplementedError("bardist does not support forward-mode differentiation")
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def record_forward(
    run: Callable[[], Tensor], request: Request, backward_op: Callable[..., Any]
) -> Tensor:
    """The result of `run`, with the gradient of `request`."""
    quantity, logits, borders, log_weights, _, _, argument, _, _ = request
    if borders is not None and borders.requires_grad:
        _reject_gradient("borders")
    if log_weights is not None and log_weights.requires_grad:
        _reject_gradient("log_weights")
    has_fixed_argument = (
        quantity.gradient == "kernel" and quantity.op not in DIFFERENTIABLE_ARGUMENT_OPS
    )
    if has_fixed_argument and argument is not None and argument.requires_grad:
        _reject_gradient("the new borders")
    result: Tensor = apply_on_this_level(_Forward, run, logits, argument, (request, backward_op))
    return result


def record_backward(run: Callable[[], Any], _: Request, args: tuple[Any, ...]) -> Any:
    """The result of `run`, which computes gradients from `args`; differentiating it raises."""
    return apply_on_this_level(_Backward, run, *args)


def reject_recording(*_: Any) -> NoReturn:
    raise RuntimeError("rebin_add_ and log_mass_ work in place, so they cannot record a gradient")


def _reject_gradient(name: str) -> NoReturn:
    raise NotImplementedError(f"bardist has no gradient in {name}; detach them")


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


class _Forward(SingleLevelFunction):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], Tensor], logits: Tensor, argument: Tensor | None, context: Any
    ) -> Tensor:
        request, backward_op = context
        quantity, _, borders, log_weights, temperature, tails, _, columns, scale = request
        ctx.save_for_backward(logits, borders, log_weights, argument)
        ctx.constants = quantity, temperature, tails, columns, scale, backward_op
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, borders, log_weights, argument = ctx.saved_tensors
        quantity, temperature, tails, columns, scale, backward_op = ctx.constants
        _, for_logits, for_argument, _ = ctx.needs_input_grad
        if quantity.gradient == "none":
            raise NotImplementedError(f"the {quantity.name.replace('_', ' ')} has no gradient")
        if quantity.gradient == "zero":
            return None, torch.zeros_like(logits), None, None
        if quantity.gradient == "elementwise":  # of log(masses / scale)
            return None, (grad / logits).masked_fill((logits == 0) | (grad == 0), 0), None, None

        rows, values = (logits, borders, log_weights, temperature, tails), argument
        if grad.ndim < logits.ndim:  # from `query_single`, without the dimension of the columns
            grad, values = grad.unsqueeze(-1), None if argument is None else argument.unsqueeze(-1)
        grad_logits, per_result = backward_op(
            grad, *rows, values, quantity.name, columns, scale, for_logits, for_argument
        )
        grad_argument = None
        if for_argument:
            if quantity.results == 2:  # an interval's ends, at the levels (1 -+ coverage) / 2
                per_result = (per_result[..., 1::2] - per_result[..., ::2]) / 2
            grad_argument = per_result.sum_to_size(values.shape).to(argument).view_as(argument)
        return None, grad_logits if for_logits else None, grad_argument, None


class _Backward(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *args: Any) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("bardist does not support second derivatives")
