"""Recomputes the expected values and tolerances of cases.json from the inputs that it lists.

To add a case, add a line with its inputs. Then, in tests/, run `python -m oracle.regenerate`.
"""

import json
import math
from pathlib import Path

import numpy as np

from oracle.cases import load_cases
from oracle.oracle import BarOracle, mp

PATH = Path(__file__).with_name("cases.json")
ACCURACY = {"float32": 4e-6, "float64": 1e-13}
UNDERFLOW = {"float32": 1e-34, "float64": 1e-300}
SUMMARIES = ("mean", "variance", "entropy")


def compute_exact(case, oracle, argument):
    if oracle is None:
        return mp.nan
    if case["op"] in SUMMARIES:
        return getattr(oracle, case["op"])()
    if case["op"] == "shortfall":
        return oracle.shortfall(mp.mpf(argument), case["upper"])
    return getattr(oracle, case["op"])(argument)


def get_relative_tolerance(probability, dtype):
    """The tolerance grows with the rounding of a small mass's exponent."""
    return ACCURACY[dtype] * (1 + abs(mp.log(probability)) / 16) if probability else 0


def get_rounding_error(value, dtype):
    return 2 * float(np.spacing(np.abs(np.array(float(value), dtype))))


def get_absolute_tolerance(case, oracle, argument, value, dtype):
    op, accuracy = case["op"], ACCURACY[dtype]
    if not mp.isfinite(value):
        return 0
    if op in ("cdf", "sf", "pi"):
        return value * get_relative_tolerance(value, dtype) + UNDERFLOW[dtype]
    if op in ("log_prob", "entropy"):
        return accuracy * (1 + abs(value))
    if op == "mean":
        return accuracy * mp.sqrt(oracle.variance()) + 2 * get_rounding_error(value, dtype)
    if op == "ei":
        span = oracle.b[-1] - oracle.b[0]
        return value * get_relative_tolerance(oracle.sf(argument), dtype) + UNDERFLOW[dtype] * span
    if op == "shortfall":
        quantile = (oracle.isf if case["upper"] else oracle.icdf)(argument)
        rounding = 4 * get_rounding_error(max(abs(value), abs(quantile)), dtype)
        return abs(quantile - value) * get_relative_tolerance(argument, dtype) + rounding
    return accuracy * value


def get_quantile_bounds(case, oracle, level, value, dtype):
    """The exact quantiles at the levels that are off by the relative error of the nearer side."""
    if not mp.isfinite(value) or level in (0, 1):
        return value, value
    tail_probability = min(mp.mpf(level), 1 - mp.mpf(level))
    error = (
        0
        if case["convention"] and is_tie(oracle, case, level)
        else tail_probability * get_relative_tolerance(tail_probability, dtype)
    )
    low, high = sorted(compute_exact(case, oracle, level + sign * error) for sign in (-1, 1))
    # A quantile is rounded at the size of the adjacent borders.
    above = min(max(np.searchsorted(case["borders"], float(value)), 1), oracle.K)
    rounding = get_rounding_error(
        max(abs(value), *np.abs(case["borders"][above - 1 : above + 1])), dtype
    )
    return low - rounding, high + rounding


def is_tie(oracle, case, level):
    """Whether the level is exactly the cumulative mass at a border, where a convention decides."""
    return level * oracle.total in (oracle.before if case["op"] == "icdf" else oracle.after)


def make_oracle(case, logits):
    try:
        return BarOracle(case["borders"], logits, case["tails"])
    except ValueError:  # the row is no distribution
        return None


def to_json(value):
    return float(value) if math.isfinite(value) else str(float(value))


def compute_results(case):
    oracles = [make_oracle(case, logits) for logits in case["logits"]]
    if case["op"] == "rebin":
        expected = [list(map(to_json, oracle.rebin(case["args"]))) for oracle in oracles]
        tol = {
            dtype: {"rtol": float(f"{5 * accuracy:.3g}"), "atol": UNDERFLOW[dtype]}
            for dtype, accuracy in ACCURACY.items()
        }
        return {"expected": expected, "tol": tol}

    arguments = [None] if case["op"] in SUMMARIES else case["args"].tolist()
    cells = [[(oracle, x, compute_exact(case, oracle, x)) for x in arguments] for oracle in oracles]

    def make_table(function):
        return [[to_json(function(*cell)) for cell in row] for row in cells]

    def make_tolerance(dtype):
        if case["op"] in ("icdf", "isf"):
            return {
                "lo": make_table(lambda *cell: get_quantile_bounds(case, *cell, dtype)[0]),
                "hi": make_table(lambda *cell: get_quantile_bounds(case, *cell, dtype)[1]),
            }
        atol = make_table(
            lambda *cell: float(f"{float(get_absolute_tolerance(case, *cell, dtype)):.3g}")
        )
        return {"rtol": 0, "atol": atol}

    expected = make_table(lambda oracle, argument, value: value)
    return {"expected": expected, "tol": {dtype: make_tolerance(dtype) for dtype in ACCURACY}}


def regenerate_text():
    """The file's new text."""
    document = json.loads(PATH.read_text())
    lines = [
        json.dumps(listed | compute_results(case), separators=(",", ":"), allow_nan=False)
        for listed, case in zip(document["cases"], load_cases(PATH), strict=True)
    ]
    arrays = json.dumps(document["arrays"], separators=(",", ":"))
    return '{"cases":[\n' + ",\n".join(lines) + '\n],"arrays":' + arrays + "}\n"


if __name__ == "__main__":
    PATH.write_text(regenerate_text())
