"""`estimate_correlation` on outcomes drawn from a known copula."""

import math

import numpy as np
import pytest
import torch

from bardist import GaussianCopula, estimate_correlation
from samples import assert_same, make_random_bars
from synchronization import count_host_waits

CORRELATION = torch.tensor(0.8 ** np.abs(np.subtract.outer(np.arange(6), np.arange(6))))


@pytest.mark.parametrize("is_censored", [False, True])
def test_estimate_correlation_recovers_true_matrix(is_censored, device):
    d = make_random_bars((2000, 6), 30, torch.float64, device, tails=False)
    if is_censored:  # half the outcomes lie on a point mass
        d = d.clip(low=d.median)
    y = GaussianCopula(d, CORRELATION).sample()
    with count_host_waits(device) as waits:
        estimate = estimate_correlation(d, y)
    assert len(waits) == 1, waits
    torch.testing.assert_close(estimate, CORRELATION.to(device), atol=0.07, rtol=0)
    assert_same(estimate_correlation(d, y.cpu().numpy()), estimate)


@pytest.mark.parametrize("row_count", [2, 5])
@pytest.mark.parametrize("low", [None, 0])
def test_estimate_correlation_is_positive_definite_with_few_rows(row_count, low):
    d = make_random_bars((row_count, 12), 30).clip(low)
    estimate = estimate_correlation(d, GaussianCopula(d, 1).sample())
    assert_same(estimate, estimate.T)
    assert estimate.diagonal().tolist() == [1] * 12
    assert torch.linalg.eigvalsh(estimate)[0] > 0.1


def test_estimate_correlation_ignores_constant_column():
    d = make_random_bars((3,), 30, tails=False).expand((200, 3))
    y = GaussianCopula(d, 0.8).sample()
    y[:, 2] = math.inf
    assert estimate_correlation(d, y)[0].tolist() == pytest.approx([1, 0.8, 0], abs=0.07)
    assert estimate_correlation(d[:, :1], y[:, :1]).tolist() == [[1]]


def test_estimate_correlation_rejects_invalid_arguments():
    d, y = make_random_bars((4, 2), 5), torch.zeros(4, 2)
    for index in (0, slice(1)):
        with pytest.raises(ValueError, match=r"batch shape \[n, H\] with at least 2 rows"):
            estimate_correlation(d[index], y[index])
    with pytest.raises(ValueError, match="one value for each row"):
        estimate_correlation(d, y[0])
    with pytest.raises(ValueError, match="y is NaN in 8 of 8 rows"):
        estimate_correlation(d, y * math.nan)
