"""`prediction_scaling` in both estimators."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tabpfn import inference_tuning

from bardist import Bars
from bardist.tabpfn import TabPFNClassifier, TabPFNRegressor, scaling
from tables import (
    DOWNSAMPLE,
    HOLDOUT,
    NEW_ROWS,
    TWO_FOLDS,
    make_claims_table,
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

BOTH = pytest.mark.parametrize(
    ("make", "table"),
    [(make_regressor, lambda: make_claims_table(400)), (make_classifier, make_rare_class_table)],
    ids=["regressor", "classifier"],
)
TUNED = {
    "eval_metric": "f1",
    "tuning_config": {"calibrate_temperature": True, "tune_decision_thresholds": True, **TWO_FOLDS},
}


@pytest.fixture(autouse=True)
def fast_f1_score(monkeypatch):
    """TabPFN scores 198 thresholds for each class, and scikit-learn's validation takes seconds."""

    def compute_f1(y_true, y_pred, sample_weight, **options):
        assert sample_weight is None
        return 2 * (y_true @ y_pred) / max(y_true.sum() + y_pred.sum(), 1)

    monkeypatch.setattr(inference_tuning, "f1_score", compute_f1)


@pytest.fixture
def fits(monkeypatch):
    """Every estimator that gets fitted, with its targets."""
    fitted = []
    for cls in (TabPFNRegressor, TabPFNClassifier):

        def fit(self, X, y, *args, original=cls.fit, **kwargs):
            original(self, X, y, *args, **kwargs)
            fitted.append((self, y))
            return self

        monkeypatch.setattr(cls, "fit", fit)
    return fitted


@pytest.mark.parametrize("tuning", [{}, TUNED], ids=["plain", "tuned"])
@pytest.mark.parametrize("config", [None, DOWNSAMPLE], ids=["all rows", "downsampled"])
def test_auto_matches_upstream(config, tuning, device):
    options = {"inference_config": config, "device": device, **tuning}
    model, upstream = (
        make(**options).fit(*make_rare_class_table())
        for make in (make_classifier, make_upstream_classifier)
    )
    assert model.prediction_scaling_ == ("sampler" if config else "none")
    assert model.sampler_shifted_prior_ == bool(config)
    np.testing.assert_allclose(predict_mean(model), predict_mean(upstream), rtol=1e-5)


@pytest.mark.parametrize("tuning", [{}, TUNED], ids=["plain", "tuned"])
def test_balanced_is_bit_identical_to_upstream_balancing(tuning):
    X, y = make_rare_class_table()
    expected = predict_mean(
        make_upstream_classifier(balance_probabilities=True, **tuning).fit(X, y)
    )
    model = make_classifier(prediction_scaling="balanced", **tuning).fit(X, y)
    np.testing.assert_array_equal(predict_mean(model), expected)
    np.testing.assert_allclose(model.prediction_scaling_weights_, len(y) / np.bincount(y))
    with pytest.warns(DeprecationWarning, match="balance_probabilities") as caught:
        old = make_classifier(balance_probabilities=True, **tuning).fit(X, y)
    assert [w.filename for w in caught if w.category is DeprecationWarning] == [__file__]
    assert old.prediction_scaling_ == "balanced"
    np.testing.assert_array_equal(predict_mean(old), expected)


