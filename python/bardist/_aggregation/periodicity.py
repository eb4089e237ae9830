"""Detects evenly spaced peaks in the rows, as in a forecast of counts.

Such peaks survive in the total, but a lattice that is too coarse for them shows no trace of them.
"""

import math

import torch
from torch import Tensor

from bardist._aggregation.chunks import get_chunk_rows, split_totals
from bardist._aggregation.lattice import Lattice, compute_row_spectra, get_fft_length
from bardist._aggregation.summands import TAIL_LEVELS, Summands
from bardist._core.quantities import probs

_MIN_PERIOD = 3e-3  # in the total's standard deviations; a shorter one moves no quantile far
_POINTS_PER_PERIOD = 6
_ROW_COUNT = 3  # the rows with the largest variances are inspected
# A smaller modulus of the total's characteristic function moves no quantile far.
_MIN_MODULUS = 0.03


@torch.no_grad()
def find_period(summands: Summands, max_period: Tensor) -> Tensor:
    """`[G]`: the spacing of the peaks that each total's widest rows share, or infinity.

    It is where the rows' characteristic functions, having decreased, return to nearly 1. A period
    above `max_period` may be missed.
    """
    columns = summands.variances.argsort(dim=1, descending=True, stable=True)[:, :_ROW_COUNT]
    fields = (
        field.take_along_dim(columns if field.ndim == 2 else columns[..., None], 1)
        for field in summands[1:]
    )
    widest = Summands(summands.rows, *fields)
    period = torch.full_like(max_period, math.inf)
    candidates = (_bound_modulus(widest, math.tau / max_period) > _MIN_MODULUS).nonzero()[:, 0]

    # Each row is cut one level beyond the level that holds most of its variance.
    medians = widest.medians[..., None]
    distances = (medians - widest.lower_quantiles).maximum(widest.upper_quantiles - medians).amax(1)
    level = (distances.square() * distances.new_tensor(TAIL_LEVELS))[:, :-1].argmax(1, keepdim=True)
    radius = distances.gather(1, level + 1)[:, 0].minimum(3 * summands.stddev)
    step = summands.stddev * _MIN_PERIOD / _POINTS_PER_PERIOD
    cuts = medians + (radius + step)[:, None, None] * step.new_tensor([-1, 1])
    lattice = Lattice(step, torch.zeros_like(level[:, 0]), widest.medians, cuts, cuts)
    widths = (2 * (radius / step).ceil() + 7)[candidates].long().tolist()
    lengths = {
        total: get_fft_length(4 * width)
        for total, width in zip(candidates.tolist(), widths, strict=True)
    }

    batches = split_totals(summands.rows, lengths, lambda length: length)
    parts = widest.split([totals for _, totals in batches])
    for (length, totals), part in zip(batches, parts, strict=True):
        spectra = compute_row_spectra(part, lattice.select(totals, length))
        decrease = (1 - spectra[..., : length // _POINTS_PER_PERIOD].abs()).sum(1)
        max_decrease = decrease.cummax(1).values
        has_returned, frequency = ((decrease < 0.4 * max_decrease) & (max_decrease > 1e-12)).max(1)
        period[totals] = (step[totals] * length / frequency).where(has_returned, math.inf)
    return period


def _bound_modulus(summands: Summands, frequency: Tensor) -> Tensor:
    """`[G]`: bounds the characteristic function of the sum without its atom, from `frequency` on.

    A row's is at most its point masses plus its density's total variation over the frequency.
    """
    bounds = []
    for index in summands.row_index.flatten().split(max(1, get_chunk_rows(summands.rows) // 8)):
        rows = summands.rows.select(index)
        masses, widths = probs(rows), rows.borders.diff()
        densities = masses * (1 / widths).masked_fill_(widths == 0, 0).to(masses.dtype)
        variation = densities.diff().abs_().sum(-1) + densities[:, 0] + densities[:, -1]
        bounds.append(torch.stack([masses.mul_((widths == 0).to(masses)).sum(-1), variation], -1))
    point_masses, variation = torch.cat(bounds).unflatten(0, summands.row_index.shape).unbind(-1)
    by_row: Tensor = (point_masses + variation / frequency[:, None]).nan_to_num(1).clamp(max=1)
    return by_row.where(summands.is_row, 1).prod(1) - summands.atoms.prod(1)
