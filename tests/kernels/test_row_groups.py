"""The CPU's paths for groups of short rows and for one point a row match the general path."""

import math

import pytest
import torch

from bardist import Bars
from samples import (
    AT_LEVELS,
    AT_POINTS,
    DETERMINISTIC,
    DIFFERENTIABLE,
    assert_same,
    make_random_bars,
)

QUERIES = {**AT_POINTS, **AT_LEVELS}
# On both sides of the vector widths, and of the bucket counts at which the reader changes.
BUCKETS = [1, 2, 3, 8, 9, 17, 51, 64, 65, 128, 129, 256, 257, 1024, 1600]
ROWS = 75  # a full group, a vector, and a remainder


def make_values(name, d, columns=()):
    """Some of the points lie in the tails, beyond the grid or on borders."""
    shape, device = (*columns, ROWS), d.logits.device
    if name in AT_LEVELS:
        levels = torch.rand(shape, dtype=torch.float64)
        levels[..., :4] = torch.tensor([1e-9, 0.5, 0.5 + 1e-7, 1 - 1e-9], dtype=torch.float64)
        return levels.to(device)
    points = 2.5 * torch.randn(shape, dtype=torch.float64, device=device)
    points[..., :3] = d.borders.expand(ROWS, -1)[:3, [0, -1, -2]].diagonal()
    return points


@pytest.mark.parametrize("buckets", BUCKETS)
@pytest.mark.parametrize("has_per_row_borders", [False, True], ids=["shared", "per_row"])
def test_grouped_row_matches_single_row(device, dtype, buckets, has_per_row_borders):
    d = make_random_bars((ROWS,), buckets, dtype, device)
    borders = (
        d.borders * (0.5 + torch.rand(ROWS, 1).to(d.borders)) if has_per_row_borders else d.borders
    )
    logits = d.logits.requires_grad_()
    d = Bars(logits, borders)
    for name, method in QUERIES.items():
        for columns in ((), (3,)):
            values = make_values(name, d, columns)
            result = method(d, values)
            (gradient,) = torch.autograd.grad(result.sum(), logits)
            rows = [0, 1, 2, 20, ROWS - 1]
            singles = torch.stack([method(d[row], values[..., row]) for row in rows])
            assert_same(result.movedim(len(columns), 0)[rows], singles)
            assert_same(gradient[rows], torch.autograd.grad(singles.sum(), logits)[0][rows])


@pytest.mark.parametrize("buckets", [2, 5, 100])
@pytest.mark.parametrize("columns", [9, 16, 17])
@pytest.mark.parametrize("sharpness", [1, 1000])
def test_grouped_queries_match_single_queries(device, dtype, buckets, columns, sharpness):
    """The sharp rows underflow, so that their log forms reread the logits."""
    d = make_random_bars((ROWS,), buckets, dtype, device, temperature=1 / sharpness)
    for name, method in QUERIES.items():
        values = make_values(name, d, (columns,))
        result = method(d, values)
        for column, row in ((0, 0), (4, 2), (7, 20), (8, 63), (columns - 1, ROWS - 1)):
            assert_same(result[column, row], method(d[row], values[column, row]))


@pytest.mark.parametrize("buckets", [2, 5, 12, 51, 130, 203, 257, 2003])
@pytest.mark.parametrize("has_per_row_borders", [False, True], ids=["shared", "per_row"])
def test_invalid_rows_do_not_affect_their_group(device, dtype, buckets, has_per_row_borders):
    d = make_random_bars((ROWS,), buckets, dtype, device)
    borders = (
        d.borders * (0.5 + torch.rand(ROWS, 1).to(d.borders)) if has_per_row_borders else d.borders
    )
    corrupted, is_valid = d.logits.clone(), torch.arange(ROWS, device=device) % 3 > 0
    corrupted[::3, 1], corrupted[3, 1], corrupted[6] = math.nan, math.inf, -math.inf
    methods = [method for name, method in DIFFERENTIABLE.items() if name != "mix"]
    for name, query in QUERIES.items():
        values = make_values(name, d)
        methods.append(lambda d, query=query, values=values: query(d, values))

    def compute_with_gradient(method, logits):
        result = method(Bars(logits.requires_grad_(), borders))
        return result, *torch.autograd.grad(result, logits, torch.ones_like(result))

    for method in methods:
        actual, expected = (
            compute_with_gradient(method, corrupted),
            compute_with_gradient(method, d.logits),
        )
        assert actual[0][~is_valid].isnan().all()
        assert_same([each[is_valid] for each in actual], [each[is_valid] for each in expected])


@pytest.mark.parametrize("buckets", [64, 127, 128, 255, 256])
def test_running_sums_do_not_drift_on_equal_masses(device, buckets):
    """Equal terms round the same way at every step, which is a running sum's worst case."""
    logits = -torch.linspace(0.01, 18, 400, device=device)[:, None].repeat(1, buckets)
    logits[::2, 0] = logits[1::2, -1] = 0
    borders = torch.arange(buckets + 1, dtype=torch.float64, device=device) / 10
    points = borders[1:-1:9, None] + 0.03
    single, double = Bars(logits, borders), Bars(logits.double(), borders)
    for name in ("cdf", "sf", "crps", "improvement", "improvement_minimising"):
        actual, expected = AT_POINTS[name](single, points), AT_POINTS[name](double, points)
        torch.testing.assert_close(actual, expected, rtol=4e-6, atol=0)
    torch.testing.assert_close(single.variance, double.variance, rtol=4e-6, atol=0)
    assert ((single.mean - double.mean).abs() <= 4e-6 * double.stddev).all()


