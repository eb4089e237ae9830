"""The modes of `prediction_scaling`, and the factors that they fit. Nothing here holds state."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from bardist.tabpfn._internals import TabPFNValidationError
from bardist.tabpfn._warnings import warn_at_caller

type Floats = npt.NDArray[np.float64]
type Prior = Mapping[Any, float] | Sequence[float] | Floats

# A holdout that calls for a correction beyond this factor is degenerate.
_MAX_FACTOR = 1e6
# `holdout_reweighted` fits the weight of a target value that this many of the rows have.
_MIN_FREQUENT_FRACTION, _MIN_FREQUENT_COUNT = 0.2, 10


class PredictionScaling(StrEnum):
    """A correction of the predictions toward the training distribution."""

    AUTO = "auto"
    NONE = "none"
    BALANCED = "balanced"
    SAMPLER = "sampler"
    HOLDOUT = "holdout"
    HOLDOUT_REWEIGHTED = "holdout_reweighted"

    def __str__(self) -> str:
        return self.value


HOLDOUT_MODES = (PredictionScaling.HOLDOUT, PredictionScaling.HOLDOUT_REWEIGHTED)


def parse_mode(value: object, *, classifier: bool, balance: bool = False) -> PredictionScaling:
    """The mode that an estimator's `prediction_scaling` and `balance_probabilities` ask for."""
    valid = [mode.value for mode in PredictionScaling if classifier or mode != "balanced"]
    if not isinstance(value, str) or value not in valid:
        raise TabPFNValidationError(
            f"prediction_scaling must be one of {valid} for a "
            f"{'classifier' if classifier else 'regressor'}, not {value!r}"
        )
    if balance and value not in ("auto", "balanced"):
        raise TabPFNValidationError(
            "balance_probabilities=True means prediction_scaling='balanced', so it cannot be "
            f"combined with prediction_scaling='{value}'"
        )
    return PredictionScaling.BALANCED if balance else PredictionScaling(value)


def resolve_mode(mode: PredictionScaling, sampler_shifted_prior: bool) -> PredictionScaling:
    if mode is not PredictionScaling.AUTO:
        return mode
    return PredictionScaling.SAMPLER if sampler_shifted_prior else PredictionScaling.NONE


def compute_inverse_prior(class_counts: npt.ArrayLike) -> Floats:
    """One over each class's frequency; 1 for a class without rows."""
    counts = np.asarray(class_counts, dtype=np.float64)
    weights: Floats = np.divide(counts.sum(), counts, out=np.ones_like(counts), where=counts > 0)
    return weights


def parse_prior(prior: Any, classes: Sequence[Any]) -> Floats:
    """The probabilities of a `target_prior`, in the order of `classes`, which are sorted."""
    by_label = dict(prior.items()) if hasattr(prior, "items") else None
    if by_label is not None and set(by_label) != set(classes):
        raise TabPFNValidationError(
            f"target_prior needs one probability for each of the labels {list(classes)} of y, but "
            f"has the labels {list(by_label)}. cross_val_predict and scikit-learn's ensembles "
            "renumber the labels; a sequence in the order of the sorted labels works there too."
        )
    values = prior if by_label is None else [by_label[label] for label in classes]
    try:
        probabilities = np.array(values, dtype=np.float64)
    except TypeError, ValueError:
        probabilities = None
    if probabilities is None or probabilities.shape != (len(classes),):
        raise TabPFNValidationError(
            f"target_prior must map the labels {list(classes)} to probabilities, or be a sequence "
            f"of {len(classes)} probabilities in that order, not {prior!r}"
        )
    # The tolerance admits probabilities that were rounded to whole percents.
    if not (probabilities.min() >= 0 and abs(probabilities.sum() - 1) <= 0.005 * len(classes)):
        raise TabPFNValidationError(
            f"target_prior's probabilities must not be negative and must sum to 1, not {prior!r}"
        )
    return probabilities


