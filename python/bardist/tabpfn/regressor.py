"""The drop-in regressor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import numpy.typing as npt
import torch

from bardist._bars import Bars
from bardist.tabpfn import _holdout, scaling
from bardist.tabpfn._checks import check_numeric_target
from bardist.tabpfn._estimator import ScalingMixin, extend_signature
from bardist.tabpfn._internals import UpstreamRegressor
from bardist.tabpfn._predict import PredictingRegressor
from bardist.tabpfn._readout import Readout

if TYPE_CHECKING:
    from pathlib import Path

    from bardist.tabpfn._internals import (
        DevicesSpecification,
        InferenceConfig,
        KVCachePrecision,
        MemorySavingMode,
        ModelSpecs,
        TuningConfig,
    )

# TabPFN's differentiable fits do not set these attributes.
_SET_BY_FIT_ONLY = {
    "is_constant_target_": False,
    "ensemble_softmax_temperature_": 1.0,
    "mean_calibration_scale_": 1.0,
}


class TabPFNRegressor(ScalingMixin, PredictingRegressor):
    """TabPFN's regressor on fused kernels, with `predict_distribution` and `prediction_scaling`.

    It takes every argument of `tabpfn.TabPFNRegressor`, and one more.

    Args:
        prediction_scaling: How predictions are corrected toward the training distribution.
            `"sampler"` undoes the prior shift of `majority_downsample`. `"holdout"` scales the
            predictions so that their mean matches held-out targets, or shifts them if the targets
            take both signs. `"holdout_reweighted"` first matches the held-out frequency of the most
            frequent target, such as 0, so it suits probabilities and quantiles too. `"none"`
            corrects nothing. `"auto"` does as TabPFN does: `"sampler"` if the prior was shifted,
            else `"none"`.
    """

    prediction_scaling_log_weights_: torch.Tensor | None
    """Each bucket's log-weight under `sampler` or `holdout_reweighted`, if the mode fits any."""
    prediction_scaling_scale_: float
    """A holdout mode's factor on the target; otherwise 1."""
    prediction_scaling_shift_: float
    """A holdout mode's shift of the target; otherwise 0."""
    _value_weight: _holdout.ValueWeight | None  # fitted on the folds, before the borders are known

    if TYPE_CHECKING:  # for editors, which do not run `extend_signature`

        def __init__(
            self,
            *,
            n_estimators: int | Literal["auto"] = "auto",
            auto_scale_n_estimators: bool = True,
            categorical_features_indices: Sequence[int] | None = None,
            group_col: str | list[str] | None = None,
            softmax_temperature: float | Literal["auto"] = "auto",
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
        ) -> None: ...

    else:

        @extend_signature(UpstreamRegressor.__init__)
        def __init__(self, *, prediction_scaling: str = "auto", **kwargs: Any) -> None:
            super().__init__(**kwargs)
            self.prediction_scaling = prediction_scaling

    def fit_with_differentiable_input(self, X: Any, y: Any) -> Self:
        super().fit_with_differentiable_input(X, y)
        if isinstance(y, torch.Tensor) and y.requires_grad and torch.is_grad_enabled():
            self._targets_requiring_grad = y
        return self

    def fit_from_preprocessed(
        self,
        X_preprocessed: list[torch.Tensor],
        y_preprocessed: list[torch.Tensor],
        cat_ix: list[list[list[int]]],
        configs: list[list[Any]],
        *,
        performance_options: Any,
        y_train_mean: float,
        y_train_std: float,
        no_refit: bool = True,
    ) -> Self:
        with self._fitting(differentiable=True):
            super().fit_from_preprocessed(
                X_preprocessed,
                y_preprocessed,
                cat_ix,
                configs,
                performance_options=performance_options,
                y_train_mean=y_train_mean,
                y_train_std=y_train_std,
                no_refit=no_refit,
            )
        return self

    def predict_batched(
        self,
        X_train_list: list[Any],
        y_train_list: list[Any],
        X_test_list: list[Any],
        *,
        output_type: Any = "mean",
        quantiles: list[float] | None = None,
    ) -> list[Any]:
        self._check_batches("predict_batched", [*X_train_list, *X_test_list], y_train_list)
        as_distributions = output_type == "distribution"
        results: list[Any] = super().predict_batched(
            X_train_list,
            y_train_list,
            X_test_list,
            output_type="full" if as_distributions else output_type,
            quantiles=quantiles,
        )
        return [Bars.from_output(full) for full in results] if as_distributions else results

    def _check_target(self, y: Any) -> None:
        check_numeric_target(y)

    def _get_requested_mode(self) -> scaling.PredictionScaling:
        return scaling.parse_mode(self.prediction_scaling, classifier=False)

    @contextlib.contextmanager
    def _fitting(self, differentiable: bool = False) -> Iterator[None]:
        with super()._fitting(differentiable):
            self._targets_requiring_grad = None
            if differentiable:
                self.__dict__.update(_SET_BY_FIT_ONLY)
            yield
            one_target = self.target_estimators_ is None
            if one_target and self.is_constant_target_ and self._uses_holdout():
                scaling.warn_neutral("the target is constant")

    def _reset_scaling(self, sampler_shifted_prior: bool = False) -> None:
        super()._reset_scaling(sampler_shifted_prior)
        self.prediction_scaling_log_weights_ = self._value_weight = None
        self.prediction_scaling_scale_, self.prediction_scaling_shift_ = 1.0, 0.0

    def _check_holdout(self, differentiable: bool) -> None:
        super()._check_holdout(differentiable)
        if any(self._get_tuning_fields("calibrate_mean").values()):
            raise self._make_holdout_error("calibrate_mean", "the mean would be corrected twice")

    def _make_readout(self) -> Readout:
        return PredictingRegressor._make_readout(self)._replace(
            scale=self.prediction_scaling_scale_, shift=self.prediction_scaling_shift_
        )

    def _compute_downsample_correction(self, *, y_raw: npt.NDArray[Any]) -> None:
        self._resolve_mode(self.ensemble_preprocessor_.downsample_shifted_prior)
        self.downsample_correction_log_weights_ = None
        if self.prediction_scaling_ == "sampler":
            super()._compute_downsample_correction(y_raw=y_raw)
        elif self._value_weight is not None:
            readout = self._make_readout()
            self.downsample_correction_log_weights_ = self._value_weight.make_log_weights(
                torch.from_numpy(readout.get_unscaled_borders()), readout.preset_cap is not None
            )
        self._value_weight = None  # the log-weights are the fitted state
        self.prediction_scaling_log_weights_ = self.downsample_correction_log_weights_

    def _get_tuning_regressor(self, **overwrite_kwargs: Any) -> TabPFNRegressor:
        return self._make_fold_estimator(TabPFNRegressor, **overwrite_kwargs)

    def _maybe_tune_on_holdout(
        self,
        X: Any,
        y: Any,
        sample_weight: npt.ArrayLike | None,
        label_reliability: npt.ArrayLike | None,
    ) -> None:
        tune = super()._maybe_tune_on_holdout
        run = self._run_tuning(tune, X, y, sample_weight, label_reliability)
        if not self._uses_holdout():
            return
        if run.failure is not None:
            scaling.warn_neutral(run.failure)
            return
        self._value_weight, self.prediction_scaling_scale_, self.prediction_scaling_shift_ = (
            _holdout.fit_correction(
                [_holdout.Fold(*fold) for fold in run.held_out],
                np.asarray(y, dtype=np.float64),
                self.ensemble_softmax_temperature_,
                self._holdout_mean,
                reweight=self._get_requested_mode() == "holdout_reweighted",
            )
        )

    def _score_folds(self, score: Callable[..., Any], *arguments: Any) -> Any:
        return score(*arguments)

    def _make_empty_folds(self) -> list[Any]:
        return []

    # Saved estimators

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 left these unset after a differentiable fit.
        super().__setstate__(_SET_BY_FIT_ONLY | state if "executor_" in state else state)

    def _finish_loading(self) -> None:
        state = self.__dict__
        state.update(_SET_BY_FIT_ONLY | state)
        if "prediction_scaling_" not in state:  # upstream TabPFN saved it, in any release
            log_weights = state.setdefault("downsample_correction_log_weights_", None)
            self._reset_scaling(log_weights is not None)
            self.prediction_scaling_log_weights_ = log_weights
        # These two replace TabPFN's criteria with bardist's.
        self._set_single_target()
        self._rebuild_raw_space_bardist()
