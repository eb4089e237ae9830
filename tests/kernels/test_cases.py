"""The reference table, computed at 50 digits."""

from pathlib import Path

import pytest
import torch

import oracle.cases
from bardist import Bars

CASES = oracle.cases.load_cases(Path(oracle.cases.__file__).with_suffix(".json"))


def evaluate_case(bars, case, args):
    op, column = case["op"], args[:, None]
    if op in ("mean", "variance"):
        return getattr(bars, op)
    if op == "entropy":
        return bars.entropy()
    if op == "rebin":
        return bars.rebin(args).logits.double().exp()
    if op == "shortfall":
        return bars.expected_shortfall(column, upper=case["upper"]).T
    return getattr(bars, {"pi": "sf", "ei": "expected_improvement"}.get(op, op))(column).T


@pytest.mark.parametrize("float64_borders", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_kernels_match_reference_table(case, float64_borders, dtype, device):
    logits, args = (
        torch.tensor(case[key], dtype=dtype, device=device) for key in ("logits", "args")
    )
    borders = torch.tensor(case["borders"], device=device)
    bars = Bars(logits, borders if float64_borders else borders.to(dtype), case["tails"])
    actual = evaluate_case(bars, case, args).cpu().numpy()
    assert oracle.cases.compute_error_ratio(case, actual, str(dtype).removeprefix("torch.")) <= 1