@pytest.mark.parametrize("average_before_softmax", [False, True])
@pytest.mark.parametrize("mode", ["balanced", "sampler", "holdout"])
def test_class_weights_act_on_the_averaged_probabilities(mode, average_before_softmax):
    X, y = make_rare_class_table()
    options = {"inference_config": DOWNSAMPLE, "average_before_softmax": average_before_softmax}
    plain = make_classifier(prediction_scaling="none", **options).fit(X, y)
    model = make_classifier(prediction_scaling=mode, tuning_config=TWO_FOLDS, **options).fit(X, y)
    assert plain.prediction_scaling_weights_ is plain.downsample_correction_weights_ is None
    if mode == "balanced":
        np.testing.assert_allclose(model.prediction_scaling_weights_, [120 / 72, 120 / 48])
    expected = plain.predict_proba(X) * model.prediction_scaling_weights_
    np.testing.assert_allclose(
        model.predict_proba(X), expected / expected.sum(1, keepdims=True), rtol=1e-5
    )
    assert roc_auc_score(y, predict_mean(model, X)) == roc_auc_score(y, predict_mean(plain, X))
    np.testing.assert_allclose(predict_mean(model, X[:1]), predict_mean(model, X)[:1], rtol=1e-4)


def test_sampler_weights_recover_the_training_posterior():
    model = make_classifier(inference_config=DOWNSAMPLE).fit(*make_rare_class_table())
    likelihood = np.random.default_rng(0).random((50, 2))
    in_context, in_training = likelihood * [72, 48], likelihood * [352, 48]
    actual = model.logits_to_probabilities(np.log(in_context), softmax_temperature=1)
    np.testing.assert_allclose(actual, in_training / in_training.sum(1, keepdims=True), rtol=1e-13)


def test_sampler_bucket_weights_are_frequency_ratios():
    X, y = make_claims_table(400)
    model = make_regressor(inference_config=DOWNSAMPLE).fit(X, y)
    expected = np.full(5000, (88 / 400) / (88 / 120))
    expected[np.searchsorted(model.raw_space_bardist_.borders, 0) - 1] = (312 / 400) / (32 / 120)
    np.testing.assert_allclose(model.prediction_scaling_log_weights_.exp(), expected, rtol=1e-6)
    plain = make_regressor(inference_config=DOWNSAMPLE, prediction_scaling="none").fit(X, y)
    assert plain.sampler_shifted_prior_
    assert plain.prediction_scaling_log_weights_ is None
    d = plain.predict_distribution(X)
    np.testing.assert_allclose(
        model.predict(X), Bars(d.logits, d.borders, log_weights=np.log(expected)).mean, atol=1e-5
    )


@pytest.mark.parametrize(
    ("table", "presets"),
    [(make_claims_table, None), (make_claims_table, "zero_inflated"), (make_linear_table, None)],
)
def test_holdout_scales_every_regression_output(table, presets):
    X, y = table()
    model = make_regressor(presets=presets, **HOLDOUT).fit(X, y)
    scale, shift = model.prediction_scaling_scale_, model.prediction_scaling_shift_
    assert (scale == 1, shift == 0) == (table is make_linear_table, table is make_claims_table)
    model.to("cpu")
    plain = make_regressor(presets=presets).fit(X, y)
    actual, expected = (each.predict(NEW_ROWS, output_type="full") for each in (model, plain))
    for name in ("mean", "median", "mode", "quantiles"):
        np.testing.assert_allclose(
            actual[name], np.array(expected[name]) * scale + shift, atol=1e-6
        )
    torch.testing.assert_close(
        actual["criterion"].borders, expected["criterion"].borders * scale + shift
    )
    moved = plain.predict_distribution(NEW_ROWS).affine(scale, shift)
    torch.testing.assert_close(model.predict_distribution(NEW_ROWS).crps(0), moved.crps(0))


@BOTH
def test_folds_see_the_final_prior_shift_and_are_shared_with_tuning(make, table, fits):
    X, y = table()
    tuning = {"calibrate_temperature": True, **TWO_FOLDS}
    model = make(prediction_scaling="holdout", tuning_config=tuning, inference_config=DOWNSAMPLE)
    model.fit(X, y)
    assert len(fits) == 3
    assert model.inference_config == DOWNSAMPLE | {"SUBSAMPLE_SAMPLES": 120}
    fraction = (120 - np.count_nonzero(y)) / np.sum(y == 0)
    for fold, targets in fits[:2]:
        context = targets[fold.ensemble_preprocessor_.subsample_row_indices[0]]
        assert fold.prediction_scaling_ == "none"
        assert np.count_nonzero(context) == np.count_nonzero(targets)
        assert np.sum(context == 0) == round(fraction * np.sum(targets == 0))


