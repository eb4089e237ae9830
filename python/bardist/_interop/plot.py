"""Plots of forecasts, scaled to their central mass, and of their calibration."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import numpy.typing as npt
import torch
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.dates import AutoDateFormatter, ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bardist._core.inputs import Values
from bardist._core.outcomes import as_one_per_row
from bardist._core.quantities import evaluate, probs
from bardist._core.rows import Rows
from bardist._ops.mps import to_float64

type _Array = npt.NDArray[np.float64]
type _Style = dict[str, Any]

_MAX_DENSITIES = 6
_VISIBLE_MASS = 0.99
_STEP_COUNT = 160
_MIN_POINT_MASS = 1e-3
_MASS_LABEL = "point mass"
_FAN_COVERAGES = (0.95, 0.8, 0.5)


@torch.no_grad()
def plot(rows: Rows, ax: Axes | None, x: Any, observed: Values | None, style: _Style) -> Axes:
    row_count = rows.batch_shape.numel()
    if row_count == 0:
        raise ValueError("there are no rows to plot")
    outcomes = None
    if observed is not None:
        outcomes = as_one_per_row("observed", observed, rows).flatten().cpu().double().numpy()
    positions = None if x is None else _as_positions(x, rows)
    rows = rows.reshape((row_count,))
    rows = rows._replace(borders=to_float64(rows.borders))
    ax, style = plt.gca() if ax is None else ax, normalize_kwargs(style, Line2D)
    if x is None and row_count <= _MAX_DENSITIES:
        _draw_densities(rows.to("cpu"), ax, outcomes, style)
        return ax
    _draw_fan(rows, ax, np.arange(row_count) if positions is None else positions, outcomes, style)
    if x is None:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif isinstance(ax.xaxis.get_major_formatter(), AutoDateFormatter):  # whose labels overlap
        dates = ConciseDateFormatter(ax.xaxis.get_major_locator(), ax.xaxis.get_units())
        ax.xaxis.set_major_formatter(dates)
    _label_axes(ax, "row" if x is None else _get_name(x, ""), _get_name(observed, "value"))
    return ax


def plot_pit(
    pit: _Array, axes: Sequence[Axes] | None, bins: int, style: _Style
) -> tuple[Axes, Axes]:
    if len(pit) == 0:
        raise ValueError("there are no rows to plot")
    if np.isnan(pit).any():
        raise ValueError(f"{np.isnan(pit).sum()} rows have a NaN PIT value; leave those out")
    if axes is not None and np.shape(np.array(axes, dtype=object)) != (2,):
        raise ValueError("axes must be two: one for the histogram and one for the coverage")
    density, edges = np.histogram(pit, bins, range=(0, 1), density=True)
    left, right = (
        plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")[1] if axes is None else axes
    )
    if not left.has_data():
        # A calibrated forecast stays within these bands at 95% of the points.
        fractions, nominal = np.diff(edges), np.linspace(0, 1, 101)
        error = 1.96 * np.sqrt((1 - fractions) / fractions / len(pit))
        band: _Style = {"color": "0.5", "alpha": 0.2, "linewidth": 0}
        left.stairs(1 + error, edges, baseline=np.maximum(1 - error, 0), fill=True, **band)
        error = 1.96 * np.sqrt(nominal * (1 - nominal) / len(pit))
        right.fill_between(nominal, nominal - error, nominal + error, **band)
        for ax, ends in ((left, (1, 1)), (right, (0, 1))):
            ax.plot((0, 1), ends, color="0.5", linewidth=0.8, linestyle="--")

    nominal = np.linspace(0, 1, 51)
    covered = np.searchsorted(np.sort(np.abs(2 * pit - 1)), nominal, side="right") / len(pit)
    (line,) = right.plot(nominal, covered, **style)
    _draw_steps(left, density, edges, {"color": line.get_color()} | normalize_kwargs(style, Line2D))
    left.set(xlabel="PIT", ylabel="density", xlim=(0, 1))
    _set_y_limits(left)
    right.set(xlabel="nominal coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    for axis in (right.xaxis, right.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if "label" in style:
        right.legend(loc="upper left")
    return left, right


def _as_positions(x: Any, rows: Rows) -> npt.NDArray[Any]:
    """Numbers, dates or labels, in a form that matplotlib accepts."""
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu().double()
    if str(getattr(x, "dtype", "")).startswith("period"):  # pandas' months, quarters and so on
        x = x.array.to_timestamp()
    positions = np.asarray(x)
    if positions.shape not in (rows.batch_shape, (*rows.batch_shape, 1)):
        raise ValueError(
            f"x needs one value for each row, in the shape {tuple(rows.batch_shape)}, "
            f"but has the shape {positions.shape}"
        )
    return positions.ravel()


def _draw_fan(rows: Rows, ax: Axes, x: Any, outcomes: _Array | None, style: _Style) -> None:
    order = np.arange(len(x)) if isinstance(x[0], str) else np.argsort(x, kind="stable")
    median = evaluate(rows, "icdf", 0.5).cpu().numpy()[order]
    intervals = evaluate(rows, "central_interval", np.array(_FAN_COVERAGES)[:, None]).cpu().numpy()
    line_style: _Style = {"label": "median"} | style
    (line,) = ax.plot(x[order], median, **line_style)
    for rank, (coverage, ends) in enumerate(zip(_FAN_COVERAGES, intervals, strict=True)):
        alpha = (0.15 + 0.08 * rank) * style.get("alpha", 1)
        label = None if "label" in style else f"{coverage:.0%}"
        band: _Style = {"color": line.get_color(), "alpha": alpha, "linewidth": 0, "label": label}
        ax.fill_between(x[order], *ends[order].T, **band)
    if outcomes is not None:
        has_label = "observed" in ax.get_legend_handles_labels()[1]
        marker_style: _Style = {"color": plt.rcParams["text.color"], "markersize": 3}
        ax.plot(
            x[order], outcomes[order], "o", label=None if has_label else "observed", **marker_style
        )
    ax.legend()


def _draw_densities(rows: Rows, ax: Axes, outcomes: _Array | None, style: _Style) -> None:
    low, high = _compute_x_limits(rows, outcomes)
    limits = (*ax.get_xlim(), low, high) if ax.has_data() else (low, high)
    row_count = len(rows.logits)
    for row in range(row_count):
        density, edges, positions, masses = _compute_density_and_point_masses(
            rows.select(row), low, high
        )
        line_style: _Style = {"color": f"C{len(ax.patches) // 2}"} | style
        if row_count > 1:
            line_style["label"] = (
                f"{style['label']}, row {row}" if "label" in style else f"row {row}"
            )
        _draw_steps(ax, density, edges, line_style)
        ax.stairs(
            density,
            edges,
            fill=True,
            color=line_style["color"],
            alpha=0.2 * line_style.get("alpha", 1),
        )
        if len(positions):
            _get_mass_axis(ax).vlines(
                positions, 0, masses, color=line_style["color"], alpha=line_style.get("alpha")
            )
            _get_mass_axis(ax).plot(positions, masses, "o", color=line_style["color"], markersize=4)
            _set_y_limits(_get_mass_axis(ax))
        if outcomes is not None and np.isfinite(outcomes[row]):
            ax.axvline(outcomes[row], color=line_style["color"], linestyle="--", linewidth=1)
    ax.set_xlim(min(limits), max(limits))
    _set_y_limits(ax)
    _label_axes(ax, "value", "density")
    ax.yaxis.set_visible(ax.dataLim.ymax > 0)  # counts have no density
    if row_count > 1 or "label" in style:
        ax.legend()


def _compute_density_and_point_masses(
    row: Rows, low: float, high: float
) -> tuple[_Array, _Array, _Array, _Array]:
    """The mean density between coarse edges, since thousands of buckets would look like noise."""
    borders, masses = row.borders.numpy(), probs(row).double().numpy()
    is_point = (borders[1:] == borders[:-1]) & (masses > 0)
    is_point &= (borders[1:] >= low) & (borders[1:] <= high)
    positions, inverse = np.unique(borders[1:][is_point], return_inverse=True)
    point_masses = np.bincount(inverse, masses[is_point], len(positions)).astype(np.float64)
    edges = np.linspace(low, high, _STEP_COUNT + 1)
    if len(positions) > _STEP_COUNT:
        # Too many to draw separately, so all but the outliers are merged into the density.
        between = (positions[1:] + positions[:-1]) / 2
        edges = np.r_[low, between[:: len(positions) // _STEP_COUNT], high]
        point_masses = point_masses * (point_masses > 10 * point_masses.mean())
    elif len(visible := borders[(borders > low) & (borders < high)]) < _STEP_COUNT:
        edges = np.union1d(edges, visible)
    edges = edges[np.r_[True, np.diff(edges) > 1e-4 * (high - low)]]
    below = np.r_[0, point_masses.cumsum()][np.searchsorted(positions, edges, side="right")]
    continuous_masses = np.diff(evaluate(row, "cdf", edges).numpy() - below)
    is_visible = point_masses > _MIN_POINT_MASS
    # The rounding residual of a point mass is not a density.
    density = np.where(continuous_masses > 1e-6 * np.diff(below), continuous_masses, 0) / np.diff(
        edges
    )
    return (
        density * (continuous_masses.sum() > 1e-5),
        edges,
        positions[is_visible],
        point_masses[is_visible],
    )


def _draw_steps(ax: Axes, heights: _Array, edges: _Array, style: _Style) -> None:
    outline = {name: value for name, value in style.items() if not name.startswith("marker")}
    outline.setdefault("linewidth", 1.3)
    ax.stairs(heights, edges, baseline=None, **outline)


def _get_mass_axis(ax: Axes) -> Axes:
    """The second vertical axis, created on first use."""
    for other in ax.get_shared_x_axes().get_siblings(ax):
        if other.get_label() == f"{_MASS_LABEL} {id(ax)}":
            return other  # type: ignore[no-any-return]
    twin = ax.twinx()
    twin.set(label=f"{_MASS_LABEL} {id(ax)}", ylabel=_MASS_LABEL)
    if plt.get_fignums() and ax.figure is plt.gcf():
        plt.sca(ax)  # so that the next plot, or `plt.title`, does not go to the second axis
    return twin


def _compute_x_limits(rows: Rows, outcomes: _Array | None) -> tuple[float, float]:
    ends = evaluate(rows, "central_interval", _VISIBLE_MASS).numpy()
    if np.isnan(ends).all():
        raise ValueError("no row is valid: each has NaN, +inf or no finite logit")
    visible = np.r_[ends.ravel(), [] if outcomes is None else outcomes]
    low, high = (
        float(visible[np.isfinite(visible)].min()),
        float(visible[np.isfinite(visible)].max()),
    )
    margin = 0.08 * (high - low) or max(1e-3 * abs(low), 1.0)
    return low - margin, high + margin


def _set_y_limits(ax: Axes) -> None:
    ax.set_ylim(0, 1.05 * max(ax.dataLim.ymax, 0) or 1)


def _label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set(xlabel=ax.get_xlabel() or x, ylabel=ax.get_ylabel() or y)


def _get_name(values: Any, default: str) -> str:
    """The name of a pandas series or index."""
    name = getattr(values, "name", None)
    return name if isinstance(name, str) else default
