import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from bardist import Bars

DECILES = np.arange(1, 10) / 10


def compute_crps_by_quadrature(levels, values, y, has_tails):
    """Twice the integral of the pinball loss over all levels, piece by piece."""
    nodes, weights = np.polynomial.legendre.leggauss(100)
    nodes, weights = (nodes + 1) / 2, weights / 2

    def integrate(quantile_at, start, kink, end):
        total = 0
        for low, high in ((start, kink), (kink, end)):
            variable = low[:, None] + (high - low)[:, None] * nodes
            level, quantile, slope = quantile_at(variable)
            loss = ((y[:, None] < quantile) - level) * (quantile - y[:, None])
            total = total + (high - low) * ((loss * slope) @ weights)
        return total

    zero, total = np.zeros_like(y), 0
    for k in range(len(levels) - 1):
        start, width, mass = values[:, k], np.diff(values)[:, k], np.diff(levels)[k]

        def uniform(u, k=k, start=start, width=width, mass=mass):
            return levels[k] + mass * u, start[:, None] + width[:, None] * u, mass

        kink = np.clip((y - start) / np.maximum(width, 1e-300), 0, 1)
        total = total + integrate(uniform, zero, kink, zero + 1)

    middle = len(levels) // 2
    for k, sign, mass in ((0, -1, levels[0]), (-1, 1, 1 - levels[-1])):
        scale = has_tails * np.abs(values[:, k] - values[:, middle]) / math.log(0.5 / mass)

        def tail(depth, k=k, sign=sign, mass=mass, scale=scale):
            level = levels[k] - sign * mass * np.expm1(-depth)
            return level, values[:, k, None] + sign * scale[:, None] * depth, mass * np.exp(-depth)

        kink = np.clip(sign * (y - values[:, k]) / np.maximum(scale, 1e-300), 0, 40)
        total = total + integrate(tail, zero, kink, zero + 40)
    return 2 * total


@pytest.mark.parametrize(("tails", "tolerance"), [(False, 1e-12), (True, 3e-3)])
def test_from_quantiles_crps_matches_quadrature(tails, tolerance, device):
    rng = np.random.default_rng(0)
    values = stats.lognorm(rng.uniform(0.2, 1.5, (2000, 1))).ppf(DECILES)
    values[::4] = np.maximum(values[::4], 0.8)  # ties
    y = rng.lognormal(0, 1.5, 2000) - 0.3
    actual = Bars.from_quantiles(DECILES, torch.tensor(values, device=device), tails).crps(y)
    expected = compute_crps_by_quadrature(DECILES, values, y, tails)
    np.testing.assert_allclose(actual.cpu(), expected, rtol=tolerance)


@pytest.mark.parametrize("tails", [True, False, (False, True)])
def test_from_quantiles_passes_through_the_quantiles(tails, device, dtype):
    levels = [0.01, 0.2, 0.5, 0.9]
    values = torch.randn(2, 3, 4, dtype=dtype, device=device)
    d = Bars.from_quantiles(levels, values, tails)
    assert d.batch_shape == (2, 3) and d.mean.dtype == dtype
    ordered = values.sort(-1).values
    torch.testing.assert_close(d.quantiles(levels), ordered)
    torch.testing.assert_close(d.icdf(0.35), ordered[..., 1:3].mean(-1))


def test_from_quantiles_tails_are_exponential(device, dtype):
    values = torch.tensor([0, 1, 2, 4, 8], dtype=dtype, device=device)
    d = Bars.from_quantiles([0.05, 0.2, 0.55, 0.7, 0.9], values)
    depths = np.linspace(0.01, 60, 500)
    sides = (0, -2 / math.log(0.55 / 0.05), 0.05, d.log_cdf), (8, 6 / math.log(4.5), 0.1, d.log_sf)
    for outer, scale, mass, get_log_probability in sides:
        points, expected = outer + scale * depths, math.log(mass) - depths
        np.testing.assert_allclose(get_log_probability(points).cpu(), expected, rtol=0.03)
        near = depths < 5
        np.testing.assert_allclose(
            get_log_probability(points[near]).cpu(), expected[near], atol=0.03
        )
        log_densities = d.log_prob(points).cpu().numpy() + math.log(abs(scale))
        np.testing.assert_allclose(log_densities, expected, rtol=0.05)
    assert d.quantiles([0, 1]).tolist() == [-math.inf, math.inf]


@pytest.mark.parametrize("levels", [[0.1, 0.9], [0.1, 0.4, 0.6, 0.9]])
def test_from_quantiles_tails_are_symmetric_without_a_median(levels):
    d = Bars.from_quantiles(levels, stats.norm.ppf(levels))
    assert d.icdf(1e-3).item() == pytest.approx(-d.isf(1e-3).item(), rel=1e-12)


def test_from_quantiles_upper_tail_exists_if_median_is_outermost():
    d = Bars.from_quantiles([0.1, 0.5], [0, 1])
    assert d.isf(0.05).item() == pytest.approx(1 + math.log(10) / math.log(0.9 / 0.5), rel=2e-3)


