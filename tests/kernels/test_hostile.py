"""Seeded random shapes, strides and values, passed to the ops without validation.

Any result is acceptable for such input, if it is reproducible and all accesses are in bounds. CI
runs this file under the sanitizers.
"""

import math
import random

import pytest
import torch

from bardist._ops.request import get_sum_dtype
from bardist._ops.table import QUANTITIES, list_quantities
from samples import assert_same

OPS = torch.ops.bardist
SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 1e-45, 3e38, -3e38, 1e308, 5e-324]


def corrupt(rng, values, dtype, device):
    if rng.random() < 0.5:
        specials = torch.tensor(SPECIALS, dtype=torch.float64)[
            torch.randint(len(SPECIALS), values.shape)
        ]
        values = torch.where(
            torch.rand(values.shape) < rng.choice([0.02, 0.5, 1]), specials, values
        )
    values = values.to(device, dtype)
    layout = rng.choice(["dense", "dense", "spaced", "transposed", "expanded"])
    if layout == "spaced":
        return torch.stack([values] * 3, -1)[..., 1]
    if layout == "transposed":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    return values[:1].expand(values.shape) if layout == "expanded" and len(values) else values


@pytest.mark.parametrize("seed", range(150))
def test_ops_are_reproducible_on_hostile_input(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def corrupt_in_wide_dtype(values):
        return corrupt(rng, values, rng.choice([torch.float32, torch.float64]), device)

    def make_borders(count):
        values = torch.randn(*rng.choice([(), batch, batch[-1:]]), count + 1).round(
            decimals=rng.choice([0, 5])
        )
        return corrupt_in_wide_dtype(values.sort().values if rng.random() < 0.6 else values)

    batch = rng.choice([(), (0,), (1,), (3,), (2, 0), (2, 3), (19,)])
    buckets, count = (
        rng.choice([1, 2, 3, 4, 5, 16, 17, 31, 64, 65, 257]),
        rng.choice([0, 1, 2, 9, 70]),
    )
    dtype = rng.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16])
    logits = corrupt(rng, torch.randn(*batch, buckets) * rng.choice([1, 300]), dtype, device)
    log_weights = corrupt_in_wide_dtype(torch.randn(buckets)) if rng.random() < 0.3 else None
    temperature = rng.choice([1.0, 1.0, 1e-300, 1e300])
    tails = (rng.random() < 0.5, rng.random() < 0.5)
    rows = (logits.requires_grad_(), make_borders(buckets), log_weights, temperature, tails)
    values = corrupt_in_wide_dtype(torch.rand(*rng.choice([(), batch]), count)).requires_grad_()

    outside = corrupt_in_wide_dtype(torch.rand(*rng.choice([(), batch]), 1))
    log_q = torch.randn(*rng.choice([(), batch, batch[-1:]]), buckets) * rng.choice([1, 300])
    log_q = corrupt(rng, log_q, get_sum_dtype(logits), device).requires_grad_()
    target = make_borders(rng.choice([1, 7, buckets, 100]))

    # By quantity, the arguments of its op.
    calls = {
        **{name: (*rows, values, name) for name in list_quantities("invert")},
        **{name: (*rows, values, name) for name in list_quantities("evaluate")},
        **{name: (*rows, name) for name in list_quantities("summarize")},
        "probs": (logits, log_weights, temperature, False),
        "log_probs": (logits, log_weights, temperature, True),
        "divergence": (logits, log_weights, temperature, log_q),
        "draws": (*rows, torch.tensor(-seed, device=device), count),
        "region": (*rows, outside, count),
        "rebin": (*rows, target, 1.0),
        "log_mass": (values if count else corrupt_in_wide_dtype(torch.rand(*batch, 3)), 3.0),
    }

    def compute_outputs(quantity):
        result = getattr(OPS, quantity.op)(*calls[quantity.name])
        if quantity.gradient == "none" or not result.requires_grad:
            return [result]
        inputs = (logits, values, log_q)
        return [result, *torch.autograd.grad(result.sum(), inputs, materialize_grads=True)]

    for quantity in QUANTITIES.values():
        assert_same(compute_outputs(quantity), compute_outputs(quantity))
