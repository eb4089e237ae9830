"""`Bars.from_quantiles`."""

import math

import torch
from torch import Tensor

from bardist._core.inputs import Values
from bardist._core.rows import Rows, Tails
from bardist._ops.mps import to_float64
from bardist._transforms.arguments import as_data, copy_like, move_dim_last, reject_gradient
from bardist._transforms.checks import DeferredChecks

# An exponential tail is 60 uniform buckets with their exact masses, and a half-normal for the
# remainder. Depths are in units of the tail's scale. Widths grow geometrically, so the buckets are
# narrow where the mass is, and the log density stays close to linear up to a depth of 67.
FIRST_TAIL_WIDTH, TAIL_WIDTH_GROWTH, UNIFORM_TAIL_BUCKETS = 0.125, 1.06, 60
_WIDTHS = FIRST_TAIL_WIDTH * TAIL_WIDTH_GROWTH ** torch.arange(
    UNIFORM_TAIL_BUCKETS + 1, dtype=torch.float64, device="cpu"
)
_OUTER_DEPTHS = _WIDTHS.cumsum(0)
_LOG_FRACTIONS = _WIDTHS - _OUTER_DEPTHS
_LOG_FRACTIONS[:-1] += (-(-_WIDTHS[:-1]).expm1()).log()


def from_quantiles(levels: Values, values: Values, tails: Tails, dim: int | None = None) -> Rows:
    """Rows that pass through `values` at `levels`, and are uniform between them.

    `values` has one quantile for each level along `dim`. None means the last dimension, but raises
    for a square list of arrays.
    """
    quantiles, levels = as_data("values", values), as_data("levels", levels)
    levels = levels if levels.ndim else levels[None]
    reject_gradient("values", quantiles)
    reject_gradient("levels", levels)
    if dim is None:
        _reject_square_list(values, quantiles)
    quantiles = _move_quantiles_last(quantiles.detach(), levels, -1 if dim is None else dim)
    if len(levels) < 1 + any(tails):
        raise ValueError(
            f"from_quantiles needs two levels with tails and one without, got {len(levels)}"
        )

    checks = DeferredChecks()
    levels = to_float64(levels.detach())
    checks.require((levels >= 0) & (levels <= 1), "levels must lie between 0 and 1")
    levels = levels.sort().values
    checks.require((levels.diff() > 0).all(), "levels must differ from each other")
    has_mass_beyond = checks.read_flags(levels[0] > 0, levels[-1] < 1)

    quantiles = quantiles.sort(-1).values  # a NaN goes last, and so reaches the span below
    borders, log_masses = [quantiles], [copy_like(levels.diff().log(), quantiles)]
    if has_mass_beyond[0]:
        lower_borders, lower_log_masses = _extend_side(levels, quantiles, tails[0], upper=False)
        borders.insert(0, lower_borders)
        log_masses.insert(0, lower_log_masses)
    if has_mass_beyond[1]:
        upper_borders, upper_log_masses = _extend_side(levels, quantiles, tails[1], upper=True)
        borders.append(upper_borders)
        log_masses.append(upper_log_masses)

    all_borders = torch.cat(borders, -1)
    is_valid = (all_borders[..., -1:] - all_borders[..., :1]).isfinite()
    return Rows(
        torch.where(is_valid, torch.cat(log_masses), math.nan),
        all_borders.masked_fill_(~is_valid, 0),
        None,
        1.0,
        (tails[0] and has_mass_beyond[0], tails[1] and has_mass_beyond[1]),
    ).broadcast()


def _reject_square_list(values: Values, stacked: Tensor) -> None:
    """TabPFN returns one array for each level, and a list of rows would have the same shape."""
    if not isinstance(values, (list, tuple)) or len(values) < 2:
        return
    if getattr(values[0], "ndim", 0) > 0 and len(values) == stacked.shape[-1]:
        raise ValueError(
            f"values is a list of {len(values)} arrays of shape {tuple(stacked.shape[1:])}, which "
            "is ambiguous; pass dim=0 if each array is one level, as TabPFN's predict returns "
            "them, or dim=-1 if each array is one row"
        )


def _move_quantiles_last(quantiles: Tensor, levels: Tensor, dim: int) -> Tensor:
    if levels.ndim != 1:
        raise ValueError(f"levels must have shape (Q,), got {tuple(levels.shape)}")
    moved = move_dim_last("values", quantiles, dim)
    if moved.shape[-1] != len(levels):
        raise ValueError(
            f"values must have one quantile for each of the {len(levels)} levels along dim={dim}, "
            f"got shape {tuple(quantiles.shape)}; pass dim= to select the dimension of the levels"
        )
    return moved


def _extend_side(
    levels: Tensor, quantiles: Tensor, has_tail: bool, upper: bool
) -> tuple[Tensor, Tensor]:
    """The ascending borders beyond the outer quantile, and the log masses of their buckets."""
    # Both are ordered outward, with the outer quantile last.
    log_survival = (-levels).log1p() if upper else levels.log().flip(0)
    outer = quantiles[..., -1:] if upper else quantiles[..., :1]
    log_mass = copy_like(log_survival[-1:], quantiles)
    if not has_tail:
        return outer, log_mass

    # The inner level nearest the median. The small offset resolves a tie toward this side.
    middle = (log_survival[:-1].exp() - (0.5 - 1e-6)).abs().argmin(0, keepdim=True)
    log_ratio = log_survival.index_select(0, middle) - log_survival[-1:]
    column = copy_like(middle if upper else len(levels) - 1 - middle, quantiles)
    distance = (outer - quantiles.index_select(-1, column)).abs()
    scale = distance / copy_like(log_ratio, quantiles)
    # Rounding must not merge two borders into a point mass.
    min_scale = outer.abs() * (2 * torch.finfo(outer.dtype).eps / FIRST_TAIL_WIDTH)
    scale = torch.where(scale > 0, scale.maximum(min_scale), scale)

    depths = _OUTER_DEPTHS if upper else -_OUTER_DEPTHS.flip(0)
    borders = (scale * copy_like(depths, quantiles)).add_(outer)
    log_masses = log_mass + copy_like(_LOG_FRACTIONS, quantiles)
    return borders, log_masses if upper else log_masses.flip(0)
