"""The options under which the regressor is compared with TabPFN's, and the comparison."""

import numpy as np
import torch

from bardist.tabpfn import FullSupportBarDistribution
from tables import (
    DOWNSAMPLE,
    TWO_FOLDS,
    make_claims_table,
    make_linear_table,
)


def make_positive_table():
    X, y = make_linear_table()
    return X, np.exp(y)


def make_offset_table():
    X, y = make_linear_table()
    return X, y + 1000


def make_transform_options(*names, **config):
    return {"inference_config": {"REGRESSION_Y_PREPROCESS_TRANSFORMS": names, **config}}


OPTIONS = {
    "default": (make_linear_table, {"n_estimators": 8}),
    "one_member": (make_linear_table, {"n_estimators": 1}),
    "low_memory": (make_linear_table, {"fit_mode": "low_memory"}),
    "low_memory_subsampled": (
        make_claims_table,
        {"fit_mode": "low_memory", "inference_config": DOWNSAMPLE},
    ),
    "cache": (make_linear_table, {"fit_mode": "fit_with_cache"}),
    "average_before_softmax": (make_linear_table, {"average_before_softmax": True}),
    "temperature": (make_linear_table, {"softmax_temperature": 1.4}),
    "float64": (make_linear_table, {"inference_precision": torch.float64}),
    "flip": (
        make_positive_table,
        {
            "n_estimators": 4,
            **make_transform_options(None, "log", REGRESSION_TARGET_SIGN_FLIP=True),
        },
    ),
    "cancelled_buckets": (make_positive_table, make_transform_options("log", "safepower")),
    "collapsed_buckets": (
        make_linear_table,
        make_transform_options("quantile_norm", "quantile_uni"),
    ),
    "zero_inflated": (make_claims_table, {"presets": "zero_inflated"}),
    "zero_below_the_grid": (
        make_offset_table,
        make_transform_options(None, REGRESSION_READOUT="nonnegative_and_capped"),
    ),
    "downsampled": (make_claims_table, {"inference_config": DOWNSAMPLE}),
    "tuned": (
        make_claims_table,
        {
            "inference_config": DOWNSAMPLE | {"SUBSAMPLE_SAMPLES": 70},
            "tuning_config": {"calibrate_temperature": True, "calibrate_mean": True, **TWO_FOLDS},
        },
    ),
}


def assert_outputs_match(actual, expected, y):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in ("mean", "median", "mode", "quantiles"):
            assert_outputs_match(actual[name], expected[name], y)
    else:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.std(y), strict=True)


def align_tied_modes(expected, mode):
    """TabPFN's full output, with the mode nearest to `mode` where only rounding chose between them.

    A member's wide bucket gives the same density to all the buckets that it covers.
    """
    borders = expected["criterion"].borders.double()
    densities = (expected["logits"].double().softmax(-1) / borders.diff()).cpu().numpy()
    centres = ((borders[1:] + borders[:-1]) / 2).cpu().numpy()
    modes = expected["mode"].copy()
    for row, density in enumerate(densities):
        tied = centres[density >= density.max() * (1 - 2e-6)]
        if np.isclose(tied, modes[row], rtol=1e-6, atol=0).any():
            modes[row] = tied[abs(tied - mode[row]).argmin()]
    return expected | {"mode": modes}


def assert_full_matches(actual, expected, y):
    assert_outputs_match(actual, expected, y)
    assert type(actual["criterion"]) is FullSupportBarDistribution
    torch.testing.assert_close(actual["criterion"].borders, expected["criterion"].borders)
    torch.testing.assert_close(
        actual["logits"].exp(), expected["logits"].exp(), rtol=1e-4, atol=1e-9
    )
    assert actual["logits"][expected["logits"].isfinite()].isfinite().all()
    for sign in (-1, 1):
        far = torch.full_like(expected["logits"][:, 0], y.mean() + sign * 20 * y.std())
        finite = expected["criterion"](expected["logits"], far.double()).isfinite()
        assert actual["criterion"](actual["logits"], far)[finite].isfinite().all()
