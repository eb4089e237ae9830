"""Value checks and shape decisions of an operation, batched into one device synchronization."""

from collections.abc import Callable

import torch
from torch import Tensor

from bardist._core.inputs import can_read_values, read_flag, require, validate_borders
from bardist._ops.mps import to_float64
from bardist._ops.torch_private import unwrap_transforms

type Message = str | Callable[[], str]  # a function is called only if the check fails

INVALID_BORDERS = "borders must be finite and sorted in ascending order"


class DeferredChecks:
    """Checks host tensors immediately, and device tensors in the next call of `read`."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Message]] = []

    def require(self, condition: Tensor, message: Message) -> None:
        """Raise a ValueError unless all of `condition` is true. A graph raises when it runs."""
        if condition.is_cpu:
            _require_all(condition, message)
        else:
            self._pending.append((condition, message))

    def require_valid_borders(self, borders: Tensor) -> None:
        if borders.is_cpu:
            validate_borders(borders)
        else:
            span = to_float64(borders[..., -1]) - to_float64(borders[..., 0])
            self.require(span.isfinite().all(), INVALID_BORDERS)
            self.require((borders[..., 1:] >= borders[..., :-1]).all(), INVALID_BORDERS)

    def read(self, *values: Tensor) -> list[float] | None:
        """Run the pending checks, and return the maximum of each tensor, or 0 if it is empty.

        The maximum includes every entry of a `torch.vmap`. The result is None while a graph is
        traced or captured.
        """
        pending, self._pending = self._pending, []
        maxima = _read_maxima([*values, *(~condition for condition, _ in pending)])
        if maxima is None or any(maxima[len(values) :]):
            for condition, message in pending:
                _require_all(condition, message)
        return None if maxima is None else maxima[: len(values)]

    def read_flags(self, *masks: Tensor) -> list[bool]:
        """For each mask, False only if no entry is true, so that skipping work on it is safe."""
        maxima = self.read(*masks)
        return [True] * len(masks) if maxima is None else [bool(value) for value in maxima]

    def read_sizes(self, operation: str, *values: Tensor) -> list[float]:
        """Like `read`, for values that determine a shape, which a graph cannot express."""
        maxima = self.read(*values)
        if maxima is None:
            raise NotImplementedError(
                f"{operation} cannot run during graph capture: the values determine its shape"
            )
        return maxima


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `torch.vmap` hides a dimension of the tensor."""
    return not torch.compiler.is_compiling() and unwrap_transforms(tensor).ndim != tensor.ndim


def find_indices(mask: Tensor, count: float) -> tuple[Tensor, ...]:
    """`mask.nonzero(as_tuple=True)`, which need not synchronize given the `count` of entries."""
    indices = mask.nonzero() if mask.is_cpu else torch.nonzero_static(mask, size=int(count))
    return indices.unbind(-1)


def _read_maxima(values: list[Tensor]) -> list[float] | None:
    if not all(map(can_read_values, values)):
        return None
    values = [unwrap_transforms(tensor) for tensor in values]
    maxima = [tensor.max() if tensor.numel() else tensor.new_zeros(()) for tensor in values]
    on_device = [to_float64(maximum) for maximum in maxima if not maximum.is_cpu]
    copies = iter(unwrap_transforms(torch.stack(on_device)).tolist() if on_device else ())
    return [maximum.item() if maximum.is_cpu else next(copies) for maximum in maxima]


def _require_all(condition: Tensor, message: Message) -> None:
    """Like `require`, with the index of the first false entry in the message."""
    is_true = read_flag(condition)
    if is_true:
        return
    text = message if isinstance(message, str) else message()
    if is_true is False and condition.ndim and not is_vmapped(condition):
        index = (~condition).nonzero()[0].tolist()
        text += f" (first at index {', '.join(map(str, index))})"
    require(condition, text)
