"""`Conformal.interval` and `Conformal.region`: coverage with wrong forecasts."""

import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_pairs import (
    make_bounded_pair,
    make_count_pair,
    make_normal,
    make_normal_pair,
    make_poisson,
    make_tail_pair,
    make_zero_inflated,
    make_zero_inflated_pair,
)
from scipy import stats

from bardist import Bars, Conformal, cat
from samples import assert_same, make_random_bars
from synchronization import count_host_waits

INF = math.inf


def is_covered(method, conformal, d, y, coverage):
    result = getattr(conformal, method)(d, coverage)
    return (
        result.contains(y) if method == "region" else (result[..., 0] <= y) & (y <= result[..., 1])
    )


@pytest.mark.parametrize(
    "make_pair",
    [make_normal_pair, make_zero_inflated_pair, make_count_pair, make_bounded_pair, make_tail_pair],
)
@pytest.mark.parametrize(("held_out", "coverage"), [(5, 0.6), (5, 0.8), (39, 0.82)])
def test_sets_cover_each_row_left_out(make_pair, held_out, coverage, device):
    """Each of n + 1 rows is equally likely to be the new one, so there is no sampling error."""
    wrong, true = make_pair(np.random.default_rng(held_out), held_out + 1)
    d, y = wrong.to(device), true.sample().to(device)
    covered_counts = {"interval": 0, "region": 0}
    for row in range(held_out + 1):
        others = np.arange(held_out + 1) != row
        conformal = Conformal(d[others], y[others])
        for method in covered_counts:
            covered_counts[method] += is_covered(method, conformal, d[row], y[row], coverage).item()
    assert min(covered_counts.values()) >= coverage * (held_out + 1)
    if held_out > 5 or make_pair in (
        make_normal_pair,
        make_tail_pair,
    ):  # else the threshold may be a tie
        assert max(covered_counts.values()) <= coverage * (held_out + 1) + 1


@pytest.mark.parametrize(
    "make_pair",
    [make_normal_pair, make_zero_inflated_pair, make_count_pair, make_bounded_pair, make_tail_pair],
)
def test_sets_cover_new_rows(make_pair, device):
    wrong, true = make_pair(np.random.default_rng(0), 8000)
    d, y = wrong.to(device), true.sample().to(device)
    conformal = Conformal(d[:4000], y[:4000])
    sampling_error = 3 * math.sqrt(0.9 * 0.1 * 2 / 4000)
    for method in ("interval", "region"):
        fraction = is_covered(method, conformal, d[4000:], y[4000:], 0.9).double().mean()
        assert fraction.item() == pytest.approx(0.9, abs=sampling_error)


@pytest.mark.parametrize("method", ["interval", "region"])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_sets_contain_outcomes_that_tie_with_threshold(method, offset, dtype, device):
    counts, smooth = (
        make_poisson(np.array([3.0]))[0],
        make_normal(np.array([3.2]), np.array([0.9]))[0],
    )
    for one in (counts, smooth):
        d = Bars(one.logits.to(device, dtype), (one.borders + offset).to(device))
        for y in np.arange(12) + offset:
            conformal = Conformal(d.expand((9,)), [y] * 9)
            assert is_covered(method, conformal, d, y, 0.9)


