"""Counts the operations that block the host until a CUDA device is idle, with or without a GPU.

    with count_host_waits(device) as waits:
        d.clip(0, 5)
    assert len(waits) <= 1, waits

On CUDA this is torch's own count. On a CPU, a `TorchFunctionMode` simulates a device, `cpu:0`:

- A tensor is on the device unless it was created on the host inside some `count_host_waits` block:
  by `cpu()`, by `from_numpy`, by a factory without `device=`, or from other host tensors only.
- A device tensor has `is_cpu == False` and `device == cpu:0`, so bardist takes its GPU branches,
  including those around the `_C` functions that read host memory. `is_cuda` remains False.
- The backward pass is not counted.

A dispatch mode is unsuitable: under one, bardist behaves as it does during graph capture.
"""

import contextlib
import inspect
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

SIMULATED_DEVICE = torch.device("cpu", 0)

# The ATen ops tagged `data_dependent_output` or `dynamic_output_shape`, the Python conversions that
# call them, and the functions that check their input or an error code on the host.
_SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__"),
    *("__bool__", "__int__", "__float__", "__index__", "__complex__", "__format__", "__repr__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "isin"),
    *("histc", "cov", "corrcoef", "linalg_lstsq", "linalg_cholesky", "linalg_inv", "linalg_solve"),
    *("linalg_eigh", "linalg_eigvalsh", "linalg_svd", "linalg_svdvals", "linalg_pinv"),
}
# These read tensor arguments, from the given position on, as Python numbers.
_FIRST_SCALAR_POSITION = {
    **dict.fromkeys(("arange", "full", "zeros", "ones", "empty"), 0),
    **dict.fromkeys(("new_full", "full_like", "narrow", "select", "nan_to_num"), 1),
    **dict.fromkeys(("masked_fill", "masked_fill_"), 2),
}
_CONSTRUCTORS_FROM_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}

_host_tensors = WeakIdKeyDictionary()


@contextlib.contextmanager
def count_host_waits(device="cpu"):
    """Yields a list that gains an entry `"file:line: operation"` for each synchronization."""
    waits = []
    record = _record_on_cuda if torch.device(device).type == "cuda" else _record_on_simulated_device
    with record(waits):
        yield waits


@contextlib.contextmanager
def _record_on_cuda(waits):
    def record_warning(message, *_, **__):
        if "called a synchronizing CUDA operation" in str(message):
            waits.append(f"{_find_caller()}: synchronization")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def _record_on_simulated_device(waits):
    def from_numpy(array, original=torch.from_numpy):  # no mode sees this function
        tensor = original(array)
        _host_tensors[tensor] = True
        return tensor

    with mock.patch("torch.from_numpy", from_numpy), _DeviceSimulation(waits):
        yield


class _DeviceSimulation(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function is torch.device:
            return function(*args, **kwargs)
        if name == "__get__" and _is_on_device(args[0]):
            simulated = {"is_cpu": False, "device": SIMULATED_DEVICE}
            if (attribute := getattr(function.__self__, "__name__", "")) in simulated:
                return simulated[attribute]

        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_device_input = any(map(_is_on_device, inputs))
        destination = _get_destination(name, args, kwargs)
        is_for_device = has_device_input if destination is None else destination.index is not None
        source = _get_copy_source(name, args)
        is_transfer = source is not None and _is_on_device(source) != is_for_device
        if is_transfer and not kwargs.get("non_blocking"):
            self._record(f"copy to the {'device' if is_for_device else 'host'} ({name})")
        elif has_device_input and _reads_values(name, args, kwargs):
            self._record(name)

        args = tuple(torch.device("cpu") if _is_simulated_device(arg) else arg for arg in args)
        if _is_simulated_device(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)  # pinning needs a driver
        result = args[0].clone() if name == "pin_memory" else function(*args, **kwargs)
        if is_transfer and result is source:
            result = result.clone()
        if not is_for_device:
            for output in tree_leaves(result):
                if isinstance(output, Tensor) and not any(output is each for each in inputs):
                    _host_tensors[output] = True
        return result

    def _record(self, operation):
        self.waits.append(f"{_find_caller()}: {operation}")


def _is_on_device(value):
    return isinstance(value, Tensor) and value not in _host_tensors


def _is_simulated_device(value):
    return isinstance(value, (str, torch.device)) and str(value) == str(SIMULATED_DEVICE)


def _get_device(tensor):
    return SIMULATED_DEVICE if _is_on_device(tensor) else torch.device("cpu")


def _get_destination(name, args, kwargs):
    """The device that the call names for its result, or None."""
    if name == "cpu":
        return torch.device("cpu")
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    if name in ("copy_", "new_tensor"):
        return _get_device(args[0])
    if name in ("to", "type_as") and len(args) > 1:
        if isinstance(args[1], Tensor):
            return _get_device(args[1])
        if isinstance(args[1], (str, torch.device)):
            return torch.device(args[1])
    return None


def _get_copy_source(name, args):
    """The tensor, array or list that the call copies to its destination, or None."""
    position = {"to": 0, "cpu": 0, "type_as": 0, "copy_": 1, **_CONSTRUCTORS_FROM_DATA}.get(name)
    return None if position is None or position >= len(args) else args[position]


def _reads_values(name, args, kwargs):
    """Whether a call with a device tensor among its arguments synchronizes."""
    if name in ("__getitem__", "__setitem__"):
        return _indexing_synchronizes(*args)
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "one_hot":
        return kwargs.get("num_classes", args[1] if len(args) > 1 else -1) < 0
    if name in _FIRST_SCALAR_POSITION:
        return any(map(_is_on_device, tree_leaves(args[_FIRST_SCALAR_POSITION[name] :])))
    return name in _SYNCHRONIZING_FUNCTIONS


def _indexing_synchronizes(tensor, index, value=None):
    """Masks call `nonzero`, scalar tensors call `item`, and host indices and values are copied."""
    items = index if isinstance(index, tuple) else (index,)
    slices = [item for item in items if isinstance(item, slice)]
    if any(_is_on_device(end) for item in slices for end in (item.start, item.stop, item.step)):
        return True
    arrays = [item for item in items if isinstance(item, (Tensor, np.ndarray, list))]
    masks = [item for item in arrays if getattr(item, "dtype", None) is torch.bool]
    is_scalar = value is not None and not _is_on_device(value) and getattr(value, "ndim", 0) == 0
    if is_scalar and len(arrays) == len(masks) == 1 and _is_on_device(masks[0]):
        return False  # torch calls `masked_fill_`
    if masks or any(not _is_on_device(item) or item.ndim == 0 for item in arrays):
        return True
    if value is None or (is_scalar and not arrays):
        return False
    return _is_on_device(value) != _is_on_device(tensor)


def _find_caller():
    """The innermost frame outside torch, the `warnings` module and this file."""
    skipped = (str(Path(torch.__file__).parent), __file__)
    frame = inspect.currentframe()
    while frame.f_code.co_filename.startswith(skipped) or frame.f_globals["__name__"] in (
        "warnings",
        "_py_warnings",
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