def test_without_a_majority_folds_keep_the_row_budget(fits):
    make_regressor(inference_config=DOWNSAMPLE, **HOLDOUT).fit(*make_linear_table(400))
    assert [len(fit.ensemble_preprocessor_.subsample_row_indices[0]) for fit, _ in fits] == [
        120
    ] * 3


@BOTH
def test_holdout_restores_the_mean(make, table, fits):
    X, y = table()
    options = {"inference_config": DOWNSAMPLE}
    model = make(prediction_scaling="holdout", **options).fit(X, y)
    assert len(fits) == 11  # TabPFN's ten folds for a small table
    plain = make(prediction_scaling="none", **options).fit(X, y)
    assert predict_mean(plain, X).mean() / y.mean() > 1.15
    assert predict_mean(model, X).mean() / y.mean() == pytest.approx(1, abs=0.1)


@BOTH
def test_holdout_respects_sample_weights(make, table, monkeypatch, weighted_network):
    seen = []
    for name in ("fit_class_weights", "fit_scale_and_shift"):
        original = getattr(scaling, name)
        monkeypatch.setattr(scaling, name, lambda *a, f=original, **k: seen.append(a) or f(*a, **k))
    X, y = table()
    model = make(inference_config={"SAMPLE_WEIGHT_MODE": "learned"}, **HOLDOUT)
    model.fit(X, y, sample_weight=np.where(y > 0, 3, 1))
    ((_, targets, row_weights),) = seen
    np.testing.assert_allclose(row_weights / row_weights.min(), np.where(targets > 0, 3, 1))


def test_thresholds_are_tuned_on_scaled_probabilities(monkeypatch):
    from bardist.tabpfn import classifier as module

    seen = []
    original = module.find_optimal_classification_thresholds
    monkeypatch.setattr(module, original.__name__, lambda **k: seen.append(k) or original(**k))
    X, y = make_rare_class_table()
    model = make_classifier(prediction_scaling="holdout", inference_config=DOWNSAMPLE, **TUNED).fit(
        X, y
    )
    (call,) = seen
    assert call["y_pred_probas"][:, 1].mean() == pytest.approx(y.mean(), rel=1e-4)
    np.testing.assert_array_equal(model.tuned_classification_thresholds_, original(**call))


@pytest.mark.parametrize("tuning", [{"tuning_config": TWO_FOLDS}, TUNED], ids=["plain", "tuned"])
def test_holdout_is_neutral_for_single_row_class(tuning):
    X, y = make_rare_class_table()
    labels = np.where(y == 1, "c", "a")
    labels[0] = "b"
    with pytest.warns(UserWarning, match=r"neutral: the classes at indices \[1\]"):
        model = make_classifier(prediction_scaling="holdout", inference_config=DOWNSAMPLE, **tuning)
        model.fit(X, labels)
    assert model.prediction_scaling_weights_[2] < model.prediction_scaling_weights_[1] == 1
    assert np.isfinite(model.predict_proba(X)).all()


@pytest.mark.parametrize("make", [make_regressor, make_classifier])
@pytest.mark.parametrize("y", [[0, 1], [0, 1, 0, 1, 1], [0] * 19 + [1]])
def test_holdout_is_neutral_for_too_few_rows(make, y):
    X = make_linear_table(len(y))[0]
    with pytest.warns(UserWarning, match="neutral"):
        model = make(prediction_scaling="holdout").fit(X, y)
    np.testing.assert_allclose(predict_mean(model), predict_mean(make().fit(X, y)), rtol=1e-5)


def make_nearly_constant_table():
    return np.eye(60, 1), np.arange(60) % 2


