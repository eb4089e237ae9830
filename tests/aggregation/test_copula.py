"""`GaussianCopula` against the multivariate normal distribution and other closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal

from bardist import Bars, GaussianCopula, cat, independent_sum
from peak_memory import measure_peak_increase, needs_linux
from samples import assert_same, make_random_bars

LEVELS = np.linspace(0.05, 0.95, 19)


def make_normals(means, stddevs, device="cpu", dtype=torch.float64):
    """Two half-normal tails are exactly a normal distribution."""
    means, stddevs = np.broadcast_arrays(means, stddevs)
    borders = means[..., None] + stddevs[..., None] * stats.norm.ppf([0.25, 0.5, 0.75])
    return Bars(torch.zeros(*means.shape, 2, dtype=dtype, device=device), borders)


def make_autoregressive(size, coefficient):
    return coefficient ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def as_matrix(correlation, size):
    return correlation if np.ndim(correlation) else correlation + (1 - correlation) * np.eye(size)


def make_intermittent_demand(size, step=1.0, device="cpu"):
    """0, `step` and `2 * step`, with the probabilities 0.5, 0.3 and 0.2."""
    logits = torch.tensor([0.5, 0, 0.3, 0, 0.2], device=device).log()
    return Bars(logits, step * np.repeat([0, 1, 2], 2), tails=False).expand((size,))


CORRELATIONS = {
    "autoregressive": make_autoregressive(12, 0.8),
    "alternating": make_autoregressive(12, -0.6),
    "weak": 0.02,
    "strong": 0.7,
    "perfect": 1.0,
    "singular": np.kron(make_autoregressive(4, 0.5), np.ones((3, 3))),
    "zero": 0.0,
}


@pytest.mark.parametrize("name", CORRELATIONS)
def test_sum_and_cumsum_of_normals_match_closed_form(name, dtype, device):
    rng = np.random.default_rng(0)
    means, stddevs = rng.normal(size=(3, 12)), rng.lognormal(0, 0.5, (3, 12))
    joint = GaussianCopula(make_normals(means, stddevs, device, dtype), CORRELATIONS[name])
    covariances = stddevs[:, :, None] * as_matrix(CORRELATIONS[name], 12) * stddevs[:, None]
    scales = np.sqrt(covariances.cumsum(1).cumsum(2).diagonal(0, 1, 2))[..., None]
    expected = stats.norm(means.cumsum(1)[..., None], scales).ppf(LEVELS)
    total, running = joint.sum(), joint.cumsum()
    assert (total.batch_shape, total.logits.dtype, total.logits.device) == ((3,), dtype, device)
    assert (abs(running.quantiles(LEVELS).cpu().numpy() - expected) < 0.05 * scales).all()
    assert (
        abs(total.quantiles(LEVELS).cpu().numpy() - expected[:, -1]) < 0.05 * scales[:, -1]
    ).all()
    np.testing.assert_allclose(total.stddev.cpu(), scales[:, -1, 0], rtol=5e-3)


@pytest.mark.parametrize(("size", "correlation"), [(1000, 0.001), (200, 0.3)])
def test_sum_with_common_factor_over_many_rows_matches_closed_form(size, correlation, device):
    d = make_normals(1.0, 2.0, device).expand((size,))
    total = GaussianCopula(d, correlation).sum()
    expected = stats.norm(size, 2 * math.sqrt(size * (1 + (size - 1) * correlation)))
    assert (
        abs(total.quantiles(LEVELS).cpu().numpy() - expected.ppf(LEVELS)).max()
        < 0.05 * expected.std()
    )


@needs_linux
def test_sum_with_common_factor_over_100_000_rows_uses_bounded_memory():
    setup = """
import torch, bardist
d = bardist.Bars(torch.zeros(2), [-1.0, 0.0, 1.0])
bardist.GaussianCopula(d.expand((100,)), 0.1).sum()
"""
    statement = """
