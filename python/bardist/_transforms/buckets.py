"""Steps that rearrange a row's buckets, used by several operations."""

import math

import torch
from torch import Tensor

from bardist._C import MAX_BUCKETS
from bardist._core.quantities import log_probs
from bardist._core.rows import Rows, Tails
from bardist._ops.mps import get_value_device
from bardist._transforms.memory import (
    allocate_if_large,
    concatenate,
    convert_to_float64,
    get_block_rows,
    is_large,
    split_into_blocks,
)

MAX_POINT_MASSES = MAX_BUCKETS // 2  # an empty bucket lies between each two


def get_float64_borders(rows: Rows) -> Tensor:
    """The borders in float64, which represents a bound or a shift exactly."""
    return convert_to_float64(rows.borders)


def get_tail_flags(rows: Rows) -> Tails:
    """`rows.tails`, except that a single bucket has no tails."""
    return rows.tails if rows.buckets > 1 else (False, False)


def join_columns(*columns: Tensor) -> Tensor:
    """Concatenate along the last dimension, and broadcast the others."""
    batch_shape = torch.broadcast_tensors(*(part[..., :0] for part in columns))[0].shape[:-1]
    return torch.cat([part.expand(*batch_shape, -1) for part in columns], -1)


def split_rows(rows: Rows, block_rows: int) -> list[Rows]:
    """Blocks of the flattened batch.

    `split` has one gradient for all blocks, where each slice would have one of the full size.
    """
    rows = rows.reshape((math.prod(rows.batch_shape),))
    logits = rows.logits.split(block_rows)
    if rows.shares_borders:
        return [rows._replace(logits=block) for block in logits]
    blocks = zip(logits, rows.borders.split(block_rows), strict=True)
    return [rows._replace(logits=block, borders=borders) for block, borders in blocks]


def fold_into_logits(rows: Rows) -> Rows:
    """The same distribution without a temperature or log-weights."""
    if rows.log_weights is None and rows.temperature == 1:
        return rows
    return Rows(log_probs(rows), rows.borders, None, 1.0, rows.tails)


def scale_masses(rows: Rows, log_factors: Tensor) -> Rows:
    """Multiply the buckets' masses by `exp(log_factors)`.

    `log_factors` is `[K]`, or else `[*batch, K]` and may be overwritten.
    """
    if log_factors.ndim == 1:
        if rows.log_weights is not None:
            log_factors = log_factors + rows.log_weights.to(log_factors.device)
        return rows._replace(log_weights=log_factors)
    log_factors = cast_like_logits(log_factors, rows)
    if not is_large(log_factors.shape, log_factors.dtype, rows.logits, log_factors):
        logits = _normalize_remaining(rows, log_factors).add_(log_factors)
        return Rows(logits, rows.borders, None, 1.0, rows.tails)
    for logits, block in split_into_blocks(rows.logits, log_factors):
        block.add_(_normalize_remaining(rows._replace(logits=logits), block))
    return Rows(log_factors, rows.borders, None, 1.0, rows.tails)


def _normalize_remaining(rows: Rows, log_factors: Tensor) -> Tensor:
    """Log-probabilities among the buckets that keep mass: precise, however small that mass is."""
    # This multiple of the factors adds only their -inf, and a NaN logit still invalidates its row.
    tiny = torch.finfo(log_factors.dtype).tiny
    return log_probs(rows._replace(logits=torch.add(rows.logits, log_factors, alpha=tiny)))


def cast_like_logits(values: Tensor, rows: Rows) -> Tensor:
    """On the logits' device, in the precision of sums over a row."""
    return values.to(torch.promote_types(rows.logits.dtype, torch.float32)).to(rows.logits.device)


