"""The folds of TabPFN's tuning, which the holdout modes and `target_prior` use too."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from bardist.tabpfn import scaling
from bardist.tabpfn._internals import TuningConfig

if TYPE_CHECKING:
    _Estimator = Any  # TabPFN's two estimators have no common base
else:
    _Estimator = object


@dataclasses.dataclass
class TuningRun:
    """The state of the tuning step of one fit."""

    majority_fraction: float | None = None  # that each fold keeps, in a holdout mode
    scored: bool = False
    held_out: Any = None  # the predictions and targets, in the form of TabPFN's estimator
    failure: str | None = None  # why there are none


class FoldsMixin(_Estimator):  # type: ignore[misc]
    """For the holdout modes, each estimator adds `_score_folds`, around TabPFN's scoring, and
    `_make_empty_folds`, which is what that scoring returns when it can use none.
    """

    _tuning_run: TuningRun | None = None
    _majority_fraction: float | None = None  # set on the estimator of a fold

    def _uses_holdout(self) -> bool:
        return self._get_requested_mode() in scaling.HOLDOUT_MODES

    def _run_tuning(
        self,
        tune: Callable[..., None],
        X: Any,
        y: Any,
        sample_weight: npt.ArrayLike | None,
        label_reliability: npt.ArrayLike | None,
    ) -> TuningRun:
        """Run TabPFN's tuning. If that scores no folds, a holdout mode scores its own."""
        self._tuning_run = run = TuningRun()
        try:
            if not self._uses_holdout():
                tune(X, y, sample_weight, label_reliability)
                return run
            budget = self.inference_config_.SUBSAMPLE_SAMPLES
            if self._uses_majority_downsample() and isinstance(budget, (int, float)):
                run.majority_fraction = scaling.compute_kept_majority_fraction(y, budget)
            with warnings.catch_warnings():
                # Such a config still chooses the folds.
                warnings.filterwarnings("ignore", ".*no tuning features were enabled")
                tune(X, y, sample_weight, label_reliability)
            if not run.scored:
                split = TuningConfig(
                    **self._get_tuning_fields("tuning_holdout_frac", "tuning_n_folds")
                )
                split = split.resolve(len(y))
                fraction, fold_count = float(split.tuning_holdout_frac), int(split.tuning_n_folds)
                self._compute_holdout_validation_data(
                    X, y, fraction, fold_count, sample_weight, label_reliability
                )
            return run
        finally:
            del self._tuning_run

    def _compute_holdout_validation_data(
        self,
        X: Any,
        y: Any,
        holdout_frac: float,
        n_folds: int,
        sample_weight: npt.ArrayLike | None = None,
        label_reliability: npt.ArrayLike | None = None,
    ) -> Any:
        score, run = super()._compute_holdout_validation_data, self._tuning_run or TuningRun()
        arguments = X, y, holdout_frac, n_folds, sample_weight, label_reliability
        run.scored = True
        if not self._uses_holdout():
            run.held_out = score(*arguments)
            return run.held_out
        try:
            run.held_out = self._score_folds(score, *arguments)
        except ValueError as error:
            # A fold can be too small or too uniform to fit although the full table is not. The
            # other folds alone would be a biased sample: the rare rows are what this one lacks.
            run.held_out, run.failure = (
                self._make_empty_folds(),
                f"a fold cannot be fitted ({error})",
            )
        return run.held_out

    def _make_fold_estimator[Fold: FoldsMixin](self, cls: type[Fold], **overrides: Any) -> Fold:
        """An unfitted `cls`, where TabPFN would build its own class.

        It is not the user's subclass, whose `fit` has prepared the folds' rows already. Only
        `none` and the holdout modes score folds unscaled.
        """
        unscaled = self._get_requested_mode() == "none" or self._uses_holdout()
        params = {name: getattr(self, name) for name in inspect.signature(cls).parameters}
        params |= {
            "fit_mode": "fit_preprocessors",
            "differentiable_input": False,
            "tuning_config": None,
            "inference_config": copy.deepcopy(self.inference_config),
            "categorical_features_indices": self.categorical_features_indices_,
            "prediction_scaling": "none" if unscaled else "auto",
        }
        fold = cls(**params | overrides)
        if self._tuning_run is not None:
            fold._majority_fraction = self._tuning_run.majority_fraction
        return fold

    def _set_fold_row_budget(self, y: npt.ArrayLike) -> None:
        """In the estimator of a fold, subsample so that the prior shifts as in the final fit."""
        if self._majority_fraction is None:
            return
        rows = scaling.compute_fold_row_budget(y, self._majority_fraction)
        config: Any = self.inference_config
        self.inference_config: Any = (
            {**(config or {}), "SUBSAMPLE_SAMPLES": rows}
            if config is None or isinstance(config, dict)
            else dataclasses.replace(config, SUBSAMPLE_SAMPLES=rows)
        )

    def _get_tuning_fields(self, *names: str) -> dict[str, Any]:
        config = self.tuning_config or {}
        fields = config if isinstance(config, dict) else vars(config)
        return {name: fields[name] for name in names if name in fields}
