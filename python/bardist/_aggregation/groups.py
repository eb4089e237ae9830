"""Converts a `groups` argument, one label for each row, to integer codes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Groups = Iterable[Hashable] | Tensor


def encode_groups(
    groups: Groups, row_count: int, known_labels: Sequence[Any] | None = None
) -> tuple[list[Any], Tensor]:
    """The sorted distinct labels, and each row's index into them as a CPU tensor.

    With `known_labels`, the indices refer to those, and any other label raises.
    """
    row_labels = _to_list(groups)
    if len(row_labels) != row_count:
        raise ValueError(
            f"groups must have one label for each of the {row_count} rows, got {len(row_labels)}"
        )
    try:
        distinct = set(row_labels)
        if missing := [label for label in distinct if _is_missing(label)]:
            raise ValueError(
                f"groups has missing labels ({missing[0]!r}); drop those rows or give them a label"
            )
        labels = sorted(distinct) if known_labels is None else list(known_labels)
    except TypeError as error:
        raise TypeError(f"the labels in groups must be hashable and sortable: {error}") from None
    codes = {label: code for code, label in enumerate(labels)}
    if unseen := distinct - codes.keys():
        raise ValueError(
            f"groups has the label {min(unseen, key=repr)!r}, which no held-out row has"
        )
    return labels, torch.tensor([codes[label] for label in row_labels], dtype=torch.int64)


def _to_list(groups: Any) -> list[Any]:
    if isinstance(groups, (str, bytes)) or not hasattr(groups, "__iter__"):
        raise TypeError(f"groups must be a sequence with one label for each row, got {groups!r}")
    if not hasattr(groups, "ndim"):
        return [label.item() if isinstance(label, Tensor) else label for label in groups]
    if groups.ndim != 1 and tuple(groups.shape[1:]) != (1,):
        raise ValueError(f"groups must be one-dimensional, got shape {tuple(groups.shape)}")
    array = groups if isinstance(groups, Tensor) else np.asanyarray(groups)
    if isinstance(array, np.ndarray) and array.dtype.kind == "M":
        array = array.astype("datetime64[us]")  # `tolist` gives `datetime` objects for this unit
    return list(array.reshape(-1).tolist())


def _is_missing(label: Any) -> bool:
    """Whether it is `None`, NaN, `NaT` or `pandas.NA`, or a tuple that contains one."""
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    is_equal = label == label
    return label is None or not isinstance(is_equal, (bool, np.bool_)) or not is_equal
