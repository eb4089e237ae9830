"""Maps a copula's normal scores to paths, and reduces those over their horizons."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._core.quantities import evaluate, evaluate_columns, log_probs
from bardist._core.rows import Rows

type Reduction = Literal["sum", "cumsum", "max", "min"]

# A row without point masses is tabulated at the normal scores `_GRID_SCALE * sinh(u)`, for evenly
# spaced `u`. Interpolating that table is many times faster than searching the row for each draw.
_GRID_SIZE, _GRID_SCALE, _MAX_SCORE = 97, 2.0, 6.0
_GRID_LIMIT = math.asinh(_MAX_SCORE / _GRID_SCALE)


class ScoreBlock:
    """The normal scores of `N` paths at `h` consecutive horizons, as `[h, N]`."""

    def __init__(self, scores: Tensor) -> None:
        self.scores = scores

    @cached_property
    def levels(self) -> Tensor:
        return compute_levels(self.scores)

    @cached_property
    def grid(self) -> Tensor:
        steps = torch.linspace(-1, 1, _GRID_SIZE, dtype=torch.float64, device=self.scores.device)
        return _GRID_SCALE * (_GRID_LIMIT * steps).sinh()

    @cached_property
    def interpolation(self) -> tuple[Tensor, Tensor]:
        """`[N, h, 2]` each: a score's two entries in a flat `[h, grid]` table, and weights."""
        scores = self.scores.T.contiguous().clamp(-_MAX_SCORE, _MAX_SCORE)
        position = ((scores / _GRID_SCALE).asinh() / _GRID_LIMIT + 1) * ((_GRID_SIZE - 1) / 2)
        cell = position.long().clamp(0, _GRID_SIZE - 2)
        fraction = ((scores - self.grid.take(cell)) / self.grid.diff().take(cell)).float()
        entry = cell + _GRID_SIZE * torch.arange(len(self.scores), device=cell.device)
        return torch.stack([entry, entry + 1], -1), torch.stack([1 - fraction, fraction], -1)


def compute_levels(scores: Tensor) -> Tensor:
    """The standard normal cdf, strictly between 0 and 1 so that every quantile is finite."""
    levels: Tensor = torch.special.erfc(scores * -(0.5**0.5)) / 2
    return levels.clamp(1e-300, 1 - 2**-53)


def find_point_masses(rows: Rows) -> Tensor:
    """`[*batch, K]`: the buckets that have mass but no width."""
    return (rows.borders.diff() == 0) & (log_probs(rows) > -math.inf)


def draw_exactly(rows: Rows, block: ScoreBlock) -> Tensor:
    """`[b, h, N]`: the draws of `[b, h]` rows."""
    return evaluate(rows, "icdf", block.levels.T[:, None]).movedim(0, -1)


def draw_by_interpolation(
    rows: Rows, block: ScoreBlock, origins: Tensor, scales: Tensor, reduction: Reduction
) -> Tensor:
    """`[b, h, N]`: the draws minus the `[b, h]` origins, over the `[b]` scales, in float32.

    For `"sum"`, the result is already summed over `h`.
    """
    quantiles = evaluate_columns(rows, "icdf", compute_levels(block.grid))
    table = ((quantiles - origins[..., None]) / scales[:, None, None]).float().flatten(1).T
    # All series use the same entries, so each draw is a weighted sum of rows of the table.
    bag_size = 2 * len(block.scores) if reduction == "sum" else 2
    entries, weights = (each.reshape(-1, bag_size) for each in block.interpolation)
    # Whole vectors are rounded alike, so padding makes a series' draws independent of its batch.
    table = F.pad(table, (0, -len(scales) % 8)).contiguous()
    draws = F.embedding_bag(entries, table, mode="sum", per_sample_weights=weights)
    return draws[:, : len(scales)].view(block.scores.shape[1], -1, len(scales)).permute(2, 1, 0)


def reduce_blocks(draws: Iterable[Tensor], reduction: Reduction) -> Iterator[Tensor]:
    """`[b, N]`, from `[b, h, N]` blocks: one result, or for `"cumsum"` one for each horizon."""
    combine: Callable[[Tensor, Tensor], Tensor] = torch.add
    if reduction in ("max", "min"):
        combine = torch.maximum if reduction == "max" else torch.minimum
    result = None
    for block in draws:
        for column in (
            block if reduction == "cumsum" else reduce_horizons(block, reduction)
        ).unbind(1):
            result = column if result is None else combine(result, column)
            if reduction == "cumsum":
                yield result
    if reduction != "cumsum" and result is not None:
        yield result


def reduce_horizons(values: Tensor, reduction: Reduction) -> Tensor:
    """Reduce dimension 1, and keep it."""
    if values.shape[1] == 1:
        return values
    if reduction == "cumsum":
        return values.cumsum(1)
    if reduction == "sum":
        return values.sum(1, keepdim=True)
    return values.amax(1, keepdim=True) if reduction == "max" else values.amin(1, keepdim=True)
