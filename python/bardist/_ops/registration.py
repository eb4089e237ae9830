"""Registers an op with its fake, autograd and vmap rules. It holds the only dispatcher bypass."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bardist._ops.autograd import needs_recording
from bardist._ops.launch import launch
from bardist._ops.request import Request
from bardist._ops.torch_private import needs_dispatcher, run_below_autograd
from bardist._ops.vmap import make_vmap_rule

type Op = Callable[..., Any]
type Arguments = tuple[Any, ...]
type Launcher = Callable[..., None]

_LIBRARY = torch.library.Library("bardist", "DEF")


class Implementation(NamedTuple):
    # Checks the op's arguments.
    parse: Callable[..., Request]
    # Allocates the outputs, and fills them with the launcher.
    execute: Callable[[Launcher, Request, Arguments], Any]
    # Calls a function that runs the op below autograd, and records the gradient of its result.
    record: Callable[[Callable[[], Any], Request, Arguments], Any]


def bypass_dispatcher(
    dispatch: Op, implementation: Implementation, get_tensors: Callable[[Arguments], Arguments]
) -> Op:
    """`dispatch`, but it runs `implementation` directly if the dispatcher would only forward it.

    The dispatcher's round trips through Python take longer than a GPU takes for 1,000 rows.
    """
    parse, execute, record = implementation

    def call(*args: Any) -> Any:
        if is_dynamo_compiling() or needs_dispatcher(tensors := get_tensors(args)):
            return dispatch(*args)
        request = parse(*args)
        if needs_recording(tensors):
            return record(lambda: execute(launch, request, args), request, args)
        return execute(launch, request, args)

    return call


def register_op(name: str, parameters: str, returns: str, implementation: Implementation) -> Op:
    """Define `torch.ops.bardist.<name>`, and return a function that calls it at the least cost."""
    names, get_tensors = _parse_parameters(parameters)
    dispatch = _register_overload(name, parameters, returns, implementation)
    if "temperature" in names:
        overload = _register_overload(
            f"{name}.tensor_temperature",
            parameters.replace("float temperature", "Tensor temperature"),
            returns,
            implementation,
        )
        dispatch = _select_by_temperature(dispatch, overload, names.index("temperature"))
    return bypass_dispatcher(dispatch, implementation, get_tensors)


def _parse_parameters(parameters: str) -> tuple[tuple[str, ...], Callable[[Arguments], Arguments]]:
    """The parameters' names, and a function that selects the tensors among the arguments."""
    types, names = zip(*(parameter.split() for parameter in parameters.split(",")), strict=True)
    indices = [index for index, type_name in enumerate(types) if type_name.startswith("Tensor")]
    return names, itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(1))


def _register_overload(
    name: str, parameters: str, returns: str, implementation: Implementation
) -> Op:
    parse, execute, record = implementation
    names, get_tensors = _parse_parameters(parameters)
    _LIBRARY.define(f"{name}({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    packet_name, _, overload_name = name.partition(".")
    op: Op = getattr(getattr(torch.ops.bardist, packet_name), overload_name or "default")

    def run_kernel(*args: Any) -> Any:
        if overload_name:
            index = names.index("temperature")
            args = (*args[:index], args[index].item(), *args[index + 1 :])
        return execute(launch, parse(*args), args)

    def run_fake(*args: Any) -> Any:
        return execute(lambda *_, **__: None, parse(*args), args)

    def run_with_autograd(keys: torch.DispatchKeySet, *args: Any) -> Any:
        def run() -> Any:
            return run_below_autograd(op, keys, args)

        if needs_recording(get_tensors(args)):
            return record(run, parse(*args), args)
        if "(a!)" in parameters:  # the op modifies its first argument
            torch.autograd.graph.increment_version(args[0])
        return run()

    _LIBRARY.impl(name, run_kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, run_with_autograd, "Autograd", with_keyset=True)
    torch.library.register_vmap(op, make_vmap_rule(op, names), lib=_LIBRARY)  # type: ignore[arg-type]
    torch.library.register_fake(op, run_fake, lib=_LIBRARY)  # type: ignore[arg-type]
    return op


def _select_by_temperature(default: Op, overload: Op, index: int) -> Op:
    """Passes a symbolic temperature as a CPU tensor: a `float` would recompile for each value."""

    def dispatch(*args: Any) -> Any:
        temperature = args[index]
        if is_dynamo_compiling():
            from torch.fx.experimental.symbolic_shapes import has_static_value  # imports sympy

            if not isinstance(temperature, Tensor) and not has_static_value(temperature):
                # Arithmetic keeps a float symbolic, where `torch.tensor` would specialize it.
                temperature = torch.ones((), dtype=torch.float64, device="cpu") * temperature
        if isinstance(temperature, Tensor):
            return overload(*args[:index], temperature, *args[index + 1 :])
        return default(*args)

    return dispatch
