"""How often each operation blocks the host on a GPU, and that its GPU branches are correct."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bardist import Bars, cat, mix
from bardist._bars import make_bars
from bardist._core.rows import get_rows
from bardist._transforms.bounds import clip
from bardist._transforms.mixture import geometric_mix
from bardist._transforms.subdivision import subdivide
from synchronization import count_host_waits

LEVELS = [0.1, 0.5, 0.9]


def make_inputs(device):
    logits, borders = torch.randn(3, 40, device=device), torch.linspace(-2, 2, 41, device=device)
    d, factors = Bars(logits, borders), torch.tensor([0.5, 1, 3], device=device)
    return SimpleNamespace(
        d=d,
        copy=Bars(logits.clone(), borders.clone()),
        unvalidated=Bars(logits, borders.double(), validate_args=False),
        per_row=d.affine(factors),
        shifted=d.affine(1, 0.33),
        clipped=d.clip(-1, 1),
        clipped_per_row=d.clip(-1, factors / 2),
        factors=factors,
        levels=torch.tensor(LEVELS, device=device),
    )


# The maximum number of waits, and the call.
CASES = {
    "affine_unvalidated": (0, lambda x: x.unvalidated.affine(-2, np.float32(1))),
    "affine": (1, lambda x: x.per_row.affine(2, 1)),
    "affine_mixed_signs": (1, lambda x: x.d.affine(x.factors - 1, [1, 2, 3])),
    "clip": (1, lambda x: x.d.clip(-1, 1)),
    "clip_in_tails": (1, lambda x: x.d.clip(-5, x.factors)),
    "clip_unchecked": (0, lambda x: make_bars(clip(get_rows(x.d), -5, x.factors, False))),
    "truncate": (1, lambda x: x.d.truncate(-5, 5)),
    "truncate_in_tails": (1, lambda x: x.per_row.truncate(np.array([-9, 0, 0]), x.factors)),
    "round": (1, lambda x: x.d.round()),
    "round_per_row": (1, lambda x: x.per_row.round()),
    "coarsen": (1, lambda x: x.d.coarsen(5)),
    "coarsen_point_masses": (2, lambda x: x.clipped_per_row.coarsen(5)),
    "transform_linear": (1, lambda x: x.clipped.transform(lambda y: -2 * y)),
    "transform_low_curvature": (2, lambda x: x.clipped_per_row.transform(torch.exp)),
    "transform_adaptive": (5, lambda x: x.clipped_per_row.transform(lambda y: (4 * y).exp())),
    "rebin": (1, lambda x: x.per_row.rebin([-1, 0, 1, 4])),
    "rebin_unvalidated": (0, lambda x: x.unvalidated.rebin(x.d.borders, tails=True)),
    "mix": (1, lambda x: mix(iter([x.d, x.per_row]), x.d.borders, [x.factors, 1])),
    "mix_unvalidated": (0, lambda x: mix([x.unvalidated] * 3, x.d.borders, tails=True)),
    "geometric_mix": (0, lambda x: geometric_mix([x.unvalidated] * 3, x.d.borders, True)),
    "mix_equal_borders": (1, lambda x: mix([x.d, x.copy])),
    "mix_on_union": (1, lambda x: mix([x.d, x.shifted, x.clipped])),
    "mix_on_per_row_union": (1, lambda x: mix([x.per_row, x.clipped], weights=[[0, 1, 2], 1])),
    "cat": (1, lambda x: cat([x.d, x.copy, x.shifted])),
    "cat_per_row": (1, lambda x: cat([x.d, x.per_row, x.clipped])),
    "from_quantiles": (0, lambda x: Bars.from_quantiles(LEVELS, x.d.logits[:, :3])),
    "from_quantiles_device_levels": (1, lambda x: Bars.from_quantiles(x.levels, x.factors)),
    "from_samples": (0, lambda x: Bars.from_samples(x.d.logits)),
    "from_samples_weighted": (1, lambda x: Bars.from_samples(x.d.logits, x.factors)),
    "subdivide": (0, lambda x: make_bars(subdivide(get_rows(x.d), True))),
}


@pytest.mark.parametrize("name", CASES)
def test_operation_limits_host_waits(name, device):
    (max_waits, operation), inputs = CASES[name], make_inputs(device)
    expected = operation(inputs)
    with count_host_waits(device) as waits:
        actual = operation(inputs)
    assert len(waits) <= max_waits, waits
    assert torch.equal(actual.interval(1).isinf(), expected.interval(1).isinf())
    torch.testing.assert_close(actual.crps(0.3), expected.crps(0.3), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda x: x.d.affine([1, math.nan, 1]), "must be finite.*index 1"),
        (lambda x: x.per_row.affine(1e308), "beyond the range"),
        (lambda x: x.d.clip(x.factors, 2), "crossed.*index 2"),
        (lambda x: x.d.truncate(math.nan), "must not be NaN"),
        (lambda x: x.d.rebin([0, 2, 1], tails=True), "ascending order"),
        (lambda x: x.clipped.rebin([0, 1, math.inf]), "must be finite"),
        (lambda x: cat([x.d, x.clipped]).rebin([0, 1, 2]), "pass tails="),
        (lambda x: mix([x.d, x.shifted], weights=[-x.factors, 1]), "not negative"),
        (lambda x: mix([x.d, x.d], weights=[-x.factors, 1]), "not negative"),
        (lambda x: mix([x.d, x.d], [0, 1, 2], [-x.factors, 1], True), "not negative"),
        (lambda x: x.d.transform(torch.exp), "bounded distribution"),
        (lambda x: x.clipped.transform(torch.log), r"f\(-1\) is nan"),
        (lambda x: x.clipped.transform(torch.square), "monotone"),
        (lambda x: Bars.from_quantiles(x.factors, x.factors), "between 0 and 1"),
        (lambda x: Bars.from_samples(x.factors, x.factors - 1), "not negative"),
    ],
)
def test_deferred_checks_raise(operation, cause, device):
    inputs = make_inputs(device)
    with pytest.raises(ValueError, match=cause), count_host_waits(device):
        operation(inputs)
