"""Gets forecasts from scikit-learn's pipelines, searches and folds."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from sklearn import clone, config_context, get_config
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import _check_method_params
from tqdm.auto import tqdm

from bardist._bars import Bars, as_forecast, cat, stack

type Indices = npt.NDArray[np.intp]


def predict_distribution(estimator: Any, X: Any, cap: float | None = None) -> Bars:
    """The forecast of a fitted estimator. Several targets become a last batch dimension."""
    if hasattr(estimator, "best_estimator_"):  # a search's `predict` takes no options
        return predict_distribution(estimator.best_estimator_, X, cap)
    if isinstance(estimator, TransformedTargetRegressor):
        raise TypeError(
            "TransformedTargetRegressor cannot map a distribution back; fit on the transformed "
            "target, and use the forecast's truncate and transform"
        )
    if isinstance(estimator, Pipeline):
        *transformers, (name, final_estimator) = estimator.steps
        pipeline = copy.copy(estimator)
        pipeline.steps = [*transformers, (name, _ForecastingStep(final_estimator, cap))]
        return as_forecast(pipeline.predict(X))

    # With routing on, a meta-estimator would need `output_type` to be requested.
    with config_context(enable_metadata_routing=False):
        if cap is not None and _accepts_cap(estimator):
            return _stack_targets(estimator.predict(X, output_type="distribution", cap=cap))
        if _is_upstream(estimator):
            forecast = _stack_targets(_predict_from_full_output(estimator, X))
        else:
            forecast = _stack_targets(estimator.predict(X, output_type="distribution"))
    return forecast if cap is None or cap == math.inf else forecast.truncate(high=cap)


def predict_out_of_fold(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    cv: Any,
    n_jobs: int | None,
    groups: Any,
    params: Mapping[str, Any],
    cap: float | None,
    needs_partition: bool,
    show_progress_bar: bool,
) -> tuple[Bars, Indices]:
    """The forecasts of all test folds, sorted by their rows' indices, and those indices."""
    X, y, groups = indexable(X, y, groups)
    split_params, fit_params = _route_params(estimator, cv, groups, params)
    all_rows = np.arange(len(y))
    splits = check_cv(cv).split(X, y, **split_params)
    folds = [(all_rows[train], all_rows[test]) for train, test in splits]
    if not folds:
        raise ValueError(f"cv={cv!r} gives no folds")
    test_rows = np.concatenate([test for _, test in folds])
    order = np.argsort(test_rows, kind="stable")
    if needs_partition and not np.array_equal(test_rows[order], all_rows):
        raise ValueError(
            "cv must put each row in exactly one test fold, as KFold and GroupKFold do; for other "
            "splits, such as TimeSeriesSplit, pass return_indices=True"
        )
    jobs = (
        delayed(_fit_and_predict)(clone(estimator), X, y, fit_params, cap, *fold) for fold in folds
    )
    results = Parallel(n_jobs=n_jobs, return_as="generator")(jobs)
    bar = tqdm(results, "Cross-validating", len(folds), unit="fold", disable=not show_progress_bar)
    forecast = cat(list(bar))
    is_sorted = np.array_equal(test_rows[order], test_rows)
    return forecast if is_sorted else forecast[order], test_rows[order]


def _route_params(
    estimator: Any, cv: Any, groups: Any, params: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The arguments of the splitter's `split` and of the estimator's `fit`."""
    if not get_config()["enable_metadata_routing"]:
        return {"groups": groups}, params
    router = (
        MetadataRouter(owner="cross_val_distribution")
        .add(splitter=cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        .add(estimator=estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
    )
    routed = process_routing(router, "fit", **params)
    explicit_groups = {} if groups is None else {"groups": groups}
    return {**routed.splitter.split, **explicit_groups}, routed.estimator.fit


def _fit_and_predict(
    estimator: Any,
    X: Any,
    y: Any,
    params: Mapping[str, Any],
    cap: float | None,
    train: Indices,
    test: Indices,
) -> Bars:
    fit_params = _check_method_params(X, params, train)
    estimator.fit(_safe_indexing(X, train), _safe_indexing(y, train), **fit_params)
    return predict_distribution(estimator, _safe_indexing(X, test), cap)


class _ForecastingStep(BaseEstimator):  # type: ignore[misc]
    """Replaces a pipeline's final estimator, so that `predict` returns its forecast."""

    def __init__(self, estimator: Any, cap: float | None) -> None:
        self.estimator, self.cap = estimator, cap

    def fit(self, X: Any, y: Any) -> None:
        raise NotImplementedError("the pipeline is already fitted")  # check_is_fitted needs `fit`

    def __sklearn_is_fitted__(self) -> bool:
        return True  # the estimator checks that itself

    def predict(self, X: Any) -> Bars:
        return predict_distribution(self.estimator, X, self.cap)


def _accepts_cap(estimator: Any) -> bool:
    """Whether `predict` names `cap`, or forwards its options to bardist's regressor."""
    parameters = inspect.signature(estimator.predict).parameters
    forwards_options = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "cap" in parameters or (forwards_options and "bardist" in _get_packages(estimator))


def _is_upstream(estimator: Any) -> bool:
    """Whether it is one of TabPFN's own classes, which have no `"distribution"` output."""
    packages = _get_packages(estimator)
    return "tabpfn" in packages and "bardist" not in packages


def _get_packages(estimator: Any) -> set[str]:
    """The packages that define the estimator's class and its bases."""
    return {cls.__module__.partition(".")[0] for cls in type(estimator).__mro__}


def _predict_from_full_output(estimator: Any, X: Any) -> Bars | list[Bars]:
    regressor = getattr(estimator, "finetuned_inference_regressor_", estimator)
    # TabPFN has no "full" output for several targets.
    if target_estimators := getattr(regressor, "target_estimators_", None):
        return [_predict_single_target(each, X) for each in target_estimators]
    return _predict_single_target(estimator, X)


def _predict_single_target(estimator: Any, X: Any) -> Bars:
    # The output's quantiles go unused, and each level costs TabPFN a pass over the logits.
    return Bars.from_output(estimator.predict(X, output_type="full", quantiles=[]))


def _stack_targets(forecast: object) -> Bars:
    if isinstance(forecast, list):
        return stack([as_forecast(each) for each in forecast], dim=1)
    return as_forecast(forecast)