def test_sets_match_ranks_of_uniform_forecast(device):
    uniform = Bars(torch.zeros(1, device=device), [0, 1])
    conformal = Conformal(uniform.expand((9,)), [0.03, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 0.9])
    actual = conformal.interval(uniform, [0.9, 0.8, 0.75, 0.7, 0.91]).cpu()
    expected = [[0.03, 0.97], [0.1, 0.9], [0.1, 0.9], [0.15, 0.85], [-INF, INF]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert_same(conformal.interval(uniform, torch.tensor(0.8)).cpu(), actual[1])
    actual = conformal.region(uniform, [0.9, 0.8, 0.91]).intervals.cpu()
    np.testing.assert_allclose(actual, [[[0, 0.9]], [[0, 0.85]], [[-INF, INF]]], atol=1e-5)


@pytest.mark.parametrize("y", [[], [0.5] * 5, [0.5] * 17 + [INF] * 3])
def test_sets_are_whole_line_with_too_few_held_out_rows(y, device):
    logits = torch.tensor([[0, -INF, 0], [math.nan, 0, 0]], device=device)
    d = Bars(logits, [0, 0.6, 0.8, 1], tails=False)
    conformal = Conformal(d[0].expand((len(y),)), y)
    expected = torch.tensor([[-INF, INF], [math.nan, math.nan]], dtype=torch.float64, device=device)
    assert_same(conformal.interval(d, 0.9), expected)
    result = conformal.region(d, 0.9)
    assert_same(result.intervals, expected[:, None])
    assert_same(result.size, expected[:, 1])
    assert result.contains(1e300).tolist() == [True, False]


def test_sets_of_confident_row_are_its_point_mass():
    wrong, true = make_zero_inflated_pair(np.random.default_rng(0), 200)
    conformal = Conformal(wrong, true.sample())
    confident = make_zero_inflated(np.array([0.999]), np.ones(1))
    assert conformal.region(confident, 0.9).intervals.tolist() == [[[0, 0]]]
    assert conformal.interval(confident, 0.9).tolist() == [[0, 0]]
    low, high = conformal.interval(wrong, 0.1).unbind(-1)
    assert (low <= high).all()


@pytest.mark.parametrize("make_pair", [make_normal_pair, make_count_pair, make_tail_pair])
@pytest.mark.parametrize("side", ["lower", "upper"])
def test_one_sided_interval_covers_each_row_left_out(make_pair, side, device):
    wrong, true = make_pair(np.random.default_rng(0), 20)
    d, y = wrong.to(device), true.sample().to(device)
    others = ~np.eye(20, dtype=bool)
    ends = [Conformal(d[mask], y[mask]).interval(d[~mask], 0.8, side=side) for mask in others]
    low, high = torch.cat(ends).unbind(-1)
    assert ((low <= y) & (y <= high)).sum() == 16
    assert (high == INF).all() if side == "lower" else (low == -INF).all()
    assert (low if side == "lower" else high).isfinite().all()


def test_sets_are_finite_when_scores_underflow(dtype, device):
    borders = torch.linspace(-50, 50, 1001, dtype=torch.float64)
    logits = -((borders[1:] - 0.05) ** 2) / 2
    d = Bars(logits.to(device, dtype), borders.to(device))
    y = stats.norm(0, 10).ppf(np.arange(1, 1000) / 1000)
    conformal = Conformal(d.expand((999,)), y)
    assert conformal.interval(d, 0.9).tolist() == pytest.approx([-16.45, 16.45], abs=0.05)
    assert conformal.region(d, 0.9).size.item() == pytest.approx(32.9, abs=0.15)
    assert conformal.interval(d, 0.95, side="upper")[1].item() == pytest.approx(16.45, abs=0.05)


@pytest.mark.parametrize("low", [0, -1.1])
def test_interval_ends_at_truncation_bound_that_outcomes_lie_on(low, dtype, device):
    mean = np.random.default_rng(0).normal(low + 1, 0.3, 500)
    d = make_normal(mean, np.ones(500)).to(device).truncate(low, 2.7)
    y = (torch.tensor(mean) + torch.randn(500)).to(device, dtype).clamp(low, 2.7)
    conformal = Conformal(d, y)
    ends = conformal.interval(d, 0.9)
    torch.testing.assert_close(ends, ends.new_tensor([low, 2.7]).expand(500, 2))
    assert ((ends[:, 0] <= y) & (y <= ends[:, 1])).all()
    assert conformal.region(d, 0.9).size.isfinite().all()


@pytest.mark.parametrize("method", ["interval", "region"])
def test_sets_contain_float32_outcomes_on_point_masses(method, device):
    mean = np.random.default_rng(0).normal(1.9, 0.5, 1000)
    d = make_normal(mean, np.ones(1000)).to(device).clip(1.1, 2.7)
    y = (torch.tensor(mean) + torch.randn(1000)).float().to(device).clamp(1.1, 2.7)
    covered = is_covered(method, Conformal(d, y), d, y, 0.9)
    assert covered.double().mean() >= 0.9
    assert Conformal(d, y).region(d, 0.9).size.max() < 1.601
    assert Conformal(d, y).interval(d, 0.9).diff().max() < 1.601


def make_forecasts_with_three_targets(row_count, device):
    """The second forecast is too wide, and the third too narrow."""
    rng = np.random.default_rng(0)
    pairs = [make_normal_pair(rng, row_count, 0, factor) for factor in (1, 2, 0.5)]
    d, true = (cat([each[:, None] for each in column], 1) for column in zip(*pairs, strict=True))
    return d.to(device), true.sample().to(device)


def assert_same_results(conformal, d, separate, select, **options):
    """Compare the part of `conformal`'s results that `select` picks with those of `separate`."""
    for side in ("both", "lower", "upper"):
        actual = select(conformal.interval(d, 0.8, side=side, **options))
        assert_same(actual, separate.interval(select(d), 0.8, side=side))
    assert_same(
        select(conformal.region(d, 0.8, **options).size), separate.region(select(d), 0.8).size
    )
    actual = select(conformal.calibrate(d, **options))
    torch.testing.assert_close(actual.probs, separate.calibrate(select(d)).probs)


def test_each_position_is_calibrated_separately(device):
    d, y = make_forecasts_with_three_targets(200, device)
    conformal = Conformal(d, y)
    for column in range(3):
        separate = Conformal(d[:, column], y[:, column])
        assert_same_results(conformal, d, separate, lambda each, column=column: each[:, column])
    assert_same(conformal.interval(d[0], [[0.5], [0.8]])[1], conformal.interval(d, 0.8)[0])
    for wrong_shape in (d[:, 0], d[:, :1], d[0, 0]):
        with pytest.raises(ValueError, match=r"must end in \(3,\)"):
            conformal.interval(wrong_shape, 0.8)


def test_each_group_is_calibrated_separately(device):
    d, y = make_forecasts_with_three_targets(200, device)
    labels = np.random.default_rng(0).choice(["north", "east", "south"], 200, p=[0.6, 0.39, 0.01])
    y = y + torch.tensor(labels == "east", device=device)[:, None]
    conformal = pickle.loads(pickle.dumps(Conformal(d, y, groups=pd.Series(labels))))
    for label in ("north", "east", "south"):
        mask = labels == label
        separate = Conformal(d[mask], y[mask])
        assert_same_results(
            conformal, d, separate, lambda each, mask=mask: each[mask], groups=labels
        )


@pytest.mark.parametrize("method", ["interval", "region", "calibrate", "calibrate_sum"])
def test_methods_reject_mismatched_groups(method):
    d, y = make_random_bars((4,), 5), torch.randn(4)
    arguments = (d, 0.5) if method in ("interval", "region") else (d,)
    grouped = getattr(Conformal(d, y, groups=[1, 1, 2, 2]), method)
    with pytest.raises(ValueError, match="was built with groups"):
        grouped(*arguments)
    with pytest.raises(ValueError, match="label 3, which no held-out row has"):
        grouped(*arguments, groups=[1, 2, 3, 1])
    with pytest.raises(ValueError, match="each of the 4 rows, got 2"):
        grouped(*arguments, groups=[1, 2])
    with pytest.raises(ValueError, match="this Conformal has none"):
        getattr(Conformal(d, y), method)(*arguments, groups=[1, 1, 2, 2])


def test_interval_compiles_to_one_graph_for_any_coverage():
    wrong, true = make_normal_pair(np.random.default_rng(0), 50)
    conformal = Conformal(wrong, true.sample())

    def compute_interval(logits, coverage):
        return conformal.interval(Bars(logits, wrong.borders), coverage)

    compiled = torch.compile(compute_interval, fullgraph=True, backend="aot_eager")
    for coverage in np.linspace(0.5, 0.99, 12).tolist():
        assert_same(compiled(wrong.logits, coverage), compute_interval(wrong.logits, coverage))


@pytest.mark.parametrize("groups", [None, [0, 1] * 50], ids=["pooled", "grouped"])
@pytest.mark.parametrize("bucket_count", [4, 400])
def test_methods_wait_for_device_at_most_once(groups, bucket_count, device):
    d = make_random_bars((100,), bucket_count, device=device)
    y = d.sample() + 1
    with count_host_waits(device) as waits:
        conformal = Conformal(d, y, groups=groups)
    assert len(waits) == 1, waits
    for method, arguments, max_count in [
        ("interval", [0.9], 0),
        ("region", [0.9], 1),
        ("calibrate", [], 0),
    ]:
        with count_host_waits(device) as waits:
            getattr(conformal, method)(d, *arguments, groups=groups)
        assert len(waits) <= max_count, waits


def test_conformal_saved_by_version_0_2_gives_its_sets():
    """saved/write_conformal.py wrote the file."""
    saved = pickle.loads((Path(__file__).parent / "saved" / "conformal-0.2.0.pickle").read_bytes())
    conformal, d = saved["conformal"], saved["forecast"]
    for coverage, (interval, region) in saved["sets"].items():
        torch.testing.assert_close(conformal.interval(d, coverage), interval, rtol=1e-6, atol=1e-6)
        actual = conformal.region(d, coverage).intervals
        torch.testing.assert_close(actual, region, rtol=1e-6, atol=1e-6, equal_nan=True)
    torch.testing.assert_close(conformal.calibrate(d).probs, saved["calibrated"])
    with pytest.raises(ValueError, match=r"calibrate_sum needs; build a new one"):
        conformal.calibrate_sum(d)
    with pytest.raises(ValueError, match=r"side='upper' needs; build a new one"):
        conformal.interval(d, 0.9, side="upper")


def test_conformal_accepts_pandas_lists_and_columns():
    d, y = make_random_bars((4, 6), 20), torch.randn(4, 6, dtype=torch.float64)
    flat = Bars(d.logits.flatten(0, 1).requires_grad_(), d.borders)
    expected = Conformal(flat, y.flatten())
    series = pd.Series(y.flatten(), index=range(24, 0, -1))
    for outcomes in (series, series.to_frame(), series.tolist(), y.reshape(24, 1)):
        actual = pickle.loads(pickle.dumps(Conformal(flat, outcomes)))
        assert_same(actual.interval(d, 0.8), expected.interval(d, 0.8))
        assert_same(actual.region(d, 0.8).intervals, expected.region(d, 0.8).intervals)
        assert_same(actual.calibrate(d).logits, expected.calibrate(d).logits)
    np.testing.assert_array_equal(
        expected.interval(d.numpy(), 0.8), expected.interval(d, 0.8).numpy(), strict=True
    )
    assert isinstance(expected.region(d.numpy(), 0.8).size, np.ndarray)
    assert expected.interval(d[0], [[0.5], [0.99]]).shape == (2, 6, 2)
    assert expected.region(d[0], [[0.5], [0.99]]).size.isinf().all(-1).tolist() == [False, True]


def test_conformal_rejects_invalid_arguments():
    d = make_random_bars((3,), 5)
    conformal = Conformal(d, [0, 1, 2])
    for y in (0.0, [0.0], torch.zeros(2, 3)):
        with pytest.raises(ValueError, match="one value for each row"):
            Conformal(d, y)
    with pytest.raises(ValueError, match="NaN"):
        Conformal(d, [0, 1, math.nan])
    with pytest.raises(TypeError, match="must be a Bars"):
        Conformal(d.mean, d.mean)
    for coverage in (90, -0.1, [0.5, 2], torch.tensor(90)):
        with pytest.raises(ValueError, match="coverage must"):
            conformal.interval(d, coverage)
    assert conformal.interval(d, math.nan).isnan().all()
    with pytest.raises(ValueError, match=r"side must be.*'left'"):
        conformal.interval(d, 0.5, side="left")
    d.logits[1] = math.nan
    with pytest.raises(ValueError, match="1 of the 3 held-out forecasts are NaN"):
        Conformal(d, [0, 1, 2])
