"""The distributions of a copula's sum, running sum, maximum and minimum, in bounded memory."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bardist._aggregation.chunks import get_chunk_elements, split_rows
from bardist._aggregation.decimals import ROUNDING_ERROR, get_rounding_error, round_to_decimal
from bardist._aggregation.dependence import BLOCK_SIZE, Dependence
from bardist._aggregation.empirical import Knots, find_knots, make_histogram
from bardist._aggregation.histogram import make_bounded_rows
from bardist._aggregation.paths import (
    Reduction,
    ScoreBlock,
    draw_by_interpolation,
    draw_exactly,
    find_point_masses,
    reduce_blocks,
    reduce_horizons,
)
from bardist._core.inputs import may_have_point_masses
from bardist._core.quantities import evaluate, evaluate_columns
from bardist._core.rows import Rows

_OUTER_LEVEL = 1e-6  # the quantiles at this level from each side give a row's magnitude


def reduce_series(
    rows: Rows, dependence: Dependence, reduction: Reduction, sample_count: int
) -> Rows:
    """`[B, 1]` rows from `[B, H]` rows, or `[B, H]` rows for `"cumsum"`. `B` must be positive."""
    reducer = _Reducer(rows, dependence, reduction, sample_count)
    dtype = torch.promote_types(rows.logits.dtype, torch.float32)
    logits = borders = None
    for series, knots_by_column in reducer.generate_knots():
        for column, knots in enumerate(knots_by_column):
            if dependence.is_identity:
                knots = _compute_exact_extreme(rows.select(series), knots.values, reduction)
            histogram = make_histogram(knots, reducer.support[series, column], dtype)
            if logits is None or borders is None:
                shape = reducer.support.shape[:2]
                logits = histogram.logits.new_empty(*shape, histogram.buckets)
                borders = histogram.borders.new_empty(*shape, histogram.buckets + 1)
            logits[series, column], borders[series, column] = histogram.logits, histogram.borders
    assert logits is not None and borders is not None
    return make_bounded_rows(logits, borders)


class _Reducer:
    """Reduces the paths of a few series at a time."""

    def __init__(
        self, rows: Rows, dependence: Dependence, reduction: Reduction, sample_count: int
    ) -> None:
        self.rows, self.dependence = rows, dependence
        self.reduction, self.sample_count = reduction, sample_count
        horizon_count, max_elements = rows.batch_shape[1], 16 * get_chunk_elements(rows.borders)
        elements = min(horizon_count, BLOCK_SIZE) * max(sample_count, rows.buckets)
        self.chunk_size = max(1, max_elements // elements)
        self.blocks: list[ScoreBlock] = []
        if horizon_count * sample_count <= max_elements // 8:
            self.blocks = list(self._get_blocks())

        levels = [0, _OUTER_LEVEL, 0.5, 1 - _OUTER_LEVEL, 1]
        quantiles = evaluate_columns(rows, "icdf", levels).double()
        lower, self.medians, upper = quantiles[..., 1:4].nan_to_num(0).unbind(-1)
        self.scales = (upper - lower + _OUTER_LEVEL * self.medians.abs()).amax(1).clamp(min=1e-300)
        # Sums of point masses at decimal positions differ by this much through rounding alone.
        error = get_rounding_error(rows.borders) + ROUNDING_ERROR * horizon_count**0.5
        magnitudes = reduce_horizons(lower.abs().maximum(upper.abs()), reduction)
        self.tolerances = (error if reduction in ("sum", "cumsum") else 0) * magnitudes[..., None]
        self.support = round_to_decimal(
            reduce_horizons(quantiles[..., ::4], reduction), self.tolerances
        )

    def generate_knots(self) -> Iterator[tuple[Tensor, Iterator[Knots]]]:
        """Some series' indices, and their knots for each column of the result."""
        has_point_masses = _find_series_with_point_masses(self.rows)
        for mask, method in (has_point_masses, self._draw), (~has_point_masses, self._interpolate):
            if len(selected := mask.nonzero()[:, 0]):
                for series in selected.split(self.chunk_size):
                    yield series, method(series)

    def _draw(self, series: Tensor) -> Iterator[Knots]:
        blocks = (draw_exactly(rows, block) for rows, block, _ in self._split_horizons(series))
        for column, draws in enumerate(reduce_blocks(blocks, self.reduction)):
            yield find_knots(draws, self.tolerances[series, column])

    def _interpolate(self, series: Tensor) -> Iterator[Knots]:
        """The draws are centred and scaled, so that float32 is accurate enough for them."""
        medians, scales = self.medians[series], self.scales[series]
        offsets = reduce_horizons(medians, self.reduction)
        origins = medians if self.reduction in ("sum", "cumsum") else offsets.expand_as(medians)
        blocks = (
            draw_by_interpolation(rows, block, origins[:, horizons], scales, self.reduction)
            for rows, block, horizons in self._split_horizons(series)
        )
        for column, draws in enumerate(reduce_blocks(blocks, self.reduction)):
            knots = find_knots(draws, None)
            yield knots._replace(values=knots.values * scales[:, None] + offsets[:, column, None])

    def _split_horizons(self, series: Tensor) -> Iterator[tuple[Rows, ScoreBlock, slice]]:
        for number, block in enumerate(self._get_blocks()):
            horizons = slice(number * BLOCK_SIZE, (number + 1) * BLOCK_SIZE)
            rows = self.rows.select((series, horizons))
            yield rows._replace(borders=rows.borders.double()), block, horizons

    def _get_blocks(self) -> Iterable[ScoreBlock]:
        device = self.rows.borders.device
        return self.blocks or map(
            ScoreBlock, self.dependence.generate_blocks(self.sample_count, device)
        )


def _find_series_with_point_masses(rows: Rows) -> Tensor:
    if not may_have_point_masses(rows.borders):
        return torch.zeros(len(rows.logits), dtype=torch.bool, device=rows.borders.device)
    flat = rows.reshape((rows.batch_shape.numel(),))
    by_row = torch.cat([find_point_masses(part).any(-1) for part, _ in split_rows(flat)])
    return by_row.reshape(rows.batch_shape).any(1)


def _compute_exact_extreme(rows: Rows, values: Tensor, reduction: Reduction) -> Knots:
    """The cdf of the maximum or minimum of independent `[b, H]` rows, at `[b, m]` points."""
    points = torch.stack([values.nextafter(values.new_full((), -math.inf)), values]).mT[..., None]
    product = torch.ones_like(points[..., 0])
    for start in range(0, rows.batch_shape[1], BLOCK_SIZE):
        part = rows.select((slice(None), slice(start, start + BLOCK_SIZE)))
        part = part._replace(borders=part.borders.double())
        product *= evaluate(part, "cdf" if reduction == "max" else "sf", points).prod(-1)
    below, at_most = (product if reduction == "max" else 1 - product).mT
    # A density also has a little mass between two floats.
    return Knots(values, below.where(at_most - below > 1e-9, at_most), at_most)
