"""Compares a device's kernels with the CPU's on random input, for each quantity in the table."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bardist._ops.launch import launch
from bardist._ops.request import Request, get_sum_dtype, make_request
from bardist._ops.table import PER_BUCKET_OPS, QUANTITIES, VALUES_OF_OP, Quantity

Layout = Literal["contiguous", "unaligned", "transposed"]

# By the precision of the sums: about ten times the kernels' error.
TOLERANCES = {torch.float32: 4e-5, torch.float64: 1e-11}


class Case(NamedTuple):
    row_count: int
    bucket_count: int
    value_count: int  # levels, points, draws or new buckets
    dtype: torch.dtype
    layout: Layout = "contiguous"
    is_weighted: bool = False  # with log-weights and a temperature
    has_per_row_borders: bool = False
    tails: tuple[bool, bool] = (True, True)


# These cover each team size and load path. The longest rows do not fit in shared memory.
CASES = [
    Case(9, 5000, 9, torch.float32),
    Case(3, 5000, 1, torch.float16, is_weighted=True),
    Case(2, 5000, 99, torch.bfloat16, "unaligned", tails=(False, True)),
    Case(3, 5000, 3, torch.float64, is_weighted=True),
    Case(2, 70_000, 2, torch.float32),
    Case(5, 1001, 40, torch.float32, "transposed", is_weighted=True, has_per_row_borders=True),
    Case(21, 150, 5, torch.float32, "unaligned", tails=(False, False)),
    Case(20, 150, 2, torch.float64, "transposed", has_per_row_borders=True, tails=(True, False)),
    Case(300, 7, 1, torch.float32),
]


def find_all_differences(device: str) -> Iterator[str]:
    """Describes each result or gradient on which the device and the CPU disagree."""
    generator = torch.Generator().manual_seed(0)
    for quantity in QUANTITIES.values():
        for case in CASES:
            request = make_random_request(quantity, case, generator)
            for difference in find_differences(request, case.layout, device):
                yield f"{quantity.name}, {case.bucket_count} buckets of {case.dtype}: {difference}"


def make_random_request(quantity: Quantity, case: Case, generator: torch.Generator) -> Request:
    def draw_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=generator)

    def make_borders(buckets: int) -> Tensor:
        batch = (case.row_count,) if case.has_per_row_borders else ()
        return (0.5 + draw_uniform(*batch, buckets + 1)).cumsum(-1) * 8 / (buckets + 1) - 4

    logits = (4 * draw_uniform(case.row_count, case.bucket_count)).to(case.dtype)
    sum_dtype = get_sum_dtype(logits)
    if quantity.op == "log_mass":
        return make_request(quantity, logits.to(sum_dtype))
    if quantity.op == "sample":
        argument = torch.randint(2**63 - 1, (), generator=generator)
    elif quantity.op == "rebin":
        argument = make_borders(case.value_count)
    elif quantity.op == "divergence":
        argument = (
            (4 * draw_uniform(case.row_count, case.bucket_count)).log_softmax(-1).to(sum_dtype)
        )
    elif quantity.op == "evaluate":
        argument = 10 * draw_uniform(case.row_count, case.value_count) - 5
    else:
        argument = draw_uniform(case.row_count, case.value_count if quantity.op == "invert" else 1)
    return make_request(
        quantity,
        logits,
        None
        if quantity.op in ("reweight", "divergence")
        else make_borders(case.bucket_count).to(sum_dtype),
        draw_uniform(case.bucket_count).to(sum_dtype) if case.is_weighted else None,
        0.9 if case.is_weighted else 1.0,
        case.tails,
        argument=None if quantity.op in ("summarize", "reweight") else argument,
        count=case.value_count,
    )


def find_differences(request: Request, layout: Layout, device: str) -> Iterator[str]:
    tolerance = TOLERANCES[get_sum_dtype(request.logits)]
    on_cpu = run_on_cpu(request)
    for name, actual in run(request, layout, device).items():
        expected = on_cpu[name].double()
        magnitude = expected.abs().nan_to_num(0, 0)
        # Sums over a row cancel, so an error counts against the row's largest value.
        per_bucket = name == "gradient in the logits" or request.quantity.op in PER_BUCKET_OPS
        scale = magnitude.amax(-1, keepdim=True).clamp(
            min=1 / request.logits.shape[-1] if per_bucket else 1
        )
        precision = torch.finfo(actual.dtype)
        margin = tolerance * scale + precision.eps * (magnitude + precision.tiny)
        if name == "gradient in the logits":
            # It is p * c - p * sum(p * c). Where one bucket has all the mass, those two cancel.
            terms = on_cpu["result"].abs().nan_to_num(0, 0).sum(-1, keepdim=True)
            margin += (
                2 * torch.finfo(get_sum_dtype(request.logits)).eps * _compute_probs(request) * terms
            )
        if _exceeds_margin(actual, expected, margin).any():
            # Rounding may move a level into the next bucket, where the derivative differs.
            for fraction in (-tolerance, tolerance):
                margin += (
                    (run_on_cpu(_perturb_masses(request, fraction))[name] - expected)
                    .abs()
                    .nan_to_num(0, 0)
                )
        for row, column in _exceeds_margin(actual, expected, margin).nonzero()[:1].tolist():
            yield (
                f"the {name} at [{row}, {column}] is {actual[row, column].item()}, "
                f"but {expected[row, column].item()} on the CPU"
            )


def run_on_cpu(request: Request) -> dict[str, Tensor]:
    return run(request, "contiguous", "cpu")


def run(request: Request, layout: Layout, device: str) -> dict[str, Tensor]:
    """The forward kernel's result and the backward kernel's gradients, copied to the CPU."""
    request = Request._make(x.to(device) if isinstance(x, Tensor) else x for x in request)
    request = request._replace(logits=_apply_layout(request.logits, layout))
    result = request.allocate_result()
    launch(request, result)
    outputs = {"result": result}
    if request.quantity.name == "shortest_interval":
        # Within one bucket, many intervals are equally short.
        outputs = {"length": result[:, 1::2] - result[:, ::2]}
    if request.quantity.gradient == "kernel":
        grad = torch.arange(result.numel(), dtype=torch.float64).cos().view(result.shape).to(result)
        grad_logits = outputs["gradient in the logits"] = request.logits.new_empty(
            request.logits.shape
        )
        grad_argument = None
        if values := VALUES_OF_OP.get(request.quantity.op):
            grad_argument = torch.empty_like(result, dtype=torch.float64)
            outputs[f"gradient in the {values}"] = grad_argument
        launch(request, grad, grad_logits=grad_logits, grad_argument=grad_argument)
    return {name: output.cpu() for name, output in outputs.items()}


def _apply_layout(logits: Tensor, layout: Layout) -> Tensor:
    if layout == "transposed":
        return logits.T.contiguous().T
    return torch.cat([logits[:, :1], logits], -1)[:, 1:] if layout == "unaligned" else logits


def _perturb_masses(request: Request, fraction: float) -> Request:
    """Changes each row's masses by a fraction that grows along its cdf, from 0 to `fraction`."""
    logits = request.logits + fraction * _compute_probs(request).cumsum(-1)
    return request._replace(logits=logits.to(get_sum_dtype(request.logits)))


def _compute_probs(request: Request) -> Tensor:
    weights = 0 if request.log_weights is None else request.log_weights
    return (request.logits.double() / request.temperature + weights).softmax(-1).nan_to_num()


def _exceeds_margin(actual: Tensor, expected: Tensor, margin: Tensor) -> Tensor:
    return ~(
        (actual == expected)
        | ((actual - expected).abs() <= margin)
        | (actual.isnan() & expected.isnan())
    )
