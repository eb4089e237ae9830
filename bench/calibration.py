"""Compares `Conformal`'s sets with those of MAPIE and crepes, and simulates `calibrate`.

One model is fitted once for each table. The other rows are split at random into held-out rows and
test rows, many times; each method sees the same splits and aims at the same coverage.

The tables come with scikit-learn (`diabetes`, from Efron et al., 2004) and statsmodels (`engel`,
from Koenker and Bassett, 1982; `star98`, from Gill, 2000; `anes96`, from the American National
Election Studies; `fair`, from Fair, 1978; `randhie`, from the RAND Health Insurance Experiment).
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from crepes import ConformalRegressor
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import load_diabetes
from statsmodels import datasets

from bardist import Bars, Conformal
from bardist.tabpfn import TabPFNRegressor
from timing import SMALL_MODEL, print_table

MAX_TRAINING_ROWS, MAX_OTHER_ROWS = 500, 2000
HELD_OUT_ROWS = (20, 50, 1000)


def load_tables() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    yield "diabetes", *load_diabetes(return_X_y=True)
    for name, target in [
        ("engel", "foodexp"),
        ("anes96", "age"),
        ("fair", "affairs"),
        ("randhie", "mdvis"),
    ]:
        table = getattr(datasets, name).load_pandas().data
        yield name, table.drop(columns=target).to_numpy(), table[target].to_numpy(float)
    schools = datasets.star98.load_pandas()
    yield (
        "star98",
        schools.exog.to_numpy(),
        (schools.endog["NABOVE"] / schools.endog.sum(axis=1)).to_numpy(),
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=2500)
    yield (
        "two peaks",
        x[:, None],
        0.5 * x + rng.choice([-3, 3], len(x)) + rng.normal(0, 0.2, len(x)),
    )


class Split(NamedTuple):
    forecast: Bars
    y: np.ndarray
    held_out: np.ndarray
    test: np.ndarray
    coverage: float


# Whether each test row is covered, and its set's size.
Sets = tuple[np.ndarray, np.ndarray]


def score_intervals(split: Split, ends: np.ndarray) -> Sets:
    y, low, high = split.y[split.test], ends[:, 0], ends[:, 1]
    return (low <= y) & (y <= high), (high - low).clip(min=0)


class StoredRegressor(RegressorMixin, BaseEstimator):
    """Gives MAPIE the model's predictions by row number."""

    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions
        self.n_features_in_ = 1

    def fit(self, X: np.ndarray, y: np.ndarray) -> StoredRegressor:
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predictions[X[:, 0].astype(int)]


def run_mapie(split: Split, method: type, estimator: object) -> Sets:
    peer = method(estimator, confidence_level=split.coverage, prefit=True)
    peer.conformalize(split.held_out[:, None], split.y[split.held_out])
    return score_intervals(split, peer.predict_interval(split.test[:, None])[1][..., 0])


def run_mapie_on_residuals(split: Split) -> Sets:
    return run_mapie(split, SplitConformalRegressor, StoredRegressor(split.forecast.mean.numpy()))


def run_mapie_on_quantiles(split: Split) -> Sets:
    levels = [(1 - split.coverage) / 2, (1 + split.coverage) / 2, 0.5]
    models = [StoredRegressor(column) for column in split.forecast.quantiles(levels).numpy().T]
    return run_mapie(split, ConformalizedQuantileRegressor, models)


def run_crepes(split: Split) -> Sets:
    mean, stddev = split.forecast.mean.numpy(), split.forecast.stddev.numpy()
    held_out, test = split.held_out, split.test
    peer = ConformalRegressor().fit((split.y - mean)[held_out], sigmas=stddev[held_out])
    lowest = 0 if split.y.min() >= 0 else -np.inf
    ends = peer.predict_int(mean[test], stddev[test], confidence=split.coverage, y_min=lowest)
    return score_intervals(split, ends)


def fit_conformal(split: Split) -> Conformal:
    return Conformal(split.forecast[split.held_out], split.y[split.held_out])


def run_interval(split: Split) -> Sets:
    ends = fit_conformal(split).interval(split.forecast[split.test], split.coverage)
    return score_intervals(split, ends.numpy())


def run_region(split: Split) -> Sets:
    region = fit_conformal(split).region(split.forecast[split.test], split.coverage)
    return region.contains(split.y[split.test]).numpy(), region.size.numpy()


