"""Signatures, scikit-learn's conventions, subclasses, warnings and messages."""

import ast
import inspect
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import SkipTest

import numpy as np
import pandas as pd
import pytest
import tabpfn
import torch
from sklearn.base import clone
from sklearn.utils.estimator_checks import estimator_checks_generator
from tabpfn.architectures.shared import bar_distribution
from tabpfn.constants import ModelVersion

import bardist.tabpfn as drop_in
from tables import (
    HOLDOUT,
    NEW_ROWS,
    SMALL_MODEL_OPTIONS,
    TWO_FOLDS,
    UPSTREAM_CLASSES,
    make_classifier,
    make_linear_table,
    make_rare_class_table,
    make_regressor,
    make_upstream_classifier,
    make_upstream_regressor,
    predict_mean,
    to_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CRITERIA = {
    drop_in.BarDistribution: bar_distribution.BarDistribution,
    drop_in.FullSupportBarDistribution: bar_distribution.FullSupportBarDistribution,
}
ADDED = {"prediction_scaling", "target_prior", "cap", "count", "generator"}


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.name not in ADDED]


@pytest.mark.parametrize(("cls", "upstream"), (UPSTREAM_CLASSES | CRITERIA).items())
def test_signatures_match_upstream(cls, upstream):
    for name, method in inspect.getmembers(upstream, inspect.isroutine):
        if getattr(method, "__module__", "") and method.__module__.startswith("tabpfn"):
            assert list_parameters(getattr(cls, name)) == list_parameters(method), name


@pytest.mark.parametrize("cls", UPSTREAM_CLASSES)
def test_constructor_stub_matches_get_params(cls):
    functions = (
        n for n in ast.walk(ast.parse(inspect.getsource(cls))) if hasattr(n, "decorator_list")
    )
    (stub,) = (f.args for f in functions if f.name == "__init__" and not f.decorator_list)
    shown = zip(stub.kwonlyargs, map(ast.literal_eval, stub.kw_defaults), strict=True)
    assert {argument.arg: default for argument, default in shown} == cls().get_params()


@pytest.mark.parametrize("cls", UPSTREAM_CLASSES)
def test_clone_and_set_params_keep_added_parameters(cls):
    made = cls.create_default_for_version(
        ModelVersion.V3_5, prediction_scaling="none", **SMALL_MODEL_OPTIONS
    )
    restored = clone(made).set_params(n_estimators=3)
    assert type(restored) is cls
    assert restored.get_params() == made.get_params() | {"n_estimators": 3}
    assert restored.prediction_scaling == "none"
    with pytest.raises(TypeError, match="prediction_scale"):
        cls(prediction_scale="none")


@pytest.mark.parametrize(
    ("make", "make_upstream"),
    [(make_regressor, make_upstream_regressor), (make_classifier, make_upstream_classifier)],
)
def test_estimator_passes_sklearn_checks_that_upstream_passes(make, make_upstream):
    def passes(check, estimator):
        try:
            check(estimator)
        except SkipTest:
            pass
        except Exception:
            return False
        return True

    checks = list(estimator_checks_generator(make(n_estimators=1)))
    assert len(checks) > 40
    failed = [check for estimator, check in checks if not passes(check, estimator)]
    assert not [check for check in failed if passes(check, make_upstream(n_estimators=1))]


def test_every_public_upstream_name_is_exported():
    replaced = {"TabPFNClassifier", "TabPFNRegressor"}
    replaced |= {"load_fitted_tabpfn_model", "save_fitted_tabpfn_model"}
    assert set(tabpfn.__all__) <= set(drop_in.__all__)
    assert {n for n in tabpfn.__all__ if getattr(drop_in, n) is not getattr(tabpfn, n)} == replaced


# Subclasses


def test_folds_bypass_subclass_fit():
    def fit_mean_factor(base):
        class LogTarget(base):
            def fit(self, X, y):
                return super().fit(X, np.log1p(y))

        tuning = {"calibrate_mean": True, **TWO_FOLDS}
        X, y = make_linear_table()
        return (
            LogTarget(**SMALL_MODEL_OPTIONS, tuning_config=tuning)
            .fit(X, np.exp(y + 3))
            .mean_calibration_scale_
        )

    expected = fit_mean_factor(tabpfn.TabPFNRegressor)
    assert fit_mean_factor(drop_in.TabPFNRegressor) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("base", UPSTREAM_CLASSES)
def test_subclass_with_custom_constructor_fits_and_loads(base, tmp_path):
    options = SMALL_MODEL_OPTIONS | HOLDOUT

    class Configured(base):
        def __init__(self, note="unused"):
            super().__init__(**options)
            self.note = note

    plain = base(**options).fit(*make_rare_class_table())
    np.testing.assert_array_equal(
        predict_mean(Configured().fit(*make_rare_class_table())), predict_mean(plain)
    )
    plain.save_fit_state(path := tmp_path / "saved.tabpfn_fit")
    np.testing.assert_array_equal(
        predict_mean(Configured.load_from_fit_state(path, device="cpu")), predict_mean(plain)
    )


# Warnings


def fit_on_zeros():
    X, y = make_linear_table()
    make_regressor().fit(X, np.where(y > 0.5, np.exp(8 * y), 0))


def fit_on_text():
    X, y = make_rare_class_table()
    make_classifier().fit(
        pd.DataFrame(X).assign(note=[f"row {i}" for i in y.argsort()]).rename(columns=str), y
    )


def fit_differentiably():
    config = {"REGRESSION_TARGET_SIGN_FLIP": True}
    model = make_regressor(differentiable_input=True, inference_config=config)
    model.fit_with_differentiable_input(*to_tensors(make_linear_table()))


