"""Allocates large results on huge pages, and splits the work on them into cache-sized blocks.

On a CPU, page faults otherwise take more than half of the time of an elementwise operation.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bardist import _C
from bardist._ops.autograd import needs_recording
from bardist._ops.mps import to_float64
from bardist._ops.torch_private import needs_dispatcher

MIN_LARGE_BYTES = 2**24
BLOCK_ELEMENTS_PER_THREAD = 2**16


def is_large(shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor) -> bool:
    """Whether such a result is large, on a CPU, and of inputs that nothing traces or records."""
    if torch.compiler.is_compiling() or not inputs[0].is_cpu or needs_dispatcher(inputs):
        return False
    return math.prod(shape) * dtype.itemsize >= MIN_LARGE_BYTES and not needs_recording(inputs)


def allocate_if_large(shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor) -> Tensor | None:
    """An `out=` argument on huge pages if the result `is_large`, or else None."""
    if not is_large(shape, dtype, *inputs):
        return None
    out = inputs[0].new_empty(shape, dtype=dtype)
    _C.prefer_huge_pages(out, out.nbytes)
    return out


def convert_to_float64(values: Tensor) -> Tensor:
    """`values` if they are float64, or else a copy."""
    if values.dtype is torch.float64:
        return values
    out = allocate_if_large(values.shape, torch.float64, values)
    return to_float64(values) if out is None else out.copy_(values)


def get_block_rows(column_count: int, like: Tensor) -> int:
    """The number of rows that stay in a CPU's caches between operations, or that fill a GPU."""
    thread_count = torch.get_num_threads() if like.is_cpu else 64
    return max(1, BLOCK_ELEMENTS_PER_THREAD * thread_count // column_count)


def split_into_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of a few rows of each tensor, which stay in the last-level cache between operations."""
    block_rows = 4 * get_block_rows(tensors[0][0].numel(), tensors[0])
    return zip(*(tensor.split(block_rows) for tensor in tensors), strict=True)


def concatenate(parts: Sequence[Tensor], dim: int = -1) -> Tensor:
    """`torch.cat`, also for the half-precision dtype that a CPU's autocast rejects."""
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    dtype = functools.reduce(torch.promote_types, [part.dtype for part in parts])
    if (out := allocate_if_large(shape, dtype, *parts)) is not None:
        return torch.cat(list(parts), dim, out=out)
    if not torch.is_autocast_enabled("cpu"):
        return torch.cat(list(parts), dim)
    with torch.autocast("cpu", enabled=False):
        return torch.cat(list(parts), dim)
