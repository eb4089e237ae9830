"""Smooth increasing maps of the cdf, fitted to the PIT values of held-out rows.

A map is an estimate of the PIT's own cdf. It is fitted to the PIT's normal scores, on which a wrong
location and scale are a shift and a factor, and applied to log odds, which keep both tails exact.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from bardist._aggregation.pit import TailProbabilities
from bardist._core.quantities import evaluate, log_probs, probs
from bardist._core.rows import Rows
from bardist._ops.mps import to_float64
from bardist._transforms.subdivision import MIN_BUCKETS

type Array = npt.NDArray[np.float64]

# The grid of normal scores. Float32 logits end at about 14, so larger scores are clamped to that.
SCORE_STEP, SCORE_LIMIT, MAX_SCORE = 1 / 256, 16, 14
# The grid of log odds, which lies within that of the scores.
ODDS_STEP, ODDS_LIMIT = 1 / 64, 128
# The map differs from the identity once their squared distance exceeds `SHRINKAGE` times its noise,
# or twice that with `FEW_ROWS` rows, whose sampling errors are far from normal.
SHRINKAGE, FEW_ROWS = 1.5, 5
IMPUTATION_COUNT = 12
# Rows with at most so many buckets are split until the heaviest holds about `TARGET_BUCKET_MASS`.
MAX_SPLIT_BUCKETS, TARGET_BUCKET_MASS = 256, 0.099
MIN_PART_COUNT = 3  # fewer would gain too little to change the borders for
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 2**16, 2**23  # in float64


class CdfMaps(NamedTuple):
    """A map for each group and position. Those that are the identity share the first table."""

    log_odds: Tensor  # [maps, grid]: of each map's value, on the grid of log odds
    min_slopes: Tensor  # [maps]
    map_indices: Tensor  # [groups, *positions]: into the maps

    @staticmethod
    def collect(maps: Sequence[tuple[Tensor, float] | None], shape: Sequence[int]) -> CdfMaps:
        """From the results of `_fit_cdf_map`, in the row-major order of `shape`."""
        identity = torch.from_numpy(_make_grid(ODDS_LIMIT, ODDS_STEP)), 1.0
        tables, slopes = zip(identity, *filter(None, maps), strict=True)
        is_fitted = torch.tensor([each is not None for each in maps], dtype=torch.int64)
        index = (is_fitted.cumsum(0) * is_fitted).reshape(*shape)
        return CdfMaps(torch.stack(tables), torch.tensor(slopes, dtype=torch.float64), index)

    @property
    def is_identity(self) -> bool:
        return len(self.log_odds) == 1

    def apply(self, rows: Rows, map_index: Tensor) -> Rows:
        """The rows on the same borders, with the cdf at each border passed through a map.

        `map_index` broadcasts to the batch shape, and is on the borders' device.
        """
        device = map_index.device
        maps = CdfMaps(*(field.to(device, non_blocking=field.is_cpu) for field in self))
        log_masses = log_probs(rows).reshape(-1, rows.buckets)
        map_index = map_index.expand(rows.batch_shape).reshape(-1, 1)
        chunks = [(log_masses, map_index)]
        if not torch.compiler.is_compiling():  # a graph's number of rows may be symbolic
            elements = CPU_CHUNK_ELEMENTS if map_index.is_cpu else GPU_CHUNK_ELEMENTS
            size = max(elements // rows.buckets, 1)
            chunks = list(zip(log_masses.split(size), map_index.split(size), strict=True))
        logits = [
            maps._reweight(part.to(device).double(), index).to(part) for part, index in chunks
        ]
        return Rows(
            torch.cat(logits).reshape(rows.logits.shape), rows.borders, None, 1.0, rows.tails
        )

    def _reweight(self, log_masses: Tensor, map_index: Tensor) -> Tensor:
        """Add the logarithm of the map's mean slope across each bucket."""
        masses = log_masses.exp()
        below = pad(masses.cumsum(-1), (1, 0)) + 1e-100
        above = pad(masses.flip(-1).cumsum(-1).flip(-1), (0, 1)) + 1e-100
        mapped, derivative = self._interpolate((below / above).log(), map_index)
        new_below, new_above = mapped.sigmoid(), (-mapped).sigmoid()
        # A bucket's mass is cdf(high) * sf(low) - cdf(low) * sf(high), which suits both tails.
        old, new = below[:, 1:] * above[:, :-1], new_below[:, 1:] * new_above[:, :-1]
        old_mass = old - below[:, :-1] * above[:, 1:]
        new_mass = new - new_below[:, :-1] * new_above[:, 1:]
        # Where those differences cancel, the derivative replaces them.
        cancels = old_mass < 1e-8 * old
        new_mass = torch.where(cancels, new * derivative[:, 1:], new_mass)
        slope = new_mass / torch.where(cancels, old, old_mass)
        return log_masses + slope.clamp(min=self.min_slopes[map_index] / 2).log()

    def _interpolate(self, log_odds: Tensor, map_index: Tensor) -> tuple[Tensor, Tensor]:
        """The tables' values and slopes. Beyond the grid, the slope is 1."""
        grid_size = self.log_odds.shape[-1]
        clamped = log_odds.clamp(-ODDS_LIMIT, ODDS_LIMIT)
        position = (clamped + ODDS_LIMIT) / ODDS_STEP
        cell = position.nan_to_num().long().clamp(max=grid_size - 2)
        flat_index = cell + map_index * grid_size
        left = self.log_odds.take(flat_index)
        rise = self.log_odds.flatten()[1:].take(flat_index) - left
        values = left + rise * (position - cell) + (log_odds - clamped)
        return values, torch.where(clamped == log_odds, rise / ODDS_STEP, 1)