@pytest.mark.parametrize(
    ("make", "table"),
    [
        (
            partial(make_regressor, presets="zero_inflated"),
            lambda: (make_linear_table(60)[0], [0] * 58 + [5, 7]),
        ),
        (make_regressor, lambda: (make_linear_table(60)[0], [1] * 59 + [500])),
        (make_regressor, make_nearly_constant_table),
        (make_classifier, make_nearly_constant_table),
    ],
    ids=["two claims", "one outlier", "regressor", "classifier"],
)
@pytest.mark.parametrize("tuning", [None, {"calibrate_temperature": True}])
def test_holdout_is_neutral_if_a_fold_cannot_be_fitted(make, table, tuning):
    X, y = table()
    with pytest.warns(UserWarning, match="neutral: (a fold cannot be fitted|all held-out targets)"):
        model = make(prediction_scaling="holdout", tuning_config=tuning).fit(X, y)
    if model.estimator_type == "regressor":
        assert (model.prediction_scaling_scale_, model.prediction_scaling_shift_) == (1, 0)
    else:
        assert model.prediction_scaling_weights_.tolist() == [1, 1]
    if tuning is None:
        np.testing.assert_allclose(
            predict_mean(model, X), predict_mean(make().fit(X, y), X), rtol=1e-5
        )


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_params(balance_probabilities=not model.balance_probabilities),
        lambda model: setattr(model, "downsample_correction_weights_", None),
        lambda model: setattr(model, "downsample_correction_weights_", np.array([1.0, 3.0])),
    ],
    ids=["balancing", "no weights", "other weights"],
)
@pytest.mark.filterwarnings("ignore:balance_probabilities is deprecated")
def test_upstream_attributes_take_effect_after_fit(balance, change):
    options = {"inference_config": DOWNSAMPLE, "balance_probabilities": balance}
    model, upstream = (
        make(**options).fit(*make_rare_class_table())
        for make in (make_classifier, make_upstream_classifier)
    )
    before = predict_mean(model)
    change(model), change(upstream)
    assert np.abs(predict_mean(model) - before).max() > 0.1
    np.testing.assert_allclose(predict_mean(model), predict_mean(upstream), rtol=1e-5)
    plain = make_classifier(inference_config=DOWNSAMPLE, prediction_scaling="none").fit(
        *make_rare_class_table()
    )
    weights = model.prediction_scaling_weights_
    expected = plain.predict_proba(NEW_ROWS) * (1 if weights is None else weights)
    np.testing.assert_allclose(predict_mean(model), expected[:, 1] / expected.sum(1), rtol=1e-5)


@BOTH
@pytest.mark.parametrize("fit_mode", ["low_memory", "fit_preprocessors", "fit_with_cache"])
def test_failed_fit_keeps_previous_precision(make, table, fit_mode):
    X, y = table()
    model = make(fit_mode=fit_mode).fit(X, y)
    before = predict_mean(model)
    model.set_params(inference_precision=torch.bfloat16, prediction_scaling="none")
    for bad in (X[1:], np.ones_like(X)) if fit_mode != "low_memory" else (X[1:],):
        with pytest.raises(ValueError, match=r"inconsistent|constant"):
            model.fit(bad, y)
        np.testing.assert_array_equal(predict_mean(model), before)


@BOTH
def test_refit_resets_scaling_unless_it_fails(make, table):
    X, y = table()
    model = make(inference_config=DOWNSAMPLE, **HOLDOUT).fit(X, y)
    for mode in ("holdout", "sampler"):
        before = predict_mean(model.set_params(prediction_scaling=mode).fit(X, y))
        with pytest.raises(ValueError, match="inconsistent"):
            model.fit(X[1:], y)
        np.testing.assert_array_equal(predict_mean(model), before)
    model.set_params(prediction_scaling="auto", inference_config=None).fit(X, y)
    np.testing.assert_array_equal(predict_mean(model), predict_mean(make().fit(X, y)))


