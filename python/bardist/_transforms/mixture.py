"""Averages of distributions on common borders."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bardist import _ops
from bardist._bars import Bars, Forecast, make_bars, unwrap_view
from bardist._core.inputs import Values, as_borders, as_tails, as_values
from bardist._core.rows import Rows, Tails, get_rows
from bardist._ops.checks import broadcasts_to, check_device
from bardist._ops.mps import to_float64
from bardist._transforms.arguments import scale_weights
from bardist._transforms.buckets import split_rows
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.memory import concatenate
from bardist._transforms.rebin import MassSum, TailInference, Weight, broadcast_target, rebin
from bardist._transforms.union import compute_union, get_union_block_rows


def mix(
    members: Iterable[Forecast],
    borders: Values | None = None,
    weights: Iterable[Values] | None = None,
    tails: bool | Tails | None = None,
) -> Bars:
    """The mixture of distributions with one batch shape.

    Args:
        members: Given `borders`, only one is held at a time, so a generator keeps the memory flat.
        borders: Those of the result, `[M + 1]` or `[*batch, M + 1]`. By default, the union of the
            members' borders.
        weights: One for each member: a number, or one value for each row. They need not sum to 1.
        tails: By default, each row has a tail on a side where one of its members has one.

    Example:
        >>> a, b = Bars([0.0], [0, 2]), Bars([0.0], [10, 12])
        >>> round(mix([a, b], weights=[0.3, 0.7]).mean.item(), 6)
        8.0
    """
    if borders is None:
        return _mix_on_union(_Members(members, weights), tails)
    return _mix_on_borders(_Members(members, weights), borders, tails, weights is None)


def arithmetic_mix(members: Iterable[Forecast], borders: Tensor, tails: bool | Tails) -> Bars:
    """`mix` with equal weights, for borders that cannot be misplaced weights."""
    return _mix_on_borders(_Members(members, None), borders, tails, may_be_weights=False)


def geometric_mix(members: Iterable[Forecast], borders: Tensor, tails: bool | Tails) -> Bars:
    """Like `arithmetic_mix`, but the mean is of the log-probabilities."""
    source, total = _Members(members, None), None
    for rows, _ in source:
        target, rows = broadcast_target(borders, rows)
        logits = rebin(rows, target, (False, False)).logits
        total = logits if total is None else total.add_(logits)
        del rows, logits
    if source.validates:
        source.checks.require_valid_borders(target)
    source.checks.read()
    logits = _ops.reweight(total, None, float(source.count), True)
    return source.make_result(Rows(logits, target, None, 1.0, as_tails(tails)))


def _mix_on_borders(
    members: _Members, borders: Values, tails: bool | Tails | None, may_be_weights: bool
) -> Bars:
    total, inference = None, TailInference()
    for rows, weight in members:
        if total is None:
            borders = as_borders(borders, rows.logits)
            if may_be_weights and isinstance(members.source, Sized):
                _reject_misplaced_weights(borders, len(members.source), members.batch_shape)
            target, rows = broadcast_target(borders, rows)
            total, batch_shape = MassSum(target), rows.batch_shape
            if members.validates:
                members.checks.require_valid_borders(target)
        elif rows.batch_shape != batch_shape:  # the borders have widened it
            rows = rows.expand(batch_shape)
        total.add(rows, weight)
        if tails is None:
            inference.add(rows, weight)
        del rows
    assert total is not None and isinstance(borders, Tensor)
    if may_be_weights:
        _reject_misplaced_weights(borders, members.count, members.batch_shape)
    result = Rows(total.compute_logits(members.get_divisor()), target, None, 1.0, (False, False))
    sides = inference.read_tails(result, members.checks) if tails is None else as_tails(tails)
    members.checks.read()
    return members.make_result(result._replace(tails=sides))


def _reject_misplaced_weights(borders: Tensor, member_count: int, batch_shape: torch.Size) -> None:
    if borders.shape[:1] == (member_count,) and (
        borders.ndim == 1 or borders.shape[1:] == batch_shape
    ):
        raise ValueError(
            f"borders has one entry for each of the {member_count} members, as weights would; pass "
            f"weights by keyword, or confirm these borders with weights=[1] * {member_count}"
        )


def _mix_on_union(members: _Members, tails: bool | Tails | None) -> Bars:
    terms, inference = list(members), TailInference()
    for rows, weight in terms:
        inference.add(rows, weight)
    masks = list(inference.get_masks())
    has_row_weights = isinstance(terms[0][1], Tensor)
    if has_row_weights:
        support = _compute_support(terms)
        masks.append(support != _compute_support([(rows, 1.0) for rows, _ in terms]))
    first = terms[0][0]
    union, flags = compute_union([rows for rows, _ in terms], members.checks, masks)
    target, _ = broadcast_target(union, first)

    if union is first.borders:
        logits = _sum_terms(terms, MassSum(target), members.get_divisor())
    else:
        logits = _sum_terms_in_blocks(terms, target, members.get_divisor())
    if has_row_weights and flags[2]:  # a member without weight must not widen a row's support
        target = target.clamp(*support.to(target.dtype).split(1, -1))
    sides = inference.get_tails(*flags[:2]) if tails is None else as_tails(tails)
    return members.make_result(Rows(logits, target, None, 1.0, sides))


def _compute_support(terms: Sequence[tuple[Rows, Weight]]) -> Tensor:
    """`[..., 2]`: the ends of each row's support, over the members with a positive weight."""
    lows, highs = [], []
    for rows, weight in terms:
        low = torch.where(rows.has_tail(False), -math.inf, rows.borders[..., 0])
        high = torch.where(rows.has_tail(True), math.inf, rows.borders[..., -1])
        if isinstance(weight, Tensor):
            low = torch.where(weight[..., 0] > 0, low, math.inf)
            high = torch.where(weight[..., 0] > 0, high, -math.inf)
        lows.append(low)
        highs.append(high)
    low, high = (torch.stack(torch.broadcast_tensors(*ends)) for ends in (lows, highs))
    return torch.stack([low.amin(0), high.amax(0)], -1)


