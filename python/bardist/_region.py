"""The smallest sets that hold a given mass."""

import math
from typing import Any

import torch
from torch import Tensor

from bardist import _ops
from bardist._core.broadcast import broadcast
from bardist._core.inputs import Values, as_probabilities, as_values, can_read_values
from bardist._core.rows import Rows
from bardist._ops.mps import to_float64
from bardist._ops.torch_private import unwrap_transforms

# The kernel writes into a buffer of fixed capacity, and runs again if a row has more pieces. The
# capacity is estimated from every `SAMPLE_STEP`th row.
MIN_CAPACITY, SAMPLE_STEP = 256, 32


class Region:
    """A union of closed intervals for each row, as `Bars.region` and `Conformal.region` give it.

    Attributes:
        size: `[*batch]`, the total length. A point mass adds nothing to it.
    """

    def __init__(self, size: Tensor, padded_intervals: Tensor) -> None:
        self.size = size
        self._padded = padded_intervals

    def __repr__(self) -> str:
        return f"Region(batch_shape={tuple(self.size.shape)}, device={self.size.device})"

    @property
    def intervals(self) -> Tensor:
        """`[*batch, P, 2]`: each row's pieces from left to right, padded with NaN."""
        piece_counts = (~self._padded[..., 0].isnan()).sum(-1)
        return self._padded[..., : _read_max_count(piece_counts), :]

    def contains(self, value: Values) -> Tensor:
        """Whether each point lies in its row's region. Points broadcast against the batch shape."""
        points = as_values("points", value, self.size)
        if points.device != self.size.device:
            raise ValueError(
                f"points must be on the region's device, {self.size.device}, not on {points.device}"
            )
        # A float32 point lies on each end that rounds to it.
        lows, highs = self._padded.detach().to(points.dtype).unbind(-1)
        sorted_highs = torch.where(highs.isnan(), math.inf, highs).contiguous()

        def contains_columns(columns: Tensor) -> Tensor:
            columns = (columns + torch.zeros_like(highs[..., :1])).contiguous()
            piece = torch.searchsorted(sorted_highs, columns).clamp(max=highs.shape[-1] - 1)
            return (lows.gather(-1, piece) <= columns) & (columns <= highs.gather(-1, piece))

        return broadcast(contains_columns, points.detach(), self.size.shape)

    def _replace_rows(self, mask: Tensor, ends: Tensor) -> Region:
        """Make each row in `mask` the single piece `ends`, `[*batch, 2]`. NaN rows stay NaN."""
        mask, ends = mask & ~self.size.isnan(), ends.to(self.size.dtype)
        padded = self._padded.masked_fill(mask[..., None, None], math.nan)
        padded[..., 0, :] = torch.where(mask[..., None], ends, self._padded[..., 0, :])
        return Region(torch.where(mask, ends[..., 1] - ends[..., 0], self.size), padded)


def compute_region(rows: Rows, coverage: Values) -> Region:
    return find_region(rows, 1 - to_float64(as_probabilities("coverage", coverage, rows.logits)))


def find_region(rows: Rows, outside: Tensor) -> Region:
    """The smallest region with at most the mass `outside`, which broadcasts against the batch."""
    if outside.ndim > 0:
        rows, outside = _broadcast_rows(rows, outside)
    if can_read_values(rows.logits):
        capacity = _estimate_capacity(rows, outside)
        result = _run_kernel(rows, outside, capacity)
        max_pieces = max(_read_max_count(result[..., 1]), 1)
        if max_pieces > capacity:
            result = _run_kernel(rows, outside, max_pieces)
        else:
            result = result[..., : 2 + 2 * max_pieces].clone()
    else:
        result = _run_kernel(rows, outside, rows.buckets)
    return Region(result[..., 0].contiguous(), result[..., 2:].unflatten(-1, (-1, 2)))


def _broadcast_rows(rows: Rows, outside: Tensor) -> tuple[Rows, Tensor]:
    """Only `outside` gets further leading dimensions, since the logits would be copied for them."""
    try:
        outside = outside + outside.new_zeros(rows.batch_shape)
    except RuntimeError:
        raise ValueError(
            f"coverage of shape {tuple(outside.shape)} does not broadcast against the batch "
            f"shape {tuple(rows.batch_shape)}; to evaluate every row at each coverage, give them "
            "a dimension of their own, as in coverage[:, None]"
        ) from None
    leading_dims = outside.ndim - len(rows.batch_shape) if outside.numel() else 0
    return rows.expand(outside.shape[leading_dims:]), outside


def _estimate_capacity(rows: Rows, outside: Tensor) -> int:
    """A likely upper bound on the pieces in a row. No row has more pieces than buckets."""
    batch_shape = rows.batch_shape
    if rows.buckets <= MIN_CAPACITY or max(batch_shape.numel(), outside.numel()) < SAMPLE_STEP:
        return rows.buckets
    if not rows.logits.is_cpu:  # reading a sample would synchronize a second time
        return MIN_CAPACITY
    sample: tuple[Any, ...] = tuple(slice(None, None, SAMPLE_STEP) for _ in batch_shape)
    outside = outside[(..., *sample)] if outside.ndim else outside
    piece_counts = _run_kernel(rows.select(sample), outside, 0)[..., 1]
    return min(rows.buckets, MIN_CAPACITY + _read_max_count(piece_counts) * 5 // 4)


def _run_kernel(rows: Rows, outside: Tensor, capacity: int) -> Tensor:
    if outside.ndim > len(rows.batch_shape):
        return torch.stack([_run_kernel(rows, each, capacity) for each in outside])
    result: Tensor = _ops.region(*rows.arguments(), outside.unsqueeze(-1), capacity)
    return result


def _read_max_count(counts: Tensor) -> int:
    counts = unwrap_transforms(counts).detach()
    return int(counts.nan_to_num().max()) if counts.numel() else 0
