"""The distribution under `presets="zero_inflated"`: its point mass, small outcomes and cap."""

import math
import pickle

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

from bardist import Bars
from bardist.tabpfn._zero_inflated import pool_and_cap
from parity import (
    assert_full_matches,
    assert_outputs_match,
    make_offset_table,
    make_transform_options,
)
from tables import (
    DOWNSAMPLE,
    HOLDOUT,
    NEW_ROWS,
    TWO_FOLDS,
    make_claims_table,
    make_linear_table,
    make_regressor,
    make_upstream_regressor,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PRESET = {"presets": "zero_inflated"}


def make_heavy_claims_table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    sizes = 1000 * np.exp(2 * rng.normal(size=rows))
    return rng.normal(size=(rows, 3)), sizes * rng.integers(2, size=rows)


@pytest.fixture(scope="module")
def model():
    return make_regressor(**PRESET).fit(*make_heavy_claims_table())


def test_zeros_are_a_point_mass_under_the_preset():
    X, y = make_claims_table()
    model = make_regressor(presets="zero_inflated").fit(X, y)
    d = model.predict_distribution(X)
    draws = d.sample((200,))
    torch.testing.assert_close(d.log_prob(0).exp(), d.cdf(0), rtol=1e-5, atol=0)
    assert (draws == 0).double().mean().item() == pytest.approx(d.cdf(0).mean().item(), abs=0.01)
    assert d.cdf(0).mean().item() == pytest.approx(0.78, abs=0.1)
    assert 0 <= draws.min() <= draws.max() <= d.icdf(1)[0] < 1.05 * y.max()


def test_gap_above_zero_has_next_bucket_density(model):
    X, y = make_heavy_claims_table(seed=1)
    d = model.predict_distribution(X)
    gap_end = d.borders[2].item()
    assert ((y > 0) & (y < gap_end)).any()
    assert d.log_prob(y)[y <= make_heavy_claims_table()[1].max()].isfinite().all()
    torch.testing.assert_close(d.log_prob(1e-9), d.log_prob(gap_end * 1.001), rtol=0, atol=1e-5)

    # The mass comes out of the point mass, so from there on the cdf is TabPFN's.
    upstream = (
        make_upstream_regressor(**PRESET)
        .fit(*make_heavy_claims_table())
        .predict(X, output_type="full")
    )
    borders = upstream["criterion"].borders
    probs = (
        upstream["logits"][:, borders[:-1] < make_heavy_claims_table()[1].max()]
        .double()
        .softmax(-1)
    )
    pooled = probs[:, : (borders <= 0).sum()].sum(-1)
    torch.testing.assert_close(d.cdf(gap_end).double(), pooled, rtol=1e-5, atol=0)


def test_predict_matches_upstream_at_levels_inside_gap(model):
    X, y = make_heavy_claims_table()
    d = model.predict_distribution(X[:30])
    levels = ((d.cdf(0) + d.cdf(d.borders[2])) / 2)[:5].tolist()
    assert (d.quantiles(levels).diagonal() > 0).all()
    actual, expected = (
        m.predict(X[:30], output_type="full", quantiles=levels)
        for m in (model, make_upstream_regressor(**PRESET).fit(X, y))
    )
    assert not np.diagonal(actual["quantiles"]).any()
    assert_full_matches(actual, expected, y)


@pytest.mark.parametrize(
    ("masses", "pooled"),
    [
        ([0.2, 0.4, 0.2, 0.2], [0.55, 0.05, 0.2, 0.2]),
        ([0, 0.02, 0.9, 0.08], [0.01, 0.01, 0.9, 0.08]),  # zero stays possible
        ([0, 0, 0.9, 0.1], [0, 0, 0.9, 0.1]),
        ([0, 0, 0, 1], [0, 0, 0, 1]),
    ],
)
def test_pool_and_cap_splits_mass_between_zero_and_gap(masses, pooled):
    borders = torch.tensor([-3, -1, 0.5, 2.5, 4], dtype=torch.float64)
    d = pool_and_cap(torch.tensor(masses).log(), borders, 2, 4, fill_gap=True)
    assert d.borders.tolist() == [0, 0, 0.5, 2.5, 4]
    assert d.probs.tolist() == pytest.approx(pooled)


def test_infinite_cap_lifts_preset_cap(model):
    largest = make_heavy_claims_table()[1].max()
    capped, lifted = (model.predict_distribution(NEW_ROWS, cap) for cap in (None, math.inf))
    assert capped.log_prob(2 * largest).isneginf().all()
    assert lifted.log_prob([[0], [1e-3], [2 * largest], [100 * largest]]).isfinite().all()
    assert not lifted.cdf(-1e-9).any()
    points = [[0], [100.0], [largest]]
    conditional = lifted.cdf(points) / lifted.cdf(capped.icdf(1))
    torch.testing.assert_close(capped.cdf(points), conditional)


@pytest.mark.parametrize("options", [PRESET, {}, PRESET | {"prediction_scaling": "holdout"}])
def test_finite_cap_truncates_distribution(options):
    X, y = make_claims_table()
    model = make_regressor(**options, tuning_config=TWO_FOLDS).fit(X, y)
    lifted = model.predict_distribution(NEW_ROWS, cap=math.inf)
    for cap in (0.3 * y.max(), 3 * y.max()):
        d = model.predict_distribution(NEW_ROWS, cap=cap)
        assert (d.icdf(1) == cap).all()
        points = [[0], [cap / 2]]
        torch.testing.assert_close(d.cdf(points), lifted.cdf(points) / lifted.cdf(cap))


@pytest.mark.parametrize("options", [PRESET, {}], ids=["preset", "plain"])
@pytest.mark.parametrize("cap", [2.0, math.inf])
def test_predict_applies_cap_to_every_output(options, cap, device):
    X, y = make_claims_table()
    pipeline = make_pipeline("passthrough", make_regressor(**options, device=device)).fit(X, y)
    expected = pipeline[-1].predict_distribution(NEW_ROWS, cap)
    d = pipeline.predict(NEW_ROWS, output_type="distribution", cap=cap)
    full = pipeline.predict(NEW_ROWS, output_type="full", quantiles=[0.999, 1], cap=cap)
    for actual in (d, Bars.from_output(full)):
        torch.testing.assert_close(actual.crps(1.0), expected.crps(1.0))
    assert_outputs_match(full["mean"], expected.mean.cpu().numpy(), y)
    assert_outputs_match(full["quantiles"], list(expected.quantiles([0.999, 1]).T.cpu().numpy()), y)
    np.testing.assert_array_equal(pipeline.predict(NEW_ROWS, cap=cap), full["mean"])
    assert full["mode"].max() <= cap


def test_predict_applies_cap_to_each_target():
    X, y = make_linear_table(60)
    model = make_regressor().fit(X, np.c_[y, -y])
    actual = model.predict(NEW_ROWS, output_type="main", quantiles=[1], cap=-0.5)
    assert (actual["quantiles"][0] == np.full((30, 2), -0.5)).all()
    assert actual["mode"].max() <= -0.5


@pytest.mark.parametrize("cap", [-1, math.nan, -math.inf])
def test_cap_without_mass_raises(model, cap):
    for method in (model.predict, model.predict_distribution):
        with pytest.raises(ValueError, match="no mass"):
            method(NEW_ROWS, cap=cap)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (make_heavy_claims_table, PRESET),
        (make_claims_table, PRESET | {"inference_config": DOWNSAMPLE}),
        (make_claims_table, PRESET | HOLDOUT),
        (
            make_offset_table,
            make_transform_options(None, REGRESSION_READOUT="nonnegative_and_capped"),
        ),
        (lambda: (make_linear_table()[0], np.full(200, 0.1)), {}),
        (make_linear_table, {}),
    ],
    ids=["preset", "downsampled", "holdout", "zero below the grid", "constant", "plain"],
)
def test_from_output_equals_predict_distribution(table, options, device):
    model = make_regressor(**options, device=device).fit(*table())
    expected, full = (
        model.predict_distribution(NEW_ROWS),
        model.predict(NEW_ROWS, output_type="full"),
    )
    for output in (full, pickle.loads(pickle.dumps(full))):
        actual = Bars.from_output(output)
        torch.testing.assert_close(actual.logits.cpu(), expected.logits.cpu(), rtol=0, atol=0)
        torch.testing.assert_close(actual.borders.cpu(), expected.borders.cpu(), rtol=1e-15, atol=0)
        assert actual.tails == expected.tails
    one_row = Bars.from_output(full | {"logits": full["logits"][3]})
    torch.testing.assert_close(one_row.mean.cpu(), expected.mean[3].cpu())


def test_criterion_methods_match_upstream_under_preset(model):
    actual, expected = (
        m.predict(NEW_ROWS, output_type="full")
        for m in (model, make_upstream_regressor(**PRESET).fit(*make_heavy_claims_table()))
    )
    zero = torch.zeros(1, dtype=torch.float64)
    cdfs = [full["criterion"].cdf(full["logits"], zero).double() for full in (actual, expected)]
    torch.testing.assert_close(*cdfs, rtol=1e-4, atol=0)
    criterion, logits = actual["criterion"], actual["logits"]
    average = criterion.average_bar_distributions_into_this([criterion], [logits])
    torch.testing.assert_close(average.exp(), logits.softmax(-1))
