"""Borders on which every member of a mixture keeps its distribution."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bardist._core.inputs import drop_broadcast_dims
from bardist._core.rows import Rows, Tails
from bardist._ops.checks import check_device
from bardist._ops.mps import to_float64
from bardist._transforms.buckets import get_tail_flags, join_columns
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.tails import TAIL_BUCKETS, get_tail_borders

# Per-row borders are processed in blocks, so that temporaries are a small fraction of the result.
MIN_BLOCK_ELEMENTS, BLOCKS_PER_MEMBER = 2**17, 16


class _Grid(NamedTuple):
    borders: Tensor  # [K + 1] or [rows, K + 1]
    tails: Tails

    def get_outer_borders(self, upper: bool) -> Tensor:
        """`[..., 2]`: the inner and the outer border of the outer bucket on that side."""
        return self.borders[..., -2:] if upper else self.borders[..., :2].flip(-1)


def get_union_block_rows(row_count: int, column_count: int, member_count: int) -> int:
    min_rows = math.ceil(MIN_BLOCK_ELEMENTS / column_count)
    return max(min_rows, row_count // (BLOCKS_PER_MEMBER * member_count))


def compute_union(
    members: Sequence[Rows], checks: DeferredChecks, masks: Sequence[Tensor]
) -> tuple[Tensor, list[bool]]:
    """All the members' borders, with one zero-width bucket wherever a member has any.

    A tail that all members have in common stays one bucket. Other tails become uniform buckets, and
    one more outer bucket takes their remaining mass.

    Its only synchronization also runs `checks`, and reads whether each of `masks` has a true entry.
    """
    first = members[0]
    for rows in members:
        check_device("every member", rows.logits, first.logits)
    if all(
        rows.borders is first.borders and get_tail_flags(rows) == get_tail_flags(first)
        for rows in members
    ):
        return first.borders, checks.read_flags(*masks)

    grids, batch_shape = _flatten_grids(members)
    changes = [_find_differences(grids), *(_needs_split(grids, upper) for upper in (False, True))]
    if first.borders.is_cpu and not any(DeferredChecks().read_flags(*changes)):  # saves the sorts
        return first.borders, checks.read_flags(*masks)

    # The first pass finds the width of the result, and the second writes it.
    blocks = list(_split_grids(grids, math.prod(batch_shape)))
    widths = [_sort_borders(block, (True, True))[1].sum(-1).flatten() for block in blocks]
    maxima = checks.read_sizes("mix without borders=", torch.cat(widths), *changes, *masks)
    width, (differs, lower, upper, *flags) = int(maxima[0]), map(bool, maxima[1:])
    if not (differs or lower or upper):
        return first.borders, flags

    union, start = None, 0
    for block in blocks:
        borders, is_kept = map(torch.atleast_2d, _sort_borders(block, (lower, upper)))
        if union is None:
            union = borders.new_empty(math.prod(batch_shape), max(width, 2))
        _compact_borders(borders, is_kept, union[start : start + len(borders)])
        start += len(borders)
    assert union is not None
    return union.view(*batch_shape, union.shape[-1]), flags


def _flatten_grids(members: Sequence[Rows]) -> tuple[list[_Grid], torch.Size]:
    """Each member's borders with at most one batch dimension, and their common batch shape."""
    distinct = [drop_broadcast_dims(rows.borders.detach()) for rows in members]
    batch_shape = torch.broadcast_tensors(*(borders[..., 0] for borders in distinct))[0].shape
    flat = [x if x.ndim == 1 else x.expand(*batch_shape, -1).flatten(0, -2) for x in distinct]
    pairs = zip(flat, members, strict=True)
    return [_Grid(borders, get_tail_flags(rows)) for borders, rows in pairs], batch_shape


def _split_grids(grids: Sequence[_Grid], row_count: int) -> Iterator[list[_Grid]]:
    column_count = sum(grid.borders.shape[-1] + TAIL_BUCKETS * sum(grid.tails) for grid in grids)
    block_rows = get_union_block_rows(row_count, column_count, len(grids))
    for start in range(0, max(row_count, 1), block_rows):
        yield [
            _Grid(borders[start : start + block_rows] if borders.ndim > 1 else borders, tails)
            for borders, tails in grids
        ]


