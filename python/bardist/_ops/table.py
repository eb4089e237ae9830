"""The table of quantities, as csrc/quantities.h defines it, and the properties of their ops."""

from typing import Literal, NamedTuple

from bardist import _C


class Quantity(NamedTuple):
    name: str
    code: int  # its value in the kernels' enum
    op: str
    results: int  # for each level or point, or for each row
    gradient: Literal["kernel", "zero", "elementwise", "none"]


QUANTITIES = {row["name"]: Quantity(**row) for row in _C.QUANTITIES}

# The name in each op's schema of the tensor that a `Request` holds as its `argument`.
ARGUMENT_NAMES = {
    "invert": "levels",
    "evaluate": "points",
    "sample": "seed",
    "region": "outside",
    "divergence": "log_q",
    "rebin": "target",
}
# The ops whose argument has one value for each column of results.
VALUES_OF_OP = {op: ARGUMENT_NAMES[op] for op in ("invert", "evaluate")}
# The ops whose backward kernel also computes the gradient in the argument.
DIFFERENTIABLE_ARGUMENT_OPS = ("invert", "evaluate", "divergence")
# The ops whose argument has a row for each row of logits, or one for all, which must be contiguous.
ROW_ARGUMENT_OPS = ("rebin", "divergence")
# The ops with one result for each bucket, which has the precision of the sums.
PER_BUCKET_OPS = ("reweight", "rebin", "log_mass")


def list_quantities(op: str) -> list[str]:
    return [name for name, quantity in QUANTITIES.items() if quantity.op == op]


def get_quantity(name: str, op: str) -> Quantity:
    quantity = QUANTITIES.get(name)
    if quantity is None or quantity.op != op:
        raise ValueError(f"quantity must be one of {', '.join(list_quantities(op))}, not {name!r}")
    return quantity
