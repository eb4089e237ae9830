"""Checks of the estimators' input, where TabPFN would misread it or its error would be unclear."""

import datetime
from typing import Any

import numpy as np
import torch

from bardist.tabpfn._internals import TabPFNValidationError

_TIME_TYPES = (np.datetime64, np.timedelta64, datetime.date, datetime.timedelta)


def check_table(X: Any, y: Any = None, *, differentiable: bool = False) -> None:
    shape = _get_shape(X)
    if len(shape) > 2:
        raise TabPFNValidationError(
            f"X must have two dimensions, rows and features, but has the shape {shape}. Flatten "
            "each row's features with X.reshape(len(X), -1), or pass the tables one at a time."
        )
    check_unmasked(X=X, y=y)
    if differentiable or not torch.is_grad_enabled():
        return
    for name, values in (("X", X), ("y", y)):
        if isinstance(values, torch.Tensor) and values.requires_grad:
            raise TabPFNValidationError(
                f"{name} requires a gradient, which TabPFN's preprocessing does not propagate. "
                f"Pass {name}.detach(), or for gradients set differentiable_input=True and call "
                "fit_with_differentiable_input."
            )


def check_unmasked(**arguments: Any) -> None:
    """Reject masked entries: TabPFN drops a numpy mask, and reads the values under it."""
    for name, values in arguments.items():
        parts = values if isinstance(values, (list, tuple)) else [values]
        # `is_masked` alone would also match pandas' nullable arrays, which have a `_mask`.
        if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
            remedy = "Mark them as missing with np.ma.filled(X.astype(float), np.nan)"
            raise TabPFNValidationError(
                f"{name} has masked entries, and TabPFN would read the values under the mask. "
                f"{remedy if name == 'X' else 'Drop those rows'}."
            )


def check_numeric_target(y: Any) -> None:
    """Reject dates and durations, which numpy would cast to counts of an implicit unit."""
    if isinstance(y, torch.Tensor):
        return
    values = np.asarray(y)
    has_time_objects = values.dtype == object and any(
        isinstance(value, _TIME_TYPES) for value in values.flat
    )
    if values.dtype.kind in "mM" or has_time_objects:
        raise TabPFNValidationError(
            f"y must be numeric, but holds dates or durations (dtype {values.dtype}). Convert it "
            "to a unit of your choice, as in (y - origin) / np.timedelta64(1, 'D')."
        )


def _get_shape(X: Any) -> tuple[int, ...]:
    if isinstance(X, (list, tuple)):  # its first row is enough, and may hold any type
        first_row = X[0] if X else None
        if hasattr(first_row, "shape"):
            return (len(X), *_get_shape(first_row))
        return (len(X), *np.array(first_row, dtype=object).shape)
    return tuple(X.shape) if hasattr(X, "shape") else ()
