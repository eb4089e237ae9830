"""`target_prior`: the class probabilities where the classifier will be used."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tables import (
    DOWNSAMPLE,
    NEW_ROWS,
    TWO_FOLDS,
    make_classifier,
    make_linear_table,
    make_rare_class_table,
    to_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PRIOR = {0: 0.97, 1: 0.03}


def make_population(rows, seed):
    X, y = make_linear_table(rows, seed)
    risk = y + np.random.default_rng(seed + 1).normal(size=rows)
    return X, (risk > 2.7).astype(int)  # 3%


def make_case_control_sample():
    X, y = make_population(8000, seed=0)
    rows = np.r_[np.flatnonzero(y)[:200], np.flatnonzero(y == 0)[:300]]
    return X[rows], y[rows]


def normalise(weights):
    return weights / weights.sum(-1, keepdims=True)


def test_target_prior_recovers_population_rate_from_case_control_sample():
    X, _ = make_population(2000, seed=5)
    plain, with_prior = (
        make_classifier(target_prior=p).fit(*make_case_control_sample()) for p in (None, PRIOR)
    )
    assert plain.predict_proba(X)[:, 1].mean() > 0.15
    # The reference is the textbook correction of a logistic regression on the same sample.
    reference = LogisticRegression(C=1e3).fit(*make_case_control_sample())
    reference.intercept_ += np.log(0.03 / 0.97) - np.log(200 / 300)
    actual, expected = (model.predict_proba(X)[:, 1].mean() for model in (with_prior, reference))
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("mode", ["auto", "none", "sampler", "holdout"])
def test_target_prior_multiplies_mode_weights(mode, device):
    X, y = make_rare_class_table()
    tuning = {"calibrate_temperature": True, **TWO_FOLDS}
    options = {"inference_config": DOWNSAMPLE | {"SUBSAMPLE_SAMPLES": 100}, "device": device}
    plain, with_prior = (
        make_classifier(
            prediction_scaling=mode, target_prior=p, tuning_config=tuning, **options
        ).fit(X, y)
        for p in (None, PRIOR)
    )
    ratio = np.array([0.97, 0.03]) / (np.bincount(y) / len(y))
    mode_weights = 1 if mode == "none" else plain.prediction_scaling_weights_
    np.testing.assert_allclose(with_prior.prediction_scaling_weights_, mode_weights * ratio)
    expected = normalise(plain.predict_proba(NEW_ROWS) * ratio)
    np.testing.assert_allclose(with_prior.predict_proba(NEW_ROWS), expected, rtol=1e-5)
    np.testing.assert_array_equal(
        with_prior.predict_logits(NEW_ROWS), plain.predict_logits(NEW_ROWS)
    )


def test_target_prior_takes_labels_in_any_order():
    X, y = make_linear_table()
    labels = pd.Series(np.array(["low", "mid", "high"])[np.digitize(y, [-0.5, 0.5])])
    prior = {"mid": 0.2, "low": 0.8, "high": 0.0}
    pipeline = make_pipeline(StandardScaler(), make_classifier(target_prior=prior))
    search = GridSearchCV(
        pipeline, {"tabpfnclassifier__n_estimators": [1]}, cv=2, error_score="raise"
    )
    assert not search.fit(pd.DataFrame(X), labels).predict_proba(pd.DataFrame(X))[:, 0].any()
    assert search.best_estimator_[-1].target_prior_.tolist() == [0, 0.8, 0.2]


def test_sequence_prior_works_in_fit_and_cross_val_predict():
    X, y = make_rare_class_table(100)
    labels, by_label = np.array(["no", "maybe"])[y], {"no": 0.97, "maybe": 0.03}
    folds = [(np.arange(50), np.arange(50, 100)), (np.arange(50, 100), np.arange(50))]
    model = make_classifier(target_prior=(0.03, 0.97))
    expected = make_classifier(target_prior=by_label).fit(X[:50], labels[:50]).predict_proba(X[50:])
    np.testing.assert_array_equal(model.fit(X[:50], labels[:50]).predict_proba(X[50:]), expected)
    actual = cross_val_predict(model, X, labels, cv=folds, method="predict_proba")
    np.testing.assert_array_equal(actual[50:], expected)
    with pytest.raises(ValueError, match="a sequence in the order of the sorted labels"):
        cross_val_predict(
            model.set_params(target_prior=by_label), X, labels, method="predict_proba"
        )


def test_training_prior_counts_sample_weights(weighted_network):
    X, y = make_rare_class_table()
    model = make_classifier(target_prior=PRIOR, inference_config={"SAMPLE_WEIGHT_MODE": "learned"})
    model.fit(X, y, sample_weight=np.where(y, 3, 1))
    training_prior = normalise(np.bincount(y) * [1, 3])
    np.testing.assert_allclose(model.prediction_scaling_weights_, [0.97, 0.03] / training_prior)


def test_thresholds_are_tuned_for_the_population():
    tuning = {"tune_decision_thresholds": True, **TWO_FOLDS}
    X, y = make_population(2000, seed=5)
    model = make_classifier(target_prior=PRIOR, eval_metric="accuracy", tuning_config=tuning)
    # Thresholds that suit the sample would call a quarter of the population cases.
    assert accuracy_score(y, model.fit(*make_case_control_sample()).predict(X)) > 0.96


def test_target_prior_applies_to_differentiable_input():
    X, y = to_tensors(make_rare_class_table())
    plain, with_prior = (
        make_classifier(differentiable_input=True, target_prior=p)
        .fit_with_differentiable_input(X, y)
        .predict_proba(X[:9])
        for p in (None, PRIOR)
    )
    np.testing.assert_allclose(with_prior, normalise(plain * [0.97 / 352, 0.03 / 48]), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_prior": PRIOR, "prediction_scaling": "balanced"}, "cannot be combined"),
        ({"target_prior": PRIOR, "balance_probabilities": True}, "cannot be combined"),
        ({"target_prior": [0.9, 0.05, 0.05]}, "sequence of 2 probabilities"),
        ({"target_prior": {0.97, 0.03}}, "sequence of 2 probabilities"),
        ({"target_prior": 0.03}, "sequence of 2 probabilities"),
        ({"target_prior": [0.5, 0.6]}, "sum to 1"),
        ({"target_prior": {1: 0.03}}, r"each of the labels \[0, 1\]"),
        ({"target_prior": {"0": 0.97, "1": 0.03}}, r"has the labels \['0', '1'\]"),
        ({"target_prior": {0: 0.9, 1: 0.05, 2: 0.05}}, "each of the labels"),
        ({"target_prior": {0: 0.85, 1: 0.015}}, "sum to 1"),
        ({"target_prior": {0: 1.1, 1: -0.1}}, "negative"),
        ({"target_prior": {0: 1, 1: np.nan}}, "sum to 1"),
    ],
)
def test_invalid_prior_raises_and_keeps_previous_fit(options, cause):
    X, y = make_rare_class_table(100)
    model = make_classifier(target_prior={0: 0.5, 1: 0.5}).fit(X, y)
    before, parameters = model.predict_proba(NEW_ROWS), model.get_params()
    with pytest.raises(ValueError, match=cause):
        model.set_params(**options).fit(X, y)
    np.testing.assert_array_equal(model.set_params(**parameters).predict_proba(NEW_ROWS), before)


def test_predict_proba_batched_rejects_target_prior():
    X, y = make_rare_class_table()
    with pytest.raises(NotImplementedError, match="target_prior"):
        make_classifier(target_prior=PRIOR).predict_proba_batched([X], [y], [X])