def compute_tail_fraction(rows: Rows, y: Tensor) -> Tensor:
    """`[*batch]`: the mass in each row's half-normal tails, plus 1 if its outcome lies in one."""
    if rows.buckets == 1:
        return torch.zeros_like(y, dtype=torch.float64)
    low, high = rows.borders[..., 1], rows.borders[..., -2]
    lower = rows.has_tail(upper=False) * (evaluate(rows, "cdf", low) + (y < low))
    return lower + rows.has_tail(upper=True) * (evaluate(rows, "sf", high) + (y > high))


def compute_part_count(rows: Rows) -> Tensor:
    """`[*batch]`: into how many parts `split_inner_buckets` should split each row's buckets."""
    if not MIN_BUCKETS // 2 < rows.buckets <= MAX_SPLIT_BUCKETS:  # `subdivide` splits shorter rows
        return rows.borders.new_ones(rows.batch_shape)
    return (probs(rows) * (rows.borders.diff() > 0)).amax(-1).to(rows.borders) / TARGET_BUCKET_MASS


def split_inner_buckets(rows: Rows, part_count: int) -> Rows:
    """The same distribution, whose shape a map can then change inside a wide bucket."""
    if part_count < MIN_PART_COUNT or not 2 < rows.buckets <= MAX_SPLIT_BUCKETS:
        return rows
    logits, borders = log_probs(rows), to_float64(rows.borders)
    fractions = torch.arange(part_count, dtype=borders.dtype, device=borders.device) / part_count
    inner = torch.lerp(borders[..., 1:-2, None], borders[..., 2:-1, None], fractions).flatten(-2)
    parts = logits[..., 1:-1].repeat_interleave(part_count, -1) - math.log(part_count)
    logits = torch.cat([logits[..., :1], parts, logits[..., -1:]], -1)
    borders = torch.cat([borders[..., :1], inner, borders[..., -2:]], -1)
    return Rows(logits, borders, None, 1.0, rows.tails)


def fit_cdf_maps(tails: TailProbabilities, codes: Tensor, group_sizes: Tensor) -> CdfMaps:
    """From `[n, *positions]` CPU tensors, and each row's group."""
    position_shape = tails.below.shape[1:]
    by_position = torch.stack(tails).reshape(4, len(codes), position_shape.numel())
    maps = [
        _fit_cdf_map(TailProbabilities(*column))
        for group in by_position[:, codes.argsort(stable=True)].split(group_sizes.tolist(), 1)
        for column in group.unbind(-1)
    ]
    return CdfMaps.collect(maps, (len(group_sizes), *position_shape))