total = bardist.GaussianCopula(d.expand((100_000,)), 0.1).sum(sample_count=128)
assert abs(total.icdf(0.95) / (d.stddev * (1e5 + 0.1 * 1e5 * 99_999) ** 0.5) - 1.645) < 0.05
"""
    (increase,) = measure_peak_increase(setup, statement)
    assert increase < 40e6  # the paths would take 102 MB


@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_max_and_min_match_one_factor_integral(correlation, device):
    joint = GaussianCopula(make_normals(np.zeros(6), 1.0, device), correlation)
    x, factor = np.linspace(-1, 3, 17), stats.norm.ppf(np.arange(0.5, 4000) / 4000)[:, None]
    conditional = stats.norm(correlation**0.5 * factor, (1 - correlation) ** 0.5)
    expected, tolerance = (conditional.cdf(x) ** 6).mean(0), 0.01 if correlation else 2e-4
    np.testing.assert_allclose(joint.max().cdf(x).cpu(), expected, atol=tolerance)
    np.testing.assert_allclose(joint.min().sf(-x).cpu(), expected, atol=tolerance)


@pytest.mark.parametrize("step", [1, 0.1])
def test_reductions_keep_frequent_values_as_point_masses(step, device):
    joint = GaussianCopula(make_intermittent_demand(3, step, device), 0.5)
    all_zero = 1 / 8 + 3 * math.asin(0.5) / math.tau / 2  # the orthant probability
    for reduced in (joint.sum(), joint.cumsum()[-1], joint.max()):
        assert reduced.icdf(0) == 0
        assert reduced.log_prob(0).exp().item() == pytest.approx(all_zero, abs=0.005)
    points = np.round(step * np.arange(7), 1)
    assert joint.sum().log_prob(points).exp().sum().item() == pytest.approx(1, abs=1e-6)
    assert joint.min().sf(0).item() == pytest.approx(all_zero, abs=0.005)


def test_sum_of_censored_normals_matches_draws(device):
    d = make_normals(np.linspace(-1, 0, 5), 1.0, device).clip(low=0)
    joint = GaussianCopula(d, make_autoregressive(5, 0.7))
    draws, total = joint.sample((50_000,)).sum(-1), joint.sum()
    points = torch.linspace(0, 6, 13, dtype=torch.float64, device=device)
    expected = (draws[:, None] <= points).double().mean(0)
    torch.testing.assert_close(total.cdf(points), expected, atol=0.012, rtol=0)
    assert total.mean.item() == pytest.approx(d.mean.sum().item(), rel=5e-3)


@pytest.mark.parametrize("correlation", [0, np.eye(4)], ids=["number", "matrix"])
def test_reductions_are_exact_without_correlation(correlation, device):
    d = make_intermittent_demand(4, device=device)
    joint = GaussianCopula(d, correlation)
    assert_same(joint.sum().logits, independent_sum(d).logits)
    assert joint.cumsum().cdf(0).tolist() == pytest.approx([0.5, 0.25, 0.125, 0.0625])
    assert joint.max().cdf([0, 1, 1.5]).tolist() == pytest.approx([0.5**4, 0.8**4, 0.8**4])
    assert joint.min().sf([0, 1]).tolist() == pytest.approx([0.5**4, 0.2**4], rel=1e-5)


@pytest.mark.parametrize("correlation", [0.3, [[1.0]]], ids=["number", "matrix"])
def test_copula_of_one_horizon_is_its_marginal(correlation, device):
    d = make_random_bars((3, 1), 20, device=device)
    joint = GaussianCopula(d, correlation)
    for reduced in (joint.sum(), joint.max(), joint.min(), joint.cumsum()[:, 0]):
        assert_same(reduced.quantiles(LEVELS), d[:, 0].quantiles(LEVELS))
    y = joint.sample()
    torch.testing.assert_close(joint.log_prob(y), d.log_prob(y)[:, 0])


@pytest.mark.parametrize("reduction", ["sum", "cumsum", "max", "min"])
def test_reduction_of_series_does_not_depend_on_batch(reduction, device):
    smooth = make_random_bars((2, 4), 20, device=device)
    d = cat([smooth, smooth.clip(low=0), smooth])
    d.logits[-1, 2] = math.nan
    state = torch.get_rng_state()
    together = getattr(GaussianCopula(d, 0.4), reduction)(sample_count=512)
    assert torch.equal(torch.get_rng_state(), state)
    for index in range(4):
        single = getattr(GaussianCopula(d[index], 0.4), reduction)(sample_count=512)
        torch.testing.assert_close(together[index].quantiles(LEVELS), single.quantiles(LEVELS))
    expected = [False, False, True, True] if reduction == "cumsum" else True
    assert together[-1].mean.isnan().tolist() == expected
    assert not together[:-1].mean.isnan().any()
    assert len(getattr(GaussianCopula(d[:0], 0.4), reduction)()) == 0


@pytest.mark.parametrize("name", ["autoregressive", "strong", "singular"])
def test_sample_has_marginals_and_correlation(name, device):
    joint = GaussianCopula(
        make_normals(np.arange(24).reshape(2, 12), 2.0, device), CORRELATIONS[name]
    )
    draws = joint.sample((10_000,), generator=torch.Generator().manual_seed(0))
    assert (draws.shape, draws.device) == ((10_000, 2, 12), device)
    torch.testing.assert_close(draws.mean(0), joint.mean, atol=0.08, rtol=0)
    expected = np.kron(np.eye(2), as_matrix(CORRELATIONS[name], 12))
    np.testing.assert_allclose(draws.flatten(1).T.cov().cpu() / 4, expected, atol=0.05)
    assert_same(joint.sample((10_000,), generator=torch.Generator().manual_seed(0)), draws)
    assert joint.expand((5, 2)).sample().shape == (5, 2, 12)


@pytest.mark.parametrize("name", ["alternating", "strong", "zero"])
def test_log_prob_matches_multivariate_normal(name, device):
    joint = GaussianCopula(make_normals(np.arange(12.0), 2.0, device), CORRELATIONS[name])
    covariance = torch.tensor(4 * as_matrix(CORRELATIONS[name], 12), device=device)
    y = joint.sample((5,))
    y[0, 3], y[1, 0] = 120, -30
    torch.testing.assert_close(
        joint.log_prob(y), MultivariateNormal(joint.mean, covariance).log_prob(y)
    )


def test_log_prob_raises_at_point_mass_and_for_singular_correlation(device):
    d = make_normals(np.zeros(2), 1.0, device).clip(1.1, 2.7)
    joint = GaussianCopula(d, 0.5)
    assert joint.log_prob([[1.5, 2], [1.5, 3]]).isfinite().tolist() == [True, False]
    for y in ([1.1, 2], torch.tensor([2, 2.7], device=device)):
        with pytest.raises(ValueError, match="point mass"):
            joint.log_prob(y)
    for correlation in (1, np.ones((2, 2))):
        with pytest.raises(ValueError, match="singular"):
            GaussianCopula(d, correlation).log_prob([1.5, 2])


def test_rsample_and_log_prob_have_gradients_and_reductions_raise():
    d = make_random_bars((3,), 6, torch.float64)
    logits, y = d.logits.requires_grad_(), torch.randn(3, dtype=torch.float64, requires_grad=True)

    def make_joint(logits):
        return GaussianCopula(Bars(logits, d.borders), make_autoregressive(3, 0.5))

    assert torch.autograd.gradcheck(
        lambda x: make_joint(x).rsample((2,), generator=torch.Generator()), logits
    )
    assert torch.autograd.gradcheck(lambda x, y: make_joint(x).log_prob(y), (logits, y))
    with pytest.raises(NotImplementedError, match=r"GaussianCopula\.sum has no gradient"):
        make_joint(logits).sum()


@pytest.mark.parametrize(
    ("correlation", "message"),
    [
        (-0.1, r"lie in \[0, 1\] if it is a number, got -0.1"),
        (math.nan, r"lie in \[0, 1\]"),
        (np.eye(2), r"shape \(3, 3\).*got shape \(2, 2\)"),
        (np.full((3, 3), math.nan), "finite"),
        (np.tri(3), "symmetric"),
        (2 * np.eye(3), "1 on its diagonal, got 2"),
        (as_matrix(-0.9, 3), "positive semidefinite, but has the eigenvalue -0.8"),
    ],
)
def test_copula_rejects_invalid_correlation(correlation, message):
    with pytest.raises(ValueError, match=message):
        GaussianCopula(make_random_bars((3,), 4), correlation)


def test_copula_rejects_invalid_arguments():
    d = make_random_bars((3,), 4)
    with pytest.raises(ValueError, match="last batch dimension"):
        GaussianCopula(d[0], 0.5)
    with pytest.raises(NotImplementedError, match="no gradient in correlation"):
        GaussianCopula(d, torch.tensor(0.5, requires_grad=True))
    with pytest.raises(ValueError, match="sample_count must be at least 2, got 0"):
        GaussianCopula(d, 0.5).sum(sample_count=0)
    with pytest.raises(ValueError, match="event shape"):
        GaussianCopula(d, 0.5).log_prob([0.0, 1.0])
