"""On a CPU, large results are written to huge pages. The values must not differ."""

import pytest
import torch

from bardist import Bars, cat
from bardist._transforms import memory
from samples import assert_same, make_random_bars

ROW_FACTORS = torch.linspace(0.5, 2, 6)
OPERATIONS = {
    "affine": lambda d: d.affine(ROW_FACTORS, 1),
    "affine, widening the batch": lambda d: d.affine(ROW_FACTORS[:2, None, None], ROW_FACTORS),
    "affine, by the first dimension": lambda d: d.expand((2, 6)).affine(ROW_FACTORS[:2, None]),
    "affine, mixed signs": lambda d: d.affine(ROW_FACTORS - 1),
    "affine, mixed signs by the first dimension": lambda d: d.expand((2, 6)).affine([[-1], [2]]),
    "clip": lambda d: d.clip(-1, ROW_FACTORS),
    "clip in a tail": lambda d: d.clip(-1, 5 * ROW_FACTORS),
    "truncate": lambda d: d.truncate(-ROW_FACTORS, 1),
    "truncate in a tail": lambda d: d.truncate(-1, 5 * ROW_FACTORS),
    "truncate at numbers": lambda d: d.truncate(-1, 1),
    "transform": lambda d: d.truncate(-1, 1).transform(torch.exp),
    "transform, low curvature": lambda d: d.truncate(-1, 1).transform(lambda y: (y / 20).exp()),
    "cat": lambda d: cat([d, d.affine(2), d.to(torch.float64)]),
    "cat of equals": lambda d: cat([d, d]),
}


@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
@pytest.mark.parametrize("logit_dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("border_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("per_row", [False, True], ids=["shared", "per_row"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_large_result_path_matches_default_path(
    name, per_row, border_dtype, logit_dtype, monkeypatch
):
    d = make_random_bars((6,), 9)
    logits = d.logits.to(logit_dtype).requires_grad_()
    d = Bars(logits, (d.borders * ROW_FACTORS[:, None] if per_row else d.borders).to(border_dtype))
    inputs = logits.detach().clone(), d.borders.clone()

    def compute_results():
        with torch.no_grad():
            shaped = OPERATIONS[name](d)
        gradient = torch.autograd.grad(OPERATIONS[name](d).mean.sum(), logits)
        return shaped.logits, shaped.borders, gradient

    expected = compute_results()
    monkeypatch.setattr(memory, "MIN_LARGE_BYTES", 0)
    monkeypatch.setattr(memory, "BLOCK_ELEMENTS_PER_THREAD", 5)
    assert_same(compute_results(), expected)
    assert_same((logits.detach(), d.borders), inputs)