def _fit_cdf_map(tails: TailProbabilities) -> tuple[Tensor, float] | None:
    """The map's table of log odds and its minimum slope, or None for the identity."""
    row_count = len(tails.below)
    # A row is informative in proportion to the mass that is not on its outcome.
    effective_count = float((tails.below + tails.above).sum())
    if effective_count < 2:
        return None
    low, high = (scores.numpy() for scores in tails.compute_normal_scores(MAX_SCORE))
    grid = _make_grid(SCORE_LIMIT, SCORE_STEP)
    normal = torch.special.log_ndtr(torch.from_numpy(grid)).exp().numpy()
    below, above = _estimate_cdf_of_ranges(low, high, grid, normal)

    # James-Stein shrinkage, in the squared distance between cdfs that the CRPS measures. A level
    # inside a row's point mass has no effect on that row, and the row says little about it.
    started = np.searchsorted(np.sort(low), grid - SCORE_STEP)
    ended = np.searchsorted(np.sort(high), grid + SCORE_STEP)
    affected = row_count - (started - ended).clip(min=0)
    distance = affected @ np.square(below - normal)
    # At each level the estimate's variance is binomial, in the rows that the level affects.
    noise = max((affected > 0) @ variance for variance in (below * above, normal * normal[::-1]))
    noise *= SHRINKAGE * (1 + FEW_ROWS / effective_count)
    if noise >= distance:
        return None
    # The identity has a positive weight, so every bucket keeps some mass.
    weight = float(max(noise / distance, 1 / (row_count + 1)))
    below = (1 - weight) * below + weight * normal
    above = (1 - weight) * above + weight * normal[::-1]

    original, mapped = np.log(normal / normal[::-1]), np.log(below / above)
    return torch.from_numpy(np.interp(_make_grid(ODDS_LIMIT, ODDS_STEP), original, mapped)), weight


def _make_grid(limit: float, step: float) -> Array:
    return np.linspace(-limit, limit, round(2 * limit / step) + 1)


def _estimate_cdf_of_ranges(
    low: Array, high: Array, grid: Array, initial_cdf: Array
) -> tuple[Array, Array]:
    """`_estimate_cdf` of scores that, at a point mass, are known only to lie in a range.

    Each iteration imputes such a score from the current estimate.
    """
    order = np.lexsort((high, low))
    low, high, below = low[order], high[order], initial_cdf
    # Multiples of the golden ratio are a low-discrepancy sequence, and need no seed.
    fractions = (0.5 + np.arange(len(low)) * (5**0.5 - 1) / 2) % 1
    for _ in range(IMPUTATION_COUNT if (high - low > SCORE_STEP).any() else 1):
        low_levels, high_levels = np.interp(low, grid, below), np.interp(high, grid, below)
        levels = (1 - fractions) * low_levels + fractions * high_levels
        below, above = _estimate_cdf(np.interp(levels, below, grid).clip(low, high), grid)
    return below, above


def _estimate_cdf(scores: Array, grid: Array) -> tuple[Array, Array]:
    """A Gaussian kernel estimate of the scores' cdf on the grid, and of its complement."""
    is_inner = np.abs(scores) < MAX_SCORE
    inner = scores[is_inner] if is_inner.any() else np.zeros(1)
    first, median, third = np.quantile(inner, [0.25, 0.5, 0.75])
    scale = min(inner.std(), (third - first) / 1.349)
    bandwidth = len(inner) ** (-1 / 7)  # in units of `scale`
    # Contracting the scores cancels the variance that the kernel adds, so it can be wide.
    contraction = (1 + bandwidth**2) ** -0.5
    centres = np.where(is_inner, median + contraction * (scores - median), scores)
    cells = np.rint((centres - grid[0]) / SCORE_STEP).astype(np.intp)

    width = max(contraction * bandwidth * scale / SCORE_STEP, 2)
    radius = round(7 * width)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / width) ** 2)
    masses = np.convolve(np.bincount(cells - cells.min()), kernel / (kernel.sum() * len(scores)))
    masses = np.pad(masses, (cells.min(), len(grid) - 1 - cells.max()))
    below, above = masses.cumsum() - masses / 2, masses[::-1].cumsum()[::-1] - masses / 2
    return below[radius:-radius], above[radius:-radius]
