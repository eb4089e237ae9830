"""Every use of torch's private names, each with the reason that no public one suffices."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_keys,
    _functorch,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import _profiler_enabled, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function


def _make_mask_excluding(*names: str) -> int:
    keys = (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in names)
    return ~functools.reduce(operator.or_, keys)


# What the dispatcher would do with a call. Only the keys show all of it: a zero tensor, a negated
# view and a wrapper of `torch.func` are each a `Tensor`, whose memory does not hold its values.

_SPECIAL_TENSOR_KEYS = _make_mask_excluding(
    "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
)


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a transform of `torch.func` sees this thread's ops."""
    return _are_functorch_transforms_active() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary strided tensor in the memory of a CPU or a CUDA device."""
    return type(tensor) is Tensor and not _dispatch_keys(tensor).raw_repr() & _SPECIAL_TENSOR_KEYS


def needs_dispatcher(tensors: tuple[Tensor | None, ...]) -> bool:
    """False if torch's dispatcher would forward an op on these tensors to its kernel unchanged."""
    if (
        is_dynamo_compiling()
        or has_torch_function(tensors)
        or _profiler_enabled()
        or is_intercepted()
    ):
        return True
    for tensor in tensors:  # `is_plain`, inlined
        if tensor is not None and (
            type(tensor) is not Tensor or _dispatch_keys(tensor).raw_repr() & _SPECIAL_TENSOR_KEYS
        ):
            return True
    return False


def is_in_dispatch_mode() -> bool:
    return _len_torch_dispatch_stack() > 0


# Autograd. `torch.library.register_autograd` lets forward mode through with a tangent of zero, and
# fails under `torch.func.grad`.


def is_in_forward_mode() -> bool:
    """Faster than unpacking each tensor's tangent."""
    return forward_ad._current_level >= 0


def run_below_autograd(op: Any, keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


class SingleLevelFunction(_SingleLevelFunction):
    """Unlike a `Function`, it leaves the outer levels of `torch.func` to the op that it runs."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def apply_on_this_level(
    function: type[SingleLevelFunction], run: Callable[[], Any], *args: Any
) -> Any:
    """`function.apply(run, *args)`, recorded on one level of `torch.func` as a built-in op is."""
    apply = function.apply  # type: ignore[attr-defined]
    if not is_intercepted():
        return apply(run, *args)

    def run_for_outer_levels() -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return run()

    has_levels = _functorch.peek_interpreter_stack() is not None
    with enable_single_level_autograd_function():
        return apply(run_for_outer_levels if has_levels else run, *args)


def unwrap_transforms(tensor: Tensor) -> Tensor:
    """The values of all entries of every `torch.vmap`, which Python may branch on."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def assert_in_graph(condition: Tensor, message: str) -> None:
    """The public `assert` on a tensor works only under `torch.compile`, not in other tracers."""
    torch._assert_async(condition, message)


def current_cuda_stream(device: int) -> int:
    """The public `torch.cuda.current_stream` takes longer than a small kernel."""
    return torch._C._cuda_getCurrentRawStream(device)
