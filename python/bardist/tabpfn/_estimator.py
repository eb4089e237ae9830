"""What the regressor and the classifier share: the added arguments, fitting, and saving."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy.typing as npt

from bardist.tabpfn import _saving, scaling
from bardist.tabpfn._checks import check_table, check_unmasked
from bardist.tabpfn._folds import FoldsMixin
from bardist.tabpfn._internals import TabPFNValidationError
from bardist.tabpfn.scaling import PredictionScaling


def extend_signature[Init: Callable[..., None]](
    upstream_init: Callable[..., None],
) -> Callable[[Init], Init]:
    """Show TabPFN's parameters on a `**kwargs` constructor, for `get_params` and `help`."""

    def decorate(init: Init) -> Init:
        upstream = inspect.signature(upstream_init)
        parameters = inspect.signature(init).parameters.values()
        added = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        signature = upstream.replace(parameters=[*upstream.parameters.values(), *added])
        vars(init).update(__signature__=signature)
        init.__doc__ = upstream_init.__doc__
        return init

    return decorate


class ScalingMixin(FoldsMixin):
    prediction_scaling: str
    prediction_scaling_: PredictionScaling
    """The mode in effect: never `auto`."""
    sampler_shifted_prior_: bool
    """Whether the row sampler gave the context another target distribution than the data's."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: npt.ArrayLike | None = None,
        label_reliability: npt.ArrayLike | None = None,
        additional_model_input: Any = None,
    ) -> Self:
        """Fit as TabPFN does, then the prediction scaling. A failed fit changes nothing."""
        check_table(X, y)
        check_unmasked(sample_weight=sample_weight, label_reliability=label_reliability)
        self._check_target(y)
        self._set_fold_row_budget(y)
        if additional_model_input is not None and self._uses_holdout():
            raise self._make_holdout_error(
                "additional_model_input", "it cannot be split into folds"
            )
        with self._fitting():
            super().fit(X, y, sample_weight, label_reliability, additional_model_input)
        return self

    def fit_with_differentiable_input(self, X: Any, y: Any) -> Self:
        check_table(X, y, differentiable=True)
        self._check_target(y)
        with self._fitting(differentiable=True):
            super().fit_with_differentiable_input(X, y)
        return self

    def save_fit_state(self, path: Path | str) -> None:
        """Write the fit to a `.tabpfn_fit` file. If that fails, an earlier file stays as it was."""
        _saving.save_estimator(self, Path(path))

    @classmethod
    def load_from_fit_state(cls, path: Path | str, *, device: Any = "auto") -> Self:
        """Restore what `save_fit_state` wrote, here or in upstream TabPFN."""
        estimator: Self = _saving.load_estimator(Path(path), device, [cls])
        return estimator

    def _check_target(self, y: Any) -> None:
        """Reject targets that this kind of estimator would misread."""

    def _get_requested_mode(self) -> PredictionScaling:
        """The mode that the arguments ask for, which may be `auto`."""
        raise NotImplementedError

    def _reset_scaling(self, sampler_shifted_prior: bool = False) -> None:
        """Resolve the mode, with neutral factors."""
        self._resolve_mode(sampler_shifted_prior)

    def _resolve_mode(self, sampler_shifted_prior: bool) -> None:
        self.sampler_shifted_prior_ = sampler_shifted_prior
        self.prediction_scaling_ = scaling.resolve_mode(
            self._get_requested_mode(), sampler_shifted_prior
        )

    @contextlib.contextmanager
    def _fitting(self, differentiable: bool = False) -> Iterator[None]:
        if self._uses_holdout():
            self._check_holdout(differentiable or self.differentiable_input)
        previous_state = dict(vars(self))
        # TabPFN would move the earlier fit's engine to the new device and precision, in place.
        self.__dict__.pop("executor_", None)
        try:
            self._reset_scaling()
            yield
        except BaseException:
            # TabPFN drops its corrections before it validates the data.
            self.__dict__ = previous_state
            raise

    def _check_holdout(self, differentiable: bool) -> None:
        if differentiable:
            raise self._make_holdout_error("differentiable_input", "its folds have no gradient")
        if self.group_col is not None:
            raise self._make_holdout_error("group_col", "it holds out rows, not whole groups")

    def _make_holdout_error(self, option: str, reason: str) -> TabPFNValidationError:
        mode = self._get_requested_mode()
        return TabPFNValidationError(
            f"prediction_scaling='{mode}' cannot be combined with {option}: {reason}"
        )

    def _check_batches(self, method: str, tables: Iterable[Any], targets: Iterable[Any]) -> None:
        for X in tables:
            check_table(X)
        for y in targets:
            check_unmasked(y=y)
            self._check_target(y)
        if (mode := self._get_requested_mode()) == "balanced" or self._uses_holdout():
            raise NotImplementedError(
                f"{method} does not support prediction_scaling='{mode}' or "
                "balance_probabilities=True, whose factors are fitted to one dataset; "
                "use fit for each dataset"
            )

    def _uses_majority_downsample(self) -> bool:
        # TabPFN asks this to reject batches, which need no correction if it is off.
        return self._get_requested_mode() != "none" and bool(super()._uses_majority_downsample())
