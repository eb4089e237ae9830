import math

import numpy as np
import pytest
import torch
from forecasts import BOTH_LAYOUTS, get_exact_rows, make_edge_case_bars

from bardist import Bars


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
@pytest.mark.parametrize("on_halves", [False, True])
def test_round_matches_exact_distribution(layout, on_halves, device):
    for seed in range(15):
        d = make_edge_case_bars(seed, layout, device)
        if on_halves:
            d = Bars(d.logits, (4 * d.borders).round() / 2, d.tails, d.temperature, d.log_weights)
        result = d.round()
        assert result.borders.ndim == d.borders.ndim
        for row, exact in enumerate(get_exact_rows(d)):
            first, last = map(int, result[row].quantiles([0, 1]).tolist())
            integers = list(range(first - 1, last + 2))
            expected = [exact.rounded_mass(integer) for integer in integers]
            actual = result[row].log_prob(integers).exp().cpu()
            np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)
            assert actual.sum().item() == pytest.approx(1, abs=1e-12)
            assert exact.mass(first - 0.5, last + 0.5) > 1 - 1e-12


def test_round_breaks_ties_to_even():
    halves = torch.tensor([-1.5, -0.5, 0.5, 1.5, 2.5])
    d = Bars(torch.zeros(1), halves[:, None].expand(-1, 2)).round()
    assert d.mean.tolist() == halves.round().tolist()


def test_round_gives_integer_draws_and_is_idempotent(device):
    d = Bars(torch.randn(4, 30, device=device), torch.linspace(-2, 9, 31, device=device))
    counts = d.clip(low=0).round()
    draws = counts.sample((200,))
    assert (draws == draws.round()).all() and draws.min() == 0
    torch.testing.assert_close(counts.round().probs, counts.probs)
    assert counts.log_prob(0.5).tolist() == [-math.inf] * 4


def test_round_rejects_too_many_or_too_large_integers():
    d = Bars(torch.zeros(1), [0, 1])
    assert d.affine(2**19 - 1).round().logits.shape == (2**20 - 1,)
    with pytest.raises(ValueError, match=r"524,289 integers.*clip"):
        d.affine(2**19).round()
    with pytest.raises(ValueError, match=r"2\*\*52"):
        d.affine(1, 2.0**53).round()
