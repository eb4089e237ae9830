"""The kernels' monotonicity, determinism, precision and handling of invalid values."""

import math
import weakref

import numpy as np
import pytest
import torch

from bardist import Bars, mix
from samples import (
    AT_LEVELS,
    AT_POINTS,
    DETERMINISTIC,
    DIFFERENTIABLE,
    METHODS,
    assert_same,
    make_edge_case_row,
    make_random_bars,
    make_three_bucket_bars,
)

INF, NAN = math.inf, math.nan


def test_quantiles_match_known_values(dtype, device):
    d = make_three_bucket_bars(dtype, device)
    expected = torch.tensor([-2, 0, 2], dtype=dtype, device=device)
    torch.testing.assert_close(d.quantiles([0.125, 0.5, 0.875]), expected, atol=4e-7, rtol=0)
    torch.testing.assert_close(d.interval(0.75), expected[::2], atol=4e-7, rtol=0)


def test_cdf_inverts_icdf_in_both_tails(device):
    d = make_three_bucket_bars(device=device)
    levels = torch.tensor([1e-200, 1e-9, 0.1, 0.25, 0.4, 0.7, 0.9], dtype=torch.float64).to(device)
    torch.testing.assert_close(d.cdf(d.icdf(levels)), levels, rtol=1e-12, atol=0)
    torch.testing.assert_close(d.sf(d.isf(levels)), levels, rtol=1e-12, atol=0)


def test_icdf_is_infinite_only_at_levels_0_and_1(dtype, device):
    d = make_three_bucket_bars(dtype, device)
    assert d.quantiles([0, 1]).tolist() == d.interval(1).tolist() == [-INF, INF]
    assert d.quantiles([5e-324, 1e-60, 1 - 1e-12, 1 - 2**-53]).isfinite().all()
    assert d.interval(1 - 2**-53).isfinite().all()
    assert Bars(d.logits, d.borders * 1e38).quantiles([1e-30, 1 - 1e-9]).isfinite().all()
    assert d.icdf(1 - 1e-12).item() == pytest.approx(-d.icdf(1e-12).item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_icdf_and_cdf_are_monotone(seed, dtype, device):
    borders, logits, tails = make_edge_case_row(seed)
    d = Bars(torch.tensor(logits, dtype=dtype, device=device), borders, tails)
    steps = np.arange(-20, 21)
    knots = np.r_[0.5, d.cdf(borders[1:-1]).cpu().numpy()]
    levels = np.sort(np.r_[np.outer(knots, 1 + steps * 1e-8).ravel(), np.linspace(0, 1, 999)])
    levels = levels[levels <= 1]
    for values in (d.icdf(levels), -d.isf(levels)):
        assert (values[1:] >= values[:-1]).all()
    points = np.sort(np.r_[np.outer(borders, 1 + steps * 1e-9).ravel(), -INF, INF])
    for values in (d.cdf(points), -d.sf(points), d.log_cdf(points), -d.log_sf(points)):
        assert (values[1:] >= values[:-1]).all()
    assert d.cdf([-INF, INF]).tolist() == [0, 1]


@pytest.mark.parametrize("shortest", [False, True])
@pytest.mark.parametrize("buckets", [2, 3, 50])
def test_narrow_interval_has_ordered_ends(buckets, shortest, dtype, device):
    d = make_random_bars((300,), buckets, dtype, device)
    d = Bars(5 * d.logits, d.borders.double())
    assert (d.interval([[0], [1e-15], [1e-9]], shortest).diff() >= 0).all()


@pytest.mark.parametrize("buckets", [3, 37, 700])
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_result_is_independent_of_other_rows(name, buckets, device):
    d = make_random_bars((37,), buckets, device=device)
    batched = DETERMINISTIC[name](d)
    for row in (0, 17, 36):
        assert_same(DETERMINISTIC[name](d[row]), batched[row])


def compute_gradient(method, d, weights):
    logits = d.logits.detach().requires_grad_()
    result = method(Bars(logits, d.borders))
    return torch.autograd.grad(result, logits, weights)[0]


@pytest.mark.parametrize("buckets", [3, 37, 700])
@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name in DETERMINISTIC])
def test_gradient_is_independent_of_other_rows(name, buckets, device):
    method, d = DIFFERENTIABLE[name], make_random_bars((37,), buckets, device=device)
    d.logits[16, 1], d.logits[35] = NAN, -INF
    weights = torch.randn_like(method(d))
    batched = compute_gradient(method, d, weights)
    for row in (0, 1, 17, 36):
        assert_same(compute_gradient(method, d[row], weights[row]), batched[row])
        assert batched[row].isfinite().all()


