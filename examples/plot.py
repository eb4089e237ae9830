"""Draws the README's picture, and those of docs/scoring.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_diabetes

import bardist
from bardist.tabpfn import TabPFNRegressor
from small_model import parse_model_path

IMAGES = Path(__file__).parent.parent / "docs" / "images"
OPTIONS = {"model_path": parse_model_path(__doc__), "inference_precision": torch.float32}


def draw_overview() -> None:
    """The results of the README's example."""
    X, y = load_diabetes(return_X_y=True)
    model = TabPFNRegressor(**OPTIONS).fit(X[:200], y[:200])
    held_out, forecast = model.predict_distribution(X[200:300]), model.predict_distribution(X[300:])
    conformal = bardist.Conformal(held_out, y[200:300])
    layer = (forecast - 150).clip(0, 100)
    held_out_layer = (held_out - 150).clip(0, 100)
    total = bardist.Conformal(held_out_layer, (y[200:300] - 150).clip(0, 100)).calibrate_sum(layer)

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 2.9), layout="constrained")
    order = forecast.median.argsort().numpy()
    low, high = conformal.interval(forecast, 0.9).numpy()[order].T
    observed = y[300:][order]
    covered = ((low <= observed) & (observed <= high)).mean()
    left.vlines(range(len(order)), low, high, alpha=0.35, linewidth=1.6, label="90% interval")
    left.plot(observed, "ko", markersize=2.5, label=f"observed, {covered:.0%} inside")
    left.set(title="Intervals with a guarantee", xlabel="rows, by median", ylabel="value")
    left.legend(loc="upper left")
    layer[order[[60, 125]]].coarsen(30).plot(middle)
    middle.set_title("A layer, with its point masses")
    middle.get_legend().remove()
    total.plot(right, label="calibrated")
    bardist.independent_sum(layer).plot(right, label="if the model is right", color="C7")
    right.axvline(total.icdf(0.995).item(), color="C3", label="99.5% quantile")
    right.axvline((y[300:] - 150).clip(0, 100).sum(), color="k", linestyle=":", label="observed")
    right.set(title="The total of all the layers", yticks=[], xlim=(2500, 9000))
    right.legend(loc="upper right", fontsize="small")
    figure.savefig(IMAGES / "overview.png", dpi=110)


def draw_forecasts() -> None:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=500)
    y = np.sin(1.5 * x) + 0.15 * np.exp(0.5 * x) * rng.normal(size=500)
    claims = np.exp(0.4 * x + 0.3 * rng.normal(size=500)) * (x + rng.normal(size=500) > 0.5)

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    model = TabPFNRegressor(**OPTIONS).fit(x[:400, None], y[:400])
    model.predict_distribution([[-1], [0], [1]]).plot(axes[0]).set_title("A few rows")
    many = model.predict_distribution(x[400:, None])
    many.plot(axes[2], x=x[400:], observed=y[400:]).set(title="Many rows", xlabel="x")
    model = TabPFNRegressor(**OPTIONS, presets="zero_inflated").fit(x[:400, None], claims[:400])
    model.predict_distribution([[0], [1.5]]).plot(axes[1]).set_title("Zero-inflated")
    figure.savefig(IMAGES / "forecasts.png", dpi=110)


def draw_calibration() -> None:
    torch.manual_seed(0)
    true = bardist.Bars(torch.zeros(1000, 2), [-1, 0, 1])
    y = true.sample()
    axes = bardist.metrics.plot_calibration(y, true, label="true")
    bardist.metrics.plot_calibration(y, true.affine(0.7), axes, label="too narrow")
    plt.savefig(IMAGES / "pit.png", dpi=100)


draw_overview()
draw_forecasts()
draw_calibration()
