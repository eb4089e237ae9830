"""`affine`."""

import math
from numbers import Real

import torch
from torch import Tensor

from bardist._core.arrays import fill_scalar
from bardist._core.inputs import Values
from bardist._core.rows import Rows
from bardist._ops.mps import to_float64
from bardist._transforms.arguments import broadcast_arguments
from bardist._transforms.buckets import flip_buckets, flip_descending_rows, get_float64_borders
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.memory import allocate_if_large, split_into_blocks

MAX_SAFE_FOR_FLOAT32 = 1e260  # no smaller scale or shift takes float32 borders beyond a float64
_ZERO_DIVISOR = "the divisor of a distribution must not be zero"


def affine(
    rows: Rows, scale: Values, shift: Values = 0.0, validate: bool = True, divide: bool = False
) -> Rows:
    """The distribution of `scale * Y + shift`, or of `Y / scale + shift` if `divide`.

    With numbers, only `validate` synchronizes.
    """
    if isinstance(scale, Real) and isinstance(shift, Real):
        return _apply_numbers(rows, float(scale), float(shift), validate, divide)

    rows, (scales, shifts) = broadcast_arguments(rows, scale=scale, shift=shift)
    checks = DeferredChecks()
    checks.require(scales.abs().maximum(shifts.abs()) < math.inf, "scale and shift must be finite")
    if divide:
        checks.require(scales != 0, _ZERO_DIVISOR)
    scales = scales + torch.zeros_like(shifts)  # under vmap, the product needs both batch shapes
    borders = _map_borders(rows.borders, scales[..., None], shifts[..., None], divide)
    _require_finite_span(borders, checks)
    is_descending = scales < 0
    directions = checks.read_flags(is_descending, ~is_descending)
    if isinstance(scale, Real):  # known in a graph too
        directions = [float(scale) < 0, float(scale) >= 0]
    rows = rows._replace(borders=borders).broadcast()
    return flip_descending_rows(rows, is_descending, *directions)


def _apply_numbers(rows: Rows, scale: float, shift: float, validate: bool, divide: bool) -> Rows:
    if not (abs(scale) < math.inf and abs(shift) < math.inf):
        raise ValueError(f"scale and shift must be finite, got scale={scale} and shift={shift}")
    if divide and scale == 0:
        raise ValueError(_ZERO_DIVISOR)
    borders = get_float64_borders(rows)
    operand: Tensor | float = scale
    if divide and not borders.is_cpu:  # CUDA would multiply by the reciprocal of a number
        operand = fill_scalar(scale, borders.device)
    if borders is rows.borders:
        borders = borders / operand if divide else borders * operand
    else:
        borders = borders.div_(operand) if divide else borders.mul_(operand)
    borders = borders.add_(shift)
    magnitude = (1 / abs(scale) if divide else abs(scale)) + abs(shift)
    if validate and not (rows.borders.dtype is torch.float32 and magnitude < MAX_SAFE_FOR_FLOAT32):
        checks = DeferredChecks()
        _require_finite_span(borders, checks)
        checks.read()
    rows = rows._replace(borders=borders)
    return flip_buckets(rows) if scale < 0 else rows


def _map_borders(borders: Tensor, scales: Tensor, shifts: Tensor, divide: bool) -> Tensor:
    """In two steps: a fused multiply-add could round equal borders apart, in different loops."""
    if borders.ndim == 1:  # once, rather than for every block
        borders = to_float64(borders)
    operation = torch.div if divide else torch.mul
    arguments = torch.broadcast_tensors(borders, scales, shifts)
    out = allocate_if_large(arguments[0].shape, torch.float64, *arguments)
    if out is None:
        return operation(to_float64(borders), arguments[1]).add_(shifts)
    for block, source, scale, shift in split_into_blocks(out, *arguments):
        source = source if source.dtype is torch.float64 else block.copy_(source)
        operation(source, scale, out=block).add_(shift)
    return out


def _require_finite_span(borders: Tensor, checks: DeferredChecks) -> None:
    checks.require(
        (borders[..., -1] - borders[..., 0]).abs() < math.inf,
        "scale and shift take the borders beyond the range of a float64",
    )
