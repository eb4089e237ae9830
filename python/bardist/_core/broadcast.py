"""Broadcasts points against a batch without repeating any row."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def broadcast(
    query: Callable[[Tensor], Tensor], values: Tensor, batch: torch.Size, has_pairs: bool = False
) -> Tensor:
    """Apply `query`, which maps [n] or [*batch, n] to [*batch, n], in torch's broadcasting.

    With `has_pairs`, it gives two results for each value, and they form a last dimension.
    """
    # The usual shapes skip the general case, which takes longer than a small kernel.
    if not has_pairs and values.ndim == len(batch) + 1:
        if values.shape[1:] == batch:
            if len(batch) == 1:
                return query(values.t()).t()
            return query(values.movedim(0, -1)).movedim(-1, 0)
        if values.shape[1:] == (1,) * len(batch):
            return query(values.flatten()).movedim(-1, 0)

    rank = max(values.ndim, len(batch))
    batch_sizes = [1] * (rank - len(batch)) + list(batch)
    value_sizes = [1] * (rank - values.ndim) + list(values.shape)
    # Where the batch has size 1, the values are further points for the same rows.
    row_dims = [dim for dim in range(rank) if batch_sizes[dim] != 1]
    point_dims = [dim for dim in range(rank) if batch_sizes[dim] == 1]
    if any(value_sizes[dim] != 1 and value_sizes[dim] != batch_sizes[dim] for dim in row_dims):
        raise ValueError(
            f"values of shape {tuple(values.shape)} do not broadcast against the batch shape "
            f"{tuple(batch)}; to evaluate every row at each value, give them a dimension of their "
            "own, as in values[:, None]"
        )
    row_sizes = [batch_sizes[dim] for dim in row_dims]
    point_sizes = [value_sizes[dim] for dim in point_dims]
    count, order = math.prod(point_sizes), row_dims + point_dims

    if all(value_sizes[dim] == 1 for dim in row_dims):
        points = values.reshape(count)
    else:
        per_row = values.reshape(value_sizes).permute(order).expand(row_sizes + point_sizes)
        points = per_row.reshape(*batch, count)
    result = query(points).reshape(row_sizes + point_sizes + [2] * has_pairs)
    return result.permute([order.index(dim) for dim in range(rank)] + [rank] * has_pairs)
