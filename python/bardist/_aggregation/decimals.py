"""Removes the rounding error from sums of decimal numbers, so that 0.1 + 0.2 gives 0.3."""

import math

import torch
from torch import Tensor

# Of a float64 that a few operations made from a decimal, relative to their largest operand.
ROUNDING_ERROR = 2 * torch.finfo(torch.float64).eps
# With this factor in the denominator, thirds, sevenths and twelfths are recognized too.
_DENOMINATOR_FACTOR = 63
# The candidates are at least this many tolerances apart, so an arbitrary value is rarely moved.
_MIN_SPACING = 32


def get_rounding_error(borders: Tensor) -> float:
    """Of a border that stands for a decimal, relative to its magnitude."""
    return max(torch.finfo(borders.dtype).eps, ROUNDING_ERROR)


def round_to_decimal(values: Tensor, tolerance: Tensor) -> Tensor:
    """Each float64 value, or the short decimal that lies within `tolerance` of it."""
    digits = -(tolerance * (_MIN_SPACING * _DENOMINATOR_FACTOR)).log10().ceil()
    # 63 * 10**20 is the largest such denominator that a float64 represents exactly.
    denominator = (_DENOMINATOR_FACTOR * 10 ** digits.clamp(0, 20)).round()
    rounded = (values * denominator).round() / denominator
    return torch.where((digits >= 0) & ((rounded - values).abs() <= tolerance), rounded, values)


def sum_positions(positions: Tensor) -> Tensor:
    """`[G]`: the sums of `[G, n]` float64 positions, equal on all devices and in any order."""
    sums = positions.new_tensor([math.fsum(row) for row in positions.tolist()])
    return round_to_decimal(sums, ROUNDING_ERROR * positions.abs().sum(-1))
