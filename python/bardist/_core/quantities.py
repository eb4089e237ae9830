"""The kernels' quantities, as plain functions of `Rows`. docs/api.md lists their names."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bardist import _ops
from bardist._core.broadcast import broadcast
from bardist._core.inputs import (
    Values,
    as_probabilities,
    as_values,
    check_generator,
    may_have_point_masses,
)
from bardist._core.rows import Rows
from bardist._ops.checks import check_device
from bardist._ops.mps import to_float64
from bardist._ops.table import QUANTITIES, Quantity


def evaluate(rows: Rows, quantity: str, values: Values) -> Tensor:
    """A quantity at points or levels, which broadcast against the batch shape.

    The two ends of an interval form a last dimension.
    """
    entry = QUANTITIES[quantity]
    values = _as_argument(entry, values, rows)
    shape, batch_shape = values.shape, rows.batch_shape
    # Comparing shapes of different lengths would add guards on a dynamic batch size.
    if not shape or (len(shape) == len(batch_shape) and shape == batch_shape):
        return _ops.query_single(entry, rows.arguments(), values)
    query = functools.partial(_ops.query, entry, rows.arguments())
    return broadcast(query, values, batch_shape, entry.results == 2)


def quantiles(rows: Rows, levels: Values) -> Tensor:
    """`[*batch, Q]`: every row's quantiles at the same `Q` levels."""
    return _ops.query(QUANTITIES["icdf"], rows.arguments(), as_levels(levels, rows))


def as_levels(levels: Values, rows: Rows) -> Tensor:
    """`[Q]`: levels that all rows share."""
    values = as_probabilities("levels", levels, rows.logits)
    if values.ndim == 1:
        return values
    if values.ndim > 1:
        raise ValueError(
            f"levels must be one-dimensional, not of shape {tuple(values.shape)}; "
            "icdf takes different levels for each row"
        )
    return values[None]


def evaluate_columns(rows: Rows, quantity: str, values: Values) -> Tensor:
    """`[*batch, n]`: a quantity at points or levels of shape `[n]` or `[*batch, n]`."""
    entry = QUANTITIES[quantity]
    return _ops.query(entry, rows.arguments(), _as_argument(entry, values, rows))


def _as_argument(quantity: Quantity, values: Values, rows: Rows) -> Tensor:
    if quantity.op == "evaluate":
        return as_values("points", values, rows.logits)
    return as_probabilities("coverage" if quantity.results == 2 else "levels", values, rows.logits)


def summarize(rows: Rows, quantity: str) -> Tensor:
    """`[*batch]`: a quantity of whole rows; `[*batch, 2]` for `moments`."""
    return _ops.query_single(QUANTITIES[quantity], rows.arguments(), None)


def draw_samples(
    rows: Rows, shape: Sequence[int], generator: torch.Generator | None = None
) -> Tensor:
    """`[*shape, *batch]`: draws that are differentiable in the logits."""
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"sample_shape must be a tuple such as (100,), not {shape!r}")
    if shape and min(shape) < 0:
        raise ValueError(f"sample_shape cannot be negative, but is {tuple(shape)}")
    check_generator(generator)
    # The seed is drawn outside the op, so that compilers and CUDA graphs see the randomness.
    device = rows.logits.device
    if generator is None:
        seed = torch.randint(high=2**63 - 1, size=(), device=device)
    else:
        seed = torch.randint(2**63 - 1, (), device=generator.device, generator=generator)
        seed = seed.to(device, non_blocking=seed.is_cpu)
    draws: Tensor = _ops.sample(*rows.arguments(), seed, math.prod(shape))
    if not shape:
        return draws.squeeze(-1)
    draws = draws.movedim(-1, 0)
    return draws.unflatten(0, shape) if len(shape) > 1 else draws


