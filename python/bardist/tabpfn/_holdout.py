"""Fits the regressor's holdout modes to the predictions of its folds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from bardist._bars import Bars
from bardist.tabpfn import scaling
from bardist.tabpfn._zero_inflated import count_zero_buckets

_OTHER, _VALUE, _GAP = range(3)  # the classes of buckets
# One bucket's probability varies too much between fits for the folds' weight to suit the final fit,
# so this many neighbours on each side count as the value's, if they lie in its gap.
_NEIGHBOUR_COUNT = 2


class Fold(NamedTuple):
    """The tuple that TabPFN's tuning returns for each fold."""

    logits: Tensor
    criterion: Any  # in the target's units
    targets: Tensor
    log_weights: Tensor | None
    row_weights: Tensor | None
    preset_cap: float | None


class ValueWeight(NamedTuple):
    """The weights for one frequent target value. Its bucket depends on the borders of each fit.

    The network spreads that value's probability over many neighbouring buckets. Those in the gap
    around the value, which holds no other target, get a weight of their own: with the weight of the
    other targets, they would take much of the probability that is meant for those.
    """

    value: float
    gap: tuple[float, float]  # half way to the nearest other target on each side, or infinite
    log_weights: tuple[float, ...] = (0.0, 0.0, 0.0)  # by class

    def classify_buckets(self, borders: Tensor, pools_zeros: bool) -> Tensor:
        is_in_gap = (self.gap[0] <= borders[:-1]) & (borders[1:] <= self.gap[1])
        classes = torch.where(is_in_gap, _GAP, _OTHER)
        if pools_zeros and self.value == 0:
            classes[: count_zero_buckets(borders)] = _VALUE
        else:
            index = int((borders[1:-1] < self.value).sum())
            nearby = slice(max(index - _NEIGHBOUR_COUNT, 0), index + _NEIGHBOUR_COUNT + 1)
            classes[nearby].masked_fill_(is_in_gap[nearby], _VALUE)
            classes[index] = _VALUE
        return classes

    def make_log_weights(self, borders: Tensor, pools_zeros: bool) -> Tensor:
        by_class = torch.tensor(self.log_weights, dtype=torch.float32)
        return by_class[self.classify_buckets(borders.cpu(), pools_zeros)]


def fit_correction(
    folds: Sequence[Fold],
    y: scaling.Floats,
    temperature: float,
    compute_means: Callable[[Fold], npt.NDArray[Any]],
    *,
    reweight: bool,
) -> tuple[ValueWeight | None, float, float]:
    """The weight of the most frequent of all targets `y` if `reweight`, the scale and the shift."""
    if not folds:
        scaling.warn_neutral("there are no usable held-out rows")
        return None, 1.0, 0.0
    targets = _concatenate([fold.targets for fold in folds])
    row_weights = _concatenate(
        [
            torch.ones_like(fold.targets) if fold.row_weights is None else fold.row_weights
            for fold in folds
        ]
    )
    # TabPFN skips a fold that would train on one value, so the other folds may hold no other.
    if len(np.unique(targets)) == 1:
        scaling.warn_neutral(f"all held-out targets are {targets[0]:g}, unlike the others")
        return None, 1.0, 0.0

    value = scaling.find_frequent_value(y) if reweight else None
    if value is None:
        means = np.concatenate([compute_means(fold) for fold in folds])
        both_signs = bool(y.min() < 0 < y.max())
        return None, *scaling.fit_scale_and_shift(
            means, targets, row_weights, both_signs=both_signs
        )

    weight = _fit_value_weight(folds, _locate_value(value, y), row_weights, temperature)
    # The value must not move, so there is no shift, and the factor scales the distance from it.
    # That cannot correct the mean if the distances cancel, and would move the preset's zero.
    distances, pools_zeros = y - value, folds[0].preset_cap is not None
    if abs(distances.sum()) < abs(distances).sum() / 2 or (pools_zeros and value != 0):
        return weight, 1.0, 0.0
    weighted_folds = (
        fold._replace(log_weights=weight.make_log_weights(fold.criterion.borders, pools_zeros))
        for fold in folds
    )
    means = np.concatenate([compute_means(fold) for fold in weighted_folds])
    return weight, *scaling.fit_scale_and_shift(
        means, targets, row_weights, both_signs=False, origin=value
    )


def _locate_value(value: float, y: scaling.Floats) -> ValueWeight:
    below = y.max(where=y < value, initial=-math.inf)
    above = y.min(where=y > value, initial=math.inf)
    return ValueWeight(value, (float(below + value) / 2, float(value + above) / 2))


def _fit_value_weight(
    folds: Sequence[Fold], weight: ValueWeight, row_weights: scaling.Floats, temperature: float
) -> ValueWeight:
    """Fits the three classes of buckets as the classifier's `holdout` mode fits its classes."""
    fold_masses, fold_labels = [], []
    for fold in folds:
        borders, has_cap = fold.criterion.borders, fold.preset_cap is not None
        classes = weight.classify_buckets(borders, has_cap)
        probs = Bars(fold.logits, borders, temperature=temperature, validate_args=False).probs
        if has_cap:
            probs = probs * (borders[:-1] < fold.preset_cap)
        fold_masses.append(torch.stack([probs[:, classes == c].sum(-1) for c in range(3)], -1))
        fold_labels.append(classes[torch.bucketize(fold.targets, borders[1:-1])])
    masses, labels = _concatenate(fold_masses), _concatenate(fold_labels).astype(int)
    probabilities = masses / masses.sum(-1, keepdims=True)

    # A new target falls in the gap with a probability of about one over the number of rows.
    if row_weights @ probabilities[:, _GAP] > row_weights.mean():
        weights = scaling.fit_class_weights(
            np.vstack([probabilities, probabilities.mean(0)]),
            np.append(labels, _GAP),
            np.append(row_weights, row_weights.mean()),
        )
    else:
        probabilities[:, _OTHER] += probabilities[:, _GAP]
        weights = scaling.fit_class_weights(probabilities[:, :_GAP], labels, row_weights)
        weights = np.append(weights, weights[_OTHER])
    return weight._replace(log_weights=tuple(np.log(weights / weights[_OTHER]).tolist()))


def _concatenate(tensors: Sequence[Tensor]) -> scaling.Floats:
    return torch.cat([tensor.cpu() for tensor in tensors]).double().numpy()