def _find_differences(grids: Sequence[_Grid]) -> Tensor:
    first = grids[0].borders
    if any(grid.borders.shape[-1] != first.shape[-1] for grid in grids):
        return first.new_ones((), dtype=torch.bool)
    return torch.stack([(grid.borders != first).any() for grid in grids[1:]])


def _needs_split(grids: Sequence[_Grid], upper: bool) -> Tensor:
    """`[..., 1]`: the rows in which a member has that tail flag, and another differs there."""
    has_flag = [grid.tails[upper] for grid in grids]
    if not all(has_flag):
        return grids[0].borders.new_full((1,), any(has_flag), dtype=torch.bool)
    first = grids[0].get_outer_borders(upper)
    differences = (grid.get_outer_borders(upper) != first for grid in grids)
    return join_columns(*differences).any(-1, keepdim=True)


def _sort_borders(grids: Sequence[_Grid], sides: Tails) -> tuple[Tensor, Tensor]:
    """All borders in ascending order, with those that discretize the tails on `sides`.

    Also returns which to keep: each distinct value, and a second copy at a point mass.
    """
    parts = [grid.borders for grid in grids]
    repeats = [pad(borders[..., 1:] == borders[..., :-1], (1, 0)) for borders in parts]
    for upper in (False, True):
        if sides[upper] and any(grid.tails[upper] for grid in grids):
            tail_borders, is_repeat = _discretize_tails(grids, upper)
            parts.append(tail_borders)
            repeats.append(is_repeat)
    # In a stable sort, the first of each run of equal values is no repeat.
    borders, order = join_columns(*parts).sort(dim=-1, stable=True)
    is_repeat = join_columns(*repeats).expand_as(order).gather(-1, order)
    is_distinct = pad(borders[..., 1:] > borders[..., :-1], (1, 0), value=True)
    repeat_count = is_repeat.cumsum(-1, dtype=torch.int32)
    count_in_run = repeat_count - (repeat_count * is_distinct).cummax(-1).values
    return borders, is_distinct | (is_repeat & (count_in_run == 1))


def _discretize_tails(grids: Sequence[_Grid], upper: bool) -> tuple[Tensor, Tensor]:
    """The additional borders on one side, and which of them must repeat an existing border.

    In a row that needs no split, all are copies of an existing border.
    """
    sign, is_split = 1 if upper else -1, _needs_split(grids, upper)
    buckets = [to_float64(grid.get_outer_borders(upper)) for grid in grids]
    tails = [
        get_tail_borders(*bucket.split(1, -1))
        for bucket, grid in zip(buckets, grids, strict=True)
        if grid.tails[upper]
    ]
    # The new outer bucket is as wide as the widest last bucket of a tail. A row without a tail
    # gets one of zero width, and so stays bounded.
    end = (sign * join_columns(*(x[..., -1:] for x in buckets + tails))).amax(-1, keepdim=True)
    width = (sign * join_columns(*(x[..., -2:].diff() for x in tails))).amax(-1, keepdim=True)
    next_end = end.nextafter(end.new_full((), math.inf))
    outer = sign * torch.where(width > 0, torch.maximum(end + width, next_end), end)
    borders = torch.where(is_split, join_columns(*tails, outer), buckets[0][..., :1])
    return borders, pad(is_split & (width == 0), (borders.shape[-1] - 1, 0))


def _compact_borders(borders: Tensor, is_kept: Tensor, out: Tensor) -> None:
    """Shorter rows repeat their second border, which leaves the outer buckets unchanged."""
    index = is_kept.cumsum(-1).sub_(1)
    padding = out.shape[-1] - 1 - index[:, -1:]
    out.copy_(borders.gather(-1, (index == 0).sum(-1, keepdim=True)))
    # A value that is not kept overwrites an equal one.
    out.scatter_(-1, torch.where(index > 0, index + padding, 0), borders)
