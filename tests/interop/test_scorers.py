"""The scorers and `cross_val_distribution`, in scikit-learn."""

import math

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tabpfn.finetuning import FinetunedTabPFNRegressor

from bardist import Bars, metrics
from bardist.tabpfn import TabPFNRegressor
from tables import (
    DOWNSAMPLE,
    NEW_ROWS,
    SMALL_MODEL_OPTIONS,
    make_claims_table,
    make_classifier,
    make_linear_table,
    make_rare_class_table,
    make_regressor,
    make_upstream_regressor,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STANDARD_NORMAL = Bars(torch.zeros(2), stats.norm.ppf([0.25, 0.5, 0.75]))


class NormalAroundTheMean(BaseEstimator):
    def __init__(self, scale=1.0):
        self.scale = scale

    def fit(self, X, y, sample_weight=None):
        self.mean_ = np.average(y, axis=0, weights=sample_weight)
        return self

    def predict(self, X, output_type="mean"):
        means = np.add.outer(self.mean_, np.asarray(X)[:, 0])
        if output_type == "mean":
            return means.T
        if means.ndim == 2:
            return [STANDARD_NORMAL.affine(self.scale, each) for each in means]
        return STANDARD_NORMAL.affine(self.scale, means)


def make_frame(rows=60):
    X, y = make_linear_table(rows)
    index = np.arange(rows)[::-1] + 7
    return pd.DataFrame(X, index, ["a", "b", "c"]), pd.Series(y, index)


@pytest.mark.parametrize(
    "options",
    [
        {"cv": 7},
        {"cv": KFold(4, shuffle=True, random_state=0), "params": {"sample_weight": np.arange(60)}},
        {"cv": 3, "params": {"sample_weight": tuple(range(60))}},
        {"cv": GroupKFold(3), "groups": np.arange(60) % 5},
    ],
)
def test_out_of_fold_forecasts_are_in_order(options, capsys):
    X, y = make_frame()
    model = NormalAroundTheMean()
    d = metrics.cross_val_distribution(model, X, y, **options)
    np.testing.assert_allclose(d.mean, cross_val_predict(model, X, y, **options), atol=1e-6)
    assert "100%" in capsys.readouterr().err
    assert not hasattr(model, "mean_")


@sklearn.config_context(enable_metadata_routing=True)
def test_cross_val_distribution_routes_params():
    X, y = make_frame()
    model = NormalAroundTheMean().set_fit_request(sample_weight="exposure")
    options = {
        "cv": GroupKFold(3),
        "params": {"exposure": np.arange(60), "groups": np.arange(60) % 5},
    }
    d = metrics.cross_val_distribution(model, X, y, **options)
    np.testing.assert_allclose(d.mean, cross_val_predict(model, X, y, **options), atol=1e-6)
    with pytest.raises(UnsetMetadataPassedError):
        metrics.cross_val_distribution(NormalAroundTheMean(), X, y, params={"sample_weight": y**2})


@pytest.mark.parametrize(
    "cv",
    [TimeSeriesSplit(3), ShuffleSplit(3, test_size=0.5, random_state=0), KFold(3)],
    ids=["time series", "overlapping", "partition"],
)
def test_return_indices_allows_any_folds(cv):
    X, y = make_frame()
    d, indices = metrics.cross_val_distribution(
        NormalAroundTheMean(), X, y, cv, return_indices=True
    )
    pairs = [
        (row, y.iloc[train].mean() + X.iloc[row, 0]) for train, test in cv.split(X) for row in test
    ]
    expected_indices, expected_means = zip(*sorted(pairs, key=lambda pair: pair[0]), strict=True)
    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_allclose(d.mean, expected_means, atol=1e-6)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("is_dict", [False, True])
def test_search_passes_sample_weight_to_scorers(routing, is_dict):
    """The heavy rows need the wide forecast, and the others the narrow one."""
    X, is_heavy = np.zeros((60, 1)), np.arange(60) % 10 < 2
    y, weights = is_heavy * 5.0 * (-1) ** np.arange(60), np.where(is_heavy, 100.0, 1.0)
    scoring = metrics.neg_crps_scorer
    if is_dict:
        scoring = {"crps": scoring, "log": metrics.neg_log_loss_scorer}
    with sklearn.config_context(enable_metadata_routing=routing):
        model = NormalAroundTheMean()
        model = model.set_fit_request(sample_weight=True) if routing else model
        search = GridSearchCV(
            model, {"scale": [0.1, 5]}, scoring=scoring, refit="crps", cv=2, error_score="raise"
        )
        assert search.fit(X, y).best_params_ == {"scale": 0.1}
        assert search.fit(X, y, sample_weight=weights).best_params_ == {"scale": 5}


def test_set_score_request_affects_only_that_scorer():
    (X, y), weights = make_frame(), np.arange(60.0)
    with pytest.raises(RuntimeError, match=r"enable_metadata_routing=True"):
        metrics.neg_crps_scorer.set_score_request(sample_weight=False)
    with sklearn.config_context(enable_metadata_routing=True):
        scoring = {
            "unweighted": metrics.neg_crps_scorer.set_score_request(sample_weight=False),
            "aliased": metrics.neg_crps_scorer.set_score_request(sample_weight="ones"),
            "weighted": metrics.neg_crps_scorer,
        }
        model = NormalAroundTheMean().set_fit_request(sample_weight=False)
        params, folds = {"sample_weight": weights, "ones": np.ones(60)}, [(np.arange(60),) * 2]
        scores = cross_validate(model, X, y, scoring=scoring, cv=folds, params=params)
    d = model.fit(X, y).predict(X, output_type="distribution")
    expected = [metrics.crps(y, d, sample_weight=each) for each in (None, None, weights)]
    assert [-scores[f"test_{name}"][0] for name in scoring] == pytest.approx(expected)


def test_cross_val_distribution_stacks_several_targets(capsys):
    X, y = make_frame()
    both, model = pd.DataFrame({"y": y, "z": y + 5}), NormalAroundTheMean()
    d = metrics.cross_val_distribution(model, X, both, show_progress_bar=False)
    np.testing.assert_allclose(d.mean, cross_val_predict(model, X, both), atol=1e-6)
    assert capsys.readouterr().err == ""
    for weights in (None, np.arange(60)):
        actual = metrics.neg_crps_scorer(model.fit(X, both), X, both, weights)
        assert actual == pytest.approx(metrics.neg_crps_scorer(model.fit(X, y), X, y, weights))


@pytest.mark.parametrize("routing", [False, True])
def test_searches_nest_in_and_around_pipelines(routing):
    X, y = make_frame()
    grid = {"scale": [0.03, 0.3, 3]}
    with sklearn.config_context(enable_metadata_routing=routing):
        search = GridSearchCV(NormalAroundTheMean(), grid, scoring=metrics.neg_log_loss_scorer)
        for model in (search, make_pipeline("passthrough", search)):
            d = metrics.cross_val_distribution(model, X, y, cv=2)
            np.testing.assert_allclose(d.stddev, 0.3, rtol=1e-6)


def test_cross_val_distribution_rejects_invalid_arguments():
    X, y = make_frame()
    with pytest.raises(ValueError, match=r"exactly one test fold.*return_indices=True"):
        metrics.cross_val_distribution(NormalAroundTheMean(), X, y, TimeSeriesSplit())
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        metrics.cross_val_distribution(NormalAroundTheMean(), X, y[1:])
    with pytest.raises(TypeError, match="truncate and transform"):
        metrics.cross_val_distribution(TransformedTargetRegressor(NormalAroundTheMean()), X, y)


class ForwardingRegressor(TabPFNRegressor):
    def predict(self, X, **options):
        return super().predict(X, **options)


def test_log_loss_scorer_lifts_preset_cap():
    X, y = make_claims_table(100)
    y_new = np.linspace(0, 2 * y.max(), 30)
    options = SMALL_MODEL_OPTIONS | {"presets": "zero_inflated"}
    model = TabPFNRegressor(**options).fit(X, y)
    assert metrics.log_loss(y_new, model.predict_distribution(NEW_ROWS)) == math.inf
    expected = -metrics.log_loss(y_new, model.predict_distribution(NEW_ROWS, cap=math.inf))
    assert math.isfinite(expected)
    for each in (
        model,
        make_pipeline("passthrough", model),
        ForwardingRegressor(**options).fit(X, y),
    ):
        assert metrics.neg_log_loss_scorer(each, NEW_ROWS, y_new) == expected
    d = metrics.cross_val_distribution(model, X, y, cv=2, cap=math.inf)
    assert math.isfinite(metrics.log_loss(y, d))


def test_finite_cap_truncates_forecast_of_any_estimator():
    d = metrics.cross_val_distribution(NormalAroundTheMean(), *make_frame(), cv=2, cap=1.5)
    assert (d.icdf(1) == 1.5).all()


@pytest.mark.parametrize("target_count", [1, 2])
def test_upstream_regressor_is_scored_through_full_output(target_count):
    X, y = make_linear_table(60)
    y = y if target_count == 1 else np.c_[y, -y]
    actual, expected = (
        metrics.cross_val_distribution(
            make_pipeline(StandardScaler(), make(n_estimators=1)), X, y, cv=2
        )
        for make in (make_upstream_regressor, make_regressor)
    )
    torch.testing.assert_close(actual.crps(y), expected.crps(y), rtol=1e-4, atol=0)


def test_finetuned_regressor_is_scored_through_full_output():
    X, y = make_linear_table(60)
    counts = {f"n_estimators_{stage}": 1 for stage in ("finetune", "validation", "final_inference")}
    model = FinetunedTabPFNRegressor(
        device="cpu",
        epochs=1,
        extra_regressor_kwargs={"model_path": SMALL_MODEL_OPTIONS["model_path"]},
        **counts,
    ).fit(X, y)
    d = Bars.from_output(model.predict(X, output_type="full"))
    assert metrics.neg_crps_scorer(model, X, y) == -metrics.crps(y, d)
    assert metrics.neg_log_loss_scorer(model, X, y) == -metrics.log_loss(y, d)


def test_estimators_and_scorers_run_in_worker_processes():
    """This is one test because each worker takes seconds to start."""
    pipeline = make_pipeline(StandardScaler(), make_classifier(inference_config=DOWNSAMPLE))
    grid = {"tabpfnclassifier__prediction_scaling": ["balanced", "sampler"]}
    search = GridSearchCV(
        pipeline, grid, scoring="neg_log_loss", cv=2, n_jobs=2, error_score="raise"
    )
    assert search.fit(*make_rare_class_table()).best_estimator_[-1].prediction_scaling_ == "sampler"

    (X, y), cv = make_frame(), KFold(2, shuffle=True, random_state=0)
    model = make_pipeline(StandardScaler(), make_regressor(n_estimators=1))
    scoring = {"crps": metrics.neg_crps_scorer, "log": metrics.neg_log_loss_scorer}
    scores = cross_validate(model, X, y, cv=cv, scoring=scoring, error_score="raise")

    d = metrics.cross_val_distribution(model, X, y, cv, n_jobs=2)
    assert metrics.crps(y, d) == pytest.approx(-scores["test_crps"].mean(), rel=1e-4)
    assert metrics.log_loss(y, d) == pytest.approx(-scores["test_log"].mean(), abs=1e-3)

    grid = {"tabpfnregressor__softmax_temperature": [5.0, model[-1].softmax_temperature]}
    search = GridSearchCV(model, grid, scoring=metrics.neg_crps_scorer, cv=cv, n_jobs=2).fit(X, y)
    assert search.best_index_ == 1
    assert search.best_score_ == pytest.approx(scores["test_crps"].mean(), rel=1e-4)
    assert search.score(X, y) == metrics.neg_crps_scorer(search, X, y)
