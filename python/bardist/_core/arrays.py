"""Converts numpy arrays, pandas objects and lists to tensors, and copies them to a device."""

import datetime
import math
import sys
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

MAX_FILLED_VALUES = 256  # in a graph, each costs one fill kernel
MAX_PINNED_BYTES = 2**20  # torch never frees pinned memory

# numpy would cast an object array of these to floats, or name no cause.
_NON_NUMERIC_TYPES = (np.datetime64, np.timedelta64, datetime.date, datetime.timedelta, str, bytes)


def convert_to_tensor(name: str, values: Any) -> Tensor:
    """A CPU tensor that shares an array's memory where possible. Missing values become NaN."""
    is_list = isinstance(values, (list, tuple, range))
    if torch.compiler.is_compiling():
        return torch.as_tensor(values, dtype=torch.float64 if is_list else None)
    array = convert_to_array(name, values)
    if is_list and array.dtype.kind != "f":
        array = array.astype(np.float64)
    return torch.from_numpy(_make_shareable(array))


def convert_to_array(name: str, values: Any) -> npt.NDArray[Any]:
    """A real array. `None`, `pd.NA` and masked entries become NaN."""
    try:
        if values is None:
            raise TypeError("got None")
        return _convert_to_real(values)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None


def count_numbers(values: Any) -> float:
    """The Python numbers in nested lists; infinite if they hold anything else, or nothing."""
    if isinstance(values, (int, float)):
        return 1
    if isinstance(values, (list, tuple)) and 0 < len(values) <= MAX_FILLED_VALUES:
        return sum(map(count_numbers, values))
    return math.inf


def fill_numbers(values: Any, device: torch.device) -> Tensor:
    """`fill_scalar` for a number, or for nested lists of them."""
    if isinstance(values, (list, tuple)):
        return torch.stack([fill_numbers(value, device) for value in values])
    return fill_scalar(values, device)


def fill_scalar(value: float, device: torch.device) -> Tensor:
    """A float64 scalar from a fill kernel, which neither blocks nor reads host memory."""
    if torch.compiler.is_compiling():  # a factory would specialize on the value; a product does not
        return torch.ones((), dtype=torch.float64, device=device) * value
    return torch.scalar_tensor(float(value), dtype=torch.float64, device=device)


def copy_to_device(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from `convert_to_tensor` without waiting for the device."""
    if device.type != "cuda" or torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return tensor.to(device, non_blocking=True)
    if torch.cuda.is_current_stream_capturing():
        return _fill_on_device(name, tensor, device)
    if tensor.nbytes <= MAX_PINNED_BYTES:  # CUDA may synchronize to copy from pageable memory
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def _fill_on_device(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """A captured copy would read the host's memory at each replay, after it has been freed."""
    if tensor.numel() > MAX_FILLED_VALUES:
        raise ValueError(
            f"during CUDA graph capture, {name} must be a CUDA tensor or have at most "
            f"{MAX_FILLED_VALUES} values, got {tensor.numel()}"
        )
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    for element, value in zip(result.view(-1), tensor.flatten().tolist(), strict=True):
        element.fill_(value)
    return result


def _convert_to_real(values: Any) -> npt.NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray):
        mask, data = np.ma.getmaskarray(values), values.data
        data = np.where(mask, np.nan, data) if data.dtype == object else data
        return np.where(mask, np.nan, _convert_to_real(data))
    item_types = set(map(type, values)) if isinstance(values, (list, tuple)) else ()
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types):
        values = [_convert_to_real(item) for item in values]  # `asarray` would drop their masks
    array = np.asarray(values)
    if array.dtype.kind not in "fiubO":
        raise TypeError(f"got {array.dtype}")
    if array.dtype != object:
        return array.astype(np.float64) if array.itemsize > 8 else array
    if hasattr(values, "iloc") and array.ndim == 2 and array.size:  # nullable float32 stays float32
        columns = [_convert_to_real(values.iloc[:, index]) for index in range(array.shape[1])]
        return np.stack(columns, 1)
    for kind in set(map(type, array.flat)):
        if issubclass(kind, _NON_NUMERIC_TYPES):
            raise TypeError(f"got an object of type {kind.__name__}")
    if pandas := sys.modules.get("pandas"):  # otherwise there is no `pd.NA`
        array = np.where(pandas.isna(array), np.nan, array)
    return array.astype(np.float64)


def _make_shareable(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The same values in a layout that torch accepts, in the same memory where possible."""
    strides, size, flags = array.strides, array.itemsize, array.flags
    has_odd_strides = strides != (size,) and any(stride < 0 or stride % size for stride in strides)
    if has_odd_strides or not flags.aligned or not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return array if flags.writeable else np.asarray(_WritableView(array))


class _WritableView:
    """torch warns about read-only arrays, though bardist never writes to its inputs."""

    def __init__(self, array: npt.NDArray[Any]) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
