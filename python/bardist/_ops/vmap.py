"""The ops under `torch.vmap`: the mapped dimension becomes a batch dimension of one call.

Two cases loop over the mapped dimension instead. Draws depend on the row's index, and the kernels
take one `log_weights` for all rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bardist._ops.table import ARGUMENT_NAMES, QUANTITIES

# The parameters that have the batch shape of the logits.
_FULL_BATCH = {"logits", "masses", "total", "grad"}
# Those that have it, or are one-dimensional and shared by all rows.
_VALUES = {"levels", "points", "outside"}
# Those that broadcast against it.
_BROADCAST = {"borders", "target", "log_q"}

type Op = Callable[..., Any]
type Arguments = dict[str, Any]


def make_vmap_rule(op: Op, parameter_names: Sequence[str]) -> Op:
    """A rule for `torch.library.register_vmap`."""

    def apply_rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        names = _resolve_names(parameter_names, args)
        inputs = dict(zip(names, args, strict=True))
        mapped = {
            name: inputs[name].movedim(dim, 0)
            for name, dim in zip(names, dims, strict=True)
            if isinstance(dim, int)
        }
        if "seed" in inputs or not set(mapped) <= _FULL_BATCH | _VALUES | _BROADCAST:
            result = _call_in_loop(op, inputs, mapped, info.batch_size)
            return result, None if result is None else 0
        result = _call_batched(op, inputs, mapped, info.batch_size)
        if "grad" in inputs:  # a gradient that is not requested has the shape (0,)
            return result, tuple(
                0 if inputs[key] else None for key in ("for_logits", "for_argument")
            )
        return result, None if result is None else 0

    return apply_rule


def _resolve_names(names: Sequence[str], args: tuple[Any, ...]) -> Sequence[str]:
    """Gives the `argument` of the op `backward` the name that it has in the forward op."""
    if (
        "argument" not in names
        or (quantity := QUANTITIES.get(args[names.index("quantity")])) is None
    ):
        return names
    return [ARGUMENT_NAMES.get(quantity.op, name) if name == "argument" else name for name in names]


def _call_batched(op: Op, inputs: Arguments, mapped: Arguments, batch_size: int) -> Any:
    args = inputs | mapped
    for name in ((_FULL_BATCH | _VALUES) & set(inputs)) - set(mapped):
        args[name] = inputs[name].expand(batch_size, *inputs[name].shape)
    for name in _BROADCAST & set(mapped):
        args[name] = _align_dims(args[name], args["logits"])
    for name in _VALUES & set(inputs):
        if args[name].ndim == 2:  # shared by the rows of each entry
            aligned = _align_dims(args[name], args["logits"])
            args[name] = aligned.expand(*args["logits"].shape[:-1], -1)
    return op(*args.values())


def _align_dims(mapped: Tensor, logits: Tensor) -> Tensor:
    """Insert dimensions after the mapped one, so that it lines up with that of the logits."""
    return mapped[(slice(None), *[None] * (logits.ndim - mapped.ndim))]


def _call_in_loop(op: Op, inputs: Arguments, mapped: Arguments, batch_size: int) -> Any:
    results = [
        op(*(inputs | {name: tensor[index] for name, tensor in mapped.items()}).values())
        for index in range(batch_size)
    ]
    if isinstance(results[0], tuple):
        return tuple(map(torch.stack, zip(*results, strict=True)))
    return None if results[0] is None else torch.stack(results)