def compute_crps_change(split: Split) -> float:
    """The fraction by which `calibrate` changes the test rows' CRPS."""
    forecast, y = split.forecast[split.test], split.y[split.test]
    return float(
        fit_conformal(split).calibrate(forecast).crps(y).sum() / forecast.crps(y).sum() - 1
    )


PEERS: dict[str, Callable[[Split], Sets]] = {
    "MAPIE, residuals": run_mapie_on_residuals,
    "MAPIE, quantiles": run_mapie_on_quantiles,
    "crepes, normalised": run_crepes,
}
METHODS = {**PEERS, "`interval`": run_interval, "`region`": run_region}


def fit_and_predict(
    X: np.ndarray, y: np.ndarray, model_path: str, seed: int
) -> tuple[Bars, np.ndarray]:
    order = np.random.default_rng(seed).permutation(len(y))
    train, others = np.split(order, [min(len(y) // 3, MAX_TRAINING_ROWS)])
    others = others[:MAX_OTHER_ROWS]
    model = TabPFNRegressor(
        model_path=model_path, n_estimators=4, inference_precision=torch.float32, random_state=0
    )
    return model.fit(X[train], y[train]).predict_distribution(X[others]).to("cpu"), y[others]


def compare_methods(forecast: Bars, y: np.ndarray, coverage: float, count: int) -> list[str]:
    rng = np.random.default_rng(1)
    splits = [
        Split(forecast, y, *np.array_split(rng.permutation(len(y)), 2), coverage)
        for _ in range(count)
    ]
    means = {
        name: np.mean([method(split) for split in splits], axis=(0, 2))
        for name, method in METHODS.items()
    }
    ratio = means["`region`"][1] / min(means[name][1] for name in PEERS)
    sets = (f"{size:.3g} ({covered:.1%})" for covered, size in means.values())
    return [
        *sets,
        f"{ratio:.2f}",
        f"{np.mean([compute_crps_change(split) for split in splits]):+.1%}",
    ]


def simulate_excess_crps(bias: float, factor: float, low: float | None) -> list[str]:
    """Relative to the true distribution's, for normal forecasts with a wrong bias and scale."""
    torch.manual_seed(0)
    mean, stddev = torch.randn(1100, 1) - 1, (0.3 * torch.randn(1100, 1)).exp()
    borders = torch.linspace(-20, 20, 401)
    centres = (borders[1:] + borders[:-1]) / 2
    true, wrong = (
        Bars(-(((centres - m) / s) ** 2) / 2, borders).clip(low)
        for m, s in [(mean, stddev), (mean + bias * stddev, factor * stddev)]
    )
    y = true[:100].icdf((torch.arange(1000)[:, None] + 0.5) / 1000)
    best = true[:100].crps(y).mean()
    excess = [wrong[:100].crps(y).mean() / best - 1]
    for count in HELD_OUT_ROWS:
        held_out = slice(100, 100 + count)
        fits = (Conformal(wrong[held_out], each) for each in true[held_out].sample((100,)))
        scores = [fit.calibrate(wrong[:100]).crps(y).mean() for fit in fits]
        excess.append(torch.stack(scores).mean() / best - 1)
    return [f"{fraction:.2%}" for fraction in excess]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=SMALL_MODEL)
    parser.add_argument("--coverage", type=float, default=0.9)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="chooses the training rows")
    args = parser.parse_args()
    logging.disable(logging.INFO)  # MAPIE's
    warnings.filterwarnings("ignore", ".*zero_inflated")
    print("Mean size, and coverage of the test rows")
    print_table(
        ["Table", *METHODS, "`region` / best peer", "CRPS after `calibrate`"],
        (
            [
                name,
                *compare_methods(
                    *fit_and_predict(X, y, args.model_path, args.seed), args.coverage, args.splits
                ),
            ]
            for name, X, y in load_tables()
        ),
    )
    print("\nCRPS above the true distribution's, in simulations")
    print_table(
        ["Outcomes", "Bias", "Scale", "Before", *(f"{count:,} rows" for count in HELD_OUT_ROWS)],
        (
            [name, bias, factor, *simulate_excess_crps(bias, factor, low)]
            for name, low in [("Normal", None), ("Clipped at 0", 0.0)]
            for bias, factor in [(0.0, 1.0), (0.5, 0.6), (-0.7, 1.8)]
        ),
    )


if __name__ == "__main__":
    main()
