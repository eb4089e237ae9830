"""The statistics of the rows of each total: their moments, quantiles and point masses.

Here and in the modules that build on it, `G` is the number of totals and `n` the rows of each.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._aggregation.chunks import split_rows
from bardist._aggregation.decimals import sum_positions
from bardist._core.inputs import may_have_point_masses
from bardist._core.quantities import evaluate_columns, summarize
from bardist._core.rows import Rows

# Each row's tails are described by its quantiles at these levels. The last stands for the support.
_EXPONENTS = (
    *range(1, 6),
    *(k / 2 for k in range(11, 20)),
    *range(10, 17),
    18,
    20,
    24,
    30,
    45,
    300,
)
TAIL_LEVELS = (0.5, *(10.0**-exponent for exponent in _EXPONENTS))


class RowStatistics(NamedTuple):
    """Of `[R, K]` rows, in float64."""

    moments: Tensor  # [R, 2]
    lower_quantiles: Tensor  # [R, levels]
    upper_quantiles: Tensor
    atoms: Tensor  # [R, 2]: the point mass at 0, and that at the median
    complements: Tensor  # [R, 2]: 1 - atoms, accurate when small


class Summands(NamedTuple):
    """The rows of `G` totals, padded to `n` each with point masses at 0.

    A total has an atom if all its rows have a point mass at 0, or else all at their medians.
    `variances`, `atoms` and `complements` carry the gradient.
    """

    rows: Rows  # [R, K]: of these totals and possibly of others
    row_index: Tensor  # [G, n]: into `rows`
    is_row: Tensor  # [G, n]: False for padding
    means: Tensor  # [G, n]
    variances: Tensor  # [G, n]
    lower_quantiles: Tensor  # [G, n, levels]
    upper_quantiles: Tensor  # [G, n, levels]
    atom_positions: Tensor  # [G, n]
    atoms: Tensor  # [G, n]: the mass there, or 0 if the total has no atom
    complements: Tensor  # [G, n]: 1 - atoms, accurate when small

    @property
    def medians(self) -> Tensor:
        return self.lower_quantiles[..., 0]

    @property
    def mean(self) -> Tensor:
        return self.means.sum(1)

    @property
    def stddev(self) -> Tensor:
        return self.variances.detach().sum(1).sqrt()

    @property
    def has_atom(self) -> Tensor:
        return (self.atoms > 0).all(1)

    def get_ranges(self, exponent: int) -> Tensor:
        """`[G, n, 2]`: each row's quantiles from both sides at the level `10**-exponent`."""
        column = _EXPONENTS.index(exponent) + 1
        return torch.stack(
            [self.lower_quantiles[..., column], self.upper_quantiles[..., column]], -1
        )

    def sum_atom_positions(self) -> Tensor:
        return sum_positions(self.atom_positions)

    def compute_log_atom(self) -> tuple[Tensor, Tensor]:
        """The log probability that every row is at its atom, and that of the complement."""
        is_likely = self.complements < 0.5
        log_atoms = torch.where(
            is_likely, (-self.complements * is_likely).log1p(), self.atoms.log()
        )
        return log_atoms.sum(1), (-log_atoms.sum(1).expm1()).log()

    def split(self, selections: Sequence[Tensor]) -> Iterator[Summands]:
        """The totals of each selection, which is a tensor of ascending indices."""
        if len(selections) == 1 and len(selections[0]) == len(self.row_index):
            yield self
            return
        parts = (Summands(self.rows, *(field[each] for field in self[1:])) for each in selections)
        if not (self.rows.logits.requires_grad and torch.is_grad_enabled() and selections):
            yield from parts
            return
        # Each part gets its own logits, or its backward pass would allocate a gradient for all.
        indices = [self.row_index[each].flatten() for each in selections]
        gathered = self.rows.logits[torch.cat(indices)].split([len(each) for each in indices])
        for part, index, logits in zip(parts, indices, gathered, strict=True):
            borders = self.rows.borders if self.rows.shares_borders else self.rows.borders[index]
            yield part._replace(
                rows=self.rows._replace(logits=logits, borders=borders),
                row_index=torch.arange(len(index), device=index.device).reshape(
                    part.row_index.shape
                ),
            )


def compute_row_statistics(rows: Rows) -> RowStatistics:
    moments = _map_rows(rows, lambda part, _: summarize(part, "moments"))
    detached = rows.detach()
    levels = moments.new_tensor(TAIL_LEVELS)
    lower = _map_rows(detached, lambda part, _: evaluate_columns(part, "icdf", levels))
    upper = _map_rows(detached, lambda part, _: evaluate_columns(part, "isf", levels))
    if not may_have_point_masses(rows.borders):
        return RowStatistics(
            moments, lower, upper, torch.zeros_like(moments), torch.ones_like(moments)
        )
    positions = torch.stack([torch.zeros_like(lower[:, 0]), lower[:, 0]], -1)
    masses = _map_rows(rows, lambda part, index: _compute_point_masses(part, positions[index]))
    return RowStatistics(moments, lower, upper, *masses.unbind(-1))


def gather_summands(
    rows: Rows, statistics: RowStatistics, index: Tensor, is_row: Tensor
) -> Summands:
    is_padding = ~is_row[..., None]
    moments, lower, upper, atoms, complements = (
        field[index].masked_fill_(is_padding, float(field is statistics.atoms))
        for field in statistics
    )
    # Without a point mass at 0 in every row, one at every median is as important to preserve.
    at_zero, at_median = (atoms > 0).all(1, keepdim=True).unbind(-1)
    has_atom = at_zero | at_median | ~is_row
    return Summands(
        rows,
        index,
        is_row,
        moments[..., 0].detach(),
        moments[..., 1],
        lower,
        upper,
        lower[..., 0].masked_fill(at_zero, 0),
        atoms[..., 0].where(at_zero, atoms[..., 1]).where(has_atom, 0),
        complements[..., 0].where(at_zero, complements[..., 1]).where(has_atom, 1),
    )


def _compute_point_masses(rows: Rows, positions: Tensor) -> Tensor:
    """`[R, m, 2]`: the mass at each of the `[R, m]` positions, and the mass elsewhere."""
    points = torch.cat([positions.nextafter(positions.new_full((), -math.inf)), positions], -1)
    below, at_most = evaluate_columns(rows, "cdf", points).chunk(2, -1)
    at_least, above = evaluate_columns(rows, "sf", points).chunk(2, -1)
    complements = below + above
    jumps = torch.where(below < above, at_most - below, at_least - above)
    # A density also has mass between two floats, but then no border is repeated there.
    jumps = jumps * is_repeated_border(rows, positions)
    return torch.stack([torch.where(complements < 0.5, 1 - complements, jumps), complements], -1)


def is_repeated_border(rows: Rows, points: Tensor) -> Tensor:
    """`[R, m]`: whether each of the `[R, m]` points equals two or more of its row's borders."""
    borders, points = rows.borders.contiguous(), points.contiguous()
    return torch.searchsorted(borders, points, right=True) - torch.searchsorted(borders, points) > 1


def _map_rows(rows: Rows, function: Callable[[Rows, slice], Tensor]) -> Tensor:
    """Apply `function` to the rows with float64 borders, in chunks if those are a large copy."""
    if rows.shares_borders or (
        rows.borders.dtype is torch.float64 and rows.borders.is_contiguous()
    ):
        return function(rows._replace(borders=rows.borders.double()), slice(None))
    return torch.cat([function(part, index) for part, index in split_rows(rows)])
