"""Splits work into chunks, so that the working memory does not grow with the number of rows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bardist._core.rows import Rows


def get_chunk_elements(tensor: Tensor) -> int:
    """The size of a float64 working array that fits a CPU's cache, or keeps a GPU busy."""
    return 2**18 if tensor.is_cpu else 2**23


def get_chunk_rows(rows: Rows) -> int:
    """How many rows of logits to copy at a time."""
    return max(1, 4 * get_chunk_elements(rows.borders) // rows.buckets)


def split_rows(rows: Rows) -> Iterator[tuple[Rows, slice]]:
    """Consecutive chunks of `[R, K]` rows with float64 borders, and their slices."""
    size = get_chunk_rows(rows)
    for number, logits in enumerate(rows.logits.split(size)):
        index = slice(number * size, (number + 1) * size)
        borders = rows.borders if rows.shares_borders else rows.borders[index]
        yield rows._replace(logits=logits, borders=borders.double()), index


class Chunk(Protocol):
    @property
    def indices(self) -> Sequence[Tensor]:
        """For each input, the entries along its first dimension that belong to this chunk."""


class ReduceChunks(torch.autograd.Function):
    """Reduces `function(chunk, *entries)`, which returns two tensors, over the chunks.

    The first results are multiplied or added. The second results are added, and have no gradient.
    The backward pass recomputes each chunk.
    """

    @staticmethod
    def forward(
        function: Callable[..., tuple[Tensor, Tensor]],
        chunks: Sequence[Chunk],
        multiply: bool,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        result, auxiliary = function(chunks[0], *_gather(chunks[0], inputs))
        for chunk in chunks[1:]:
            term, auxiliary_term = function(chunk, *_gather(chunk, inputs))
            result = result * term if multiply else result + term
            auxiliary = auxiliary + auxiliary_term
        return result, auxiliary

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.function, ctx.chunks, ctx.multiply, *tensors = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[0], *tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        result, *inputs = ctx.saved_tensors
        grads = [grad.new_zeros(tensor.shape, dtype=tensor.dtype) for tensor in inputs]
        for chunk in ctx.chunks:
            function = partial(ctx.function, chunk)
            term, vjp = torch.func.vjp(function, *_gather(chunk, inputs), has_aux=True)[:2]
            chunk_grads = vjp(grad * (result / term).conj() if ctx.multiply else grad)
            for total, index, chunk_grad in zip(grads, chunk.indices, chunk_grads, strict=False):
                total.index_add_(0, index.flatten(), chunk_grad.flatten(0, index.ndim - 1))
        return None, None, None, *grads


def _gather(chunk: Chunk, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [
        tensor.index_select(0, index.flatten()).unflatten(0, index.shape)
        for tensor, index in zip(inputs, chunk.indices, strict=False)
    ]


def split_totals[Key: Hashable](
    rows: Rows, keys: Mapping[int, Key], get_length: Callable[[Key], int]
) -> list[tuple[Key, Tensor]]:
    """Batches of the totals that have equal keys, given the lattice length of a key."""
    totals_by_key = defaultdict(list)
    for total, key in keys.items():
        totals_by_key[key].append(total)
    batches = []
    for key, totals in totals_by_key.items():
        size = min(get_chunk_elements(rows.borders) // get_length(key), get_chunk_rows(rows))
        index = torch.tensor(totals).to(rows.borders.device, non_blocking=True)
        batches += [(key, part) for part in index.split(max(size, 1))]
    return batches
