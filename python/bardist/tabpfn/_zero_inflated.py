"""The distribution under TabPFN's `nonnegative_and_capped` readout, as in its zero-inflated preset.

That is the distribution of `max(Y, 0)` given that `Y` lies in a bucket that starts below the cap.
"""

import math

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from bardist._bars import Bars


def count_zero_buckets(borders: Tensor | npt.NDArray[np.floating]) -> int:
    """The number of buckets that start at or below zero. TabPFN reads all their mass as zero."""
    return int((borders[:-1] <= 0).sum())


def pool_and_cap(
    logits: Tensor, borders: Tensor, zero_count: int, kept_count: int, *, fill_gap: bool
) -> Bars:
    """The first `kept_count` buckets, with the first `zero_count` pooled in a point mass at zero.

    The last pooled bucket ends above zero, so pooling leaves a gap without mass in which small
    outcomes would be impossible. With `fill_gap` it has the next bucket's density instead.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    empty = logits.new_full((*logits.shape[:-1], 1), -torch.inf)
    columns, edges = [logits[..., zero_count:kept_count]], [borders[zero_count : kept_count + 1]]
    if zero_count > 0:
        zero, gap = logits[..., :zero_count].logsumexp(-1, keepdim=True), empty
        if fill_gap:
            start, end = borders[zero_count], borders[zero_count + 1]
            log_width_ratio = (start / (end - start)).log().to(logits)
            zero, gap = _split_mass(zero, logits[..., zero_count, None] + log_width_ratio)
        columns, edges = [zero, gap, *columns], [borders.new_zeros(2), *edges]
    if kept_count < logits.shape[-1]:  # an outer bucket of zero width ends the support
        columns, edges = [*columns, empty], [*edges, borders[kept_count : kept_count + 1]]
    return Bars(torch.cat(columns, -1), torch.cat(edges), validate_args=False)


def _split_mass(log_total: Tensor, log_requested: Tensor) -> tuple[Tensor, Tensor]:
    """The remainder and the part removed, which is at most half, so that zero stays possible."""
    log_fraction = (log_requested - log_total).nan_to_num(-torch.inf).clamp(max=-math.log(2))
    return log_total + torch.log1p(-log_fraction.exp()), log_total + log_fraction
