import math

import numpy as np
import pandas as pd
import pytest
import scoringrules
import torch

from bardist import Bars


def test_from_samples_merges_ties(device, dtype):
    d = Bars.from_samples(torch.tensor([2, 5, 1, 2], dtype=dtype, device=device))
    assert d.crps(3).item() == pytest.approx(0.75) and d.mean.dtype == dtype
    assert d.log_prob([1, 2, 3, 5]).exp().tolist() == pytest.approx([0.25, 0.5, 0, 0.25])
    assert d.quantiles([0, 0.25, 0.5, 0.75, 1]).tolist() == [1, 1, 2, 2, 5]
    assert d.mode == 2 and set(d.sample((200,)).tolist()) == {1, 2, 5}


@pytest.mark.parametrize("weight_shape", [None, (20,), (30, 20)], ids=str)
def test_from_samples_crps_matches_scoringrules(weight_shape, device):
    rng = np.random.default_rng(0)
    samples, y = rng.normal(size=(30, 20)).round(1), rng.normal(size=30).round(1)
    weights = None if weight_shape is None else rng.integers(0, 4, weight_shape)
    d = Bars.from_samples(torch.tensor(samples, device=device), weights, dim=1)
    if weights is not None:
        weights = np.broadcast_to(weights / weights.sum(-1, keepdims=True), samples.shape)
    expected = scoringrules.crps_ensemble(y, samples, ens_w=weights)
    np.testing.assert_allclose(d.crps(y).cpu(), expected, rtol=1e-12)
    np.testing.assert_allclose(d.mean.cpu(), np.average(samples, 1, weights), atol=1e-14)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_from_samples_takes_samples_and_weight_vector_along_dim(dim):
    samples, weights = torch.randn(4, 4, 4), torch.rand(4)
    expected = samples.movedim(dim, -1) @ weights / weights.sum()
    torch.testing.assert_close(Bars.from_samples(samples, weights, dim).mean, expected)
    torch.testing.assert_close(Bars.from_samples(samples, dim=dim).mean, samples.mean(dim))


def test_from_samples_broadcasts_sample_vector_against_per_row_weights():
    d = Bars.from_samples([4, 0, 2], [[1, 0, 0], [1, 1, 2]], dim=1)
    assert d.mean.tolist() == pytest.approx([4, 2])
    assert d.quantiles([0, 1]).tolist() == [[4, 4], [0, 4]]


def test_from_samples_accepts_each_input_type():
    frame = pd.DataFrame({"a": [3, 1, 2], "b": [0, 7, 7]}, index=[5, 2, 9])
    array, weights = frame.to_numpy(), pd.Series([1, 1, 2], index=[2, 1, 0])
    tensor = torch.tensor(array)
    for samples in (frame, frame.astype("Int64"), array.tolist(), list(array), list(tensor)):
        assert Bars.from_samples(samples, weights).mean.tolist() == pytest.approx([2, 5.25])
    assert Bars.from_samples(tensor.half()).mean.dtype == torch.float32
    assert Bars.from_samples([7]).crps(4) == 3
    assert Bars.from_samples(np.zeros((5, 0))).mean.shape == (0,)


@pytest.mark.parametrize("invalid", [math.nan, math.inf, -math.inf])
def test_from_samples_confines_non_finite_sample_unless_it_has_no_weight(invalid):
    samples = [[1, 1], [invalid, 2], [3, 3]]
    for weights in (None, [1, 1, 1]):
        d = Bars.from_samples(samples, weights)
        assert d.mean[0].isnan() and d.mean[1].item() == pytest.approx(2)
        assert d.borders.isfinite().all()
    assert Bars.from_samples(samples, [1, 0, 1]).quantiles([0, 1]).tolist() == [[1, 3]] * 2


def test_from_samples_is_differentiable_in_weights_only(device):
    samples = torch.randn(5, 2, dtype=torch.float64, device=device)
    weights = torch.rand_like(samples).requires_grad_()
    assert torch.autograd.gradcheck(lambda w: Bars.from_samples(samples, w).crps(0.1), weights)
    with pytest.raises(NotImplementedError, match="no gradient in samples"):
        Bars.from_samples(weights)


@pytest.mark.parametrize(
    ("samples", "weights", "cause"),
    [
        ([1, 2], [1, -1], "finite and not negative"),
        ([1, 2], [1, math.nan], "finite and not negative"),
        ([[1, 2], [3, 4]], [[1, 0], [1, 0]], "all be zero"),
        ([1, 2], [1, 2, 3], "one value for each sample"),
        ([1, 2], 1, "one value for each sample"),
        (np.ones((2, 3)), np.ones((2, 4)), "one value for each sample"),
        (np.ones((2, 3, 3)), np.ones((2, 3)), "one value for each sample"),
        ([], None, "between 1 and 524288 entries"),
        (np.zeros(2**19 + 1), None, "between 1 and 524288 entries"),
    ],
)
def test_from_samples_rejects_invalid_arguments(samples, weights, cause):
    with pytest.raises(ValueError, match=cause):
        Bars.from_samples(samples, weights)
