"""The tensors that define a batch of bar distributions, for the modules below `Bars`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from bardist._core.inputs import as_index, as_tails, drop_broadcast_dims
from bardist._ops.mps import get_value_device, to_float64

type Tails = tuple[bool, bool]


@dataclass(slots=True, eq=False)
class Rows:
    """One distribution for each row of `logits`. Its fields are never modified in place."""

    logits: Tensor  # [*batch, K]
    borders: Tensor  # [K + 1] for all rows, or [*batch, K + 1]
    log_weights: Tensor | None  # [K]
    temperature: float
    tails: Tails  # (lower, upper)

    @property
    def batch_shape(self) -> torch.Size:
        return self.logits.shape[:-1]

    @property
    def buckets(self) -> int:
        return self.logits.shape[-1]

    @property
    def shares_borders(self) -> bool:
        return self.borders.ndim == 1

    def arguments(self) -> tuple[Tensor, Tensor, Tensor | None, float, Tails]:
        """The fields, in the order that the ops take them."""
        return self.logits, self.borders, self.log_weights, self.temperature, self.tails

    def __iter__(self) -> Iterator[Any]:
        return iter(self.arguments())

    def _replace(self, **changes: Any) -> Rows:
        rows = Rows(self.logits, self.borders, self.log_weights, self.temperature, self.tails)
        for name, value in changes.items():
            setattr(rows, name, value)
        return rows

    def broadcast(self) -> Rows:
        """Views of logits and borders with one batch shape. One row of borders is then shared."""
        logits, borders = self.logits, self.borders
        if borders.ndim <= 1 or logits.ndim == 0 or borders.shape[:-1] == logits.shape[:-1]:
            return self
        try:
            batch = torch.broadcast_tensors(logits[..., :1], borders[..., :1])[0].shape[:-1]
        except RuntimeError:
            raise ValueError(
                f"borders of shape {tuple(borders.shape)} do not broadcast against logits of "
                f"shape {tuple(logits.shape)}"
            ) from None
        if all(size == 1 for size in borders.shape[:-1]):
            borders = borders.flatten()
        elif borders.shape[:-1] != batch:
            borders = borders.expand(*batch, -1)
        if logits.shape[:-1] != batch:
            logits = logits.expand(*batch, -1)
        return self._replace(logits=logits, borders=borders)

    def select(self, index: Any) -> Rows:
        """Index the batch as one would a tensor of its shape."""
        index = (*map(as_index, index if isinstance(index, tuple) else (index,)), slice(None))
        borders = self.borders if self.shares_borders else self.borders[index]
        return Rows(self.logits[index], borders, self.log_weights, self.temperature, self.tails)

    def expand(self, batch_shape: Sequence[int]) -> Rows:
        logits = self.logits.expand(*batch_shape, -1)
        return Rows(
            logits, self.borders, self.log_weights, self.temperature, self.tails
        ).broadcast()

    def reshape(self, batch_shape: Sequence[int]) -> Rows:
        try:
            logits = self.logits.reshape(*batch_shape, self.buckets)
        except RuntimeError as error:
            raise ValueError(
                f"cannot reshape the batch shape {tuple(self.batch_shape)} to {tuple(batch_shape)}"
            ) from error
        if self.shares_borders:
            return self._replace(logits=logits)
        borders = self.borders.reshape(*batch_shape, self.buckets + 1)
        return self._replace(logits=logits, borders=borders)

    def to(
        self, device: torch.device | str | int | None = None, dtype: torch.dtype | None = None
    ) -> Rows:
        """The dtype is that of the logits. Borders are never rounded, as buckets could merge."""
        logits = self.logits.to(None if device is None else torch.device(device), dtype)
        borders = to_float64(self.borders) if dtype is torch.float64 else self.borders
        value_device = get_value_device(logits)
        log_weights = None if self.log_weights is None else self.log_weights.to(value_device)
        return Rows(logits, borders.to(value_device), log_weights, self.temperature, self.tails)

    def detach(self) -> Rows:
        log_weights = None if self.log_weights is None else self.log_weights.detach()
        logits, borders = self.logits.detach(), self.borders.detach()
        return Rows(logits, borders, log_weights, self.temperature, self.tails)

    def has_tail(self, upper: bool) -> Tensor:
        """In the borders' batch shape: where the outer bucket on that side is a half-normal."""
        side, first = (1, -2) if upper else (0, 0)
        has_width = self.borders[..., first] < self.borders[..., first + 1]
        return has_width & (self.tails[side] and self.buckets > 1)


class HasRows(Protocol):
    """The public attributes of a `Bars`."""

    logits: Tensor
    borders: Tensor
    log_weights: Tensor | None
    temperature: float
    tails: bool | Tails


def get_rows(bars: HasRows) -> Rows:
    tails, log_weights = bars.tails, bars.log_weights
    sides = (tails, tails) if isinstance(tails, bool) else as_tails(tails)
    if log_weights is None or log_weights.ndim == 1:
        return Rows(bars.logits, bars.borders, log_weights, bars.temperature, sides)
    # Only a pytree transform gives per-row log-weights, which the kernels do not take.
    logits = bars.logits.to(torch.promote_types(bars.logits.dtype, torch.float32))
    offsets = (log_weights - log_weights.amax(-1, keepdim=True)).to(logits)
    logits = (logits - logits.detach().amax(-1, keepdim=True)) / bars.temperature + offsets
    return Rows(logits, bars.borders, None, 1.0, sides)


def compact_storage(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a view of a larger storage, which a pickle would include."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return tensor
    distinct = drop_broadcast_dims(tensor)
    if distinct.nbytes >= tensor.untyped_storage().nbytes():
        return tensor
    if not tensor.is_leaf:
        return distinct.clone().expand(tensor.shape)
    return distinct.detach().clone().expand(tensor.shape).requires_grad_(tensor.requires_grad)
