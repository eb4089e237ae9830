"""`predict` gives TabPFN's values, and `predict_distribution` the distribution behind them."""

import re
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from tabpfn.settings import settings

from bardist import Bars
from bardist.tabpfn import FullSupportBarDistribution, _ensemble
from conftest import needs_cuda
from parity import (
    OPTIONS,
    align_tied_modes,
    assert_full_matches,
    assert_outputs_match,
    make_positive_table,
    make_transform_options,
)
from tables import (
    NEW_ROWS,
    add_groups,
    make_linear_table,
    make_regressor,
    make_upstream_regressor,
    replay_network_outputs,
    to_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LEVELS = [0, 0.01, 0.3, 0.5, 0.9, 1]
FAR_LEVELS = [0.001, 0.99]


@pytest.mark.parametrize(("table", "options"), OPTIONS.values(), ids=OPTIONS)
def test_predict_matches_upstream(table, options, device):
    X, y = table()
    model, upstream = (
        make(**options, device=device).fit(X, y)
        for make in (make_regressor, make_upstream_regressor)
    )
    replay_network_outputs(model, NEW_ROWS), replay_network_outputs(upstream, NEW_ROWS)
    expected = upstream.predict(NEW_ROWS, output_type="full", quantiles=LEVELS)
    actual = model.predict(NEW_ROWS, output_type="full", quantiles=LEVELS)
    expected = align_tied_modes(expected, actual["mode"])
    assert_full_matches(actual, expected, y)
    for name in ("mean", "median", "mode", "quantiles"):
        assert_outputs_match(
            model.predict(NEW_ROWS, output_type=name, quantiles=LEVELS), expected[name], y
        )

    d = model.predict_distribution(NEW_ROWS)
    assert d.borders.dtype == torch.float64
    assert_outputs_match(d.mean.cpu().numpy() * model.mean_calibration_scale_, expected["mean"], y)
    assert_outputs_match(
        list(d.quantiles(LEVELS[1:]).T.cpu().numpy()), expected["quantiles"][1:], y
    )

    # Far into a heavy tail, TabPFN's float32 cumulative sum itself misses the tolerance.
    aggregate = upstream._aggregate_cleaned_logits
    upstream._aggregate_cleaned_logits = lambda X: aggregate(X).double()
    far = (
        m.predict(NEW_ROWS, output_type="quantiles", quantiles=FAR_LEVELS)
        for m in (model, upstream)
    )
    assert_outputs_match(*far, y)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_predict_matches_upstream_for_half_precision_logits(half):
    X, y = make_linear_table()
    models = make_regressor().fit(X, y), make_upstream_regressor().fit(X, y)
    for model in models:
        model.executor_.iter_outputs = lambda *args, run=model.executor_.iter_outputs, **options: (
            (output.to(half), config) for output, config in run(*args, **options)
        )
    assert_full_matches(*(model.predict(NEW_ROWS, output_type="full") for model in models), y)


def test_predict_matches_upstream_for_decreasing_target_transform(monkeypatch):
    import tabpfn.regressor

    known = tabpfn.regressor.get_all_reshape_feature_distribution_preprocessors
    negate = {"negate": FunctionTransformer(np.negative, np.negative)}
    monkeypatch.setattr(
        tabpfn.regressor, known.__name__, lambda **options: known(**options) | negate
    )
    X, y = make_positive_table()
    options = {
        "n_estimators": 4,
        **make_transform_options("negate", REGRESSION_TARGET_SIGN_FLIP=True),
    }
    actual, expected = (
        make(**options).fit(X, y).predict(NEW_ROWS, output_type="full")
        for make in (make_regressor, make_upstream_regressor)
    )
    assert_full_matches(actual, expected, y)


@needs_cuda
def test_predict_matches_upstream_on_several_devices():
    X, y = make_linear_table()
    devices = [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["cpu"]
    actual, expected = (
        make(device=devices, inference_precision=torch.float32).fit(X, y).predict(NEW_ROWS)
        for make in (make_regressor, make_upstream_regressor)
    )
    assert_outputs_match(actual, expected, y)


@pytest.fixture(scope="module")
def pair():
    return make_regressor().fit(*make_linear_table()), make_upstream_regressor().fit(
        *make_linear_table()
    )


@pytest.mark.parametrize("quantiles", [None, [], np.array([0.9, 0.1, 0.9]), (0, 1)], ids=repr)
@pytest.mark.parametrize("output_type", ["quantiles", "main"])
def test_predict_accepts_any_sequence_of_quantiles(pair, output_type, quantiles):
    actual, expected = (
        m.predict(NEW_ROWS, output_type=output_type, quantiles=quantiles) for m in pair
    )
    assert_outputs_match(actual, expected, make_linear_table()[1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"X": NEW_ROWS[:, :2]},
        {"X": NEW_ROWS[:0]},
        {"X": NEW_ROWS, "output_type": "variance"},
        {"X": NEW_ROWS, "quantiles": [1.5]},
        {"X": NEW_ROWS, "quantiles": ["0.5"]},
        {"X": NEW_ROWS, "quantiles": 0.5},
    ],
)
def test_predict_raises_upstream_errors(pair, arguments):
    with pytest.raises((ValueError, TypeError)) as upstream_error:
        pair[1].predict(**arguments)
    with pytest.raises(upstream_error.type, match=re.escape(str(upstream_error.value))):
        pair[0].predict(**arguments)


def test_unfitted_regressor_raises_not_fitted_error():
    for method in (make_regressor().predict, make_regressor().predict_distribution):
        with pytest.raises(NotFittedError):
            method(NEW_ROWS)


def test_pipeline_returns_distribution():
    X, y = make_linear_table()
    pipeline = make_pipeline(StandardScaler(), make_regressor()).fit(pd.DataFrame(X), pd.Series(y))
    d = pipeline.predict(pd.DataFrame(NEW_ROWS), output_type="distribution")
    np.testing.assert_array_equal(d.mean, pipeline.predict(pd.DataFrame(NEW_ROWS)))


def test_predict_matches_upstream_with_sample_weights(weighted_network):
    X, y = make_linear_table()
    options = {"inference_config": {"SAMPLE_WEIGHT_MODE": "learned"}}
    actual, expected = (
        make(**options)
        .fit(X, y, sample_weight=np.exp(X[:, 1]))
        .predict(NEW_ROWS, output_type="main")
        for make in (make_regressor, make_upstream_regressor)
    )
    assert_outputs_match(actual, expected, y)


def test_predict_matches_upstream_for_several_targets():
    X, y = make_linear_table()
    targets = np.c_[y, 1 - 2 * y, np.full_like(y, 3)]
    model, upstream = make_regressor().fit(X, targets), make_upstream_regressor().fit(X, targets)
    expected = upstream.predict(NEW_ROWS, output_type="main")
    assert_outputs_match(model.predict(NEW_ROWS, output_type="main"), expected, y)
    means = [d.mean.numpy() for d in model.predict_distribution(NEW_ROWS)]
    assert_outputs_match(np.stack(means, 1), expected["mean"], y)


@pytest.mark.parametrize("pool", [None, "mean", "geometric_mean"])
def test_predict_matches_upstream_with_groups_and_blocks(pool, monkeypatch, capsys):
    (X, y), rows = make_linear_table(), add_groups(NEW_ROWS)
    options = {
        "group_col": "site",
        "fit_mode": "fit_with_cache",
        "inference_config": {"POOL_GROUP_PREDICTIONS": pool},
    }
    expected = (
        make_upstream_regressor(**options).fit(add_groups(X), y).predict(rows, output_type="full")
    )
    model = make_regressor(**options, show_progress_bar=True).fit(add_groups(X), y)
    assert_full_matches(model.predict(rows, output_type="full"), expected, y)
    assert "estimator" in capsys.readouterr().err
    monkeypatch.setattr(settings.tabpfn, "max_regressor_predict_rows", 8)
    assert_full_matches(model.predict(rows, output_type="full"), expected, y)
    assert_outputs_match(model.predict(rows, output_type="quantiles"), expected["quantiles"], y)
    assert "block" in capsys.readouterr().err


def test_fit_with_cache_holds_one_block_of_logits_at_a_time(monkeypatch):
    model = make_regressor(fit_mode="fit_with_cache", n_estimators=8).fit(*make_linear_table())
    sizes, blocks, aggregate = [], [], model._aggregate_cleaned_logits

    def aggregate_block(X, **options):
        assert all(block() is None for block in blocks), "an earlier block is still in memory"
        logits = aggregate(X, **options)
        sizes.append(len(X)), blocks.append(weakref.ref(logits.untyped_storage()))
        return logits

    monkeypatch.setattr(model, "_aggregate_cleaned_logits", aggregate_block)
    assert model.predict(make_linear_table(900)[0]).shape == (sum(sizes),)
    assert max(sizes) * 8 * 5000 * 4 < 2**27


def test_member_borders_are_computed_once_per_fit(monkeypatch):
    calls, original = [], _ensemble.make_member_grid
    monkeypatch.setattr(
        _ensemble, "make_member_grid", lambda *args: calls.append(1) or original(*args)
    )
    model = make_regressor().fit(*make_linear_table())
    model.predict(NEW_ROWS), model.predict(NEW_ROWS)
    assert len(calls) == 2
    X, y = make_positive_table()
    assert_outputs_match(
        model.fit(X, y).predict(X), make_upstream_regressor().fit(X, y).predict(X), y
    )


@pytest.mark.parametrize("average_before_softmax", [False, True])
def test_predict_batched_matches_upstream(average_before_softmax):
    tables = [
        make_linear_table(),
        make_positive_table(),
        (make_linear_table()[0], np.full(200, 2.0)),
    ]
    arguments = (*map(list, zip(*tables, strict=True)), [NEW_ROWS] * 3)
    actual, expected = (
        make(average_before_softmax=average_before_softmax).predict_batched(
            *arguments, output_type="full"
        )
        for make in (make_regressor, make_upstream_regressor)
    )
    for index, (_, y) in enumerate(tables[:2]):
        assert_full_matches(actual[index], expected[index], y)
    assert type(actual[2]["criterion"]) is FullSupportBarDistribution
    model = make_regressor(average_before_softmax=average_before_softmax)
    for d, full in zip(
        model.predict_batched(*arguments, output_type="distribution"), actual, strict=True
    ):
        np.testing.assert_array_equal(d.median, full["median"])


@pytest.mark.parametrize("average_before_softmax", [False, True])
def test_gradients_reach_differentiable_input(average_before_softmax):
    X, y = to_tensors(make_linear_table(60))
    X.requires_grad_()
    options = {"differentiable_input": True, "average_before_softmax": average_before_softmax}
    model, upstream = (
        make(**options).fit_with_differentiable_input(X, y)
        for make in (make_regressor, make_upstream_regressor)
    )
    # TabPFN's `predict` fails on such a fit, though the steps inside it work.
    rows = torch.tensor(NEW_ROWS, dtype=torch.float32, requires_grad=True)
    mean = upstream.raw_space_bardist_.mean(upstream._aggregate_cleaned_logits(rows))
    assert_outputs_match(model.predict(NEW_ROWS), mean.detach().numpy(), y.numpy())
    expected = torch.cat(torch.autograd.grad(mean.sum(), (X, rows)))
    actual = torch.cat(torch.autograd.grad(model.predict_distribution(rows).mean.sum(), (X, rows)))
    assert expected.any()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize("average_before_softmax", [False, True])
def test_gradients_are_unaffected_by_earlier_inference_mode(average_before_softmax):
    X, y = to_tensors(make_linear_table(60))
    rows = torch.tensor(NEW_ROWS, dtype=torch.float32, requires_grad=True)
    options = {"differentiable_input": True, "average_before_softmax": average_before_softmax}
    fresh, used = (make_regressor(**options).fit_with_differentiable_input(X, y) for _ in range(2))
    with torch.inference_mode():
        used.predict(NEW_ROWS)
    actual, expected = (
        torch.autograd.grad(model.predict_distribution(rows).crps(0).sum(), rows)
        for model in (used, fresh)
    )
    assert torch.equal(*actual, *expected)


@pytest.mark.parametrize(
    ("name", "table"), [("exp", make_linear_table), ("log", make_positive_table)]
)
def test_predict_rejects_non_finite_borders(name, table):
    X, y = table()
    options = make_transform_options(name, FIX_NAN_BORDERS_AFTER_TARGET_TRANSFORM=False)
    with pytest.raises(ValueError, match="scale"):
        make_upstream_regressor(**options).fit(X, y).predict(X)
    model = make_regressor(**options).fit(X, y)
    for call in (
        model.predict,
        model.predict_distribution,
        lambda X: model.predict_batched([X], [y], [X]),
    ):
        with pytest.raises(ValueError, match="FIX_NAN_BORDERS_AFTER_TARGET_TRANSFORM=True"):
            call(X)


def test_gradient_in_training_targets_raises():
    """It would omit the path through the borders: the mean's would sum to 0 instead of 1."""
    X, y = (values.requires_grad_() for values in to_tensors(make_linear_table(60)))
    model = make_regressor(differentiable_input=True).fit_with_differentiable_input(X, y)
    full = model.predict(NEW_ROWS, output_type="full")
    for mean in (model.predict_distribution(NEW_ROWS).mean, full["criterion"].mean(full["logits"])):
        (actual,) = torch.autograd.grad(mean.sum(), X, retain_graph=True)
        with pytest.raises(NotImplementedError, match=r"training targets.*y\.detach\(\)"):
            torch.autograd.grad(mean.sum(), y, retain_graph=True)
    model.fit_with_differentiable_input(X, y.detach())
    model.predict_distribution(NEW_ROWS).mean.sum().backward()
    torch.testing.assert_close(actual, X.grad, rtol=0, atol=1e-4 * actual.abs().max())


# Problems that users of TabPFN have reported.


def test_draws_and_a_density_grid_take_one_call_each(pair):
    d = pair[0].predict_distribution(NEW_ROWS)
    draws, grid = d.sample((100,)), np.linspace(-4, 4, 100)
    assert draws.shape == d.log_prob(grid[:, None]).shape == (100, 30)
    assert d.cdf(draws).mean().item() == pytest.approx(0.5, abs=0.02)


def test_extreme_levels_are_finite(pair):
    assert np.isfinite(
        pair[0].predict(NEW_ROWS, output_type="quantiles", quantiles=[1 - 1e-7])
    ).all()


def test_variance_and_ei_are_accurate_for_large_target_offset(pair):
    X, y = make_linear_table()
    plain = pair[0].predict(NEW_ROWS, output_type="full")
    shifted = make_regressor().fit(X, y + 1.7e9).predict(NEW_ROWS, output_type="full")
    for quantity in (lambda c, x, best: c.variance(x), lambda c, x, best: c.ei(x, best)):
        expected = quantity(plain["criterion"], plain["logits"], 0.0)
        actual = quantity(shifted["criterion"], shifted["logits"], 1.7e9)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * expected.median())