def compute_pit(rows: Rows, points: Values, generator: torch.Generator | None = None) -> Tensor:
    """The cdf at the points, drawn uniformly across its jump at a point mass."""
    check_generator(generator)
    points = as_values("points", points, rows.logits)
    # Searching shared borders for a point mass is cheap on a CPU.
    if rows.shares_borders and rows.borders.is_cpu and not may_have_point_masses(rows.borders):
        return evaluate(rows, "cdf", points)
    first, last = widen_points(rows, points)
    constant = first.detach()
    step = (constant.nextafter(constant.new_full((), -math.inf)) - constant).nan_to_num(0, 0, 0)
    below, up_to = evaluate(rows, "cdf", stack_points(rows, first + step, last))
    if generator is None:
        return torch.lerp(below, up_to, torch.rand_like(below))
    fractions = torch.rand(
        below.shape, dtype=below.dtype, device=generator.device, generator=generator
    )
    return torch.lerp(below, up_to, fractions.to(below.device, non_blocking=fractions.is_cpu))


def stack_points(rows: Rows, *points: Tensor) -> Tensor:
    """Stack along a new dimension before the batch, so that one read of the logits serves all."""
    stacked = torch.stack(torch.broadcast_tensors(*points))
    return stacked[(slice(None), *[None] * (rows.logits.ndim - stacked.ndim))]


def widen_points(rows: Rows, points: Tensor) -> tuple[Tensor, Tensor]:
    """The points in float64, twice: on the first and on the last border that they represent.

    A float32 point lies on a float64 bound that rounds to it, and on two or more borders that do,
    as those of a point mass. Otherwise both results equal the point. Both have its gradient.
    """
    check_device("points", points, rows.logits)
    wide = to_float64(points)
    if points.dtype is torch.float64 or rows.borders.dtype is not torch.float64:
        return wide, wide
    find_offsets = functools.partial(_find_border_offsets, rows)
    offsets = broadcast(find_offsets, points.detach(), rows.borders.shape[:-1], has_pairs=True)
    return wide + offsets[..., 0], wide + offsets[..., 1]


def _find_border_offsets(rows: Rows, points: Tensor) -> Tensor:
    """`[..., n, 2]`: from each float32 point to the two positions of `widen_points`."""
    borders = rows.borders.detach().contiguous()
    if borders.ndim > 1:
        points = points.expand(*borders.shape[:-1], -1)
    points, wide = points.unsqueeze(-1), points.double().unsqueeze(-1)
    # The float64 numbers that round to a point lie between the midpoints to its neighbours.
    sides = torch.arange(2, device=points.device)
    neighbours = points.nextafter((sides - 0.5).float() * math.inf)
    midpoints = (neighbours.double() + wide) / 2
    rounds_down = midpoints.float() < midpoints
    limits = torch.where(rounds_down, midpoints.nextafter(midpoints + math.inf), midpoints)
    indices = torch.searchsorted(borders, limits.flatten(-2).contiguous()).view_as(limits)
    start, stop = indices[..., :1], indices[..., 1:]
    is_bound = (start == 0) & ~rows.has_tail(upper=False)[..., None, None]
    is_bound = is_bound | (stop == borders.shape[-1]) & ~rows.has_tail(upper=True)[..., None, None]
    is_on_border = (stop - start + is_bound > 1) & wide.isfinite()
    indices = (indices - sides).clamp(0, borders.shape[-1] - 1)
    positions = borders.gather(-1, indices.flatten(-2)).view_as(limits)
    return torch.where(is_on_border, positions - wide, 0)


def probs(rows: Rows) -> Tensor:
    """`[*batch, K]`: each bucket's probability, after the temperature and the log-weights."""
    result: Tensor = _ops.reweight(rows.logits, rows.log_weights, rows.temperature, False)
    return result


def log_probs(rows: Rows) -> Tensor:
    """`[*batch, K]`: the logarithm of `probs`, finite where that underflows."""
    result: Tensor = _ops.reweight(rows.logits, rows.log_weights, rows.temperature, True)
    return result


def rebin_masses(rows: Rows, target: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` times the probability of each bucket of `target`; the outer two take all beyond."""
    result: Tensor = _ops.rebin(*rows.arguments(), target, scale)
    return result
