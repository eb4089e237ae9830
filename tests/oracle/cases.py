"""Reader and checker for the case files.

A file is ``{"arrays": {name: {"shape": [...], "f32": base64}}, "cases": [...]}``, strict JSON.
``f32`` is little-endian float32 in C order. Non-finite numbers are "inf", "-inf", "nan".
Every input is exactly representable in float32. A case has:

name, op    op is log_prob, cdf, sf, icdf, isf, mean, variance, entropy, crps, ei, pi,
            shortfall (with a boolean ``upper``) or rebin
tails       whether the outer buckets are half-normal
borders     [K+1]; borders, logits and args are each a list or the name of an array
logits      [R, K]
args        [N] points, levels or target borders, shared by all rows; [] if op takes none
expected    [R, N]; [R, 1] without args; [R, N-1] for rebin
convention  true if the answer rests on a documented choice (ties, atoms, NaN, levels 0 and 1)
tol         {"float32": t, "float64": t}, with t either {"rtol", "atol"} (atol a number or
            shaped like expected) or, for quantiles, an accepted interval {"lo", "hi"}

Non-finite expected values must match exactly. An invalid row expects NaN in that row only.
"""

import base64
import json
from pathlib import Path

import numpy as np


def load_cases(path):
    """The cases of a file, with borders, logits, args and expected as float64 arrays."""
    document = json.loads(Path(path).read_text())
    arrays = {
        name: np.frombuffer(base64.b64decode(a["f32"]), "<f4").reshape(a["shape"])
        for name, a in document["arrays"].items()
    }
    for case in document["cases"]:
        for key in ("borders", "logits", "args", "expected"):
            value = case.get(key, [])
            case[key] = np.array(arrays[value] if isinstance(value, str) else value, float)
    return document["cases"]


def compute_error_ratio(case, actual, dtype):
    """The worst error as a multiple of the tolerance; the case passes if it is at most 1."""
    expected, tol = case["expected"], case["tol"][dtype]
    actual = np.asarray(actual, float).reshape(expected.shape)
    with np.errstate(all="ignore"):
        if "lo" in tol:
            margin = np.where(
                actual < expected,
                expected - np.array(tol["lo"], float),
                np.array(tol["hi"], float) - expected,
            )
        else:
            margin = np.array(tol["atol"], float) + tol["rtol"] * np.abs(expected)
        ratio = np.abs(actual - expected) / margin
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return float(np.where(is_equal, 0, np.where(np.isfinite(ratio), ratio, np.inf)).max())
