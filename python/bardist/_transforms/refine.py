"""Splits uniform buckets until a monotone function is nearly linear over each piece."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type Function = Callable[[Tensor], Tensor]

# The error allowed in a bucket's mean, in that bucket's standard deviations. A row's variance is at
# least the average of its buckets', so the same bound holds for a row, whatever its logits.
MEAN_TOLERANCE = 5e-4
LINEAR_TOLERANCE = MEAN_TOLERANCE * 12**-0.5  # the same, relative to a nearly linear increment
CDF_TOLERANCE = 1e-3  # relative to a bucket's mass

GAUSS_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)  # of two-point quadrature, as fractions of a piece
MAX_PARTS_PER_ROUND = 32


class Pieces(NamedTuple):
    """Subintervals of buckets, in order, and the function's values at their ends."""

    bucket: Tensor
    fraction: Tensor  # of the bucket's width
    low: Tensor
    high: Tensor
    f_low: Tensor
    f_high: Tensor


class MonotoneFunction(NamedTuple):
    evaluate: Function
    rounding_error: float  # relative, of its values

    def compute_interpolation_error(
        self, low: Tensor, high: Tensor, f_low: Tensor, f_high: Tensor
    ) -> Tensor:
        """The mean distance of the function from its chord, beyond rounding. It may be NaN."""
        width, increment = high - low, f_high - f_low
        error = f_low.abs().add_(f_high.abs()).mul_(-self.rounding_error)
        for node in GAUSS_NODES:
            point = torch.add(low, width, alpha=node)
            chord = (point - low).div_(width).mul_(increment).add_(f_low)  # at the rounded point
            error.add_(chord.sub_(self.evaluate(point)).abs_(), alpha=1 / len(GAUSS_NODES))
        return error.clamp_min_(0)


def refine_pieces(
    f: MonotoneFunction,
    pieces: Pieces,
    errors: Tensor,
    read_piece_count: Callable[[Pieces, Tensor], int],
) -> tuple[Pieces, Tensor]:
    """Split whole buckets, numbered from 0, that have these interpolation `errors`.

    In each round, `read_piece_count` checks the pieces and returns the sum of their part counts.
    The result is the final pieces, and their number in each bucket.
    """
    origin, counts = pieces.f_low, torch.ones_like(pieces.bucket)
    # Relative to its bucket's increment, no value overflows when it is squared.
    unit = (pieces.f_high - origin).abs().clamp_min(torch.finfo(torch.float64).tiny)
    parts = _count_parts(pieces, errors / unit / LINEAR_TOLERANCE)
    while (piece_count := read_piece_count(pieces, parts)) > len(parts):
        counts = torch.zeros_like(counts).index_add_(0, pieces.bucket, parts)
        pieces = _split_pieces(f.evaluate, pieces, parts, piece_count)
        parts = _count_parts(pieces, _compute_errors(f, pieces, counts, origin, unit))
    return pieces, counts


def _count_parts(pieces: Pieces, errors: Tensor) -> Tensor:
    """Splitting a piece in n divides its errors by n squared, where the function is smooth."""
    low, high, limits = pieces.low, pieces.high, torch.finfo(torch.float64)
    parts = errors.sqrt_().ceil_().nan_to_num_(2).clamp_(1, MAX_PARTS_PER_ROUND)
    # Every part must keep a positive width after rounding.
    spacing = torch.maximum(-low, high).mul_(2 * limits.eps).add_(limits.tiny)
    parts = parts.minimum((high - low).div_(spacing).clamp_min_(2)).long()
    middle = low + (high - low) / 2
    return parts.masked_fill_((middle <= low) | (middle >= high), 1)


def _compute_errors(
    f: MonotoneFunction, pieces: Pieces, counts: Tensor, origin: Tensor, unit: Tensor
) -> Tensor:
    """Of each piece, in multiples of what the tolerances of the mean and the cdf allow."""
    bucket, fraction, low, high, f_low, f_high = pieces
    origin, unit = origin.index_select(0, bucket), unit.index_select(0, bucket)

    def sum_over_bucket(values: Tensor) -> Tensor:
        sums = torch.segment_reduce(values, "sum", lengths=counts, unsafe=True)
        return sums.index_select(0, bucket)

    increment = (f_high - f_low) / unit
    centre = (f_low - origin) / unit + increment / 2
    distance = (centre - sum_over_bucket(fraction * centre)).abs()
    stddev = sum_over_bucket(fraction * (distance.square() + increment.square() / 12)).sqrt()
    shift = fraction * f.compute_interpolation_error(low, high, f_low, f_high) / unit
    # Far from the mean, a shift would inflate the standard deviation that it is measured in.
    weight = ((distance + increment.abs() / 2) / (2 * stddev)).clamp_min(1)
    error = shift * weight / (MEAN_TOLERANCE * stddev)
    is_accurate = sum_over_bucket(error) <= 1
    mean_error = (error * counts.index_select(0, bucket)).masked_fill_(is_accurate, 0)
    cdf_error = (shift / increment.abs()).nan_to_num_(0).minimum(fraction) / CDF_TOLERANCE
    return mean_error.maximum(cdf_error)


def _split_pieces(f: Function, pieces: Pieces, parts: Tensor, piece_count: int) -> Pieces:
    parent = torch.repeat_interleave(parts, output_size=piece_count)
    bucket, fraction, start, end, f_start, f_end = (x.index_select(0, parent) for x in pieces)
    count, first = parts.index_select(0, parent), (parts.cumsum(0) - parts).index_select(0, parent)
    position = torch.arange(piece_count, device=parent.device) - first
    low = torch.minimum(start + (end - start) * position / count, end)
    f_low = torch.where(position == 0, f_start, f(low))
    is_last = position == count - 1
    high = torch.where(is_last, end, low.roll(-1))
    f_high = torch.where(is_last, f_end, f_low.roll(-1))
    return Pieces(bucket, fraction * ((high - low) / (end - start)), low, high, f_low, f_high)
