"""The classifier's class weights: how they act on its probabilities, and how they are restored."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from bardist import _ops
from bardist._core.inputs import as_logits, as_values
from bardist.tabpfn import scaling
from bardist.tabpfn._internals import (
    UpstreamClassifier,
    resolved_average_before_softmax,
    resolved_softmax_temperature,
)


class WeightedClassifier(UpstreamClassifier):
    prediction_scaling: str
    target_prior: scaling.Prior | None
    prediction_scaling_: scaling.PredictionScaling
    target_prior_: scaling.Floats | None
    """The probability that `target_prior` gives each class in `classes_`."""

    # With TabPFN's `downsample_correction_weights_`, the factors of `prediction_scaling_weights_`.
    # TabPFN saves only attributes that end in an underscore.
    _holdout_weights_: scaling.Floats | None
    _prior_weights_: scaling.Floats | None
    _balancing_weights_: scaling.Floats | None
    _always_balanced_: bool  # else `balance_probabilities` decides, and may change after the fit

    @property
    def prediction_scaling_weights_(self) -> scaling.Floats | None:
        """The weight of each class in `classes_`, or `None` if nothing is corrected."""
        weights, balance = self._resolve_weights(None, None)
        return _multiply_factors(
            weights, scaling.compute_inverse_prior(self.class_counts_) if balance else None
        )

    def logits_to_probabilities(
        self,
        raw_logits: npt.NDArray[Any] | torch.Tensor,
        *,
        softmax_temperature: float | None = None,
        average_before_softmax: bool | None = None,
        balance_probabilities: bool | None = None,
        downsample_correction_weights: npt.NDArray[Any] | None = None,
    ) -> torch.Tensor:
        """Temperature, the average over the members, and then the prediction scaling."""
        balance, weights = balance_probabilities, downsample_correction_weights
        if hasattr(self, "prediction_scaling_"):  # unfitted, it has nothing to add to TabPFN's
            weights, balance = self._resolve_weights(weights, balance)

        probabilities: torch.Tensor
        # Tuning passes weights for each row, which the kernels do not take.
        if weights is None or np.ndim(weights) != 1 or np.ndim(raw_logits) < 2:
            probabilities = super().logits_to_probabilities(
                raw_logits,
                softmax_temperature=softmax_temperature,
                average_before_softmax=average_before_softmax,
                balance_probabilities=balance,
                downsample_correction_weights=weights,
            )
            return probabilities
        if softmax_temperature is None:
            softmax_temperature = resolved_softmax_temperature(self)
        if average_before_softmax is None:
            average_before_softmax = resolved_average_before_softmax(self)
        probabilities = _compute_weighted_probabilities(
            as_logits(raw_logits),
            float(softmax_temperature),
            average_before_softmax,
            np.asarray(weights),
        )
        return self._apply_balancing(probabilities) if balance else probabilities

    def _resolve_weights(
        self, sampler_weights: scaling.Floats | None, balance: bool | None
    ) -> tuple[scaling.Floats | None, bool]:
        """The class weights, and whether TabPFN's own balancing is to follow them."""
        if sampler_weights is None:
            sampler_weights = self.downsample_correction_weights_
        weights = _multiply_factors(sampler_weights, self._holdout_weights_)
        if balance is None:
            balance = self._always_balanced_ or self.balance_probabilities
        if not balance:
            return _multiply_factors(weights, self._prior_weights_), False
        if hasattr(self, "class_counts_"):
            return weights, True
        # TabPFN does not count the classes of differentiable input, and so would not balance.
        return _multiply_factors(weights, self._balancing_weights_), False

    def _clear_weights(self) -> None:
        self._always_balanced_ = self.prediction_scaling == "balanced"
        self._holdout_weights_ = self._prior_weights_ = self._balancing_weights_ = None
        self.target_prior_ = None

    # Saved estimators

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"target_prior": None} | state)
        self._upgrade_from_one_weight_vector()

    def _restore_weights(self) -> None:
        """Complete the state that a `.tabpfn_fit` file held."""
        self._upgrade_from_one_weight_vector()
        if self.target_prior is None and self.target_prior_ is not None:  # it was a mapping
            pairs = zip(self.classes_.tolist(), self.target_prior_.tolist(), strict=True)
            self.target_prior = dict(pairs)

    def _upgrade_from_one_weight_vector(self) -> None:
        """Release 0.1.0 saved `prediction_scaling_weights_` itself, in place of its factors."""
        if "prediction_scaling_weights_" not in vars(self):
            return
        weights, mode = self.__dict__.pop("prediction_scaling_weights_"), self.prediction_scaling_
        self._clear_weights()
        by_argument = self.balance_probabilities and self.prediction_scaling != "balanced"
        self._always_balanced_ = mode == "balanced" and not by_argument
        self._holdout_weights_ = weights if mode == "holdout" else None
        if mode == "balanced" and weights is not None:
            sampler_weights = self.downsample_correction_weights_
            self._balancing_weights_ = weights / (1 if sampler_weights is None else sampler_weights)


def _multiply_factors(*factors: scaling.Floats | None) -> scaling.Floats | None:
    """The product of the factors that are not `None`; `None` if all are."""
    arrays = [np.asarray(factor) for factor in factors if factor is not None]
    return functools.reduce(np.multiply, arrays) if arrays else None


def _compute_weighted_probabilities(
    logits: torch.Tensor, temperature: float, average_logits: bool, weights: npt.NDArray[Any]
) -> torch.Tensor:
    if logits.ndim > 2 and average_logits:
        logits = logits.mean(0)
    elif logits.ndim > 2:
        average = _ops.reweight(logits, None, temperature, False).mean(0)
        logits, temperature = _ops.log_mass(average, 1.0), 1.0
    with np.errstate(divide="ignore"):
        log_weights = as_values("the class weights", np.log(weights), logits)
    probabilities: torch.Tensor = _ops.reweight(logits, log_weights, temperature, False)
    return probabilities
