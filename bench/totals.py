"""Measures the coverage of `Conformal.calibrate_sum`, in simulations and with the small model."""

import argparse
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import stats

import bardist
from bardist import Bars, Conformal
from bardist.tabpfn import TabPFNRegressor
from timing import SMALL_MODEL, print_table

type DrawOutcomes = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]

LEVELS = [0.05, 0.95, 0.995]
OBSERVED_TOTALS = 2000  # that each trial's forecast is scored on
SAMPLES_PER_STRATUM = 50
DEDUCTIBLE, LIMIT = 250, 3000


def make_models() -> Iterator[tuple[str, Bars, DrawOutcomes]]:
    """One row's biased forecast, and a function that draws the true outcomes."""
    borders = np.linspace(-6, 6, 49)
    normal = Bars(np.log(np.diff(stats.norm.cdf(borders))), borders, tails=False)
    yield (
        "Normal(0.3, 1.3), forecast as Normal(0, 1)",
        normal,
        lambda rng, shape: rng.normal(0.3, 1.3, shape),
    )
    borders = np.linspace(0, 12, 25)
    masses = np.r_[0.965, 0.035 * np.diff(stats.gamma(2).cdf(borders))]
    yield (
        "Gamma(2) claims in 5% of rows, forecast in 3.5%",
        Bars(np.log(masses), np.r_[0, borders], tails=False),
        lambda rng, shape: (rng.random(shape) < 0.05) * rng.gamma(2, 1, shape),
    )


def score_totals(quantiles: np.ndarray, observed: np.ndarray) -> list[str]:
    """The coverage at 90% and the exceedance at 99.5%, from `[..., 3]` quantiles at `LEVELS`."""
    low, high, value_at_risk = np.moveaxis(quantiles, -1, 0)
    coverage = np.mean((low <= observed) & (observed <= high))
    return [f"{coverage:.1%}", f"{np.mean(observed > value_at_risk):.1%}"]


def simulate(
    row: Bars, draw_outcomes: DrawOutcomes, held_out_count: int, new_count: int, trial_count: int
) -> list[str]:
    """Each position is a trial. The trials are stratified by their mean held-out outcome."""
    rng = np.random.default_rng(0)
    y = draw_outcomes(rng, (held_out_count, SAMPLES_PER_STRATUM * trial_count))
    y = y[:, y.mean(0).argsort()[SAMPLES_PER_STRATUM // 2 :: SAMPLES_PER_STRATUM]]
    totals = Conformal(row.expand(y.shape), y).calibrate_sum(row.expand((new_count, trial_count)))
    observed = draw_outcomes(rng, (OBSERVED_TOTALS, new_count)).sum(1)[:, None]
    independent = bardist.independent_sum(row.expand((new_count,)))
    return [
        cell
        for total in (independent, totals)
        for cell in score_totals(total.quantiles(LEVELS).numpy(), observed)
    ]


def draw_policies(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The features and losses of the guide's insurance section."""
    risk = rng.normal(size=(count, 2))
    has_claim = risk[:, 0] + rng.normal(size=count) > 1
    return risk, has_claim * rng.gamma(3, 400 * np.exp(0.3 * risk[:, 1]))


def run_guide_recipe(fit_count: int, split_count: int) -> list[str]:
    """Each fit predicts a pool of policies, from which held-out and new ones are resampled."""
    rng, quantiles, observed = np.random.default_rng(0), [], []
    for _ in range(fit_count):
        model = TabPFNRegressor(
            model_path=SMALL_MODEL,
            n_estimators=2,
            inference_precision=torch.float32,
            presets="zero_inflated",
            prediction_scaling="holdout_reweighted",
            tuning_config={"tuning_holdout_frac": 0.5, "tuning_n_folds": 2},
        ).fit(*draw_policies(rng, 300))
        risk, loss = draw_policies(rng, 1500)
        paid = (model.predict_distribution(risk, cap=20_000).to("cpu") - DEDUCTIBLE).clip(0, LIMIT)
        payments = (loss - DEDUCTIBLE).clip(0, LIMIT)
        for _ in range(split_count):
            held_out, new = np.split(rng.choice(len(loss), 800), [300])
            calibrated = Conformal(paid[held_out], payments[held_out]).calibrate_sum(paid[new])
            totals = bardist.independent_sum(paid[new]), calibrated
            quantiles.append([total.quantiles(LEVELS).numpy() for total in totals])
            observed.append(payments[new].sum())
    by_method = np.moveaxis(quantiles, 1, 0)
    return [cell for each in by_method for cell in score_totals(each, np.array(observed))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50, help="of each simulation")
    parser.add_argument("--fits", type=int, default=5, help="of the small model")
    parser.add_argument("--splits", type=int, default=40, help="for each fit")
    args = parser.parse_args()

    def generate_rows() -> Iterator[list[object]]:
        for name, *model in make_models():
            for counts in itertools.product((100, 300, 2000), (100, 2000)):
                yield [
                    name,
                    *(f"{count:,}" for count in counts),
                    *simulate(*model, *counts, args.trials),
                ]
        yield ["The guide's policies", 300, 500, *run_guide_recipe(args.fits, args.splits)]

    scores = [
        f"`{name}`: {score}"
        for name in ("independent_sum", "calibrate_sum")
        for score in ("in 90%", "above 99.5%")
    ]
    print_table(["Outcomes", "Held out", "New", *scores], generate_rows())


if __name__ == "__main__":
    main()
