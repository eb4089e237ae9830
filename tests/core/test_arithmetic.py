"""The operators of `Bars`, and its methods that mirror a tensor's."""

import operator

import numpy as np
import pandas as pd
import pytest
import torch

import bardist
from bardist import Bars
from samples import assert_same, make_random_bars

pytestmark = pytest.mark.filterwarnings("error")

OPERANDS = {
    "int": 2,
    "float": -0.5,
    "numpy scalar": np.float32(3),
    "list": [1, -2, 4],
    "array": np.array([1.0, -2, 4]),
    "unsigned array": np.array([1, 2, 4], np.uint8),
    "masked array": np.ma.array([1.0, -2, 4]),
    "tensor": torch.tensor([1.0, -2, 4]),
    "series": pd.Series([1, -2, 4], index=[2, 1, 0]),
    "index": pd.Index([1, -2, 4]),
    "frame": pd.DataFrame({"exposure": [1, -2, 4]}),
}


@pytest.mark.parametrize("as_view", [False, True], ids=["bars", "view"])
@pytest.mark.parametrize("operand", OPERANDS.values(), ids=OPERANDS)
def test_operators_transform_the_median(operand, as_view, device):
    bars = make_random_bars((3,), 9, torch.float64, device)
    d, median = bars.numpy() if as_view else bars, bars.median.cpu().numpy()
    values = np.array(operand.tolist() if torch.is_tensor(operand) else operand, float).squeeze()
    operand = operand.to(device) if torch.is_tensor(operand) else operand
    cases = [(-d, -median), (d / operand, median / values)]
    for function in (operator.add, operator.sub, operator.mul):
        cases += [(function(d, operand), function(median, values))]
        cases += [(function(operand, d), function(values, median))]
    for actual, expected in cases:
        assert type(actual) is type(d)
        np.testing.assert_allclose(actual.numpy().median, expected, rtol=1e-12)


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_operators_reject_two_forecasts_and_name_the_sums(function):
    d = make_random_bars((3,), 9)
    for left, right in ((d, d), (d, d.numpy()), (d.numpy(), d)):
        with pytest.raises(TypeError, match=r"independent_sum.*GaussianCopula.*mix"):
            function(left, right)


def test_division_keeps_point_masses_on_the_quotient(device):
    d = Bars(torch.zeros(1, device=device), [3, 3])
    assert (d / 10).cdf(0.3) == 1
    assert (d / [10, -10]).median.tolist() == [0.3, -0.3]
    with pytest.raises(ValueError, match=r"zero|\b0\b"):
        d / 0


def test_division_by_a_forecast_names_transform():
    with pytest.raises(TypeError, match=r"d\.transform"):
        1 / make_random_bars((3,), 9)


@pytest.mark.parametrize("per_row", [False, True])
def test_reshape_matches_reshaping_the_results(per_row, device):
    d = make_random_bars((2, 6), 9, device=device, temperature=2, log_weights=range(9))
    d = d + torch.rand(2, 6, device=device) if per_row else d
    for shape in ((12,), (3, -1), ((4, 3),), ([2, 2, 3],), (torch.Size([12, 1]),)):
        assert_same(d.reshape(*shape).median, d.median.reshape(*shape))
    assert d.reshape(-1).logits.data_ptr() == d.logits.data_ptr()
    assert d[:1, :1].reshape(()).batch_shape == ()
    with pytest.raises(ValueError, match=r"batch shape \(2, 6\) to \(5,\)"):
        d.reshape(5)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_stack_matches_stacking_the_results(dim, device):
    members = [make_random_bars((2, 3), count, torch.float64, device) for count in (9, 9, 5)]
    expected = torch.stack([member.icdf(0.3) for member in members], dim)
    torch.testing.assert_close(bardist.stack(iter(members), dim).icdf(0.3), expected)
    assert bardist.stack(members[:2], dim).borders.ndim == 1


def test_stack_takes_single_forecasts_and_rejects_bad_arguments():
    d = make_random_bars((3,), 9)
    assert_same(bardist.stack(list(d)).mean, d.mean)
    with pytest.raises(ValueError, match=r"one batch shape, got \(3,\) and \(2,\)"):
        bardist.stack([d, d[:2]])
    with pytest.raises(ValueError, match="at least one member"):
        bardist.stack([])
    with pytest.raises(TypeError, match="sequence of Bars"):
        bardist.stack(d)
    with pytest.raises(IndexError, match="dim=2"):
        bardist.stack([d], 2)
    with pytest.raises(TypeError, match=r"dim must be an integer, got Series.*groups="):
        bardist.stack([d], pd.Series([0]))


def test_detach_shares_memory_and_drops_gradients(device):
    logits, borders, log_weights = (
        torch.arange(size, dtype=torch.float32, device=device, requires_grad=True)
        for size in (3, 4, 3)
    )
    d = Bars(logits, borders, log_weights=log_weights).detach()
    assert not d.mean.requires_grad
    assert d.logits.data_ptr() == logits.data_ptr()


def test_device_and_dtype_are_those_of_the_logits(device):
    d = make_random_bars((3,), 9).to(device, torch.bfloat16)
    assert (d.device, d.dtype) == (device, torch.bfloat16)
