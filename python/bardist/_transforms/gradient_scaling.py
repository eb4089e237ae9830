"""Keeps a gradient in range between log masses and the inputs that the masses came from.

The gradient in a mass is that in its logarithm divided by the mass, and masses span most of a
float's range. So each row's gradient is scaled to a magnitude of 1 before that division, and
unscaled at the inputs, as in the loss scaling of mixed-precision training.
"""

from typing import Any

import torch
from torch import Tensor

from bardist import _ops
from bardist._core.rows import Rows
from bardist._ops.autograd import needs_recording
from bardist._ops.request import get_sum_dtype
from bardist._ops.torch_private import is_in_forward_mode, is_intercepted


class GradientScaling:
    """Every differentiable input of the masses must pass through `track_rows` or `track_values`."""

    def __init__(self) -> None:
        # One for each input. Their values are unused: their gradient carries the rows' factors.
        self._factors: list[Tensor] = []
        # A traced graph may be differentiated later, and vmap hides a gradient recorded outside it.
        self.is_traced = torch.compiler.is_compiling() or is_intercepted()

    def _may_record_gradient(self, tensor: Tensor) -> bool:
        return self.is_traced or needs_recording((tensor,))

    def track_rows(self, rows: Rows) -> Rows:
        if not self._may_record_gradient(rows.logits):
            return rows
        # Half precision would round the gradient before it is unscaled.
        logits = rows.logits.to(get_sum_dtype(rows.logits))
        return rows._replace(logits=self.track_values(logits))

    def track_values(self, values: Tensor) -> Tensor:
        """`values` has the shape `[*batch, n]`."""
        if self._may_record_gradient(values) and not is_in_forward_mode():  # which the ops reject
            values, factors = _Unscale.apply(values)
            self._factors.append(factors)
        return values

    def log_mass(self, masses: Tensor, scale: float) -> Tensor:
        """`log(masses / scale)`, in place where possible."""
        if self._factors:
            return _LogMass.apply(masses, scale, *self._factors)  # type: ignore[no-any-return]
        return _ops.take_log_mass(masses, scale)


class _Unscale(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> tuple[Tensor, Tensor]:
        return values.view_as(values), values.new_zeros(*values.shape[:-1], 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor, factors: Tensor) -> Tensor:
        return grad * factors


class _LogMass(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(masses: Tensor, scale: float, *factors: Tensor) -> Tensor:
        return _ops.log_mass(masses, scale)  # type: ignore[no-any-return]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.input_count = len(inputs) - 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (masses,), tiny = ctx.saved_tensors, torch.finfo(grad.dtype).tiny
        # Zero for an empty bucket. A mask would take several times as long.
        grad = torch.ops.aten.threshold_backward(grad, masses, tiny / 2)
        with torch.no_grad():
            magnitude = torch.maximum(grad.amax(-1, keepdim=True), -grad.amin(-1, keepdim=True))
        factors = magnitude.clamp_min(tiny)
        # This clears 0 / 0. A NaN in the upstream gradient is in the row's factor too.
        return grad.div_(factors).div_(masses).nan_to_num_(0), None, *[factors] * ctx.input_count
