"""The operations under `torch.export` and `torch.compile`."""

import pytest
import torch

from bardist import Bars, cat, mix
from bardist._bars import make_bars
from bardist._core.rows import get_rows
from bardist._transforms.subdivision import subdivide

BORDERS = torch.linspace(-2, 2, 6, dtype=torch.float64)
TARGET = torch.tensor([-3, 0, 1, 3], dtype=torch.float64)

# Of a distribution, and a positive value for each row.
EXPORTABLE = {
    "affine": lambda d, x: d.affine(x - 0.5, x),
    "clip": lambda d, x: d.clip(high=3 * x),
    "truncate": lambda d, x: d.truncate(-3 * x),
    "rebin": lambda d, x: d.affine(1, x).rebin(TARGET),
    "mix": lambda d, x: mix([d, d.affine(2)], TARGET, [x, 1]),
    "cat": lambda d, x: cat([d, d.affine(x)]),
    "from_quantiles": lambda d, x: Bars.from_quantiles([0, 0.2, 0.5, 0.7, 0.9], d.logits),
    "from_samples": lambda d, x: Bars.from_samples(d.logits, d.probs, dim=1),
    "subdivide": lambda d, x: make_bars(subdivide(get_rows(d), False)),
}


@pytest.mark.parametrize("name", EXPORTABLE)
def test_operation_exports_with_dynamic_batch(name):
    class Model(torch.nn.Module):
        def forward(self, logits, values):
            return EXPORTABLE[name](Bars(logits, BORDERS, (False, True)), values).crps(0.3)

    def make_inputs(row_count):
        return torch.randn(row_count, 5).double(), torch.rand(row_count).double()

    shapes = [{0: torch.export.Dim("rows")}] * 2
    exported = torch.export.export(Model(), make_inputs(3), dynamic_shapes=shapes).module()
    for inputs in map(make_inputs, (1, 5, 8)):
        torch.testing.assert_close(exported(*inputs), Model()(*inputs))


# Of a distribution, and a Python float between 0 and 1.
WITH_FLOATS = {
    "affine": lambda d, x: d.affine(-x, x),
    "clip": lambda d, x: d.clip(-x, x),
    "truncate": lambda d, x: d.truncate(high=x),
    "mix": lambda d, x: mix([d, d.affine(2)], TARGET, [x, 1 - x]),
    "from_quantiles": lambda d, x: Bars.from_quantiles([x / 2, 0.5, 0.9], d.logits[:, :3]),
}


@pytest.mark.parametrize("name", WITH_FLOATS)
def test_operation_does_not_recompile_for_each_float(name):
    def compute_score(logits, value):
        return WITH_FLOATS[name](Bars(logits, BORDERS, tails=False), value).mean

    torch.compiler.reset()
    logits = torch.randn(3, 5).double()
    compiled = torch.compile(compute_score, fullgraph=True, backend="aot_eager")
    for value in (0.2, 0.25):  # the second value makes the argument symbolic
        compiled(logits, value)
    with torch.compiler.set_stance("fail_on_recompile"):
        for value in (0.1, 0.35, 0.8):
            torch.testing.assert_close(compiled(logits, value), compute_score(logits, value))
