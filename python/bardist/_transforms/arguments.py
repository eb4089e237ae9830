"""Converts the arguments of the operations to tensors."""

import math

import torch
from torch import Tensor

from bardist._core.arrays import copy_to_device
from bardist._core.inputs import Values, as_values
from bardist._core.rows import Rows
from bardist._ops.checks import check_device
from bardist._ops.mps import to_float64
from bardist._transforms.checks import DeferredChecks


def reject_gradient(name: str, values: Tensor) -> None:
    if values.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"bardist has no gradient in {name}; detach it")


def broadcast_arguments(rows: Rows, **arguments: Values) -> tuple[Rows, list[Tensor]]:
    """The rows, expanded to the arguments' batch shape, and each argument in float64.

    An argument with a single value is returned without dimensions, so that shared borders stay
    shared. Its dimensions still count toward the batch shape.
    """
    batch_shape, tensors = rows.batch_shape, []
    for name, values in arguments.items():
        tensor = as_values(name, values, rows.logits)
        reject_gradient(name, tensor)
        check_device(name, tensor, rows.logits)
        tensor = to_float64(tensor.detach())
        if tensor.ndim:
            batch_shape = _broadcast_batch_shape(name, tensor, batch_shape)
        tensors.append(tensor.reshape(()) if tensor.numel() == 1 else tensor)
    return rows if batch_shape == rows.batch_shape else rows.expand(batch_shape), tensors


def _broadcast_batch_shape(name: str, values: Tensor, batch_shape: torch.Size) -> torch.Size:
    if len(batch_shape) == 1 and values.shape[1:] == (1,) and values.shape[0] == batch_shape[0] > 1:
        raise ValueError(
            f"{name} is a column of shape {tuple(values.shape)}. For one value for each row, "
            "flatten it; to pair every value with every row, expand the distribution first"
        )
    try:
        broadcast, _ = torch.broadcast_tensors(values.new_empty(()).expand(batch_shape), values)
    except RuntimeError:
        raise ValueError(
            f"{name} of shape {tuple(values.shape)} does not broadcast against the batch "
            f"shape {tuple(batch_shape)}"
        ) from None
    shape: torch.Size = broadcast.shape
    return shape


def as_data(name: str, values: Values) -> Tensor:
    """A float tensor on the device that `values` are on. A list of tensors is stacked."""
    if isinstance(values, (list, tuple)) and values and all(isinstance(x, Tensor) for x in values):
        values = torch.stack([as_data(name, tensor) for tensor in values])
    like = values if isinstance(values, Tensor) else torch.empty(0, device="cpu")
    return as_values(name, values, like)


def move_dim_last(name: str, values: Tensor, dim: int) -> Tensor:
    if not -values.ndim <= dim < values.ndim:
        raise IndexError(f"dim={dim} is out of range for {name} of shape {tuple(values.shape)}")
    return values.movedim(dim, -1)


def copy_like(values: Tensor, like: Tensor) -> Tensor:
    """`values` on the device of `like`, and in its dtype if they are floats.

    A copy from the host does not block.
    """
    values = values.to(like.dtype) if values.is_floating_point() else values
    if values.is_cpu:
        return copy_to_device("a host array", values, like.device)
    return values.to(like.device)


def scale_weights(weights: Tensor, checks: DeferredChecks) -> Tensor:
    """Check the weights, and divide them by their maximum along the last dimension."""
    max_weight = weights.detach().amax(-1, keepdim=True)
    is_valid = (weights >= 0) & (weights < math.inf)
    checks.require(is_valid.all(), "weights must be finite and not negative")
    checks.require((max_weight > 0).all(), "weights cannot all be zero, in any row")
    if weights.requires_grad and torch.is_grad_enabled():  # a masked bucket passes no gradient
        checks.require((weights > 0).all(), "bardist has no gradient in weights of exactly zero")
    return weights / max_weight