def repeat_outer_buckets(rows: Rows, lower_count: int, upper_count: int, borders: Tensor) -> Rows:
    """Add copies of the first and of the last logit, to match the new `borders`."""

    def repeat_ends(values: Tensor) -> Tensor:
        first = values[..., :1].expand(*values.shape[:-1], lower_count)
        last = values[..., -1:].expand(*values.shape[:-1], upper_count)
        return concatenate([first, values, last])

    if lower_count == upper_count == 0:
        return rows._replace(borders=borders)
    log_weights = None if rows.log_weights is None else repeat_ends(rows.log_weights)
    return rows._replace(logits=repeat_ends(rows.logits), borders=borders, log_weights=log_weights)


def insert_empty_buckets(rows: Rows, index: int, count: int) -> Rows:
    """Add `count` buckets without mass or width at border `index`."""

    def insert(values: Tensor, fill: Tensor) -> Tensor:
        fill = fill.expand(*values.shape[:-1], count)
        return concatenate([values[..., :index], fill, values[..., index:]])

    if count == 0:
        return rows
    logits, borders, log_weights = rows.logits, rows.borders, rows.log_weights
    return rows._replace(
        logits=insert(logits, logits.new_full((1,), -math.inf)),
        borders=insert(borders, borders[..., index, None]),
        log_weights=None if log_weights is None else insert(log_weights, log_weights.new_zeros(1)),
    )


def extend_tail_flags(rows: Rows, tails: Tails) -> Rows:
    """The same distribution with more tail flags: each new tail is an empty, zero-width bucket."""
    lower, upper = get_tail_flags(rows)
    rows = insert_empty_buckets(rows, rows.buckets, int(tails[1] and not upper))
    rows = insert_empty_buckets(rows, 0, int(tails[0] and not lower))
    return rows._replace(tails=tails)


def flip_buckets(rows: Rows) -> Rows:
    """The buckets in reverse order, for borders that a decreasing function has mapped."""
    log_weights = None if rows.log_weights is None else rows.log_weights.flip(0)
    tails = (rows.tails[1], rows.tails[0])
    return Rows(rows.logits.flip(-1), rows.borders.flip(-1), log_weights, rows.temperature, tails)


def flip_descending_rows(
    rows: Rows, is_descending: Tensor, any_descending: float, any_ascending: float
) -> Rows:
    """Flip the rows whose borders descend. The two flags summarize the mask on the host."""
    if not any_descending:
        return rows
    if not any_ascending:
        return flip_buckets(rows)
    has_tail = any(get_tail_flags(rows))
    if rows.log_weights is not None:
        rows = fold_into_logits(rows)
    rows = extend_tail_flags(rows, (has_tail, has_tail))
    logits, borders = (_flip_where(values, is_descending) for values in (rows.logits, rows.borders))
    return rows._replace(logits=logits, borders=borders)


def _flip_where(values: Tensor, mask: Tensor) -> Tensor:
    mask, column_count = mask.to(values.device), values.shape[-1]
    out = allocate_if_large(values.shape, values.dtype, values, mask)
    if out is None:
        return torch.where(mask[..., None], values.flip(-1), values)
    # A few rows at a time, whose flipped copy stays in the cache.
    flat = out.copy_(values).view(-1, column_count)
    indices = mask.expand(values.shape[:-1]).flatten().nonzero()[:, 0]
    for index in indices.split(get_block_rows(column_count, values)):
        flat.index_copy_(0, index, flat.index_select(0, index).flip(-1))
    return out


def has_mass(rows: Rows) -> Tensor:
    """`[*batch, K]`, on the borders' device: which buckets are not masked."""
    is_unmasked = (rows.logits > -math.inf).to(get_value_device(rows.logits))
    if rows.log_weights is None:
        return is_unmasked
    return is_unmasked & (rows.log_weights.to(is_unmasked.device) > -math.inf)


def make_point_masses(positions: Tensor, logits: Tensor) -> Rows:
    """One point mass for each of the sorted `positions`, with an empty bucket between each two."""
    interleaved = logits.new_full((*logits.shape[:-1], 2 * logits.shape[-1] - 1), -math.inf)
    interleaved[..., ::2] = logits
    borders = torch.stack([positions, positions], -1).flatten(-2)
    return Rows(interleaved, borders, None, 1.0, (False, False))
