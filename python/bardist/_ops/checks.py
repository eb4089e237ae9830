"""What the kernels require of their input. No check synchronizes with a GPU."""

import math

import torch
from torch import Tensor

from bardist._C import MAX_BUCKETS
from bardist._ops.mps import is_on_compatible_device

LOGIT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
WIDE_DTYPES = (torch.float32, torch.float64)


def check_rows(
    logits: Tensor, borders: Tensor | None, log_weights: Tensor | None, temperature: float
) -> None:
    """Check the arguments that define a batch of distributions."""
    if logits.dtype not in LOGIT_DTYPES:
        raise TypeError(f"logits must be float32, float64, float16 or bfloat16, not {logits.dtype}")
    shape = logits.shape
    if not shape:
        raise ValueError("logits need a last dimension for the buckets, but are a scalar")
    buckets = shape[-1]
    if not 1 <= buckets <= MAX_BUCKETS:
        raise ValueError(f"logits must have between 1 and 2**20 buckets, not {buckets}")
    # A graph passes a tensor, and checks its value at run time.
    is_tensor = type(temperature) is not float and isinstance(temperature, Tensor)
    if not (is_tensor or 0 < temperature < math.inf):
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    if borders is not None:
        check_values("borders", borders, logits)
        # Comparing whole shapes would add a guard that a dynamic batch size is not `buckets + 1`.
        border_shape = borders.shape
        if not border_shape or border_shape[-1] != buckets + 1:
            raise ValueError(
                f"logits with {buckets} buckets need borders of shape ({buckets + 1},) or "
                f"(..., {buckets + 1}), not {tuple(border_shape)}"
            )
        if len(border_shape) > 1:
            _check_batch("borders", borders, logits)
    if log_weights is not None:
        check_values("log_weights", log_weights, logits)
        if log_weights.shape != (buckets,):
            raise ValueError(
                f"logits with {buckets} buckets need log_weights of shape ({buckets},), "
                f"not {tuple(log_weights.shape)}"
            )


def check_values(name: str, values: Tensor, logits: Tensor) -> None:
    if values.dtype not in WIDE_DTYPES:
        raise TypeError(f"{name} must be float32 or float64, not {values.dtype}")
    check_device(name, values, logits)


def check_device(name: str, tensor: Tensor, logits: Tensor) -> None:
    if not is_on_compatible_device(tensor, logits):
        raise ValueError(
            f"{name} must be on the logits' device, {logits.device}, not on {tensor.device}"
        )


def check_columns(name: str, values: Tensor, logits: Tensor) -> int:
    """Check points or levels, shared by all rows or given for each, and return their number."""
    check_values(name, values, logits)
    shape = values.shape
    if len(shape) != 1 and (not shape or shape[:-1] != logits.shape[:-1]):
        raise ValueError(
            f"{name} must have shape (n,), or the batch shape {tuple(logits.shape[:-1])} and then "
            f"n, not {tuple(shape)}"
        )
    return shape[-1]


def check_target(target: Tensor, logits: Tensor) -> int:
    """Check borders to rebin onto, and return their number of buckets."""
    check_values("the new borders", target, logits)
    shape = target.shape
    if not shape or not 2 <= shape[-1] <= MAX_BUCKETS + 1:
        raise ValueError(
            "the new borders must bound between 1 and 2**20 buckets along their last dimension, "
            f"but have shape {tuple(shape)}"
        )
    if len(shape) > 1:
        _check_batch("the new borders", target, logits)
    return shape[-1] - 1


def check_log_probs(log_q: Tensor, logits: Tensor, dtype: torch.dtype) -> None:
    if log_q.dtype != dtype or log_q.shape[-1:] != logits.shape[-1:]:
        raise ValueError(
            f"log_q must be {dtype} with {logits.shape[-1]} buckets along its last dimension, "
            f"not {log_q.dtype} of shape {tuple(log_q.shape)}"
        )
    if log_q.device != logits.device:
        raise ValueError(f"log_q must be on {logits.device}, not on {log_q.device}")
    _check_batch("log_q", log_q, logits)


def check_draws(seed: Tensor, count: int, logits: Tensor) -> None:
    check_device("the seed", seed, logits)
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise ValueError(f"the seed must be one int64, not {seed.numel()} of {seed.dtype}")
    if count < 0:
        raise ValueError(f"the number of draws cannot be negative, but is {count}")


def check_region(outside: Tensor, piece_count: int, logits: Tensor) -> None:
    if check_columns("outside", outside, logits) != 1:
        raise ValueError(f"outside must have one value for each row, not {outside.shape[-1]}")
    if piece_count < 0:
        raise ValueError(f"pieces cannot be negative, but is {piece_count}")


def check_scale(scale: float) -> None:
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")


def broadcasts_to(shape: torch.Size, batch: torch.Size) -> bool:
    if len(shape) > len(batch):
        return False
    pairs = zip(shape, batch[len(batch) - len(shape) :], strict=True)
    return all(size == batch_size or size == 1 for size, batch_size in pairs)


def _check_batch(name: str, tensor: Tensor, logits: Tensor) -> None:
    if not broadcasts_to(tensor.shape[:-1], logits.shape[:-1]):
        raise ValueError(
            f"{name} of shape {tuple(tensor.shape)} do not broadcast against the batch shape "
            f"{tuple(logits.shape[:-1])}"
        )
