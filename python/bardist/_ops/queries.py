"""Calls `invert`, `evaluate` or `summarize` by a row of the table of quantities."""

from collections.abc import Callable

from torch import Tensor

from bardist._ops import library
from bardist._ops.checks import check_rows, check_values
from bardist._ops.registration import Arguments, Implementation, Launcher, bypass_dispatcher
from bardist._ops.request import Request
from bardist._ops.table import VALUES_OF_OP, Quantity

# Takes a quantity, the ops' arguments that define the rows, and points, levels or None.
type Query = Callable[[Quantity, Arguments, Tensor | None], Tensor]

_OPS = {"invert": library.invert, "evaluate": library.evaluate, "summarize": library.summarize}


def query(quantity: Quantity, rows: Arguments, values: Tensor | None) -> Tensor:
    """The quantity's op. `values` is `[n]` or `[*batch, n]`, or None for `summarize`."""
    op = _OPS[quantity.op]
    result: Tensor = (
        op(*rows, quantity.name) if values is None else op(*rows, values, quantity.name)
    )
    return result


def query_single(quantity: Quantity, rows: Arguments, values: Tensor | None) -> Tensor:
    """`query` with `values` of shape `[*batch]` or `[]`; a single result has no last dimension."""
    if quantity.results > 1:
        return query(quantity, rows, None if values is None else values.unsqueeze(-1))
    return _query_without_columns(quantity, rows, values)


def make_single_request(quantity: Quantity, rows: Arguments, values: Tensor | None) -> Request:
    """A request whose `values` have no dimension for the columns. The caller checks their shape."""
    logits, borders, log_weights, temperature, tails = rows
    check_rows(logits, borders, log_weights, temperature)
    if values is not None:
        check_values(VALUES_OF_OP[quantity.op], values, logits)
    return Request(quantity, logits, borders, log_weights, temperature, tails, values, 1, 1.0)


def _dispatch_with_column(quantity: Quantity, rows: Arguments, values: Tensor | None) -> Tensor:
    return query(quantity, rows, None if values is None else values.unsqueeze(-1)).squeeze(-1)


def _execute_without_columns(launcher: Launcher, request: Request, _: Arguments) -> Tensor:
    result = request.allocate_result(False)
    launcher(request, result)
    return result


def _get_tensors(args: Arguments) -> Arguments:
    _, (logits, borders, log_weights, _, _), values = args
    return logits, borders, log_weights, values


# Adding and removing a dimension would raise the host's time for a call by more than half.
_query_without_columns: Query = bypass_dispatcher(
    _dispatch_with_column,
    Implementation(make_single_request, _execute_without_columns, library.record_functional),
    _get_tensors,
)
