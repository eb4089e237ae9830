"""Masses below the range of a float32 keep their logarithm through the operations that rebin."""

import math

import pytest
import torch

from bardist import Bars, mix
from bardist._transforms import rebin

BORDERS = [-0.5, 0.5, 1.5, 2.5]
OPERATIONS = {
    "rebin": lambda d: d.rebin(d.borders),
    "rebin_per_row": lambda d: d.rebin([BORDERS, BORDERS]),
    "mix": lambda d: mix([d, d]),
    "mix_generator": lambda d: mix(iter([d, d]), d.borders),
    "mix_per_row_weights": lambda d: mix([d, d], d.borders, [[1, 2], 3]),
    "mix_on_union": lambda d: mix([d, d.rebin([-0.5, 0.5, 1, 1.5, 2.5])]),
    "round": Bars.round,
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("logit_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gaps", [(120, 1), (100, 640)], ids=str)
def test_operation_keeps_log_density_and_its_gradient(name, logit_dtype, gaps, device):
    logits = torch.tensor([[0, -gap, 0] for gap in gaps], dtype=logit_dtype, device=device)
    d = Bars(logits.requires_grad_(), BORDERS, tails=False)
    result = OPERATIONS[name](d)
    actual, expected = result.log_prob(1), d.log_prob(1)
    assert result.logits.dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (actual, expected)))
    with torch.no_grad():
        assert torch.equal(OPERATIONS[name](d).logits, result.logits)


def test_rebin_keeps_distant_part_of_tail(device):
    d = Bars(torch.zeros(2, device=device), [-1, 0, 1])
    assert d.rebin([-1, 0, 40, 41]).logits[-1].item() == pytest.approx(
        d.log_sf(40).item(), rel=1e-6
    )


def test_mix_sums_low_probability_masses_of_all_members(device):
    logits = torch.randn(3, 40, 6, device=device) - 70 * torch.randint(4, (3, 40, 6), device=device)
    logits[..., 0], logits[0, :5, 1] = 0, -math.inf
    borders, log_weights = torch.arange(7.0, device=device), [0, 0, 0, -math.inf, 0, 0]
    members = [Bars(logits[0], borders, log_weights=log_weights)]
    members += [Bars(each, borders) for each in logits[1:]]
    log_probs = torch.stack([member.to(torch.float64).log_probs for member in members])
    expected = (log_probs.logsumexp(0) - math.log(3)).float()
    actual = mix(iter(members), borders).logits
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)
    assert torch.equal(mix([member[7] for member in members], borders).logits, actual[7])


def test_coarsen_keeps_low_probability_point_mass(device):
    d = Bars(torch.tensor([0, -120.0, 0], device=device), [0, 1, 1, 2], tails=False)
    assert d.coarsen(2).log_prob(1).item() == pytest.approx(-120 - math.log(2))


def test_mix_on_cpu_stays_in_float32_if_empty_buckets_are_masked_or_covered(monkeypatch):
    logits, borders = torch.randn(4, 5), torch.arange(6.0)
    masked = Bars(logits, borders, log_weights=[0, -math.inf, 0, 0, 0])
    narrow = Bars(logits, borders / 1000)
    monkeypatch.setattr(rebin, "convert_to_float64", lambda _: pytest.fail("converted to float64"))
    assert mix([masked, masked], borders).logits[:, 1].isneginf().all()
    assert mix([Bars(logits, borders), narrow], borders).logits.isfinite().all()
