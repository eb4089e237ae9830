"""The drop-in classifier."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import numpy.typing as npt
import torch

from bardist.tabpfn import scaling
from bardist.tabpfn._checks import check_table
from bardist.tabpfn._class_weights import WeightedClassifier
from bardist.tabpfn._estimator import ScalingMixin, extend_signature
from bardist.tabpfn._internals import (
    TabPFNValidationError,
    UpstreamClassifier,
    find_optimal_classification_thresholds,
    find_optimal_temperature,
)
from bardist.tabpfn._warnings import warn_at_caller

if TYPE_CHECKING:
    from pathlib import Path

    from bardist.tabpfn._folds import TuningRun
    from bardist.tabpfn._internals import (
        DevicesSpecification,
        InferenceConfig,
        KVCachePrecision,
        MemorySavingMode,
        ModelSpecs,
        TuningConfig,
    )


class TabPFNClassifier(ScalingMixin, WeightedClassifier):
    """TabPFN's classifier, with `prediction_scaling` and `target_prior`.

    It takes every argument of `tabpfn.TabPFNClassifier`, and two more.

    Args:
        prediction_scaling: One weight per class, applied to the ensemble's probabilities.
            `"sampler"` undoes the prior shift of `majority_downsample`. `"holdout"` makes the mean
            probabilities match held-out frequencies, and `"holdout_reweighted"` equals it.
            `"balanced"` predicts as if all classes were equally common. `"none"` corrects nothing.
            `"auto"` does as TabPFN does: `"sampler"` if the prior was shifted, else `"none"`.
        target_prior: The class probabilities where the model will be used, if they differ from the
            training data's, as after case-control sampling: `{label: probability}`, or a sequence
            in the order of the sorted labels. It multiplies the mode's weights by the ratio of the
            two priors, and cannot be combined with `"balanced"`.
    """

    if TYPE_CHECKING:  # for editors, which do not run `extend_signature`

        def __init__(
            self,
            *,
            n_estimators: int | Literal["auto"] = "auto",
            auto_scale_n_estimators: bool = True,
            categorical_features_indices: Sequence[int] | None = None,
            group_col: str | list[str] | None = None,
            softmax_temperature: float | Literal["auto"] = "auto",
            balance_probabilities: bool = False,
            average_before_softmax: bool | Literal["auto"] = "auto",
            model_path: str
            | Path
            | list[str]
            | list[Path]
            | ModelSpecs
            | list[ModelSpecs] = "auto",
            device: DevicesSpecification = "auto",
            ignore_pretraining_limits: bool = False,
            inference_precision: torch.dtype | Literal["autocast", "auto"] = "auto",
            fit_mode: Literal[
                "low_memory", "fit_preprocessors", "fit_with_cache", "batched"
            ] = "fit_preprocessors",
            memory_saving_mode: MemorySavingMode = "auto",
            enable_torch_compile: bool = False,
            keep_cache_on_device: bool = True,
            kv_cache_precision: KVCachePrecision | None = None,
            kv_cache_on_host: bool | None = None,
            random_state: int | np.random.RandomState | np.random.Generator | None = 0,
            n_jobs: int | None = None,
            n_preprocessing_jobs: int = 1,
            inference_config: dict[str, Any] | InferenceConfig | None = None,
            presets: str | Sequence[str] | None = None,
            differentiable_input: bool = False,
            eval_metric: str | None = None,
            tuning_config: dict[str, Any] | TuningConfig | None = None,
            show_progress_bar: bool = False,
            prediction_scaling: str = "auto",
            target_prior: scaling.Prior | None = None,
        ) -> None: ...

    else:

        @extend_signature(UpstreamClassifier.__init__)
        def __init__(
            self,
            *,
            prediction_scaling: str = "auto",
            target_prior: scaling.Prior | None = None,
            **kwargs: Any,
        ) -> None:
            super().__init__(**kwargs)
            self.prediction_scaling = prediction_scaling
            self.target_prior = target_prior

    def fit_from_preprocessed(
        self,
        X_preprocessed: list[torch.Tensor],
        y_preprocessed: list[torch.Tensor],
        cat_ix: list[list[list[int]]],
        configs: list[list[Any]],
        *,
        performance_options: Any,
        no_refit: bool = True,
    ) -> Self:
        self._reject_target_prior("fit_from_preprocessed")
        with self._fitting(differentiable=True):
            super().fit_from_preprocessed(
                X_preprocessed,
                y_preprocessed,
                cat_ix,
                configs,
                performance_options=performance_options,
                no_refit=no_refit,
            )
        return self

    def predict_proba_batched(
        self, X_train_list: list[Any], y_train_list: list[Any], X_test_list: list[Any]
    ) -> npt.NDArray[Any]:
        self._reject_target_prior("predict_proba_batched")
        self._check_batches("predict_proba_batched", [*X_train_list, *X_test_list], y_train_list)
        return np.asarray(super().predict_proba_batched(X_train_list, y_train_list, X_test_list))

    def _raw_predict(
        self, X: Any, *, return_logits: bool, return_raw_logits: bool = False
    ) -> torch.Tensor:
        check_table(X, differentiable=self.differentiable_input)
        result: torch.Tensor = super()._raw_predict(
            X, return_logits=return_logits, return_raw_logits=return_raw_logits
        )
        return result

    # Fitting

    def _get_requested_mode(self) -> scaling.PredictionScaling:
        return scaling.parse_mode(
            self.prediction_scaling, classifier=True, balance=self.balance_probabilities
        )

    def _reject_target_prior(self, method: str) -> None:
        if self.target_prior is not None:
            raise NotImplementedError(
                f"{method} does not support target_prior, which is divided by the class prior of "
                "one dataset; use fit for each dataset"
            )

    @contextlib.contextmanager
    def _fitting(self, differentiable: bool = False) -> Iterator[None]:
        if self._get_requested_mode() == "balanced" and self.target_prior is not None:
            raise TabPFNValidationError(
                "target_prior cannot be combined with prediction_scaling='balanced' or "
                "balance_probabilities=True, which set a uniform prior"
            )
        with super()._fitting(differentiable):
            if self.balance_probabilities:
                message = "balance_probabilities is deprecated; pass prediction_scaling='balanced'"
                warn_at_caller(message, DeprecationWarning)
            yield

    def _reset_scaling(self, sampler_shifted_prior: bool = False) -> None:
        super()._reset_scaling(sampler_shifted_prior)
        self._clear_weights()

    def _compute_downsample_correction(self, *, y_encoded: npt.NDArray[Any]) -> None:
        super()._compute_downsample_correction(y_encoded=y_encoded)
        self._resolve_mode(self.downsample_correction_weights_ is not None)
        if self.prediction_scaling_ == "none" or self._uses_holdout():
            self.downsample_correction_weights_ = None
        labels = y_encoded.astype(int)
        self._balancing_weights_ = self._compute_inverse_prior(labels)
        if self.target_prior is not None:
            self.target_prior_ = scaling.parse_prior(self.target_prior, self.classes_.tolist())
            self._prior_weights_ = self.target_prior_ * self._compute_inverse_prior(labels)

    def _compute_inverse_prior(
        self, labels: npt.NDArray[np.integer], row_weights: npt.ArrayLike | None = None
    ) -> scaling.Floats:
        row_weights = None if row_weights is None else np.asarray(row_weights, np.float64)
        return scaling.compute_inverse_prior(
            np.bincount(labels, row_weights, minlength=self.n_classes_)
        )

    def _get_tuning_classifier(self, **overwrite_kwargs: Any) -> TabPFNClassifier:
        unweighted = {"balance_probabilities": False, "target_prior": None}
        return self._make_fold_estimator(TabPFNClassifier, **unweighted | overwrite_kwargs)

    def _get_calibrated_softmax_temperature(
        self,
        holdout_raw_logits: npt.NDArray[Any],
        holdout_y_true: npt.NDArray[Any],
        holdout_correction_weights: npt.NDArray[Any],
        holdout_row_weights: npt.NDArray[Any] | None,
    ) -> float:
        # TabPFN would ask for balancing by `balance_probabilities` alone, not by the mode.
        def compute_probabilities(logits: Any, temperature: float) -> npt.NDArray[Any]:
            return (
                self.logits_to_probabilities(
                    logits,
                    softmax_temperature=temperature,
                    downsample_correction_weights=holdout_correction_weights,
                )
                .float()
                .numpy()
            )

        return find_optimal_temperature(
            holdout_raw_logits,
            holdout_y_true,
            compute_probabilities,
            self.softmax_temperature_,
            holdout_row_weights,
        )

    def _maybe_calibrate_temperature_and_tune_decision_thresholds(
        self,
        X: Any,
        y: Any,
        sample_weight: npt.ArrayLike | None,
        label_reliability: npt.ArrayLike | None,
    ) -> None:
        # The temperature and the holdout weights are fitted to labels with the training prior.
        self._prior_weights_ = None
        tune = super()._maybe_calibrate_temperature_and_tune_decision_thresholds
        run = self._run_tuning(tune, X, y, sample_weight, label_reliability)
        if self._uses_holdout():
            self._holdout_weights_ = self._fit_holdout_weights(run)
        if self.target_prior_ is not None:
            self._prior_weights_ = self.target_prior_ * self._compute_inverse_prior(
                y, sample_weight
            )
        rescaled = self._holdout_weights_ is not None or self._prior_weights_ is not None
        if rescaled and self.tuned_classification_thresholds_ is not None:
            self._tune_thresholds(*run.held_out)

    def _fit_holdout_weights(self, run: TuningRun) -> scaling.Floats:
        if run.held_out is None:
            scaling.warn_neutral(run.failure or "there are no usable held-out rows")
            return np.ones(self.n_classes_)
        logits, labels, _, row_weights = run.held_out
        unscaled = self.logits_to_probabilities(logits.astype(np.float64)).numpy()
        return scaling.fit_class_weights(unscaled, labels, row_weights)

    def _tune_thresholds(
        self,
        logits: npt.NDArray[Any],
        labels: npt.NDArray[Any],
        sampler_weights: scaling.Floats,
        row_weights: scaling.Floats | None,
    ) -> None:
        """Tune them on scaled probabilities, with each class as common as where they are used."""
        if self._prior_weights_ is not None:
            row_weights = self._prior_weights_[labels] * (1 if row_weights is None else row_weights)
        scaled = self.logits_to_probabilities(logits, downsample_correction_weights=sampler_weights)
        self.tuned_classification_thresholds_ = find_optimal_classification_thresholds(
            metric_name=self.eval_metric_,
            y_true=labels,
            y_pred_probas=scaled.numpy(),
            n_classes=self.n_classes_,
            sample_weight=row_weights,
        )

    def _score_folds(
        self,
        score: Callable[..., Any],
        X: Any,
        y: Any,
        holdout_frac: float,
        n_folds: int,
        *row_weights: npt.ArrayLike | None,
    ) -> Any:
        # A class with one row would be missing from a fold, whose logits would lack its column.
        classes = np.bincount(y, minlength=self.n_classes_) > 1
        rows = classes[y]
        X, y = (X, y) if rows.all() else (X[rows], y[rows])
        if classes.sum() < 2:
            return None
        kept = (None if weights is None else np.asarray(weights)[rows] for weights in row_weights)
        if (folds := score(X, y, holdout_frac, n_folds, *kept)) is None:
            return None
        logits = np.full((*folds[0].shape[:-1], self.n_classes_), -np.inf, folds[0].dtype)
        logits[..., classes] = folds[0]
        return (logits, *folds[1:])

    def _make_empty_folds(self) -> None:
        return None

    def _finish_loading(self) -> None:
        if "prediction_scaling_" not in vars(self):  # upstream TabPFN saved it, in any release
            sampler_weights = self.__dict__.setdefault("downsample_correction_weights_", None)
            self._reset_scaling(sampler_weights is not None)
        self._restore_weights()
