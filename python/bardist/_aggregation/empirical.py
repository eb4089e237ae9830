"""Summarizes many draws as a histogram that keeps their frequent values as point masses."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._aggregation.decimals import round_to_decimal
from bardist._aggregation.histogram import make_bounded_rows
from bardist._core.rows import Rows

_KNOT_COUNT = 128
_MIN_TIE_COUNT = 3  # a value that so many draws share is a point mass


class Knots(NamedTuple):
    """`[B, m]` ascending points, and the cdf just below each and at it, which may be `[1, m]`."""

    values: Tensor
    below: Tensor
    at_most: Tensor


def find_knots(draws: Tensor, tolerance: Tensor | None) -> Knots:
    """The order statistics of `[B, N]` draws at fixed ranks, which are densest in the tails.

    Draws within `tolerance`, `[B, 1]`, of each other are ties. With None, none are.
    """
    sample_count = draws.shape[1]
    # numpy's sort is vectorized, and several times faster than torch's.
    if draws.is_cpu:
        draws = draws.clone(memory_format=torch.contiguous_format)
        draws.numpy().sort()
    else:
        draws = draws.contiguous().sort().values
    angles = np.linspace(0, np.pi / 2, _KNOT_COUNT)
    ranks = np.unique(np.rint((sample_count - 1) * np.sin(angles) ** 2).astype(np.int64))
    index = torch.from_numpy(ranks).to(draws.device, non_blocking=True)
    values, levels = draws.index_select(1, index), (index.double() + 0.5) / sample_count
    if tolerance is None:
        return Knots(values, levels[None], levels[None])

    first = torch.searchsorted(draws, values - tolerance)
    last = torch.searchsorted(draws, values + tolerance, right=True)
    is_tied = last - first >= _MIN_TIE_COUNT
    values = round_to_decimal(draws.gather(1, first), tolerance).where(is_tied, values)
    below, at_most = (
        (count.double() / sample_count).where(is_tied, levels) for count in (first, last)
    )
    return Knots(values.cummax(1).values, below, at_most)


def make_histogram(knots: Knots, support: Tensor, dtype: torch.dtype) -> Rows:
    """`[B]` rows that interpolate the knots, within the `[B, 2]` support. NaN there gives NaN."""
    values = knots.values
    # The mass outside the knots extends about one more gap between extreme draws.
    inner = min(4, values.shape[1] - 1)
    low = values[:, :1] - (values[:, inner, None] - values[:, :1]) / 3
    high = values[:, -1:] + (values[:, -1:] - values[:, -1 - inner, None]) / 3
    borders = torch.cat([low, values.repeat_interleave(2, 1), high], 1).clamp(*support.chunk(2, 1))
    cdf = torch.stack([knots.below, knots.at_most], -1).flatten(1).cummax(1).values
    logits = F.pad(F.pad(cdf, (1, 0)), (0, 1), value=1).diff().clamp(min=0).to(dtype).log()
    is_nan = support.isnan().any(1, keepdim=True)
    return make_bounded_rows(logits.where(~is_nan, torch.nan), borders.masked_fill(is_nan, 0))