WARNINGS = {
    "Regressor.n_jobs": lambda: drop_in.TabPFNRegressor(n_jobs=2),
    "Classifier.n_jobs": lambda: drop_in.TabPFNClassifier(n_jobs=2),
    "zero-inflated": fit_on_zeros,
    "text": fit_on_text,
    "SIGN_FLIP": fit_differentiably,
    "neutral": lambda: make_regressor(prediction_scaling="holdout").fit(NEW_ROWS, np.ones(30)),
}


@pytest.mark.parametrize("text", WARNINGS)
def test_warnings_point_at_the_caller(text, monkeypatch):
    monkeypatch.setattr(tabpfn.regressor, "_zero_share_warning_issued", False)
    with pytest.warns(Warning, match=text) as caught:
        WARNINGS[text]()
    assert [w.filename for w in caught if re.search(text, str(w.message))] == [__file__]


def test_warnings_inside_upstream_keep_their_location():
    locations = []
    for make in (make_classifier, make_upstream_classifier):
        with pytest.warns(UserWarning, match="tuning configuration") as caught:
            make(eval_metric="f1").fit(*make_rare_class_table(60))
        locations.append([(warning.filename, warning.lineno) for warning in caught])
    assert locations[0] == locations[1]


def test_overlapping_fits_leave_showwarning_unchanged(monkeypatch):
    """The first fit to start is the first to end, which a context manager cannot undo."""
    has_started, can_finish = ({name: threading.Event() for name in "ab"} for _ in range(2))

    def fit_upstream(self, name, *arguments):
        has_started[name].set()
        assert can_finish[name].wait(timeout=30)
        self.target_estimators_ = []

    monkeypatch.setattr(tabpfn.TabPFNRegressor, "fit", fit_upstream)
    state = warnings.showwarning, list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        futures = {}
        for name in "ab":
            futures[name] = pool.submit(make_regressor().fit, name, [0.0])
            assert has_started[name].wait(timeout=30)
        for name in "ab":
            can_finish[name].set()
            futures[name].result()
    assert (warnings.showwarning, warnings.filters) == state


def test_filters_by_module_apply_to_the_caller():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", module=__name__)
        filters, show = list(warnings.filters), warnings.showwarning
        with pytest.raises(DeprecationWarning, match="n_jobs"):
            drop_in.TabPFNRegressor(n_jobs=2)
        assert (warnings.filters, warnings.showwarning) == (filters, show)


# Messages


def list_table_methods(make):
    X, y = make_rare_class_table(60)
    model = make().fit(X, y)
    batched = model.predict_batched if make is make_regressor else model.predict_proba_batched
    names = (
        ["predict_distribution"] if make is make_regressor else ["predict_proba", "predict_logits"]
    )
    calls = [lambda table: model.fit(table, y), lambda table: batched([X], [y], [table])]
    return X, [model.predict, *(getattr(model, name) for name in names), *calls]


@pytest.mark.parametrize("make", [make_regressor, make_classifier])
def test_estimator_rejects_table_requiring_gradient(make):
    X, calls = list_table_methods(make)
    table = torch.tensor(X, requires_grad=True)
    for call in calls:
        with pytest.raises(ValueError, match=r"X\.detach\(\).*differentiable_input=True"):
            call(table)
    with pytest.raises(ValueError, match=r"y\.detach\(\)"):
        make().fit(X, table[:, 0].round())
    with torch.no_grad():
        np.testing.assert_array_equal(calls[0](table), calls[0](X))


@pytest.mark.parametrize("make", [make_regressor, make_classifier])
def test_estimator_rejects_masked_entries(make):
    X, calls = list_table_methods(make)
    y, is_masked = np.arange(60) % 2, np.arange(60) == 7
    masked_table = np.ma.masked_greater(X, 1.5)
    for call in calls:
        for table in (masked_table, list(masked_table)):
            with pytest.raises(ValueError, match=r"X has masked entries.*np\.nan"):
                call(table)
    for name in ("y", "sample_weight", "label_reliability"):
        with pytest.raises(ValueError, match=f"{name} has masked entries"):
            make().fit(X, **{"y": y, name: np.ma.array(y, mask=is_masked)})
    np.testing.assert_array_equal(calls[0](np.ma.array(X, mask=False)), calls[0](X))


DATES = np.arange(30).astype("datetime64[ns]")


@pytest.mark.parametrize(
    "y",
    [
        DATES,
        DATES - DATES[0],
        list(DATES),
        np.ma.array(DATES),
        np.array(list(DATES), dtype=object),
        pd.Series(DATES).dt.tz_localize("UTC"),
        pd.DataFrame({"amount": np.arange(30.0), "date": DATES}),
    ],
    ids=["array", "durations", "list", "masked", "objects", "time zone", "two targets"],
)
def test_regressor_rejects_datetime_targets(y):
    model = make_regressor()
    for call in (model.fit, lambda X, y: model.predict_batched([X], [y], [X])):
        with pytest.raises(ValueError, match=r"dates or durations.*timedelta64"):
            call(NEW_ROWS, y)


@pytest.mark.parametrize("make", [make_regressor, make_classifier])
def test_estimator_rejects_three_dimensional_table(make):
    X, calls = list_table_methods(make)
    stacked = np.stack([X, X], 1)
    for call in calls:
        for table in (stacked, stacked.tolist(), list(stacked), torch.from_numpy(stacked)):
            with pytest.raises(ValueError, match=r"two dimensions.*\(60, 2, 3\).*reshape"):
                call(table)
