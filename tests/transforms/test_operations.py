"""What all the shaping operations have in common, and chains of them."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from exact_distribution import ExactDistribution
from forecasts import (
    BOTH_LAYOUTS,
    ROWS,
    assert_matches_exact,
    get_exact_rows,
    make_edge_case_bars,
    make_edge_case_bounds,
)

from bardist import Bars, cat, mix

BORDERS = [-3.0, -2.0, -0.5, 0.5, 0.5, 1.2, 2.0, 3.5]
LOG_WEIGHTS = [0.1, -0.4, 0.0, 0.3, -math.inf, 0.2, -1.0]

# For three rows.
DIFFERENTIABLE = {
    "affine": lambda d: d.affine([2, -1, 0], [0, 1, 2]),
    "clip": lambda d: d.clip(-1, 1.5),
    "clip_in_tails": lambda d: d.clip(-4, 2.5),
    "clip_per_row": lambda d: d.clip([-math.inf, 0.5, 2.5], [0, math.inf, 4]),
    "truncate": lambda d: d.truncate(-1, 1.5),
    "truncate_in_tails": lambda d: d.truncate(-4, 2.5),
    "truncate_per_row": lambda d: d.truncate([-math.inf, 0.5, 1], [0, math.inf, 4]),
    "cat": lambda d: cat([d[:1], Bars(d.logits[1:, :4], BORDERS[:5], tails=False)]),
    "transform": lambda d: d.truncate(-1, 1.5).transform(lambda y: (-y).exp()),
    "transform_per_row": lambda d: d.clip([-1, 0, 1], 1.9).transform(torch.exp),
    "round": Bars.round,
    "rebin": lambda d: d.rebin([-4, -1, 0.5, 0.5, 3]),
    "mix": lambda d: mix([d, d.affine(2)], [-4, -1, 0.5, 0.5, 3], [[1, 2, 3], 1]),
    "mix_on_union": lambda d: mix([d, d.affine([1, 2, -1])]),
    "round_per_row": lambda d: d.affine([1, -2, 0.3]).round(),
}
OPERATIONS = {**DIFFERENTIABLE, "coarsen": lambda d: d.coarsen(4)}


def for_each_operation(operations):
    return pytest.mark.parametrize("operation", operations.values(), ids=operations)


def make_forecast(logits):
    return Bars(logits, BORDERS, temperature=0.8, log_weights=LOG_WEIGHTS)


def summarize(d):
    return torch.stack([d.mean, d.variance, d.cdf(0.7), d.crps(0.2)], -1)


@for_each_operation(DIFFERENTIABLE)
def test_operation_gradient_matches_finite_differences(operation, device):
    logits = torch.randn(ROWS, 7, dtype=torch.float64, device=device)
    logits[0, 2] = -math.inf
    logits.requires_grad_()
    # On a GPU, torch adds up the gradient of a gather in no fixed order.
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(
        lambda x: summarize(operation(make_forecast(x))), logits, **options
    )
    (gradient,) = torch.autograd.grad(summarize(operation(make_forecast(logits))).sum(), logits)
    assert gradient[0, 2] == 0 and (gradient[:, 4] == 0).all()


@for_each_operation(OPERATIONS)
@pytest.mark.parametrize("invalid", [math.nan, math.inf, "masked"])
def test_operation_confines_invalid_row(operation, invalid, device):
    logits = torch.randn(ROWS, 7, device=device)
    expected = summarize(operation(make_forecast(logits)))
    if invalid == "masked":
        logits[1] = -math.inf
    else:
        logits[1, 0] = invalid  # which most of the bounds leave out
    result = operation(make_forecast(logits))
    assert summarize(result)[1].isnan().all() and result.borders.isfinite().all()
    torch.testing.assert_close(summarize(result)[::2], expected[::2], rtol=4e-6, atol=1e-6)


@for_each_operation(OPERATIONS)
@pytest.mark.parametrize("narrow", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_operation_keeps_precision_of_narrow_logits(operation, narrow, device):
    logits = (3 * torch.randn(7, ROWS, device=device) + 100).to(narrow).T
    before = logits.clone()
    actual, expected = (summarize(operation(make_forecast(x))) for x in (logits, logits.double()))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=4e-6)
    assert torch.equal(logits, before)
    with torch.autocast(device.type):
        assert torch.equal(summarize(operation(make_forecast(logits))), actual)


@for_each_operation(OPERATIONS)
def test_operation_result_is_valid_and_picklable(operation):
    result = operation(make_forecast(torch.randn(ROWS, 7)))
    rebuilt = Bars(
        result.logits, result.borders, result.tails, result.temperature, result.log_weights
    )
    assert torch.equal(summarize(rebuilt), summarize(pickle.loads(pickle.dumps(result))))


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 1, 3)])
def test_operations_accept_any_batch_shape(layout, batch):
    d = make_forecast(torch.randn(*batch, 7))
    d = d if layout == "shared" else d.affine(torch.rand(batch) + 1)
    chained = (
        d.clip(high=3).truncate(low=-torch.rand(batch)).transform(torch.exp).coarsen(5).round()
    )
    assert chained.mean.shape == batch and chained.mean.isfinite().all()


@for_each_operation(DIFFERENTIABLE)
def test_operation_supports_vmap_over_logits(operation):
    logits = torch.randn(2, ROWS, 7, dtype=torch.float64)

    def function(x):
        return summarize(operation(make_forecast(x)))

    torch.testing.assert_close(torch.vmap(function)(logits), torch.stack([*map(function, logits)]))


def test_from_quantiles_supports_vmap():
    def mean(values):
        return Bars.from_quantiles([0.1, 0.5, 0.9], values).mean

    values = torch.randn(4, 2, 3)
    torch.testing.assert_close(torch.vmap(mean)(values), mean(values))


def test_operations_support_vmap_over_arguments():
    d, values = make_forecast(torch.randn(7, dtype=torch.float64)), torch.tensor([-2.5, 0, 3.0])
    for operation in (d.affine, d.clip, d.truncate):
        actual = torch.vmap(lambda value, operation=operation: summarize(operation(value)))(values)
        torch.testing.assert_close(actual, summarize(operation(values)))


def test_operations_compile_into_one_graph():
    def function(logits, scale, low):
        d = make_forecast(logits).affine(scale).clip(low, 4).truncate(high=3.5)
        return summarize(cat([d, Bars.from_quantiles([0.2, 0.5, 0.7], logits[:, :3])]))

    arguments = torch.randn(ROWS, 7), torch.tensor([1, -2, 0.0]), torch.tensor([-math.inf, 0, -3])
    arguments = [values.double() for values in arguments]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), function(*arguments))
    with pytest.raises(RuntimeError, match="crossed"):
        compiled(*arguments[:2], torch.tensor([0, 5, 0.0]).double())


@pytest.mark.parametrize("name", ["affine", "clip", "truncate"])
def test_operation_accepts_each_argument_type(name, device):
    operation = getattr(make_forecast(torch.randn(ROWS, 7, device=device)), name)
    values = [-2, 1, 0]
    expected = summarize(operation(torch.tensor(values, dtype=torch.float64, device=device), 3))
    for inputs in (
        values,
        np.array(values[::-1])[::-1],
        np.array(values, dtype=np.float16),
        pd.Series(values, index=[7, 0, 1]),
        pd.Series(values, dtype="Int64"),
        torch.tensor(values, device=device),
    ):
        assert torch.equal(summarize(operation(inputs, np.int64(3))), expected)
    for one in (np.float32(1), np.array([1]), torch.tensor(1.0)):
        result = operation(one, 3)
        assert result.borders.ndim == 1 and torch.equal(result.mean, operation(1, 3).mean)
    with pytest.raises(TypeError, match="real numbers"):
        operation(["a", "b", "c"])
    with pytest.raises(NotImplementedError, match="no gradient"):
        operation(torch.ones(ROWS, device=device, requires_grad=True))


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_each_step_of_random_chain_matches_exact_distribution(layout, device):
    for seed in range(8):
        d, rng = make_edge_case_bars(seed + 50, layout, device), np.random.default_rng(seed)
        for name in rng.permutation(["affine", "clip", "truncate", "clip"]):
            if name == "affine":
                arguments = np.array([rng.choice([-2, 0.5, 3], ROWS), rng.normal(size=ROWS)])
            else:
                arguments = np.transpose([make_edge_case_bounds(rng, row.borders) for row in d])
            row = seed % ROWS
            exact = getattr(ExactDistribution.from_bars(d[row]), name)(*arguments[:, row])
            d = getattr(d, name)(*arguments)
            assert_matches_exact(d[row], exact, 1e-4)
            if not exact.parts:
                break


def test_full_chain_matches_exact_distribution(device):
    d = make_forecast(torch.randn(ROWS, 7, dtype=torch.float64, device=device))
    exposures, deductibles = [0.5, -1, 3], [0.25, 1, 2]
    result = d.truncate(low=-2.5).affine(exposures, 1).clip(deductibles, 6).affine(-1, 6)
    for row, exact in enumerate(get_exact_rows(d)):
        exact = (
            exact.truncate(-2.5).affine(exposures[row], 1).clip(deductibles[row], 6).affine(-1, 6)
        )
        assert_matches_exact(result[row], exact, 1e-4)
        masses = [exact.rounded_mass(integer) for integer in range(7)]
        np.testing.assert_allclose(
            result[row].round().log_prob(range(7)).exp().cpu(), masses, atol=1e-4
        )