@pytest.mark.parametrize("value", [0.0, 7, 1.7e9 + 0.1])
def test_constant_target_gives_point_mass(value):
    model = make_regressor().fit(make_linear_table()[0], np.full(200, value))
    full = model.predict(NEW_ROWS, output_type="full")
    criterion, logits = full["criterion"], full["logits"]
    y = torch.full((30,), value, dtype=torch.float64)
    assert criterion(logits, y).isfinite().all()
    assert criterion.cdf(logits, [-1, 2e9]).tolist() == [[0, 1]] * 30
    assert criterion.sample(logits).tolist() == pytest.approx(y.tolist(), rel=2e-5, abs=2e-5)
    d = model.predict_distribution(NEW_ROWS)
    assert torch.equal(d.sample(), y)
    assert not d.log_prob(y).any()
    assert not d.variance.any()


def test_nan_target_affects_only_its_own_score(pair):
    X, y = make_linear_table(100, seed=3)
    y[17] = np.nan
    d = pair[0].predict_distribution(X)
    for scores in (d.crps(y), d.log_prob(y)):
        assert np.flatnonzero(~scores.isfinite()).tolist() == [17]


def test_from_output_matches_upstream_median(pair):
    full = pair[1].predict(NEW_ROWS, output_type="full")
    assert_outputs_match(
        Bars.from_output(full).median.numpy(), full["median"], make_linear_table()[1]
    )
