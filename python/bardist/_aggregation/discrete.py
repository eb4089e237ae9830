"""Totals of rows whose mass lies on multiples of a common step, such as counts."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._aggregation.chunks import split_rows, split_totals
from bardist._aggregation.compound import MAX_SINGLE_CLAIM_COUNT, CompoundBinomial
from bardist._aggregation.decimals import (
    ROUNDING_ERROR,
    get_rounding_error,
    round_to_decimal,
    sum_positions,
)
from bardist._aggregation.extent import Extent, compute_extent
from bardist._aggregation.histogram import compute_log_masses, make_bounded_rows
from bardist._aggregation.lattice import (
    Lattice,
    compute_linear_spectrum,
    make_lattice,
    subtract_atom,
)
from bardist._aggregation.summands import RowStatistics, Summands, is_repeated_border
from bardist._C import MAX_BUCKETS
from bardist._core.quantities import probs
from bardist._core.rows import Rows

_LOST_MASS = 1e-13
# A step that is no integer must be at least this many of the total's standard deviations.
_MIN_STEP = 3e-4


def find_row_steps(rows: Rows, statistics: RowStatistics) -> Tensor:
    """`[R, 2]`: the largest step between each row's point masses, and its rounding error.

    The step is 0 for a single point mass, and NaN if there is none or the row has a density.
    """
    steps = statistics.moments.new_full((len(rows.logits), 2), math.nan)
    if not statistics.atoms[:, 1].any():
        return steps
    medians = statistics.lower_quantiles[:, :1]
    for part, index in split_rows(rows.detach()):
        # A quantile inside a bucket shows a density without another pass over the logits.
        tails = torch.cat([statistics.lower_quantiles[index], statistics.upper_quantiles[index]], 1)
        if not is_repeated_border(part, tails).all(1).any():
            continue
        masses, positions = probs(part), part.borders[..., :-1]
        has_density = (masses * (part.borders.diff() > 0)).amax(-1) > 0
        if len(discrete := (~has_density).nonzero()[:, 0]):
            positions = positions.expand_as(masses)[discrete]
            centres = medians[index][discrete]
            positions = positions.where(masses[discrete] > 0, centres)
            gaps = (positions - centres).abs()
            errors = (
                get_rounding_error(rows.borders) * (positions.abs() + centres.abs()) + 1e-12 * gaps
            )
            errors = errors * (gaps.frac() != 0).any(-1, keepdim=True)
            steps[index][discrete] = torch.cat(_find_common_step(gaps, errors), -1)
    return steps


def find_total_steps(summands: Summands, row_steps: Tensor) -> Tensor:
    """`[G]`: the step of each total that can be computed as point masses, or else NaN."""
    steps, errors = row_steps.masked_fill(~summands.is_row[..., None], 0).unbind(-1)
    is_discrete = ~steps.isnan().any(1)
    if not is_discrete.any():
        return torch.full_like(summands.mean, math.nan)
    step, error = (
        each[:, 0] for each in _find_common_step(steps.nan_to_num(), errors.nan_to_num())
    )
    extent = compute_extent(summands, _LOST_MASS)
    is_discrete &= (extent.high - extent.low) / step < MAX_BUCKETS // 2 - 2
    is_discrete &= (error == 0) | (step >= _MIN_STEP * summands.stddev)
    return round_to_decimal(step, error).where(is_discrete, math.nan)


def sum_discrete(summands: Summands, step: Tensor) -> Iterator[tuple[Tensor, Rows]]:
    """The totals in batches, each with its indices."""
    extent = compute_extent(summands, _LOST_MASS)
    lattice, lengths = make_lattice(extent, step, summands.medians, summands.is_row.sum(1))
    lattice = lattice._replace(is_discrete=True)
    has_single_claim = summands.complements.sum(1) < MAX_SINGLE_CLAIM_COUNT
    keys = enumerate(zip(lengths, has_single_claim.tolist(), strict=True))
    batches = split_totals(summands.rows, dict(keys), lambda key: key[0])
    parts = summands.split([totals for _, totals in batches])
    for ((length, is_single), totals), part in zip(batches, parts, strict=True):
        part_lattice = lattice.select(totals, length)
        if is_single:
            claims = CompoundBinomial(part, part.is_row)
            masses = part_lattice.align(claims.compute_single_claim(part_lattice))
        else:
            masses = compute_linear_spectrum(part, part.is_row, part_lattice).invert(part_lattice)
            masses = subtract_atom(masses, part, part_lattice)
        part_extent = Extent(*(field[totals] for field in extent))
        yield totals, _make_point_masses(masses, part, part_lattice, part_extent)


def _find_common_step(gaps: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, 1]` each: the greatest common divisor of `[B, m]` inexact gaps, and its error.

    This is Euclid's algorithm, in which a remainder within its error bound counts as 0.
    """
    step, step_error = torch.ones_like(gaps[:, :1]), torch.zeros_like(gaps[:, :1])
    remainders, bounds, multiples = gaps, errors, torch.zeros_like(gaps)
    while True:
        smallest, index = remainders.where(remainders > bounds, math.inf).min(-1, keepdim=True)
        if not (is_unfinished := smallest < math.inf).any():
            break
        step = smallest.where(is_unfinished, step)
        step_error = bounds.gather(-1, index).where(is_unfinished, step_error)
        multiples = (gaps / step).round()
        remainders, bounds = (gaps - multiples * step).abs(), errors + multiples * step_error
    # The largest multiple gives the most accurate step, which must then fit all the gaps.
    largest, index = multiples.max(-1, keepdim=True)
    step, step_error = (each.gather(-1, index) / largest.clamp(min=1) for each in (gaps, errors))
    fits = (gaps - multiples * step).abs() <= errors + multiples * step_error
    return step.where(fits.all(-1, keepdim=True), math.nan), step_error


def _make_point_masses(
    masses: Tensor, summands: Summands, lattice: Lattice, extent: Extent
) -> Rows:
    """`masses` is proportional to each total's distribution given that it is not at its atom."""
    step, origin = lattice.step[:, None], lattice.centres.sum(1, keepdim=True)
    low, high = (((end[:, None] - origin) / step).round() for end in (extent.low, extent.high))
    counts = torch.arange(int((high - low).max()) + 1, device=step.device)
    steps = (low + counts).minimum(high)
    masses = masses / masses.sum(1, keepdim=True)
    # A mass below the transform's rounding error is no evidence of a possible total.
    masses = masses * (masses > 1e-15 * masses.amax(1, keepdim=True).clamp(min=1e-3))
    masses = masses.gather(1, steps.long() - lattice.first[:, None])

    atom_step = ((summands.atom_positions - lattice.centres).sum(1, keepdim=True) / step).round()
    has_atom = summands.has_atom[:, None]
    log_atom, log_complement = (each[:, None] for each in summands.compute_log_atom())
    masses = masses * log_complement.exp() + (has_atom & (steps == atom_step)) * log_atom.exp()

    centres = lattice.centres
    centres = round_to_decimal(centres, get_rounding_error(summands.rows.borders) * centres.abs())
    origin, offsets = sum_positions(centres)[:, None], steps * step
    points = round_to_decimal(origin + offsets, ROUNDING_ERROR * (origin.abs() + offsets.abs()))
    logits = F.pad(
        compute_log_masses(masses * (counts <= high - low))[..., None], (0, 1), value=-math.inf
    )
    return make_bounded_rows(logits.flatten(1)[:, :-1], points.repeat_interleave(2, 1))
