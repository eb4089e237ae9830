"""The regressor's predictions, from its ensemble's log-probabilities."""

import copy
import functools
import math
import numbers
from typing import Any, Literal, cast, overload

import numpy as np
import torch
from sklearn import config_context
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from bardist._bars import Bars
from bardist._core.inputs import as_number
from bardist.tabpfn._checks import check_table
from bardist.tabpfn._ensemble import Array, EnsembleRegressor
from bardist.tabpfn._internals import (
    FullOutputDict,
    MainOutputDict,
    OutputType,
    TabPFNValidationError,
    check_input_shape_matches,
    clean_predict_input,
    join_outputs,
    transform_columns,
)
from bardist.tabpfn._readout import OUTPUTS_OF_TYPE, Readout, format_outputs
from bardist.tabpfn.criterion import FullSupportBarDistribution

_DECILES = [level / 10 for level in range(1, 10)]


class PredictingRegressor(EnsembleRegressor):
    raw_space_bardist_: FullSupportBarDistribution
    _targets_requiring_grad: Tensor | None = None  # of `fit_with_differentiable_input`

    @overload
    def predict(
        self,
        X: Any,
        *,
        output_type: Literal["mean", "median", "mode"] = "mean",
        quantiles: list[float] | None = None,
        cap: float | None = None,
    ) -> Array: ...
    @overload
    def predict(
        self,
        X: Any,
        *,
        output_type: Literal["quantiles"],
        quantiles: list[float] | None = None,
        cap: float | None = None,
    ) -> list[Array]: ...
    @overload
    def predict(
        self,
        X: Any,
        *,
        output_type: Literal["main"],
        quantiles: list[float] | None = None,
        cap: float | None = None,
    ) -> MainOutputDict: ...
    @overload
    def predict(
        self,
        X: Any,
        *,
        output_type: Literal["full"],
        quantiles: list[float] | None = None,
        cap: float | None = None,
    ) -> FullOutputDict: ...
    @overload
    def predict(
        self,
        X: Any,
        *,
        output_type: Literal["distribution"],
        quantiles: list[float] | None = None,
        cap: float | None = None,
    ) -> Bars | list[Bars]: ...
    def predict(
        self,
        X: Any,
        *,
        output_type: OutputType | Literal["distribution"] = "mean",
        quantiles: list[float] | None = None,
        cap: float | None = None,
    ) -> Any:
        """TabPFN's outputs, read off the distribution that `predict_distribution` returns.

        `output_type="distribution"` returns that distribution itself. Unlike the method, it can be
        reached through a `Pipeline`. `cap` is that method's argument, and applies to every output.
        """
        if output_type == "distribution":
            return self.predict_distribution(X, cap)
        check_is_fitted(self)
        check_table(X, differentiable=self.differentiable_input)
        levels = _DECILES if quantiles is None else list(quantiles)
        is_valid = output_type in tuple(OUTPUTS_OF_TYPE) and all(
            isinstance(level, numbers.Real) and 0 <= level <= 1 for level in levels
        )
        if is_valid and self.target_estimators_ is not None and output_type != "full":
            estimators: list[Any] = self.target_estimators_
            options = {"output_type": output_type, "quantiles": levels, "cap": cap}
            results = [estimator.predict(X, **options) for estimator in estimators]
            return join_outputs(results, output_type, join=functools.partial(np.stack, axis=1))
        if not is_valid or self.target_estimators_ is not None:  # TabPFN raises its own error
            return super().predict(X, output_type=output_type, quantiles=quantiles)
        cap = self._validate_cap(cap)
        if self.is_constant_target_:
            return super().predict(X, output_type=output_type, quantiles=quantiles)

        levels = [float(level) for level in levels]
        with config_context(transform_output="default"):
            X, groups = self._clean_input(X)
            readout = self._make_readout().replace_cap(cap)
            if output_type == "full":
                logits = self._guard_target_gradient(self._compute_logits(X, groups))
                outputs = readout.compute_outputs(logits, output_type, levels)
                criterion = self._make_criterion(readout)
                return format_outputs(outputs, "full", criterion=criterion, logits=logits)
            outputs = {}
            for rows, logits in self._iterate_logit_blocks(X, groups):
                for name, values in readout.compute_outputs(logits, output_type, levels).items():
                    if name not in outputs:
                        outputs[name] = np.empty((len(X), *values.shape[1:]), order="F")
                    outputs[name][rows] = values
                del logits
        return format_outputs(outputs, output_type)

    def predict_distribution(self, X: Any, cap: float | None = None) -> Bars | list[Bars]:
        """The predictive distribution of each row, in the target's own units.

        This is the distribution that `predict` reports on, with a preset's point mass and cap and
        with the prediction scaling. After a fit on several targets, it is a list with one for each.

        Args:
            X: The rows to predict.
            cap: Replaces the zero-inflated preset's cap, which is the largest training
                target: the distribution is that of `Y` given `Y <= cap`. `math.inf` lifts the cap.
        """
        check_is_fitted(self)
        check_table(X, differentiable=self.differentiable_input)
        if self.target_estimators_ is not None:
            estimators: list[Any] = self.target_estimators_
            return [estimator.predict_distribution(X, cap) for estimator in estimators]
        cap = self._validate_cap(cap)
        with config_context(transform_output="default"):
            X, groups = self._clean_input(X)
            if self.is_constant_target_:
                logits = torch.zeros(len(X), 1, device=self.devices_[0])
                return Bars(logits, np.full(2, self.constant_value_, dtype=np.float64))
            logits = self._guard_target_gradient(self._compute_logits(X, groups))
        return self._make_readout().replace_cap(cap).make_distribution(logits)

    def _validate_cap(self, value: Any) -> float | None:
        if value is None:
            return None
        cap = as_number("cap", value)
        lowest = -math.inf if self._truncate_above() is None else 0.0
        if self.is_constant_target_:
            lowest = float(cast("float", self.constant_value_))
        if not cap >= lowest or cap == -math.inf:
            raise TabPFNValidationError(f"cap={cap} leaves no mass: the target starts at {lowest}")
        return cap

    def _guard_target_gradient(self, logits: Tensor) -> Tensor:
        """The logits, with a backward pass that raises if it reaches the training targets.

        The targets also set the borders, through their mean and standard deviation. Borders have no
        gradient, so the gradient through the logits alone would be wrong.
        """
        if self._targets_requiring_grad is None or not torch.is_grad_enabled():
            return logits
        zero = self._targets_requiring_grad.flatten()[:0].sum()
        zero.register_hook(_reject_target_gradient)
        return logits + zero.to(logits)

    def _make_criterion(self, readout: Readout) -> FullSupportBarDistribution:
        """The criterion of the `"full"` output, from which `Bars.from_output` gets the forecast."""
        if readout.preset_cap is None and readout.upper_bound is None:
            return self.raw_space_bardist_
        criterion = copy.copy(self.raw_space_bardist_)
        criterion._upper_bound = readout.upper_bound
        if readout.preset_cap is not None:
            criterion._count_below_cap = readout.count_below_cap()
        return criterion

    def _handle_constant_target(
        self, n_samples: int, output_type: OutputType, quantiles: list[float]
    ) -> Any:
        result: Any = super()._handle_constant_target(n_samples, output_type, quantiles)
        if output_type == "full":
            result["criterion"] = criterion = copy.copy(result["criterion"])
            criterion._constant_target = float(cast("float", self.constant_value_))
        return result

    def _clean_input(self, X: Any) -> tuple[Any, Array | None]:
        check_input_shape_matches(X, estimator=self)
        if self.differentiable_input:  # cleaning converts to numpy, which drops the gradient
            return X if isinstance(X, Tensor) else torch.tensor(np.asarray(X, np.float32)), None
        X, groups = transform_columns(self, X)
        return clean_predict_input(self, X), groups

    def _make_readout(self) -> Readout:
        return Readout(
            self.znorm_space_bardist_.borders,
            self._host_borders,
            self.y_train_mean_,
            self.y_train_std_,
            preset_cap=self._truncate_above(),
            mean_factor=self.mean_calibration_scale_,
        )

    def _decode_batched_dataset(
        self,
        *,
        accumulated_logits: Tensor,
        n_estimators: int,
        raw_space_bardist: Any,
        znorm_space_bardist: Any,
        y_mean: float,
        y_std: float,
        output_type: OutputType,
        quantiles: list[float],
    ) -> Any:
        borders = znorm_space_bardist.borders
        logits = self._average_batched(accumulated_logits, n_estimators, borders)
        readout = Readout(borders, borders.cpu().numpy(), y_mean, y_std)
        outputs = readout.compute_outputs(logits, output_type, quantiles)
        return format_outputs(outputs, output_type, criterion=raw_space_bardist, logits=logits)

    # These replace TabPFN's criteria with bardist's.

    def _set_single_target(self) -> None:
        # TabPFN calls this at the end of every fit, that of a constant target included.
        super()._set_single_target()
        self.znorm_space_bardist_ = FullSupportBarDistribution(self.znorm_space_bardist_.borders)

    def _rebuild_raw_space_bardist(self) -> None:
        # TabPFN calls this whenever the target's scale or the device changes.
        super()._rebuild_raw_space_bardist()
        self._reset_caches()
        readout = self._make_readout()
        borders = self.raw_space_bardist_.borders * readout.scale + readout.shift
        self.raw_space_bardist_ = FullSupportBarDistribution(borders)


def _reject_target_gradient(gradient: Tensor) -> None:
    raise NotImplementedError(
        "a prediction has no gradient in the training targets y, whose mean and standard deviation "
        "set its borders; pass y.detach() to fit_with_differentiable_input"
    )