def test_from_quantiles_tail_is_not_sized_by_outer_gap():
    values = stats.norm.ppf(DECILES)
    values[-1] = values[-2] + 1e-3
    assert Bars.from_quantiles(DECILES, values).log_prob(2.0) > -5


def test_from_quantiles_tail_has_no_point_mass_from_rounding():
    assert Bars.from_quantiles([0.1, 0.5, 0.9], 2.0**23 + torch.arange(3.0)).entropy().isfinite()


@pytest.mark.parametrize("tails", [True, False])
def test_from_quantiles_treats_levels_0_and_1_as_bounds(tails, device):
    values = torch.tensor([1.0, 2, 6], device=device)
    d = Bars.from_quantiles([0, 0.5, 1], values, tails)
    assert d.quantiles([0, 0.25, 1]).tolist() == [1, 1.5, 6]
    assert d.probs.tolist() == [0.5, 0.5] and d.tails is False
    one_sided = Bars.from_quantiles([0, 0.5, 0.9], values, tails)
    assert one_sided.quantiles([0, 1]).tolist() == [1, math.inf if tails else 6]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_from_quantiles_takes_levels_along_dim(dim):
    values = torch.randn(3, 3, 3)
    actual = Bars.from_quantiles([0.1, 0.5, 0.9], values, dim=dim).quantiles([0.1, 0.5, 0.9])
    torch.testing.assert_close(actual, values.movedim(dim, -1).sort().values)
    with pytest.raises(IndexError, match="dim=3 is out of range"):
        Bars.from_quantiles([0.1, 0.5, 0.9], values, dim=3)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, pd.Series])
def test_from_quantiles_rejects_square_list_of_arrays_without_dim(convert):
    levels, table = [0.1, 0.5, 0.9], [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
    arrays = [convert(entry) for entry in table]
    with pytest.raises(ValueError, match="ambiguous; pass dim=0"):
        Bars.from_quantiles(levels, arrays)
    assert Bars.from_quantiles(levels, arrays, dim=0).median.tolist() == pytest.approx([1, 11, 21])
    for d in (Bars.from_quantiles(levels, arrays, dim=-1), Bars.from_quantiles(levels, table)):
        assert d.median.tolist() == pytest.approx([10, 11, 12])


def test_from_quantiles_makes_point_masses_of_ties_and_missing_tails():
    bounded = Bars.from_quantiles([0.05, 0.5, 0.8], [0, 1, 4], tails=False)
    assert bounded.log_prob([0, 4]).exp().tolist() == pytest.approx([0.05, 0.2])
    tied = Bars.from_quantiles([0.1, 0.3, 0.5, 0.7, 0.9], [0, 0, 0, 2, 2])
    assert tied.log_prob([0, 2]).exp().tolist() == pytest.approx([0.5, 0.2])
    assert tied.quantiles([0, 1]).tolist() == [0, math.inf]
    assert Bars.from_quantiles([0.5], [[2], [7]], tails=False).crps(3).tolist() == [1, 4]


def test_from_quantiles_accepts_each_input_type():
    frame = pd.DataFrame({"median": [2, 5], "high": [4, 6], "low": [1, 1]}, index=[9, 3])
    expected = Bars.from_quantiles([0.1, 0.5, 0.9], torch.tensor([[1, 2, 4], [1, 5, 6]]).double())
    for values in (frame, frame.astype("Int64"), frame.to_numpy(), frame.to_numpy().tolist()):
        actual = Bars.from_quantiles(pd.Series([0.5, 0.9, 0.1]), values)
        assert torch.equal(actual.crps(3), expected.crps(3))
    in_half = Bars.from_quantiles([0.1, 0.5, 0.9], torch.tensor(frame.to_numpy()).half())
    torch.testing.assert_close(in_half.crps(3), expected.crps(3).float())


@pytest.mark.parametrize("invalid", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tails", [True, False])
def test_from_quantiles_confines_non_finite_value_to_its_row(invalid, tails):
    d = Bars.from_quantiles(DECILES[::2], [[0, 1, invalid, 3, 4], [0, 1, 2, 3, 4]], tails)
    assert d.mean[0].isnan() and d.mean[1].item() == pytest.approx(2)
    assert d.borders.isfinite().all()


@pytest.mark.parametrize(
    ("levels", "values", "cause"),
    [
        ([-0.1, 0.5], [1, 2], "between 0 and 1"),
        ([10, 90], [1, 2], "between 0 and 1"),
        ([0.5, math.nan], [1, 2], "between 0 and 1"),
        ([0.5, 0.5], [1, 2], "differ"),
        ([0.1, 0.5, 0.9], np.zeros((3, 7)), r"3 levels along dim=-1.*pass dim="),
        ([[0.1, 0.9]], [[1, 2]], "levels must have shape"),
        ([0.5], [1], "two levels"),
    ],
)
def test_from_quantiles_rejects_invalid_arguments(levels, values, cause):
    with pytest.raises(ValueError, match=cause):
        Bars.from_quantiles(levels, values)
