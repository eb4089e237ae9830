"""Hands a checked request to the compiled kernels."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

from bardist import _C
from bardist._ops.mps import get_value_device
from bardist._ops.request import Request, get_sum_dtype
from bardist._ops.table import ROW_ARGUMENT_OPS
from bardist._ops.torch_private import current_cuda_stream


class Outputs(TypedDict):
    """With a `Request`, what csrc/bindings.cpp reads into the `Call` of csrc/core/call.h."""

    result: Tensor
    has_columns: bool  # if not, the result has none for its one column, and nor has the argument
    accumulate: bool
    fills_result: bool
    grad_logits: Tensor | None
    grad_argument: Tensor | None


def _choose_instruction_set() -> int:
    names = ("baseline", "avx2", "avx512")
    cap = os.environ.get("BARDIST_ISA") or names[-1]
    if cap not in names:
        raise ValueError(f"BARDIST_ISA must be one of {', '.join(names)}, not {cap!r}")
    return sum(names.index(name) <= names.index(cap) for name in _C.INSTRUCTION_SETS) - 1


INSTRUCTION_SET = _choose_instruction_set()
# A test build runs the CUDA kernels on CPU tensors.
EMULATES_CUDA = _C.CUDA_ARCHITECTURES == "emulated"


def why_cuda_is_unusable(device: int) -> str | None:
    with torch.cuda.device(device):
        return _C.why_cuda_is_unusable(device)


@functools.cache
def _has_cuda_kernels(device: int) -> bool:
    reason = why_cuda_is_unusable(device)
    if reason is not None:
        warnings.warn(
            f"bardist copies tensors on cuda:{device} to the CPU, which is slow: {reason}. "
            "To get the GPU kernels, install a Linux wheel, or build with nvcc on the PATH, either "
            "where the GPU is or with CUDAARCHS set. The NVIDIA driver must be at least as new as "
            "that CUDA release.",
            stacklevel=2,
        )
    return reason is None


def _has_kernels(logits: Tensor) -> bool:
    return logits.is_cpu or (logits.is_cuda and _has_cuda_kernels(logits.get_device()))


def launch(
    request: Request,
    result: Tensor,
    accumulate: bool = False,
    fills_result: bool = False,
    grad_logits: Tensor | None = None,
    grad_argument: Tensor | None = None,
) -> None:
    """Fill the contiguous `result`; or, given its gradient there, fill the other gradients.

    With `fills_result`, a CPU fills `result` and `grad_logits`, both times `request.scale`.
    """
    if (result if grad_logits is None else grad_logits).numel() == 0:
        return
    quantity, logits, borders, log_weights, _, _, argument, _, _ = request
    ndim, op = logits.ndim, quantity.op
    has_columns = result.ndim == ndim
    outputs: Outputs = {
        "result": result,
        "has_columns": has_columns,
        "accumulate": accumulate,
        "fills_result": fills_result,
        "grad_logits": grad_logits,
        "grad_argument": grad_argument,
    }
    is_ready = (
        ndim <= 2
        and (borders is None or borders.stride() == (1,))
        and (log_weights is None or log_weights.is_contiguous())
        and (op not in ROW_ARGUMENT_OPS or argument.stride() == (1,))  # type: ignore[union-attr]
        and (op != "log_mass" or logits.is_contiguous())
    )
    if not is_ready:
        request = _as_matrices(request, has_columns)
    (_run if _has_kernels(logits) else _run_through_cpu)(request, outputs)


def launch_backward(
    launcher: Callable[..., None],
    request: Request,
    grad: Tensor,
    for_logits: bool,
    for_argument: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients in the logits and in the argument, if they are wanted.

    That in the argument has one entry for each result, or in a divergence for each logit.
    """
    logits, grad_logits, grad_argument = request.logits, None, None
    if for_logits:
        grad_logits = torch.empty_like(logits, memory_format=torch.contiguous_format)
    if for_argument and request.quantity.op == "divergence":
        grad_argument = logits.new_empty(logits.shape, dtype=get_sum_dtype(logits))
    elif for_argument:
        device = get_value_device(logits)
        grad_argument = torch.empty(size=grad.shape, dtype=torch.float64, device=device)
    if for_logits or for_argument:
        launcher(
            request,
            grad.contiguous(),
            grad_logits=grad_logits,
            grad_argument=grad_argument,
        )
    return grad_logits, grad_argument


def _as_matrices(request: Request, has_columns: bool) -> Request:
    """Each tensor as `[rows, n]`, or `[n]` for all rows, contiguous where csrc/core/call.h says."""
    logits, borders, log_weights = request.logits, request.borders, request.log_weights
    argument, op = request.argument, request.quantity.op
    if argument is not None and op in ROW_ARGUMENT_OPS:
        argument = _contiguous_rows(argument, logits)
    elif argument is not None and argument.ndim > 1 + has_columns:
        argument = argument.flatten(0, -1 - has_columns)
    matrix = logits.flatten(0, -2) if logits.ndim > 2 else logits
    return request._replace(
        logits=matrix.contiguous() if op == "log_mass" else matrix,
        borders=None if borders is None else _contiguous_rows(borders, logits),
        log_weights=None if log_weights is None else log_weights.contiguous(),
        argument=argument,
    )


def _contiguous_rows(array: Tensor, logits: Tensor) -> Tensor:
    """`[rows, n]` with contiguous rows, or `[n]` if all rows have the same ones in memory."""
    if array.ndim == 1:
        return array.contiguous()
    *sizes, count = array.shape
    if all(size == 1 or stride == 0 for size, stride in zip(sizes, array.stride(), strict=False)):
        return array[(0,) * len(sizes)].contiguous()
    array = array.expand(*logits.shape[:-1], count).reshape(-1, count)
    return array if array.stride(-1) == 1 else array.contiguous()


def _run(request: Request, outputs: Outputs) -> None:
    logits = request.logits
    if not (logits.is_cuda or EMULATES_CUDA):
        _C.run_on_cpu(request, outputs, INSTRUCTION_SET, torch.get_num_threads())
        return

    device = logits.get_device()
    stream = current_cuda_stream(device) if logits.is_cuda else 0
    if EMULATES_CUDA or device == torch.cuda.current_device():
        _C.run_on_cuda(request, outputs, device, stream)
        return
    with torch.cuda.device(device):  # restores the current device, which the kernels change
        _C.run_on_cuda(request, outputs, device, stream)


def _run_through_cpu(request: Request, outputs: Outputs) -> None:
    given: Any = outputs
    copies: Any = {name: _copy_to_cpu(value) for name, value in given.items()}
    _run(Request._make(map(_copy_to_cpu, request)), copies)
    gradients = [name for name in ("grad_logits", "grad_argument") if given[name] is not None]
    for name in gradients or ["result"]:
        given[name].copy_(copies[name])


def _copy_to_cpu(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
