"""Paths and running totals from a pretrained Chronos-Bolt's quantiles, through a Gaussian copula.

The series is statsmodels' `elnino`: monthly sea surface temperatures of the Pacific from 1950 to
2010, published by NOAA's National Weather Service. The model is downloaded on first use.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from chronos import BaseChronosPipeline
from statsmodels.datasets import elnino

import bardist
from bardist import Bars, GaussianCopula, metrics

MODEL = "amazon/chronos-bolt-tiny"
CONTEXT, HORIZON = 240, 12  # months
LEVELS = [decile / 10 for decile in range(1, 10)]


def forecast_windows() -> tuple[Bars, torch.Tensor]:
    """`[windows, HORIZON]` forecasts and outcomes, with one window starting in each month."""
    table = elnino.load_pandas().data.drop(columns="YEAR")
    windows = torch.tensor(table.to_numpy()).flatten().unfold(0, CONTEXT + HORIZON, 1)
    history, outcomes = windows.split([CONTEXT, HORIZON], -1)
    pipeline = BaseChronosPipeline.from_pretrained(MODEL)
    quantiles, _ = pipeline.predict_quantiles(history.float(), HORIZON, quantile_levels=LEVELS)
    return Bars.from_quantiles(LEVELS, quantiles), outcomes


def plot_window(joint: GaussianCopula, y: torch.Tensor, normal: torch.Tensor, path: str) -> None:
    """Draws one window's paths, and the running total of its differences from `normal`."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    months = range(1, HORIZON + 1)
    paths = joint.sample((30,), generator=torch.Generator().manual_seed(0))
    left.plot(months, paths.T, color="C0", alpha=0.3, linewidth=1)
    left.plot(months, y, "ko", markersize=4)
    left.set(title="30 paths, and the observed values", xlabel="months ahead", ylabel="°C")
    anomalies = GaussianCopula(joint.marginals - normal, joint.correlation)
    anomalies.cumsum().plot(right, x=months, observed=(y - normal).cumsum(0))
    right.set(title="Running total of the anomaly", xlabel="months ahead", ylabel="°C months")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="paths.png", help="the plot's file")
    output = parser.parse_args().output

    forecast, y = forecast_windows()
    # The correlation comes from the first half of the windows. None overlaps one of the second.
    middle = len(y) // 2
    past = slice(middle - HORIZON + 1)
    correlation = bardist.estimate_correlation(forecast[past], y[past])
    new, observed = forecast[middle:], y[middle:]

    print(f"Coverage of single months at 90%: {metrics.coverage(observed, new, 0.9):.3f}")
    totals = {
        "independent months": bardist.independent_sum(new, dim=1),
        "the copula": GaussianCopula(new, correlation).sum(),
    }
    for name, total in totals.items():
        coverage = metrics.coverage(observed.sum(1), total, 0.9)
        print(f"Coverage of 12-month totals with {name}: {coverage:.3f}")
        print(f"CRPS of 12-month totals with {name}: {metrics.crps(observed.sum(1), total):.2f}")

    normal = y.flip(0)[HORIZON::HORIZON].mean(0)  # of the same months in earlier years
    plot_window(GaussianCopula(new[-1], correlation), observed[-1], normal, output)


if __name__ == "__main__":
    main()
