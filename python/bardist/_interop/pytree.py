"""Registers `Bars` as a pytree, so that `torch.vmap` and `torch.export` take and return one.

Every leaf has the batch dimensions, so that one `in_dims` or index applies to all: shared borders
and log-weights are expanded views. torch also rebuilds a tree from placeholders, such as the
integers of `in_dims`, so nothing here validates a leaf.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # torch has no public name for this module

from bardist._ops.torch_private import is_plain

if TYPE_CHECKING:
    from bardist._bars import Bars

type _Context = tuple[float, Any, bool]  # temperature, tails, validate_args

_LEAF_NAMES = ("logits", "borders", "log_weights")

# `torch.export` flattens its inputs several times, and attaches dynamic shapes to the leaves by
# identity. Each entry holds the fields that its leaves belong to, since they can be reassigned.
_cached_leaves: WeakKeyDictionary[Bars, tuple[list[Any], list[Any]]] = WeakKeyDictionary()


def register_pytree(cls: type[Bars]) -> None:
    pytree.register_pytree_node(
        cls,
        _flatten,
        functools.partial(_unflatten, cls),
        serialized_type_name="bardist.Bars",
        to_dumpable_context=list,
        from_dumpable_context=_load_context,
        flatten_with_keys_fn=_flatten_with_keys,
    )


def _flatten(bars: Bars) -> tuple[list[Any], _Context]:
    context = bars.temperature, bars.tails, bars._validate_args
    leaves = _get_cached_leaves(bars)
    if leaves is None:
        vectors = [bars.borders] if bars.log_weights is None else [bars.borders, bars.log_weights]
        leaves = [bars.logits, *(_expand_shared(vector, bars.logits) for vector in vectors)]
        _cache_leaves(bars, leaves)
    return list(leaves), context


def _flatten_with_keys(bars: Bars) -> tuple[list[tuple[Any, Any]], _Context]:
    leaves, context = _flatten(bars)
    return list(zip(map(pytree.GetAttrKey, _LEAF_NAMES), leaves, strict=False)), context


def _unflatten(cls: type[Bars], leaves: Iterable[Any], context: _Context) -> Bars:
    leaves = list(leaves)
    logits, borders, *log_weights = leaves
    bars = object.__new__(cls)
    bars.logits, bars.borders = logits, _collapse_shared(borders, logits)
    bars.log_weights = _collapse_shared(log_weights[0], logits) if log_weights else None
    bars.temperature, bars.tails, bars._validate_args = context
    bars._batch_shape = logits.shape[:-1] if isinstance(logits, Tensor) else torch.Size()
    bars._event_shape = torch.Size()
    _cache_leaves(bars, leaves)
    return bars


def _get_fields(bars: Bars) -> list[Any]:
    return [getattr(bars, name) for name in _LEAF_NAMES]


def _cache_leaves(bars: Bars, leaves: list[Any]) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _cached_leaves[bars] = _get_fields(bars), leaves


def _get_cached_leaves(bars: Bars) -> list[Any] | None:
    if torch.compiler.is_dynamo_compiling() or bars not in _cached_leaves:
        return None
    fields, leaves = _cached_leaves[bars]
    is_current = all(old is new for old, new in zip(fields, _get_fields(bars), strict=True))
    return leaves if is_current else None


def _load_context(context: list[Any]) -> _Context:
    temperature, tails, validate_args = context
    return temperature, tails if isinstance(tails, bool) else tuple(tails), validate_args


def _expand_shared(leaf: Any, logits: Any) -> Any:
    if isinstance(leaf, Tensor) and isinstance(logits, Tensor) and leaf.ndim == 1 < logits.ndim:
        return leaf.expand(*logits.shape[:-1], -1)
    return leaf


def _collapse_shared(leaf: Any, logits: Any) -> Any:
    """Undo `_expand_shared`. A graph does not, since it may run on other strides."""
    if torch.compiler.is_dynamo_compiling() or not (is_plain(leaf) and isinstance(logits, Tensor)):
        return leaf
    if leaf.ndim < 2 or leaf.shape[:-1] != logits.shape[:-1] or leaf.requires_grad:
        return leaf
    layout = list(zip(leaf.shape[:-1], leaf.stride(), strict=False))
    if all(stride == 0 or size == 1 for size, stride in layout) and leaf.numel():
        return leaf[(0,) * len(layout)]
    return leaf