@pytest.mark.parametrize("buckets", [1, 3, 9, 51, 130, 1001])
@pytest.mark.parametrize("padding", [math.nan, math.inf, 1e30])
def test_memory_after_row_is_ignored(device, dtype, buckets, padding):
    d = make_random_bars((ROWS,), buckets, dtype, device)
    wide = torch.nn.functional.pad(d.logits, (0, 2), value=padding)
    for method in DETERMINISTIC.values():
        assert_same(method(Bars(wide[:, :buckets], d.borders)), method(d))


@pytest.mark.parametrize("logit_dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("buckets", range(1, 18))
def test_short_row_outputs_keep_bucket_order(device, logit_dtype, buckets):
    d = make_random_bars((ROWS,), buckets, device=device)
    logits = d.logits.to(logit_dtype).requires_grad_()
    d, y = Bars(logits, d.borders), torch.randn(ROWS, device=device)

    def compute_results(rows):
        (gradient,) = torch.autograd.grad(d[rows].crps(y[rows]).sum(), logits)
        return d[rows].probs, d[rows].log_probs, gradient[rows]

    batched = compute_results(slice(None))
    for row in (*range(17), ROWS - 1):
        assert_same([each[row] for each in batched], list(compute_results(row)))


@pytest.mark.parametrize("buckets", [3, 4, 8, 9, 16, 17, 130, 1001])
@pytest.mark.parametrize("rows", [2, 3, 5, ROWS])
def test_transposed_logits_match_contiguous_ones(device, dtype, buckets, rows):
    d = make_random_bars((rows,), buckets, dtype, device)
    transposed = Bars(d.logits.T.contiguous().T, d.borders)
    for method in DETERMINISTIC.values():
        assert_same(method(transposed), method(d))


@pytest.mark.parametrize("buckets", [2, 51, 64, 65, 130, 5000])
@pytest.mark.parametrize("scale", [1, 1e-40], ids=["normal", "subnormal"])
def test_float32_points_select_same_buckets_as_float64(device, buckets, scale):
    d = make_random_bars((ROWS,), buckets, torch.float32, device)
    d = Bars(d.logits.double(), (d.borders.double() * scale).float())
    on_borders = d.borders[torch.randint(buckets + 1, (100,))]
    neighbours = [on_borders.nextafter(on_borders.new_tensor(end)) for end in (-math.inf, math.inf)]
    special_values = on_borders.new_tensor([math.nan, math.inf, -math.inf, 0, -0.0])
    points = torch.cat([special_values, on_borders, *neighbours])
    for values in (points[:, None], points[torch.randperm(len(points))[:ROWS]]):
        for method in (d.cdf, d.log_prob):
            assert_same(method(values), method(values.double()))


@pytest.mark.parametrize("buckets", [2, 7, 51, 300, 5000])
@pytest.mark.parametrize("name", QUERIES)
def test_single_point_gradient_matches_multi_point_gradient(device, dtype, buckets, name):
    d = make_random_bars((ROWS,), buckets, dtype, device)
    logits, values = d.logits.requires_grad_(), make_values(name, d, (2,))
    wide = Bars(logits.double(), d.borders)
    (actual,) = torch.autograd.grad(QUERIES[name](d, values[0]).sum(), logits)
    reference = wide if name in AT_POINTS else d  # a level's gradient jumps where rounding moves it
    (expected,) = torch.autograd.grad(QUERIES[name](reference, values)[0].sum(), logits)
    scale = expected.abs().amax(-1, keepdim=True) + 0.05
    error = 1e-12 if dtype is torch.float64 else 2e-5
    torch.testing.assert_close(actual / scale, expected / scale, rtol=0, atol=error)


@pytest.mark.parametrize("logit_dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("rows", "buckets"), [(3000, 7), (400, 51), (20, 1024), (4, 5000)])
def test_log_prob_method_matches_op_with_gradients(logit_dtype, rows, buckets):
    logits = (3 * torch.randn(rows, buckets)).to(logit_dtype)
    logits[1, 0], logits[2, 1:3] = math.nan, -math.inf
    logits.requires_grad_()
    borders = torch.linspace(-2, 2, buckets + 1)
    borders[3:6] = borders[3]
    y = torch.randn(rows).index_fill(0, torch.tensor([0, 3]), borders[3]).requires_grad_()
    weights = torch.randn(rows)
    actual = Bars(logits, borders, temperature=0.7).log_prob(y)
    expected = torch.ops.bardist.evaluate(logits, borders, None, 0.7, True, y[:, None], "log_prob")
    assert_same(actual, expected[:, 0])
    assert_same(
        torch.autograd.grad(actual, (logits, y), weights.to(actual)),
        torch.autograd.grad(expected, (logits, y), weights.to(actual)[:, None]),
    )


def test_backward_uses_and_checks_replaced_logits():
    logits = torch.randn(400, 51, requires_grad=True)
    borders, y = torch.linspace(-2, 2, 52), torch.randn(400)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x + (x.ndim == 2) * 90):
        shifted = Bars(logits, borders).log_prob(y)
    (expected,) = torch.autograd.grad(Bars(logits, borders).log_prob(y).sum(), logits)
    torch.testing.assert_close(torch.autograd.grad(shifted.sum(), logits)[0], expected)

    loss = Bars(logits, borders).log_prob(y).sum()
    logits.data = logits.data[:, :9]
    with pytest.raises(ValueError, match="9 buckets"):
        loss.backward()
