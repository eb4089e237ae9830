"""A row that a loss leaves out sends no NaN into parameters that it shares with other rows."""

import math

import pytest
import torch

from bardist import Bars

METHODS = {
    "log_prob": lambda d: d.log_prob(0.3),
    "crps": lambda d: d.crps(0.3),
    "quantiles": lambda d: d.quantiles([0.2, 0.7]),
    "variance": lambda d: d.variance,
    "entropy": Bars.entropy,
    "probs": lambda d: d.probs,
    "log_probs": lambda d: d.log_probs,
    "rebin": lambda d: torch.ops.bardist.rebin(
        d.logits, d.borders, None, 1.0, (True, True), 0.9 * d.borders, 1.0
    ),
    "divergence": lambda d: torch.distributions.kl_divergence(d, Bars(2 * d.logits, d.borders)),
}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("bucket_count", [9, 1500])
@pytest.mark.parametrize("invalid", [math.nan, -math.inf])
def test_invalid_row_without_weight_has_a_zero_gradient(name, bucket_count, invalid, dtype, device):
    logits = torch.randn(3, bucket_count, dtype=dtype, device=device)
    logits[1] = invalid
    borders = torch.linspace(-1, 1, bucket_count + 1, device=device)
    result = METHODS[name](Bars(logits.requires_grad_(), borders))
    (masked,) = torch.autograd.grad(result[::2].sum(), logits, retain_graph=True)
    assert masked[1].eq(0).all()
    assert masked.isfinite().all()
    (unmasked,) = torch.autograd.grad(result.sum(), logits)
    assert unmasked[1].isnan().any()
    assert unmasked[::2].equal(masked[::2])
