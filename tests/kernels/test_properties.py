"""Seeded edge-case rows against the 50-digit oracle."""

import functools

import numpy as np
import pytest
import torch

from bardist import Bars
from oracle.oracle import BarOracle, mp
from samples import make_edge_case_row

pytestmark = pytest.mark.parametrize("seed", range(60))

ACCURACY = {torch.float32: 4e-6, torch.float64: 1e-13}
UNDERFLOW = {torch.float32: 1e-34, torch.float64: 1e-290}
LEVELS = [1e-20, 1e-9, 1e-3, 0.137, 0.4999, 0.71, 0.999, 1 - 1e-9]


@functools.cache  # all tests, dtypes and devices then share the oracle's memoized results
def make_oracle(seed, steepness):
    borders, logits, tails = make_edge_case_row(seed)
    return BarOracle(borders, logits * steepness, tails)


class RowUnderTest:
    def __init__(self, seed, dtype, device, steepness=1):
        self.borders, logits, tails = make_edge_case_row(seed)
        logits = logits * steepness
        self.oracle = make_oracle(seed, steepness)
        self.bars = Bars(torch.tensor(logits, dtype=dtype, device=device), self.borders, tails)
        self.accuracy, self.underflow = ACCURACY[dtype], UNDERFLOW[dtype]
        self.span = self.borders[-1] - self.borders[0]
        rng = np.random.default_rng(seed)
        outside = self.borders[0] + (self.span or 1) * np.array([-30, -0.1, 1.1, 30])
        quantiles = [float(self.oracle.icdf(q)) for q in (1e-9, 0.3, 0.8, 1 - 1e-9)]
        self.points = np.r_[outside, quantiles, rng.choice(self.borders, 3), self.borders[[0, -1]]]

    def get_relative_tolerance(self, probability):
        """The table's tolerance, which grows with the rounding of a small mass's exponent."""
        return self.accuracy * (1 + abs(mp.log(probability)) / 16) if probability else 0

    def assert_log_close(self, actual, expected):
        is_equal = actual == expected
        assert is_equal or abs(actual - expected) <= self.accuracy * (1 + abs(expected)), (
            actual,
            expected,
        )


@pytest.fixture
def row(seed, dtype, device):
    return RowUnderTest(seed, dtype, device)


def test_probabilities_match_oracle(row):
    for name in ("cdf", "sf"):
        values = getattr(row.bars, name)(row.points).tolist()
        logs = getattr(row.bars, f"log_{name}")(row.points).tolist()
        for y, actual, actual_log in zip(row.points, values, logs, strict=True):
            expected = getattr(row.oracle, name)(y)
            assert (
                abs(actual - expected)
                <= expected * row.get_relative_tolerance(expected) + row.underflow
            )
            row.assert_log_close(actual_log, mp.log(expected))


def test_log_prob_matches_oracle(row):
    for y, actual in zip(row.points, row.bars.log_prob(row.points).tolist(), strict=True):
        row.assert_log_close(actual, row.oracle.log_prob(y))


@pytest.mark.parametrize("maximize", [True, False])
def test_expected_improvement_matches_oracle(row, maximize):
    values = row.bars.expected_improvement(row.points, maximize).tolist()
    logs = row.bars.log_expected_improvement(row.points, maximize).tolist()
    for y, actual, actual_log in zip(row.points, values, logs, strict=True):
        expected = row.oracle.compute_excess(mp.mpf(y), 1 if maximize else -1)
        probability = row.oracle.sf(y) if maximize else row.oracle.cdf(y)
        assert (
            abs(actual - expected)
            <= expected * row.get_relative_tolerance(probability) + row.underflow * row.span
        )
        row.assert_log_close(actual_log, mp.log(expected))


