"""Converts and validates arguments, without loss of precision and without needless copies."""

import operator
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from bardist import _C
from bardist._core.arrays import (
    MAX_FILLED_VALUES,
    convert_to_array,
    convert_to_tensor,
    copy_to_device,
    count_numbers,
    fill_numbers,
)
from bardist._ops.checks import WIDE_DTYPES
from bardist._ops.mps import get_value_device, to_float64, widen
from bardist._ops.torch_private import (
    assert_in_graph,
    is_in_dispatch_mode,
    is_plain,
    needs_dispatcher,
    unwrap_transforms,
)

type Values = Tensor | npt.ArrayLike


def as_logits(logits: Values) -> Tensor:
    return logits if isinstance(logits, Tensor) else convert_to_tensor("logits", logits)


def as_values(name: str, values: Values, logits: Tensor) -> Tensor:
    """A float32 or float64 tensor. All but tensors with dimensions move to the logits' device."""
    if isinstance(values, Tensor):
        if values.dtype not in WIDE_DTYPES:
            if values.is_complex():
                raise TypeError(f"{name} must be real, not {values.dtype}")
            values = widen(values)
        if values.ndim > 0 or (values.is_cpu and logits.is_cpu):
            return values
        return values.to(get_value_device(logits), non_blocking=values.is_cpu)
    device = get_value_device(logits)
    if isinstance(values, (int, float)) or (
        torch.compiler.is_compiling() and count_numbers(values) <= MAX_FILLED_VALUES
    ):
        return fill_numbers(values, device)
    tensor = convert_to_tensor(name, values)
    if hasattr(values, "columns") and tensor.shape[1:] == (1,):  # a table's only column
        tensor = tensor.squeeze(1)
    if tensor.dtype not in WIDE_DTYPES:
        tensor = widen(tensor)
    return tensor if logits.is_cpu else copy_to_device(name, tensor, device)


def as_probabilities(name: str, values: Values, logits: Tensor) -> Tensor:
    """`as_values` for levels or coverages, after `check_probabilities`."""
    check_probabilities(name, values)
    return as_values(name, values, logits)


def check_probabilities(name: str, values: Values) -> None:
    """Raise if a value that is no tensor lies outside [0, 1]. NaN passes, and gives NaN.

    A tensor is not checked, since that would synchronize with its device.
    """
    if isinstance(values, Tensor):
        return
    if isinstance(values, (int, float)):
        if values < 0 or values > 1:
            _reject_probability(name, values)
    elif not torch.compiler.is_dynamo_compiling():
        array = convert_to_array(name, values)
        if (outside := array[(array < 0) | (array > 1)]).size:
            _reject_probability(name, outside[0])
    elif isinstance(values, (list, tuple, range)):
        for value in values:
            check_probabilities(name, value)
    else:
        tensor = torch.as_tensor(values)
        require(~((tensor < 0) | (tensor > 1)), f"{name} must lie between 0 and 1")


def _reject_probability(name: str, value: Any) -> NoReturn:
    raise ValueError(f"{name} must lie between 0 and 1, got {value}; write 90% as 0.9")


def as_borders(borders: Values, logits: Tensor) -> Tensor:
    """`as_values`, which also rejects half-precision borders that repeat. Those synchronize."""
    tensor = as_values("borders", borders, logits)
    if tensor is not borders and tensor.ndim > 0 and _has_half_precision(borders, tensor):
        require(
            tensor[..., 1:] != tensor[..., :-1],
            "borders in float16 or bfloat16 must not repeat, since rounding turns buckets into "
            "point masses; keep the borders in float32 when you cast a model",
        )
    return tensor


def _has_half_precision(values: Values, converted: Tensor) -> bool:
    if converted.dtype is not torch.float32:
        return False
    original = values if isinstance(values, Tensor) else convert_to_tensor("borders", values)
    return original.dtype in (torch.float16, torch.bfloat16)


def as_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise NotImplementedError(f"bardist has no gradient in {name}; detach it")
    if isinstance(value, np.ndarray):
        value = convert_to_tensor(name, value)
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, not of shape {tuple(value.shape)}")
        return float(value.item())
    try:
        return float(value)
    except TypeError, ValueError:
        raise TypeError(f"{name} must be a number, not {value!r}") from None


