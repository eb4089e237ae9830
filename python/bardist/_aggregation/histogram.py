"""Converts the masses on a lattice to a total's buckets, and estimates their error."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._aggregation.decimals import sum_positions
from bardist._aggregation.lattice import Lattice
from bardist._aggregation.summands import Summands
from bardist._core.quantities import evaluate_columns, summarize
from bardist._core.rows import Rows

_OUTER_LEVEL = 8e-4  # the error estimate covers the quantiles from this level to 1 minus it
# Outside those quantiles, a bucket's width is at most its distance from them over this.
_MIN_TAIL_RESOLUTION = 128


class Buckets:
    """A bucket around each central point of a lattice, and wider ones in the tails.

    `masses` is `[G, length]`, and proportional to each total's distribution away from its atom.
    Either all the totals have an atom, or none.
    """

    def __init__(
        self, masses: Tensor, summands: Summands, lattice: Lattice, has_atom: bool
    ) -> None:
        step = lattice.step[:, None]
        # Edge `j` lies half a step below point `j`.
        start = lattice.centres.sum(1, keepdim=True) + (lattice.first[:, None] - 0.5) * step
        support = summands.get_ranges(300).unbind(-1)
        low, high = (sum_positions(ends)[:, None] for ends in support)
        first = ((low - start) / step).floor().clamp(0, lattice.length - 1)
        last = ((high - start) / step).ceil().clamp(max=lattice.length).maximum(first + 1)

        self.atom = None
        level = torch.full_like(step, _OUTER_LEVEL)
        if has_atom:
            self.atom = [
                each[:, None]
                for each in (summands.sum_atom_positions(), *summands.compute_log_atom())
            ]
            position, log_atom, log_complement = (each.detach() for each in self.atom)
            level = (level / log_complement.exp()).clamp(max=0.5)
        cdf = masses.detach().cumsum(1)
        levels = torch.cat([level, 1 - level], 1) * cdf[:, -1:]
        lower, upper = torch.searchsorted(cdf.cummax(1).values, levels).double().chunk(2, 1)
        if has_atom:  # everything between a heavy atom and those quantiles is central too
            edge = (
                ((position - start) / step).round().where(log_atom.exp() > _OUTER_LEVEL / 8, lower)
            )
            lower, upper = lower.minimum(edge), upper.maximum(edge)
        lower, upper = (lower - 4).clamp(first, last), (upper + 4).clamp(first, last)
        resolution = ((upper - lower) / 4).clamp(min=_MIN_TAIL_RESOLUTION)
        below, above = (
            (resolution * (distance / resolution).asinh()).ceil()
            for distance in (lower - first, last - upper)
        )
        count = int((below + upper - lower + above).max()) + 1
        edges = lower - below + torch.arange(count, device=step.device)
        central = edges.clamp(lower, upper)
        edges = (central + (resolution * ((edges - central) / resolution).sinh()).round()).clamp(
            first, last
        )

        self.is_first, self.is_last = edges == first, edges == last
        self.index = (edges.long() - 1).clamp(min=0)
        self.borders = (start + edges * step).clamp(low, high)

    def fill(self, masses: Tensor) -> Rows:
        """The totals, given these or other masses on the same lattice."""
        cdf = masses.cumsum(1)
        cdf = (cdf.gather(1, self.index) / cdf[:, -1:]).clamp(0, 1)
        cdf = _sort_cdf(cdf.masked_fill(self.is_first, 0).masked_fill(self.is_last, 1))
        if self.atom is None:
            return make_bounded_rows(compute_log_masses(cdf.diff()), self.borders)
        return _insert_atom(cdf, self.borders, *self.atom)


def degrade_masses(masses: Tensor, added_variance: Tensor) -> Tensor:
    """The masses with the worst errors of their lattice applied once more."""
    length = masses.shape[1]
    angles = torch.arange(length // 2 + 1, dtype=masses.dtype, device=masses.device)
    angles *= math.tau / length
    haversine, added = (angles / 2).sin().square(), added_variance[:, None]
    # Uniform buckets widen a peak. Sharpened rows have wrong third and fourth cumulants.
    gains = (1 - haversine / 2 - 3 * haversine**2) * (added * (-1.1 * haversine**2)).exp()
    phases = added * (0.3 * haversine * angles.sin())
    transfer = torch.complex(gains * phases.cos(), gains * phases.sin())
    degraded: Tensor = torch.fft.irfft(torch.fft.rfft(masses.detach()) * transfer, length)
    return degraded


def estimate_quantile_error(totals: Rows, degraded: Rows) -> Tensor:
    """`[G]`: the largest distance between their quantiles."""
    levels, quantiles = totals.logits.exp().cumsum(1), totals.borders[:, 1:]
    tail_levels = torch.minimum(levels, 1 - levels)
    # Where the cdf is flat, a tiny change of level moves a quantile far.
    slack = 5e-5 * tail_levels
    points = torch.cat([levels - slack, levels + slack], 1).clamp(0, 1)
    lower, upper = evaluate_columns(degraded, "icdf", points).chunk(2, 1)
    distances = torch.maximum(lower - quantiles, quantiles - upper)
    return distances.where(tail_levels >= _OUTER_LEVEL, 0).amax(1)


def compute_moment_error(totals: Rows, summands: Summands) -> Tensor:
    """`[G]`: the larger of the errors of the mean and of the standard deviation."""
    mean, variance = summarize(totals, "moments").unbind(-1)
    return (mean - summands.mean).abs().maximum((variance.sqrt() - summands.stddev).abs())


def compute_log_masses(masses: Tensor) -> Tensor:
    """Their logarithms, with no gradient for an empty bucket."""
    has_mass = masses > 0
    return masses.where(has_mass, 1).log().where(has_mass, -math.inf)


def make_bounded_rows(logits: Tensor, borders: Tensor) -> Rows:
    return Rows(logits, borders, None, 1.0, (False, False))


def _sort_cdf(cdf: Tensor) -> Tensor:
    """Sort the cdf to remove the ringing of the sharpening filter. No quantile moves far."""
    values = cdf.detach()
    running_max = values.cummax(1).values
    is_unsorted = running_max - values.flip(1).cummin(1).values.flip(1) > 1e-13
    totals, columns = is_unsorted.nonzero().unbind(1)
    order = values[totals, columns].argsort(stable=True)
    order = order[totals[order].argsort(stable=True)]
    cdf = cdf.index_put((totals, columns), cdf[totals, columns[order]])
    return cdf.gather(1, cdf.detach().cummax(1).indices)  # what remains is rounding error


def _insert_atom(
    cdf: Tensor, borders: Tensor, position: Tensor, log_atom: Tensor, log_complement: Tensor
) -> Rows:
    """Add two borders at `position`, and the atom between them. It may lie outside the others."""
    column = torch.searchsorted(borders, position)
    neighbours = torch.cat([column - 1, column], 1).clamp(0, borders.shape[1] - 1)
    left, right = borders.gather(1, neighbours).chunk(2, 1)
    fraction = ((position - left) / (right - left)).where(right > left, 0)
    left_level, right_level = cdf.gather(1, neighbours).chunk(2, 1)
    level = left_level.lerp(right_level, fraction)

    offsets = torch.arange(borders.shape[1] + 2, device=column.device) - column

    def insert_twice(values: Tensor, inserted: Tensor) -> Tensor:
        shifted = torch.where(offsets < 2, inserted, F.pad(values, (2, 0)))
        return torch.where(offsets < 0, F.pad(values, (0, 2)), shifted)

    logits = compute_log_masses(insert_twice(cdf, level).diff()) + log_complement
    return make_bounded_rows(logits.scatter(1, column, log_atom), insert_twice(borders, position))