def fit_class_weights(
    probabilities: Floats, labels: npt.NDArray[np.integer], row_weights: Floats | None = None
) -> Floats:
    """Class weights under which the mean predicted probabilities equal the classes' frequencies."""
    weights = np.ones(probabilities.shape[1])
    row_weights = np.ones(len(labels)) if row_weights is None else row_weights
    observed = np.bincount(labels, row_weights, minlength=len(weights))
    predicted = row_weights @ probabilities
    usable = (observed > 0) & (predicted * _MAX_FACTOR > observed)
    if not usable.all():
        warn_neutral(
            f"the classes at indices {np.flatnonzero(~usable).tolist()} are missing from the "
            "held-out rows or are never predicted"
        )
    # The others are matched among themselves, and keep their total probability on average.
    rows = usable[labels] & (probabilities[:, usable].sum(1) > 0)
    if usable.sum() < 2 or not row_weights[rows].any():
        return weights
    fitted = _match_frequencies(
        probabilities[rows][:, usable], row_weights[rows], observed[usable] / observed[usable].sum()
    )
    if not fitted.max() < fitted.min() * _MAX_FACTOR**2:
        warn_neutral("no class weights make the held-out predictions match their labels")
        return weights
    weights[usable] = fitted * predicted[usable].sum() / (predicted[usable] @ fitted)
    return weights


def _match_frequencies(probabilities: Floats, row_weights: Floats, frequencies: Floats) -> Floats:
    weights, row_fractions = np.ones_like(frequencies), row_weights / row_weights.sum()
    with np.errstate(all="ignore"):
        for _ in range(10_000):
            step = frequencies / (
                weights * ((row_fractions / (probabilities @ weights)) @ probabilities)
            )
            weights *= step
            if not np.abs(step - 1).max() > 1e-10:
                break
    return weights


def find_frequent_value(y: npt.ArrayLike) -> float | None:
    """The most frequent target, if it is frequent enough to fit a weight for it."""
    values, counts = np.unique(y, return_counts=True)
    min_count = max(_MIN_FREQUENT_FRACTION * counts.sum(), _MIN_FREQUENT_COUNT)
    return float(values[counts.argmax()]) if counts.max() >= min_count else None


def fit_scale_and_shift(
    predictions: Floats,
    targets: Floats,
    row_weights: Floats,
    *,
    both_signs: bool,
    origin: float = 0.0,
) -> tuple[float, float]:
    """The factor, or for targets of both signs the shift, that matches the two means.

    The factor applies to the distance from `origin`, so that value does not move.
    """
    if not (row_weights.any() and np.isfinite(predictions).all()):
        warn_neutral("there are no usable held-out rows")
        return 1.0, 0.0
    observed, predicted = (
        float(np.average(x, weights=row_weights)) - origin for x in (targets, predictions)
    )
    if both_signs:
        return 1.0, observed - predicted
    if predicted == 0 or not 1 / _MAX_FACTOR < observed / predicted < _MAX_FACTOR:
        warn_neutral(
            f"held-out targets average {observed + origin:.3g} "
            f"and predictions {predicted + origin:.3g}"
        )
        return 1.0, 0.0
    return observed / predicted, origin * (1 - observed / predicted)


def compute_kept_majority_fraction(y: npt.ArrayLike, row_budget: float) -> float | None:
    """The fraction of the most frequent target's rows that fits in TabPFN's `SUBSAMPLE_SAMPLES`.

    None if no target is the most frequent, as TabPFN then samples without shifting the prior.
    """
    counts = np.unique(y, return_counts=True)[1]
    total, majority = int(counts.sum()), int(counts.max())
    if np.count_nonzero(counts == majority) > 1:
        return None
    rows = row_budget if isinstance(row_budget, int) else int(row_budget * total) + 1
    return min((rows - (total - majority)) / majority, 1.0)


def compute_fold_row_budget(y: npt.ArrayLike, majority_fraction: float) -> int:
    """All rare rows of a fold, and that fraction of its majority rows; at least one."""
    counts = np.unique(y, return_counts=True)[1]
    majority = int(counts.max())
    return int(counts.sum()) - majority + max(round(majority_fraction * majority), 1)


def warn_neutral(reason: str) -> None:
    warn_at_caller(f"the holdout of prediction_scaling leaves a factor neutral: {reason}")
