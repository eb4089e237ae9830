"""Updates bardist's intermediate masses in place, unless autograd or a tracer records the op."""

from torch import Tensor

from bardist._ops.autograd import needs_recording
from bardist._ops.library import log_mass, log_mass_, rebin, rebin_add_
from bardist._ops.registration import Arguments
from bardist._ops.request import get_sum_dtype
from bardist._ops.torch_private import needs_dispatcher


def add_masses(total: Tensor | None, rows: Arguments, target: Tensor, scale: float) -> Tensor:
    """`total + rebin(...)`, which may overwrite `total`, an earlier result for this `target`."""
    logits, borders, log_weights, _, _ = rows
    if (
        total is not None
        and _can_overwrite(total, logits, borders, log_weights, target)
        and total.dtype is get_sum_dtype(logits)
        and total.shape[:-1] == logits.shape[:-1]
    ):
        rebin_add_(total, *rows, target, scale)
        return total
    masses: Tensor = rebin(*rows, target, scale)
    return masses if total is None else total + masses


def take_log_mass(masses: Tensor, scale: float) -> Tensor:
    """`log(masses / scale)`, which may overwrite `masses`."""
    if _can_overwrite(masses) and masses.is_contiguous():
        log_mass_(masses, scale)
        return masses
    result: Tensor = log_mass(masses, scale)
    return result


def _can_overwrite(*tensors: Tensor | None) -> bool:
    return not (needs_dispatcher(tensors) or needs_recording(tensors))