def test_refit_on_constant_target_resets_scaling():
    X, y = make_claims_table(400)
    model = make_regressor(inference_config=DOWNSAMPLE, **HOLDOUT).fit(X, y)
    with pytest.warns(UserWarning, match="neutral: the target is constant"):
        model.fit(X, np.full(400, 2.0))
    assert (model.prediction_scaling_scale_, model.sampler_shifted_prior_) == (1, False)
    assert (model.predict_distribution(X).mean == 2).all()


def test_each_target_gets_its_own_scaling():
    X, y = make_claims_table()
    model = make_regressor(**HOLDOUT).fit(X, np.c_[y, make_linear_table()[1]])
    expected = np.c_[
        tuple(make_regressor(**HOLDOUT).fit(X, t).predict(X) for t in (y, make_linear_table()[1]))
    ]
    np.testing.assert_allclose(model.predict(X), expected)


def test_differentiable_input_is_scaled_too():
    X, y = to_tensors(make_rare_class_table())
    X.requires_grad_()
    plain, model = (
        make_classifier(differentiable_input=True, prediction_scaling=mode)
        .fit_with_differentiable_input(X, y)
        .forward(X[:9], use_inference_mode=True)
        for mode in ("none", "balanced")
    )
    expected = plain / torch.bincount(y.long())
    expected = expected / expected.sum(-1, keepdim=True)
    torch.testing.assert_close(model, expected)
    gradients = (torch.autograd.grad(p[:, 0].sum(), X) for p in (model, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (
            make_regressor,
            {"prediction_scaling": "balanced"},
            "'auto', 'none', 'sampler', 'holdout'",
        ),
        (make_classifier, {"prediction_scaling": "prior"}, "'auto', 'none', 'balanced', 'sampler'"),
        (make_classifier, {"prediction_scaling": None}, "not None"),
        (
            make_classifier,
            {"prediction_scaling": "none", "balance_probabilities": True},
            "cannot be combined",
        ),
        (make_classifier, HOLDOUT | {"group_col": "site"}, "group_col"),
        (make_regressor, HOLDOUT | {"differentiable_input": True}, "differentiable_input"),
        (make_regressor, HOLDOUT | {"tuning_config": {"calibrate_mean": True}}, "twice"),
    ],
)
def test_fit_rejects_invalid_scaling_options(make, options, cause):
    estimator = make(**options)
    with pytest.raises(ValueError, match=cause):
        estimator.fit(*make_rare_class_table())
    assert not hasattr(estimator, "models_")


@BOTH
def test_batches_take_only_modes_without_fitted_state(make, table):
    X, y = table()

    def predict_batched(**options):
        estimator = make(**options)
        if make is make_regressor:
            return estimator.predict_batched([X], [y], [NEW_ROWS])[0]
        return estimator.predict_proba_batched([X], [y], [NEW_ROWS])[0, :, 1]

    for options in ({}, {"prediction_scaling": "none", "inference_config": DOWNSAMPLE}):
        np.testing.assert_allclose(
            predict_batched(**options), predict_mean(make(**options).fit(X, y)), atol=1e-4
        )
    rejected = [{"prediction_scaling": mode} for mode in scaling.HOLDOUT_MODES]
    rejected.append({"inference_config": DOWNSAMPLE})
    for options in rejected + [{"prediction_scaling": "balanced"}] * (make is make_classifier):
        with pytest.raises(NotImplementedError):
            predict_batched(**options)


def test_none_disables_upstream_correction():
    X, y = make_claims_table(400)
    upstream = make_upstream_regressor(inference_config=DOWNSAMPLE).fit(X, y)
    upstream.downsample_correction_log_weights_ = None
    model = make_regressor(inference_config=DOWNSAMPLE, prediction_scaling="none").fit(X, y)
    np.testing.assert_allclose(predict_mean(model), predict_mean(upstream), atol=1e-4 * y.std())