@pytest.mark.parametrize("name", [*AT_POINTS, *AT_LEVELS])
def test_result_is_independent_of_other_columns(name, device):
    d = make_random_bars((16,), 300, device=device)
    d = Bars(d.logits, d.borders.double())  # float64 results show any difference in rounding
    method = {**AT_POINTS, **AT_LEVELS}[name]
    values = torch.rand(2500, 1, device=device)
    values = 9 * values - 4.5 if name in AT_POINTS else values
    batched = method(d, values)
    assert_same(method(d, values.repeat(1, 16)), batched)
    assert_same(method(d[3], values[:, 0]), batched[:, 3])
    for i in range(0, 2500, 100):
        assert_same(method(d, values[i]), batched[i])


@pytest.mark.parametrize("buckets", [1, 3, 37, 1100])
@pytest.mark.parametrize("name", [*AT_POINTS, *AT_LEVELS])
def test_single_column_equals_first_of_two_columns(name, buckets, dtype, device):
    d = make_random_bars((5, 207 if buckets < 100 else 3), buckets, dtype, device, temperature=0.05)
    d = Bars(d.logits, d.borders.double(), True, d.temperature, torch.randn(buckets, device=device))
    d.logits[1, 2, 0] = NAN
    method = {**AT_POINTS, **AT_LEVELS}[name]
    values = torch.rand(2, *d.batch_shape, device=device)
    values = 9 * values - 4.5 if name in AT_POINTS else values
    assert_same(method(d, values[0]), method(d, values)[0])
    assert_same(method(d, values[0, 0, 0]), method(d, values[:, :1, :1])[0])
    single, pair = (d.sample(shape, generator=torch.manual_seed(0)) for shape in ((), (2,)))
    assert_same(single, pair[0])


@pytest.mark.parametrize("name", METHODS)
def test_results_are_independent_of_thread_count(name):
    d = make_random_bars((150,), 1000)
    weights = torch.randn_like(METHODS[name](d))

    def compute_results(threads):
        torch.set_num_threads(threads)
        draws = d[0].sample((9000,), generator=torch.manual_seed(0))
        gradients = [compute_gradient(METHODS[name], d, weights)] if name in DIFFERENTIABLE else []
        return METHODS[name](d), draws, *gradients

    threads = torch.get_num_threads()
    try:
        assert_same(compute_results(3), compute_results(1))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_invalid_row_gives_nan_only_in_that_row(name, weighted, dtype, device):
    log_weights = [0, 0, -INF] + [0.5] * 37 if weighted else None
    d = make_random_bars((5,), 40, dtype, device, log_weights=log_weights)
    expected = DETERMINISTIC[name](d)
    d.logits[1, 2], d.logits[2, 2], d.logits[3] = NAN, INF, -INF
    actual = DETERMINISTIC[name](d)
    assert actual[1:4].isnan().all()
    assert_same(actual[[0, 4]], expected[[0, 4]])
    assert d.sample().isnan().tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("name", [*AT_POINTS, *AT_LEVELS, "shortest"])
def test_invalid_argument_gives_nan_only_in_that_column(name, device):
    methods = {**AT_POINTS, **AT_LEVELS, "shortest": lambda d, q: d.interval(q, shortest=True)}
    invalid_values = [NAN] if name in AT_POINTS else [NAN, -0.1, 1.1, INF, -1e-300]
    values = torch.tensor([0.3, *invalid_values, 0.6], dtype=torch.float64, device=device)
    actual = methods[name](make_three_bucket_bars(device=device), values)
    assert actual[1:-1].isnan().all()
    assert actual[[0, -1]].isfinite().all()


@pytest.mark.parametrize("name", METHODS)
def test_temperature_and_log_weights_equal_transformed_logits(name, device):
    d = make_random_bars((3,), 50, torch.float64, device)
    log_weights = torch.randn(50, dtype=torch.float64, device=device)
    log_weights[7] = -INF
    fused = METHODS[name](Bars(d.logits, d.borders, True, 0.7, log_weights))
    torch.testing.assert_close(fused, METHODS[name](Bars(d.logits / 0.7 + log_weights, d.borders)))


