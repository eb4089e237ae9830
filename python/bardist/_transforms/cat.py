"""`bardist.cat`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from bardist._core.rows import Rows
from bardist._ops.mps import get_value_device
from bardist._transforms.buckets import (
    extend_tail_flags,
    fold_into_logits,
    get_tail_flags,
    insert_empty_buckets,
)
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.memory import concatenate


def cat(members: Sequence[Rows], dim: int = 0) -> Rows:
    """Join batches along one of their dimensions. No row's distribution changes."""
    dim = _check_members(members, dim)
    dtype = functools.reduce(torch.promote_types, (rows.logits.dtype for rows in members))
    tails = (
        any(get_tail_flags(rows)[0] for rows in members),
        any(get_tail_flags(rows)[1] for rows in members),
    )
    members = [extend_tail_flags(rows, tails) for rows in members]
    bucket_count = max(rows.buckets for rows in members)
    # The padding goes inside the last bucket, which may be a tail.
    members = [
        insert_empty_buckets(rows, rows.buckets - 1, bucket_count - rows.buckets)
        for rows in members
    ]

    value_device = get_value_device(members[0].logits)
    all_borders = [rows.borders.to(value_device) for rows in members]
    weights_differ, borders_differ = _compare_vectors(
        [rows.log_weights for rows in members], all_borders
    )
    if weights_differ or any(rows.temperature != members[0].temperature for rows in members):
        members = [
            fold_into_logits(rows._replace(logits=rows.logits.to(dtype))) for rows in members
        ]
    logits = concatenate([rows.logits for rows in members], dim)
    if borders_differ:
        pairs = zip(all_borders, members, strict=True)
        borders = concatenate([each.expand(*rows.batch_shape, -1) for each, rows in pairs], dim)
    else:
        dtypes = (each.dtype for each in all_borders)
        borders = all_borders[0].to(functools.reduce(torch.promote_types, dtypes))
    return members[0]._replace(logits=logits, borders=borders).broadcast()


def _check_members(members: Sequence[Rows], dim: int) -> int:
    """Return `dim` as a non-negative index."""
    if not members:
        raise ValueError("cat needs at least one member")
    shape, device = members[0].batch_shape, members[0].logits.device
    if not shape:
        raise ValueError("cat needs a batch dimension; give a single forecast one with d[None]")
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"dim {dim} is out of range for the batch shape {tuple(shape)}")
    dim %= len(shape)
    for rows in members:
        other = rows.batch_shape
        if len(other) != len(shape) or (*other[:dim], shape[dim], *other[dim + 1 :]) != shape:
            raise ValueError(
                f"the members' batch shapes may differ only in dimension {dim}, but are "
                f"{tuple(shape)} and {tuple(other)}"
            )
        if rows.logits.device != device:
            raise ValueError(
                f"the members must be on one device, but are on {device} and {rows.logits.device}"
            )
    return dim


def _compare_vectors(*groups: Sequence[Tensor | None]) -> list[bool]:
    """For each group, False only if its entries are all None or all equal vectors."""
    results = [_find_difference(group) for group in groups]
    masks = [result for result in results if isinstance(result, Tensor)]
    flags = iter(DeferredChecks().read_flags(*masks))
    return [next(flags) if isinstance(result, Tensor) else result for result in results]


def _find_difference(group: Sequence[Tensor | None]) -> Tensor | bool:
    """A mask of the differing values, or a bool if the values need no comparison."""
    vectors = [entry for entry in group if entry is not None and entry.ndim == 1]
    if len(vectors) < len(group):
        return any(entry is not None for entry in group)
    first = vectors[0]
    masks = [vector.to(first.device) != first for vector in vectors if vector is not first]
    return torch.cat(masks) if masks else False