def as_dim(dim: Any) -> int:
    if isinstance(dim, int):
        return dim
    if getattr(dim, "ndim", 0) or not hasattr(dim, "__index__"):
        raise TypeError(
            f"dim must be an integer, got {type(dim).__name__}; for one total for each label, "
            "use independent_sum(d, groups=labels)"
        )
    return operator.index(dim)


def check_generator(generator: object) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator, got {type(generator).__module__}."
            f"{type(generator).__name__}; pass generator=torch.Generator().manual_seed(seed)"
        )


def as_tails(tails: Any) -> tuple[bool, bool]:
    """`(lower, upper)`, from that pair or from one bool for both."""
    if isinstance(tails, bool):
        return tails, tails
    if not isinstance(tails, (tuple, list, str)) and getattr(tails, "ndim", 0) == 0:
        return bool(tails), bool(tails)
    if isinstance(tails, str) or len(tails) != 2:
        raise ValueError(f"tails must be a bool or a pair (lower, upper), not {tails!r}")
    return bool(tails[0]), bool(tails[1])


def as_index(index: Any) -> Any:
    """An array as torch takes it. A pandas object selects by its values, whatever its own index."""
    if torch.compiler.is_compiling() or not hasattr(index, "ndim") or isinstance(index, Tensor):
        return index
    array = np.array(index)
    # pandas converts its missing values to objects or NaN.
    may_have_missing = array.dtype.kind in "fO" and array.size > 0
    if np.ma.is_masked(index) or (
        may_have_missing and np.isnan(convert_to_array("index", index)).any()
    ):
        raise ValueError(
            "the index has masked or missing entries; drop them, or fill a boolean index with "
            "index.filled(False) or index.fillna(False)"
        )
    if array.ndim == 0:
        return array.item()
    if hasattr(index, "columns") and array.shape[1:] == (1,):
        array = array[:, 0]
    # torch would read unsigned bytes as a mask.
    return array.astype(np.int64) if array.dtype.kind in "iu" else array


def can_read_values(tensor: Tensor) -> bool:
    """False while a graph is traced or captured, and for a tensor without data."""
    if torch.compiler.is_compiling() or is_in_dispatch_mode():
        return False
    if unwrap_transforms(tensor).untyped_storage().device.type == "meta":
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def read_flag(flag: Tensor) -> bool | None:
    """Whether all of a boolean tensor is true, or None while a graph is traced or captured.

    On a GPU, this synchronizes. Under `torch.vmap`, it must be true in every entry.
    """
    return bool(unwrap_transforms(flag).all()) if can_read_values(flag) else None


def require(condition: Tensor, message: str) -> None:
    """Raise a ValueError unless all of `condition` is true. A graph raises when it runs."""
    is_true = read_flag(condition)
    if is_true is None:
        assert_in_graph(condition.all(), message)
    elif not is_true:
        raise ValueError(message)


def validate_borders(
    borders: Tensor, message: str = "borders must be finite and sorted in ascending order"
) -> None:
    """Raise unless each row of borders is sorted and finite. On a GPU, this synchronizes."""
    if not torch.compiler.is_compiling():
        is_shared = borders.ndim == 1
        borders = borders if is_shared else drop_broadcast_dims(borders)
        # Copying one row from a GPU is faster than checking it there.
        if is_plain(borders) and (is_shared or borders.is_cpu):
            host_borders = (borders if borders.is_cpu else borders.cpu()).contiguous()
            if host_borders is borders or is_plain(host_borders):
                if not _C.borders_are_valid(host_borders):
                    raise ValueError(message)
                return
    require(_are_valid(borders), message)


def may_have_point_masses(borders: Tensor, run_length: int = 1) -> bool:
    """False only if no row has `run_length` adjacent zero-width buckets. A GPU synchronizes."""
    if borders.is_cpu and not needs_dispatcher((borders,)):  # far faster than the ops below
        return _C.has_point_masses(drop_broadcast_dims(borders).contiguous(), run_length)
    return not read_flag(borders[..., :-run_length] < borders[..., run_length:])


def drop_broadcast_dims(tensor: Tensor) -> Tensor:
    """A view with one entry along each batch dimension that `expand` has made."""
    for dim, stride in enumerate(tensor.stride()[:-1]):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _are_valid(borders: Tensor) -> Tensor:
    span = to_float64(borders[..., -1]) - to_float64(borders[..., 0])
    return (borders[..., 1:] >= borders[..., :-1]).all() & span.isfinite().all().to(borders.device)