def test_log_forms_under_underflow_match_oracle(seed, dtype, device):
    row = RowUnderTest(seed, dtype, device, steepness=512)
    for name, reference in {
        "log_cdf": row.oracle.cdf,
        "log_sf": row.oracle.sf,
        "log_expected_improvement": row.oracle.ei,
    }.items():
        for y, actual in zip(row.points, getattr(row.bars, name)(row.points).tolist(), strict=True):
            row.assert_log_close(actual, mp.log(reference(y)))


def test_crps_matches_oracle(row):
    for y, actual in zip(row.points, row.bars.crps(row.points).tolist(), strict=True):
        expected = row.oracle.crps(y)
        # The oracle subtracts two terms of the size of the span.
        assert abs(actual - expected) <= expected * row.accuracy + 1e-40 * row.span


@pytest.mark.parametrize("name", ["icdf", "isf"])
def test_quantiles_match_oracle(row, name):
    reference = getattr(row.oracle, name)
    for level, actual in zip(LEVELS, getattr(row.bars, name)(LEVELS).tolist(), strict=True):
        tail_probability = min(mp.mpf(level), 1 - mp.mpf(level))
        low, high = sorted(
            reference(
                level + sign * tail_probability * row.get_relative_tolerance(tail_probability)
            )
            for sign in (-1, 1)
        )
        rounding = 4 * np.spacing(max(abs(actual), np.abs(row.borders).max()))
        assert low - rounding <= actual <= high + rounding
    assert getattr(row.bars, name)([0, 1]).tolist() == [reference(0), reference(1)]


@pytest.mark.parametrize("upper", [False, True])
def test_expected_shortfall_matches_oracle(row, upper):
    levels = [1e-9, 0.137, 0.71, 1]
    for level, actual in zip(
        levels, row.bars.expected_shortfall(levels, upper).tolist(), strict=True
    ):
        expected = row.oracle.shortfall(mp.mpf(level), upper)
        quantile = (row.oracle.isf if upper else row.oracle.icdf)(level)
        size = abs(quantile - expected) if level < 1 else mp.sqrt(row.oracle.variance())
        assert abs(actual - expected) <= size * row.get_relative_tolerance(level) + 4 * np.spacing(
            abs(actual)
        )


def test_summaries_match_oracle(row):
    variance = row.oracle.variance()
    mean = row.bars.mean.item()
    assert abs(mean - row.oracle.mean()) <= row.accuracy * mp.sqrt(variance) + np.spacing(abs(mean))
    assert abs(row.bars.variance.item() - variance) <= row.accuracy * variance + 1e-90 * mean**2
    assert row.bars.stddev.item() == pytest.approx(
        row.bars.variance.sqrt().item(), rel=1e-15, abs=0
    )
    assert row.bars.mode.item() == float(row.oracle.mode())
    row.assert_log_close(row.bars.entropy().item(), row.oracle.entropy())


def test_rebin_matches_oracle(row):
    fine = row.points[0] / 10 + row.span * 1e-5 * np.arange(3)
    for target in (np.sort(np.r_[row.points, fine]), row.borders):
        actual = row.bars.rebin(target).logits.double().exp().tolist()
        for mass, expected in zip(actual, row.oracle.rebin(target), strict=True):
            assert abs(mass - expected) <= 5 * row.accuracy * expected + row.underflow


@pytest.mark.parametrize("coverage", [0.05, 0.6, 0.97])
def test_shortest_interval_is_minimal_and_covers_by_oracle(row, coverage):
    low, high = row.bars.interval(coverage, shortest=True).tolist()
    rounding = 4 * np.spacing(max(abs(low), abs(high)))
    covered = row.oracle.cdf(high + rounding) - row.oracle.cdf(low - rounding)
    assert covered >= coverage - row.accuracy
    # No interval on a fine sweep that holds at least as much is shorter.
    padded_coverage = coverage + row.accuracy
    below = np.linspace(0, 1 - padded_coverage, 2001)
    lengths = row.bars.isf(np.maximum(1 - padded_coverage - below, 0)) - row.bars.icdf(below)
    assert high - low <= lengths.min().item() + rounding
