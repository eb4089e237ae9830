"""Compares the modes of `prediction_scaling` on downsampled tables, over several seeds.

`claims` is simulated. The others are statsmodels': `randhie` is from the RAND Health Insurance
Experiment, and `fair` from Ray Fair's 1978 study.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.model_selection import train_test_split
from statsmodels import datasets

import bardist
from bardist.tabpfn import TabPFNClassifier, TabPFNRegressor
from timing import SMALL_MODEL, print_table


class Run(NamedTuple):
    targets: np.ndarray
    predictions: np.ndarray
    scores: dict[str, float]


type Results = dict[str, list[Run]]  # for each mode, one run for each seed


def split_randhie(seed: int) -> list[Any]:
    table = datasets.randhie.load_pandas().data
    X, y = table.drop(columns=["hlthp", "hlthg", "hlthf"]), table["hlthp"].to_numpy()
    return train_test_split(X, y, test_size=4000, stratify=y, random_state=seed)


def split_fair(seed: int) -> list[Any]:
    table = datasets.fair.load_pandas().data
    X, y = table.drop(columns="affairs"), table["affairs"].to_numpy()
    return train_test_split(X, y, test_size=2000, random_state=seed)


def split_claims(seed: int) -> list[Any]:
    """9% of the policies have a claim, whose size is gamma-distributed."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, 2))
    has_claim = X[:, 0] + rng.normal(size=len(X)) > 1.88
    y = has_claim * rng.gamma(3, 300 * np.exp(0.3 * X[:, 1]))
    return train_test_split(X, y, test_size=2000, random_state=seed)


def evaluate_classifier(split: list[Any], **options: Any) -> Run:
    X, X_test, y, y_test = split
    p = TabPFNClassifier(**options).fit(X, y).predict_proba(X_test)[:, 1]
    scores = {
        "ROC AUC": metrics.roc_auc_score(y_test, p),
        "Log loss": metrics.log_loss(y_test, p),
        "Brier score": metrics.brier_score_loss(y_test, p),
        "Mean prediction": p.mean(),
        "Rate": y_test.mean(),
    }
    return Run(y_test, p, scores)


def evaluate_regressor(split: list[Any], **options: Any) -> Run:
    X, X_test, y, y_test = split
    d = TabPFNRegressor(**options).fit(X, y).predict_distribution(X_test)
    means = d.mean.numpy(force=True)
    # Without the preset there is no point mass: a zero lies in a bucket that reaches above 0.
    threshold = 0 if options["presets"] else y[y > 0].min() / 2
    scores = {
        "Gini": compute_gini(y_test, means) / compute_gini(y_test, y_test),
        "Total over observed": means.sum() / y_test.sum(),
        "Frequency": d.sf(threshold).mean().item(),
        "Observed frequency": (y_test > 0).mean(),
        "CRPS": bardist.metrics.crps(y_test, d),
    }
    return Run(y_test, means, scores)


def compute_gini(y: np.ndarray, ranking: np.ndarray) -> float:
    lorenz_curve = y[np.argsort(ranking, kind="stable")].cumsum() / y.sum()
    return float(1 + 1 / len(y) - 2 * lorenz_curve.mean())


class Case(NamedTuple):
    split: Callable[[int], list[Any]]
    evaluate: Callable[..., Run]
    context_row_count: int
    modes: list[str]
    presets: str | None = None


REGRESSION_MODES = ["none", "sampler", "holdout", "holdout_reweighted"]
CASES = {
    "randhie": Case(
        split_randhie, evaluate_classifier, 1000, ["none", "sampler", "holdout", "balanced"]
    ),
    "claims": Case(split_claims, evaluate_regressor, 400, REGRESSION_MODES, "zero_inflated"),
    "fair": Case(split_fair, evaluate_regressor, 1900, REGRESSION_MODES),
}


def run_case(case: Case, seed_count: int, model_path: str) -> Results:
    options = {
        "model_path": model_path,
        "n_estimators": 2,
        "presets": case.presets,
        "ignore_pretraining_limits": True,
        "inference_precision": torch.float32,
        "inference_config": {
            "SUBSAMPLE_SAMPLES": case.context_row_count,
            "SAMPLE_SUBSAMPLING_METHOD": "majority_downsample",
        },
    }
    return {
        mode: [
            case.evaluate(case.split(seed), prediction_scaling=mode, random_state=seed, **options)
            for seed in range(seed_count)
        ]
        for mode in case.modes
    }


def format_rows(results: Results) -> Iterator[list[str]]:
    for mode, runs in results.items():
        per_score = np.transpose([list(run.scores.values()) for run in runs])
        yield [f"`{mode}`", *(f"{each.mean():.3g} ± {each.std():.1g}" for each in per_score)]


def plot_calibration(classified: Results, regressed: Results, path: str) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    for index, mode in enumerate(("none", "sampler", "holdout")):
        style: dict[str, Any] = {"label": mode, "color": f"C{index}", "marker": "osx"[index]}
        y, p = np.concatenate([run[:2] for run in classified[mode]], axis=1)
        observed, predicted = calibration_curve(y, p, n_bins=6, strategy="quantile")
        left.loglog(predicted, observed, **style)
        y, p = np.concatenate([run[:2] for run in regressed[mode]], axis=1)
        bins = np.array_split(np.argsort(p), 8)
        right.plot([p[rows].mean() for rows in bins], [y[rows].mean() for rows in bins], **style)
    for ax, title in ((left, "randhie: poor health"), (right, "fair: time spent in affairs")):
        ax.axline((0.01, 0.01), (0.1, 0.1), color="grey", linestyle=":")
        ax.set(title=title, xlabel="predicted", ylabel="observed")
    left.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=SMALL_MODEL)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tables", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--plot", metavar="FILE", help="draw the calibration on randhie and fair")
    args = parser.parse_args()
    if args.plot and not {"randhie", "fair"} <= set(args.tables):
        parser.error("--plot needs the tables randhie and fair")

    results = {}
    for name in args.tables:
        print(f"\n{name}")
        results[name] = run_case(CASES[name], args.seeds, args.model_path)
        print_table(["Mode", *results[name]["none"][0].scores], format_rows(results[name]))
    if args.plot:
        plot_calibration(results["randhie"], results["fair"], args.plot)


if __name__ == "__main__":
    main()
