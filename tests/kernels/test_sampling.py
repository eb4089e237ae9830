"""The draws: their generator, distribution and shapes."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from bardist import Bars
from samples import THREE_BORDERS, THREE_LOGITS, make_random_bars, make_three_bucket_bars

# From the known-answer tests of Random123 (D. E. Shaw Research): counter, key and output.
PHILOX_VECTORS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def run_philox(counter, key):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = second[0] ^ b ^ low, second[1], first[0] ^ d ^ high, first[1]
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def compute_uniform(key, row, draw):
    a, b, _, _ = run_philox([row, 0, draw, 0], key)
    return ((a << 20 | b >> 12) + 0.5) / 2**52


@pytest.mark.parametrize(("counter", "key", "output"), PHILOX_VECTORS)
def test_sample_op_matches_philox(counter, key, output, device):
    assert run_philox(counter, key) == output
    seed = torch.from_numpy(np.array(key, "<u4").view("<i8")).to(device)
    logits = torch.zeros(3, 1, dtype=torch.float64, device=device)
    borders = torch.tensor([0.0, 1.0], device=device)
    actual = torch.ops.bardist.sample(logits, borders, None, 1.0, False, seed, 40)
    assert actual.tolist() == [
        [compute_uniform(key, row, draw) for draw in range(40)] for row in range(3)
    ]


def test_draws_exceed_borders_with_tail_probability(dtype, device):
    draws = make_three_bucket_bars(dtype, device).sample((40_000,))
    assert (draws.abs() > 2).double().mean().item() == pytest.approx(0.25, abs=0.01)


def test_draws_follow_half_normal_tails(dtype, device):
    d = make_three_bucket_bars(dtype, device)
    draws = d.sample((5000,)).cpu().numpy()
    midpoints = np.arange(-12, 12, 1e-3) + 5e-4
    integral = d.log_prob(midpoints).exp().cpu().numpy().cumsum() * 1e-3
    assert stats.kstest(draws, lambda y: np.interp(y, midpoints + 5e-4, integral)).pvalue > 0.01
    bounded = Bars(THREE_LOGITS, THREE_BORDERS, tails=False)
    assert stats.kstest(draws, lambda y: bounded.cdf(y).numpy()).pvalue < 1e-9


def test_rows_and_draws_are_uncorrelated(device):
    draws = make_three_bucket_bars(device=device, batch=(300,)).sample((300,)).cpu().numpy()
    for first, second in ((draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1]), (draws, draws.T)):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


def test_empty_bucket_is_never_drawn(dtype, device):
    logits = torch.randn(50, dtype=dtype, device=device)
    logits[::2] = logits[-1] = -torch.inf
    draws = Bars(logits, np.arange(51.0)).sample((50_000,))
    assert logits[draws.long()].isfinite().all()


def test_draws_follow_seed_and_generator(device):
    d = make_random_bars((4,), 30, device=device)
    torch.manual_seed(5)
    first, second = d.sample((3,)), d.sample((3,))
    torch.manual_seed(5)
    assert torch.equal(d.sample((3,)), first)
    assert not torch.equal(first, second)
    state = torch.get_rng_state()
    repeated = [d.sample((3,), generator=torch.Generator(device).manual_seed(2)) for _ in range(2)]
    assert torch.equal(*repeated)
    assert torch.equal(torch.get_rng_state(), state)


# Of the first 2**31 seeds, those whose first uniform is the lowest and the highest.
@pytest.mark.parametrize("seed", [1836991927, 1352247272])
def test_extreme_draws_use_all_bits_of_uniform(seed, dtype, device):
    d, level = make_three_bucket_bars(dtype, device), compute_uniform([seed, 0], 0, 0)
    tail_probability = min(level, 1 - level)
    assert tail_probability < 2**-32
    depth = stats.halfnorm.isf(4 * tail_probability) / stats.halfnorm.median()
    key = torch.tensor(seed, device=device)
    for count in (1, 40):
        draws = torch.ops.bardist.sample(d.logits, d.borders, None, 1.0, True, key, count)
        assert draws[0].item() == pytest.approx(math.copysign(1 + depth, level - 0.5), rel=2e-7)


def test_extreme_uniforms_map_beyond_seven_sigma(dtype, device):
    ends = make_three_bucket_bars(dtype, device).quantiles([2**-53, 1 - 2**-53])
    sigma = 1 / stats.halfnorm.median()
    assert ends.isfinite().all()
    assert ((ends.abs() - 1) / sigma > 7).all()


def test_tiny_temperature_draws_from_max_logit_bucket(device):
    logits = torch.tensor([0.0, 1e4, 9999.9, -1e4], device=device)
    draws = Bars(logits, [0, 1, 2, 3, 4], temperature=1e-9).sample((100,))
    assert ((draws >= 1) & (draws <= 2)).all()


def test_sample_shape_is_prepended_and_validated(device):
    d = make_random_bars((2, 3), 5, device=device)
    assert d.sample().shape == (2, 3)
    assert d.sample(torch.Size([4, 5])).shape == (4, 5, 2, 3)
    assert d.sample((0,)).shape == (0, 2, 3)
    with pytest.raises(TypeError, match="tuple"):
        d.sample(5)
    with pytest.raises(ValueError, match="negative"):
        d.sample((-1, -1))
