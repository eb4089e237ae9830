"""Checks an op's arguments, and restates them as a request to the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._ops import checks
from bardist._ops.mps import get_result_device
from bardist._ops.table import PER_BUCKET_OPS, VALUES_OF_OP, Quantity


class Request(NamedTuple):
    """The C++ binding reads the fields in this order."""

    quantity: Quantity
    logits: Tensor
    borders: Tensor | None
    log_weights: Tensor | None
    temperature: float  # or, while a graph is traced, a scalar tensor
    tails: Sequence[int]  # (lower, upper)
    argument: Tensor | None  # levels, points, the seed, new borders or log-probabilities
    columns: int  # results for each row
    scale: float  # of masses

    def get_result_dtype(self) -> torch.dtype:
        if self.borders is None or self.quantity.op in PER_BUCKET_OPS:
            return get_sum_dtype(self.logits)
        return torch.float64 if self.logits.dtype is torch.float64 else self.borders.dtype

    def get_result_shape(self) -> tuple[int, ...]:
        *batch, _ = self.logits.shape  # faster than a slice, which constructs a `torch.Size`
        return *batch, self.columns

    def allocate_result(self, has_columns: bool = True) -> Tensor:
        logits, dtype = self.logits, self.get_result_dtype()
        *shape, _ = logits.shape
        if has_columns:
            shape.append(self.columns)
        if dtype is logits.dtype and shape:
            return logits.new_empty(*shape)  # torch parses separate sizes faster than a list
        return torch.empty(size=shape, dtype=dtype, device=get_result_device(dtype, logits))

    def check_like_result(self, name: str, tensor: Tensor) -> None:
        shape, dtype = self.get_result_shape(), self.get_result_dtype()
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"{name} must be {dtype} of shape {shape}, "
                f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        checks.check_device(name, tensor, self.logits)


def get_sum_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype is torch.float64 else torch.float32


def make_request(
    quantity: Quantity,
    logits: Tensor,
    borders: Tensor | None = None,
    log_weights: Tensor | None = None,
    temperature: float = 1.0,
    tails: Sequence[int] = (False, False),
    argument: Tensor | None = None,
    count: int = 0,
    scale: float = 1.0,
) -> Request:
    """Check all that the quantity's kernel reads. `count` is the number of draws or pieces."""
    checks.check_rows(logits, borders, log_weights, temperature)
    op = quantity.op
    if len(tails) != 2:
        raise ValueError(f"tails must be a bool or a pair (lower, upper), not {tails!r}")
    if op in VALUES_OF_OP and borders is not None and argument is not None:
        count = checks.check_columns(VALUES_OF_OP[op], argument, logits)
    elif op in ("reweight", "log_mass"):
        count = logits.shape[-1]
        if op == "log_mass":
            checks.check_values("masses", logits, logits)
            checks.check_scale(scale)
    elif op == "divergence" and argument is not None:
        checks.check_log_probs(argument, logits, get_sum_dtype(logits))
        count = 1
    elif borders is None:
        raise ValueError(f"borders must be a tensor for quantity={quantity.name!r}, not None")
    elif op == "summarize":
        count = 1
    elif argument is None:
        raise ValueError(f"argument must be a tensor for quantity={quantity.name!r}, not None")
    elif op == "sample":
        checks.check_draws(argument, count, logits)
    elif op == "region":
        checks.check_region(argument, count, logits)
        count = 2 + 2 * count  # its size, its number of pieces, and their ends
    else:  # rebin
        checks.check_scale(scale)
        count = checks.check_target(argument, logits)
    columns = count * quantity.results
    return Request(
        quantity, logits, borders, log_weights, temperature, tails, argument, columns, scale
    )
