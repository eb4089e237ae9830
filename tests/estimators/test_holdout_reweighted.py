"""`prediction_scaling="holdout_reweighted"`. bench/scaling.py measures it on larger tables."""

import numpy as np
import pytest
from sklearn.model_selection import train_test_split
from statsmodels import datasets

from bardist import metrics
from tables import (
    DOWNSAMPLE,
    HOLDOUT,
    NEW_ROWS,
    make_claims_table,
    make_classifier,
    make_linear_table,
    make_rare_class_table,
    make_regressor,
    predict_mean,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REWEIGHTED = HOLDOUT | {"prediction_scaling": "holdout_reweighted"}


def split_claims(seed):
    """9% of the policies have a claim."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1500, 2))
    has_claim = X[:, 0] + rng.normal(size=1500) > 1.88
    y = has_claim * rng.gamma(3, 300 * np.exp(0.3 * X[:, 1]))
    return train_test_split(X, y, train_size=1000, stratify=has_claim, random_state=seed)


def split_fair(seed):
    """From Ray Fair's 1978 study; 68% of the targets are 0."""
    table = datasets.fair.load_pandas().data
    X, y = table.drop(columns="affairs"), table["affairs"].to_numpy()
    return train_test_split(X, y, train_size=800, test_size=600, stratify=y > 0, random_state=seed)


@pytest.mark.parametrize(
    ("split", "seed_count", "context_rows", "presets"),
    [(split_claims, 5, 200, "zero_inflated"), (split_fair, 2, 350, None)],
    ids=["claims", "fair"],
)
def test_frequency_and_total_match_observed_and_crps_beats_holdout(
    split, seed_count, context_rows, presets
):
    config = DOWNSAMPLE | {"SUBSAMPLE_SAMPLES": context_rows}
    results = []
    for seed in range(seed_count):
        X, X_test, y, y_test = split(seed)
        options = {"presets": presets, "inference_config": config, "n_estimators": 1}
        d, baseline = (
            make_regressor(**options, **mode).fit(X, y).predict_distribution(X_test)
            for mode in (REWEIGHTED, HOLDOUT)
        )
        frequency = d.sf(0 if presets else y[y > 0].min() / 2).mean() / (y_test > 0).mean()
        crps_difference = metrics.crps(y_test, d) - metrics.crps(y_test, baseline)
        results.append([frequency, d.mean.mean() / y_test.mean(), crps_difference])
    frequency, total, crps_difference = np.mean(results, 0)
    assert frequency == pytest.approx(1, abs=0.2)
    assert total == pytest.approx(1, abs=0.2)
    assert crps_difference < 0


@pytest.mark.parametrize(
    ("make", "table"),
    [(make_regressor, make_linear_table), (make_classifier, make_rare_class_table)],
    ids=["no frequent value", "classifier"],
)
def test_mode_equals_holdout_without_a_value_to_reweight(make, table):
    actual, expected = (
        predict_mean(make(**mode, inference_config=DOWNSAMPLE).fit(*table()))
        for mode in (REWEIGHTED, HOLDOUT)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("sign", [1, -1], ids=["floor", "limit"])
def test_frequent_value_other_than_zero_does_not_move(sign, device):
    X, y = make_claims_table(400)
    model = make_regressor(**REWEIGHTED, inference_config=DOWNSAMPLE, device=device)
    d = model.fit(X, 50 + sign * y).predict_distribution(X)
    assert abs(model.prediction_scaling_scale_ - 1) > 0.01
    assert (d.cdf(50.05) - d.cdf(49.95)).mean().item() == pytest.approx(0.78, abs=0.06)


def test_frequent_value_between_other_targets_does_not_move():
    X, y = make_claims_table(400)
    model = make_regressor(**REWEIGHTED).fit(X, y * np.sign(X[:, 1] + 0.3))
    assert (model.prediction_scaling_scale_, model.prediction_scaling_shift_) == (1, 0)
    assert np.median(abs(model.predict(X, output_type="median"))) < 0.01


def test_weight_of_frequent_value_respects_sample_weights(weighted_network):
    X, y = make_claims_table()
    options = {"presets": "zero_inflated", "inference_config": {"SAMPLE_WEIGHT_MODE": "learned"}}
    weights = np.where(y > 0, 3, 1)
    d = make_regressor(**REWEIGHTED, **options).fit(X, y, weights).predict_distribution(X)
    expected = np.average(y > 0, weights=weights)
    assert np.average(d.sf(0), weights=weights) == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize(
    ("y", "presets"),
    [([0] * 58 + [5, 7], "zero_inflated"), ([1] * 59 + [500], None), ([2] * 60, None)],
    ids=["two claims", "one outlier", "constant"],
)
def test_degenerate_holdout_warns_and_stays_neutral(y, presets):
    X = make_linear_table(60)[0]
    with pytest.warns(UserWarning, match="leaves a factor neutral"):
        model = make_regressor(**REWEIGHTED, presets=presets).fit(X, y)
    assert model.prediction_scaling_log_weights_ is None
    expected = make_regressor(presets=presets).fit(X, y).predict(NEW_ROWS)
    np.testing.assert_array_equal(model.predict(NEW_ROWS), expected)
