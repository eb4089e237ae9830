"""The pure maths of prediction scaling."""

import numpy as np
import pytest

from bardist.tabpfn import scaling

pytestmark = pytest.mark.filterwarnings("error")
NEUTRAL = "leaves a factor neutral"


def reweight(probabilities, weights):
    scaled = probabilities * weights
    return scaled / scaled.sum(1, keepdims=True)


@pytest.fixture
def holdout():
    rng = np.random.default_rng(0)
    return rng.dirichlet([1, 1, 1], 500), rng.choice(3, 500, p=[0.8, 0.15, 0.05]), rng.random(500)


def test_class_weights_match_the_weighted_frequencies(holdout):
    probabilities, labels, row_weights = holdout
    weights = scaling.fit_class_weights(*holdout)
    predicted = row_weights @ reweight(probabilities, weights)
    np.testing.assert_allclose(predicted, np.bincount(labels, row_weights), rtol=1e-8)


@pytest.mark.parametrize("fault", ["missing", "weightless", "never predicted"])
def test_class_weight_is_neutral_for_degenerate_class(holdout, fault):
    probabilities, labels, row_weights = holdout
    if fault == "missing":
        labels[labels == 2] = 0
    elif fault == "weightless":
        row_weights[labels == 2] = 0
    else:
        probabilities = reweight(probabilities, [1, 1, 1e-30])
    with pytest.warns(UserWarning, match=NEUTRAL):
        weights = scaling.fit_class_weights(probabilities, labels, row_weights)
    assert weights[2] == 1
    assert 0.01 < weights[1] < 1 < weights[0] < 3


def test_class_weights_are_neutral_for_unmatchable_probabilities():
    with pytest.warns(UserWarning, match=NEUTRAL):
        weights = scaling.fit_class_weights(np.eye(2)[[0, 0, 0, 1]], np.array([0, 1, 1, 1]))
    assert weights.tolist() == [1, 1]


def test_scale_and_shift_match_weighted_means():
    predictions, targets, weights = np.array([[2.0, 4], [1, 3], [3, 1]])
    assert scaling.fit_scale_and_shift(predictions, targets, weights, both_signs=False) == (
        0.6,
        0,
    )
    assert scaling.fit_scale_and_shift(-predictions, -targets, weights, both_signs=False) == (
        0.6,
        0,
    )
    assert scaling.fit_scale_and_shift(predictions, targets, weights, both_signs=True) == (
        1,
        -1,
    )


@pytest.mark.parametrize(
    "columns",
    [
        [[1, 1], [0, 0], [1, 1]],
        [[0, 0], [1, 1], [1, 1]],
        [[1e-12, 0], [1, 1], [1, 1]],
        [[-1, 0], [1, 1], [1, 1]],
        [[np.nan, 1], [1, 1], [1, 1]],
        [[1, 1], [1, 2], [0, 0]],
        [[], [], []],
    ],
)
def test_scale_is_neutral_for_degenerate_means(columns):
    with pytest.warns(UserWarning, match=NEUTRAL):
        factors = scaling.fit_scale_and_shift(*np.array(columns, float), both_signs=False)
    assert factors == (1, 0)


def test_scale_keeps_its_origin_fixed():
    predictions, targets, weights = np.array([[12.0, 14], [11, 13], [3, 1]])
    scale, shift = scaling.fit_scale_and_shift(
        predictions, targets, weights, both_signs=False, origin=10
    )
    assert (scale, 10 * scale + shift) == (0.6, 10)


@pytest.mark.parametrize(
    ("frequent_count", "other_count", "expected"), [(20, 80, 0.5), (19, 81, None), (9, 1, None)]
)
def test_find_frequent_value_needs_a_fifth_of_the_rows_and_ten(
    frequent_count, other_count, expected
):
    y = np.r_[np.arange(other_count), np.full(frequent_count, 0.5)]
    assert scaling.find_frequent_value(y) == expected


def test_fold_row_budget_keeps_majority_fraction():
    y, fold = np.repeat([0, 1], [900, 100]), np.repeat([0, 1], [720, 85])
    assert (
        scaling.compute_fold_row_budget(fold, scaling.compute_kept_majority_fraction(y, 190))
        == 85 + 72
    )
    assert (
        scaling.compute_fold_row_budget(fold, scaling.compute_kept_majority_fraction(y, 0.1895))
        == 85 + 72
    )
    assert (
        scaling.compute_fold_row_budget(fold[400:], scaling.compute_kept_majority_fraction(y, 101))
        == 85 + 1
    )
    assert scaling.compute_fold_row_budget(
        fold, scaling.compute_kept_majority_fraction(y, 5000)
    ) == len(fold)
