"""MPS has no float64, so borders, points and results that may need it stay on the CPU."""

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def get_value_device(logits: Tensor) -> torch.device:
    """Where the borders, log-weights, points and levels of these logits go."""
    return _CPU if logits.is_cpu or logits.is_mps else logits.device


def get_result_device(dtype: torch.dtype, logits: Tensor) -> torch.device:
    """Where a result of that dtype goes."""
    return _CPU if logits.is_cpu or (dtype is torch.float64 and logits.is_mps) else logits.device


def is_on_compatible_device(tensor: Tensor, logits: Tensor) -> bool:
    """Whether one kernel call can take both."""
    if tensor.is_cpu:
        return logits.is_cpu or logits.is_mps
    return tensor.device == logits.device


def to_float64(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def widen(tensor: Tensor) -> Tensor:
    """Half precision as float32; integers as float64, where the device has it."""
    return tensor.float() if tensor.is_floating_point() or tensor.is_mps else tensor.double()
