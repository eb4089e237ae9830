"""A score's mean over the rows, as one autograd node.

A mean gives every row the same weight, so the forward pass knows the gradient but for the incoming
factor. A CPU therefore computes both in one pass over the logits. A GPU could not read that factor
without synchronizing, so it launches the backward kernel.
"""

from typing import Any

import torch
from torch import Tensor

from bardist._ops.autograd import needs_recording
from bardist._ops.checks import WIDE_DTYPES
from bardist._ops.launch import EMULATES_CUDA, launch
from bardist._ops.library import backward
from bardist._ops.queries import make_single_request, query_single
from bardist._ops.registration import Arguments
from bardist._ops.request import Request
from bardist._ops.table import Quantity
from bardist._ops.torch_private import SingleLevelFunction, is_in_forward_mode, needs_dispatcher

# Beyond this factor or its inverse, the gradient is recomputed: the stored one may have overflowed
# or underflowed where the product would not.
_MAX_FACTOR = 2.0**16


def mean_loss(quantity: Quantity, rows: Arguments, points: Tensor, negates: bool) -> Tensor:
    """The mean of `log_prob` or `crps`, at float32 or float64 points of the batch shape."""
    logits, borders, log_weights, _, _ = rows
    tensors = (logits, borders, log_weights, points)
    if (
        needs_dispatcher(tensors)
        or not needs_recording((logits,))
        or needs_recording(tensors[1:])
        or (row_count := points.numel()) == 0
    ):
        mean = query_single(quantity, rows, points).mean()
        return -mean if negates else mean
    request = make_single_request(quantity, rows, points)
    weight = (-1 if negates else 1) / row_count
    loss: Tensor = _MeanLoss.apply(logits, request, weight)  # type: ignore[attr-defined]
    return loss


class _MeanLoss(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, request: Request, weight: float) -> Tensor:
        quantity, _, borders, log_weights, temperature, tails, points, _, _ = request
        ctx.save_for_backward(logits, borders, log_weights, points)
        ctx.constants = quantity.name, temperature, tails, weight
        scores = request.allocate_result(has_columns=False)
        if not logits.is_cpu or EMULATES_CUDA:
            ctx.gradient = None
            launch(request, scores)
            return scores.mean().neg_() if weight < 0 else scores.mean()
        ctx.gradient = torch.empty_like(logits, memory_format=torch.contiguous_format)
        launch(request._replace(scale=weight), scores, fills_result=True, grad_logits=ctx.gradient)
        return scores.sum()  # each is weighted already

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, borders, log_weights, points = ctx.saved_tensors  # raises if one has changed
        if ctx.gradient is not None and not (
            torch.is_grad_enabled() or is_in_forward_mode() or needs_dispatcher((grad,))
        ):
            # Autograd may modify the returned tensor, so a second backward pass cannot reuse it.
            gradient, ctx.gradient, factor = ctx.gradient, None, grad.item()
            if factor == 1:
                return gradient, None, None
            if gradient.dtype in WIDE_DTYPES and 1 / _MAX_FACTOR <= abs(factor) <= _MAX_FACTOR:
                return gradient.mul_(factor), None, None

        name, temperature, tails, weight = ctx.constants
        rows = (logits, borders, log_weights, temperature, tails)
        column = points.unsqueeze(-1)
        weights = grad.expand_as(column) * weight
        return backward(weights, *rows, column, name, 1, 1.0, True, False)[0], None, None
