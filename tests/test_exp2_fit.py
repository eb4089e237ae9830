"""The polynomials of 2^x in the kernels, against the script that fits them."""

import re
import runpy

import numpy as np
import pytest

from conftest import ROOT

HEADER = (ROOT / "csrc" / "math" / "exp_log.h").read_text("utf-8")
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "fit-exp2"))


def read_header_fit(dtype):
    """The coefficients, and the error that the comment before them states."""
    matches = re.findall(r"relative error below (\S+)\.\s[^;]*?polynomial\(\w+,([^)]*)\)", HEADER)
    error, coefficients = dict(zip((np.float32, np.float64), matches, strict=True))[dtype]
    return np.array(coefficients.split(","), dtype), float(error)


def test_double_coefficients_equal_fit():
    coefficients, _ = read_header_fit(np.float64)
    assert coefficients.tolist() == [float(exact) for exact in SCRIPT["fit_double"]()]


def test_float_coefficients_equal_fit_within_rounding():
    coefficients, _ = read_header_fit(np.float32)
    fit = np.array(SCRIPT["fit_float"](), np.float32)
    assert coefficients[1:].tolist() == fit[1:].tolist()
    assert abs(coefficients[0] - fit[0]) <= 3 * np.spacing(fit[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_polynomial_error_matches_header_comment(dtype):
    coefficients, stated = read_header_fit(dtype)
    assert 0.9 * stated < SCRIPT["largest_error"](coefficients.tolist()) < stated