def _sum_terms(terms: Iterable[tuple[Rows, Weight]], total: MassSum, divisor: float) -> Tensor:
    for rows, weight in terms:
        total.add(rows, weight)
    return total.compute_logits(divisor)


def _sum_terms_in_blocks(
    terms: Sequence[tuple[Rows, Weight]], target: Tensor, divisor: float
) -> Tensor:
    """In float64, since a discretized tail has masses far below the range of a float32."""
    batch_shape, column_count = terms[0][0].batch_shape, target.shape[-1] - 1
    row_count = math.prod(batch_shape)
    block_rows = get_union_block_rows(row_count, column_count, len(terms))

    def split_values(values: Any) -> Sequence[Any]:
        if not isinstance(values, Tensor) or values.ndim == 1:
            return [values] * max(1, math.ceil(row_count / block_rows))
        return list(values.expand(*batch_shape, -1).flatten(0, -2).split(block_rows))

    member_blocks = [
        zip(split_rows(rows, block_rows), split_values(weight), strict=True)
        for rows, weight in terms
    ]
    blocks = [
        _sum_terms(block_terms, MassSum(block_target, uses_float64=True), divisor)
        for block_target, *block_terms in zip(split_values(target), *member_blocks, strict=True)
    ]
    return concatenate(blocks, 0).view(*batch_shape, column_count)


class _Members:
    """Checks the members one at a time, and yields the rows and the normalized weight of each.

    It skips a member whose weight is the number 0.
    """

    def __init__(self, members: Iterable[Forecast], weights: Any) -> None:
        self.source, self.count, self.checks = members, 0, DeferredChecks()
        self._weights = None if weights is None else _list_weights(weights)

    def __iter__(self) -> Iterator[tuple[Rows, Weight]]:
        weights: Sequence[Weight] | None = None
        for member in map(unwrap_view, self.source):
            if not isinstance(member, Bars):
                raise TypeError(f"mix takes Bars, not {type(member).__name__}")
            if self.count == 0:
                self.batch_shape, self.validates = member.batch_shape, member._validate_args
                if self._weights is not None:
                    weights = _normalize_weights(self._weights, get_rows(member), self.checks)
            elif member.batch_shape != self.batch_shape:
                raise ValueError(
                    "all members need the same batch shape, but got "
                    f"{tuple(self.batch_shape)} and {tuple(member.batch_shape)}"
                )
            if weights is not None and self.count == len(weights):
                raise ValueError(f"there are more members than the {len(weights)} weights")
            weight = 1.0 if weights is None else weights[self.count]
            if isinstance(weight, Tensor) or weight > 0:
                yield get_rows(member), weight
            self.count += 1
            del member
        if self.count == 0:
            raise ValueError("mix needs at least one member")
        if weights is not None and self.count < len(weights):
            raise ValueError(f"there are {len(weights)} weights, but only {self.count} members")

    def get_divisor(self) -> int:
        """The sum of the weights that were yielded."""
        return self.count if self._weights is None else 1

    def make_result(self, rows: Rows) -> Bars:
        bars = make_bars(rows)
        bars._validate_args = self.validates
        return bars


def _list_weights(weights: Any) -> list[Any]:
    """One entry for each member."""
    # Iterating over a table or a mapping would give its labels.
    has_labels = isinstance(weights, Mapping) or hasattr(weights, "columns")
    if has_labels or not isinstance(weights, Iterable) or getattr(weights, "ndim", 1) == 0:
        raise TypeError(
            "weights must be a sequence with one entry for each member, "
            f"not a {type(weights).__name__}"
        )
    entries = list(weights)
    if not entries:
        raise ValueError("weights need one entry for each member, but are empty")
    return entries


def _normalize_weights(entries: list[Any], rows: Rows, checks: DeferredChecks) -> Sequence[Weight]:
    """The weights divided by their sum: all numbers, or all tensors of shape `[..., 1]`."""
    # A number reaches the op as a constant, so a graph would be recompiled for each value.
    if not torch.compiler.is_compiling() and all(isinstance(entry, Real) for entry in entries):
        numbers = [float(entry) for entry in entries]
        if not all(0 <= number < math.inf for number in numbers):
            raise ValueError(f"weights must be finite and not negative, got {numbers}")
        if (max_number := max(numbers)) == 0:
            raise ValueError(f"weights cannot all be zero, got {numbers}")
        total = sum(number / max_number for number in numbers)
        return [number / max_number / total for number in numbers]

    tensors = [as_values("weights", entry, rows.logits) for entry in entries]
    for tensor in tensors:
        check_device("weights", tensor, rows.logits)
        if not broadcasts_to(tensor.shape, rows.batch_shape):
            raise ValueError(
                "each weight must be a number or have one value for each row of the batch shape "
                f"{tuple(rows.batch_shape)}, not the shape {tuple(tensor.shape)}"
            )
    weights = torch.stack(torch.broadcast_tensors(*map(to_float64, tensors)), -1)
    weights = scale_weights(weights, checks)
    return list((weights / weights.sum(-1, keepdim=True)).split(1, -1))