def test_masking_max_logit_keeps_other_probs_precise(device):
    logits = torch.tensor([1e4, 0.1, 0.2], device=device)
    d = Bars(logits, [0, 1, 2, 3], log_weights=[-INF, 0, 0])
    torch.testing.assert_close(d.probs[1:], logits[1:].softmax(0), rtol=1e-6, atol=0)


@pytest.mark.parametrize("log", [False, True])
def test_reweight_matches_log_softmax(log, dtype, device):
    logits = 5 * torch.randn(4, 77, dtype=dtype, device=device)
    log_weights = torch.randn(77, dtype=dtype, device=device)
    expected = (logits.double() / 0.9 + log_weights).log_softmax(-1)
    actual = torch.ops.bardist.reweight(logits, log_weights, 0.9, log)
    torch.testing.assert_close(actual if log else actual.log(), expected.to(dtype))


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_logit_is_read_exactly(half_dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half_dtype).to(device)
    logits = torch.stack([values, torch.zeros_like(values)], -1)
    reweight = torch.ops.bardist.reweight
    assert_same(reweight(logits, None, 1e-6, True), reweight(logits.float(), None, 1e-6, True))


@pytest.mark.parametrize("border_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "logit_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_result_dtype_follows_type_promotion(logit_dtype, border_dtype, device):
    d = make_random_bars((2,), 9, device=device)
    d = Bars(d.logits.to(logit_dtype), d.borders.to(border_dtype))
    per_bucket = torch.promote_types(logit_dtype, torch.float32)
    for name, method in METHODS.items():
        result = method(d)
        wider = torch.promote_types(per_bucket, border_dtype)
        assert result.dtype == (per_bucket if name in ("probs", "rebin", "mix") else wider), name
        assert result.device == device


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_results_scale_with_extreme_borders(scale, device):
    d = make_three_bucket_bars(torch.float32, device)
    scaled = Bars(d.logits, d.borders * scale)
    for method in (lambda d: d.stddev, lambda d: d.crps(0), lambda d: d.expected_improvement(0)):
        assert method(scaled).item() / scale == pytest.approx(method(d).item(), rel=1e-6)


def test_log_forms_are_finite_where_masses_underflow(dtype, device):
    logits = torch.tensor([-3000, -2000, 0, -2000, -3000], dtype=dtype, device=device)
    d = Bars(logits, [0, 1, 2, 3, 4, 5])
    actual = [d.log_cdf(1.5), d.log_sf(3.5), d.log_expected_improvement(3.5), d.log_prob(1.5)]
    expected = [-2000 + math.log(factor) for factor in (0.5, 0.5, 0.125, 1)]
    assert [value.item() for value in actual] == pytest.approx(expected, rel=1e-14)
    assert d.log_cdf(3.5).item() == 0


@pytest.mark.parametrize("name", [name for name in AT_POINTS if name.startswith("log")])
def test_log_forms_at_many_points_match_single_points_under_underflow(name, dtype, device):
    d = make_random_bars((3,), 700, dtype, device)
    steep = -torch.linspace(-80, 80, 700, dtype=dtype, device=device).square()
    logits = torch.stack(
        [steep + d.logits[0], 2000 * d.logits[1], steep.masked_fill(steep < -900, -INF)]
    )
    d, points = Bars(logits, d.borders.double()), np.linspace(-4, 4, 41)
    single = torch.stack([AT_POINTS[name](d, y) for y in points])
    assert single[:, :2].isfinite().all()
    assert_same(AT_POINTS[name](d, points[:, None]), single)


def test_underflowed_point_mass_decides_mode_and_entropy(device):
    d = Bars(torch.tensor([0, -500.0, 0], device=device), [0, 1, 1, 2])
    assert (d.mode.item(), d.entropy().item()) == (1, -INF)
    assert d.log_prob(1).item() == pytest.approx(-500 - math.log(2))


@pytest.mark.parametrize("coverage", [0.1, 0.8])
def test_shortest_interval_matches_sweep_over_many_buckets(coverage, dtype, device):
    position = torch.linspace(-3, 3, 2000, dtype=dtype, device=device)
    peaks = torch.stack([-((position - 1) ** 2) * 4, -((position + 1.5) ** 2) * 30]).logsumexp(0)
    d = Bars(peaks + torch.rand(5, 2000, dtype=dtype, device=device), np.linspace(-3, 3, 2001))
    below = np.linspace(1e-9, 1 - coverage - 1e-9, 20_000)[:, None]
    sweep_minimum = (d.icdf(below + coverage) - d.icdf(below)).amin(0)
    improvement = sweep_minimum - d.interval(coverage, shortest=True).diff().squeeze(-1)
    assert ((improvement > -1e-6) & (improvement < 1e-4)).all()


@pytest.mark.parametrize("logits", [[0, 0], [0, 1.5], [2, -1, 0.5], [0, -1, 3]])
def test_shortest_interval_across_both_tails_has_equal_end_densities(logits, device):
    logits = torch.tensor(logits, dtype=torch.float64, device=device)
    d = Bars(logits, [0, 1, 1.3, 3][: len(logits) + 1])
    for coverage in (0.97, 1 - 1e-9):
        low, high = d.interval(coverage, shortest=True)
        assert low < d.borders[1] and high > d.borders[-2]
        assert (d.cdf(low) + d.sf(high)).item() == pytest.approx(1 - coverage, rel=1e-12)
        assert d.log_prob(low).item() == pytest.approx(d.log_prob(high).item(), abs=1e-12)


def test_invalid_row_does_not_affect_next_row(device):
    d = make_random_bars((40,), 3000, device=device)
    points = torch.randn(40, device=device)
    expected = d.crps(points)
    d.logits[::2, 5] = NAN
    assert_same(d.crps(points)[1::2], expected[1::2])


def test_quantities_are_accurate_at_max_buckets(dtype, device):
    buckets = 2**20
    d = Bars(torch.zeros(2, buckets, dtype=dtype, device=device), np.arange(buckets + 1), False)
    actual = torch.stack([d.icdf(0.25), d.mean, d.stddev, d.crps(0), d.entropy().exp()]) / buckets
    expected = torch.tensor([0.25, 0.5, 12**-0.5, 1 / 3, 1], dtype=torch.float64, device=device)
    torch.testing.assert_close(actual, expected[:, None].expand(-1, 2), rtol=4e-6, atol=0)


def test_mix_averages_members_and_retains_one_at_a_time(device):
    first, references = make_random_bars((3,), 20, torch.float64, device), []

    def make_member(shift):
        assert not any(reference() for reference in references)
        bars = Bars(first.logits.clone(), first.borders + shift)
        references.append(weakref.ref(bars.logits))
        return bars

    target = np.linspace(-5, 5, 31)
    mixed = mix(map(make_member, (0, 0.4, -1)), target)
    expected = sum(first.affine(1, shift).cdf(target[1:-1, None]) for shift in (0, 0.4, -1)) / 3
    torch.testing.assert_close(mixed.cdf(target[1:-1, None]), expected)
    torch.testing.assert_close(mixed.logits.exp(), mixed.probs)


def test_rebin_preserves_subnormal_float32_masses(device):
    d = Bars(torch.tensor([-103.0, -103, 0, 0], device=device), [0, 1, 2, 3, 4], tails=False)
    actual = d.rebin([0, 1.5, 4]).logits[0].item()
    assert actual == pytest.approx(-103 + math.log(0.75), abs=3e-5)


@pytest.mark.parametrize("buckets", [7, 128, 129, 700])
def test_mode_selects_leftmost_of_tied_buckets(buckets, device):
    first = torch.arange(buckets, device=device)
    logits = torch.zeros(buckets, buckets, device=device)
    logits[first, first] = logits[:, -1] = 1
    d = Bars(logits, torch.arange(buckets + 1.0, device=device), tails=False)
    assert d.mode.tolist() == (first + 0.5).tolist()


def test_tail_cdf_is_monotone_within_rounding_on_adjacent_floats(device):
    d = Bars(torch.zeros(2, dtype=torch.float64, device=device), [-1, 0, 1])
    start = 12 * torch.rand(4000, 1, dtype=torch.float64) - 6
    neighbours = start.view(torch.int64) + torch.arange(16) * start.sign().long()
    points = neighbours.view(torch.float64).to(device)
    assert (points.diff() > 0).all()
    for values in (d.cdf(points), -d.sf(points)):
        assert (values.diff() >= -4e-15 * values[:, 1:].abs()).all()
