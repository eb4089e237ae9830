"""Floating-point instructions. Each computes in a wider type, and then rounds."""

from typing import Any

import numpy as np

from gpu_budget.interpreter.integers import COMBINATIONS, COMPARISONS
from gpu_budget.interpreter.memory import Array
from gpu_budget.interpreter.sass import Instruction, Operand
from gpu_budget.interpreter.threads import Threads, register_operation

_FACTORS = {"M2": 2, "M4": 4, "M8": 8, "D2": 1 / 2, "D4": 1 / 4, "D8": 1 / 8}
_TO_INTEGRAL = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
_INTEGER_TYPES: dict[str, Any] = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}").type
    for letter, kind in ("Si", "Uu")
    for bits in (8, 16, 32, 64)
}
_FUNCTIONS: dict[str, Any] = {
    "EX2": np.exp2,
    "LG2": np.log2,
    "RCP": np.reciprocal,
    "SQRT": np.sqrt,
    "RSQ": lambda x: 1 / np.sqrt(x),
}
_CONDITIONS = " ".join(name + unordered for name in COMPARISONS for unordered in ("", "U"))


def _get_dtype(instruction: Instruction) -> Any:
    return (
        np.float64 if instruction.opcode[0] == "D" or "F64" in instruction.modifiers else np.float32
    )


def _flush_subnormals(value: Array) -> Array:
    return np.where(np.abs(value) < np.finfo(value.dtype).tiny, value * 0, value)


def _read(threads: Threads, instruction: Instruction, operand: Operand) -> Array:
    value = threads.real(operand, _get_dtype(instruction))
    return _flush_subnormals(value) if "FTZ" in instruction.modifiers else value


def _write(threads: Threads, instruction: Instruction, exact: Array, dtype: Any) -> None:
    modifiers = instruction.modifiers
    value = exact.astype(dtype)
    if "RZ" in modifiers:
        value = np.where(np.abs(value) > np.abs(exact), np.nextafter(value, dtype(0)), value)
    elif "RM" in modifiers:
        value = np.where(value > exact, np.nextafter(value, dtype(-np.inf)), value)
    elif "RP" in modifiers:
        value = np.where(value < exact, np.nextafter(value, dtype(np.inf)), value)
    if "SAT" in modifiers:
        value = np.fmin(np.fmax(value, 0), 1)
    if "FTZ" in modifiers:
        value = _flush_subnormals(value)
    (threads.write_wide if dtype is np.float64 else threads.write)(instruction.operands[0], value)


@register_operation("FADD FMUL FFMA DADD DMUL DFMA", f"FTZ SAT RZ RM RP {' '.join(_FACTORS)}")
def run_arithmetic(threads: Threads, instruction: Instruction) -> None:
    dtype = _get_dtype(instruction)
    wider: Any = np.float64 if dtype is np.float32 else np.longdouble
    a, b, *c = (_read(threads, instruction, x).astype(wider) for x in instruction.operands[1:])
    exact = a + b if instruction.opcode.endswith("ADD") else a * b + c[0] if c else a * b
    for modifier in instruction.modifiers:
        exact *= _FACTORS.get(modifier, 1)
    _write(threads, instruction, exact, dtype)


@register_operation("FSEL", "FTZ")
def select(threads: Threads, instruction: Instruction) -> None:
    result, *sources, first = instruction.operands
    a, b = (_read(threads, instruction, x) for x in sources)
    threads.write(result, np.where(threads.predicate(first), a, b))


@register_operation("FMNMX", "FTZ NAN")
def select_extremum(threads: Threads, instruction: Instruction) -> None:
    result, *sources, selects_minimum = instruction.operands
    a, b = (_read(threads, instruction, x) for x in sources)
    value = np.where(threads.predicate(selects_minimum), np.fmin(a, b), np.fmax(a, b))
    if "NAN" in instruction.modifiers:
        value[np.isnan(a) | np.isnan(b)] = np.nan
    threads.write(result, value)


@register_operation("FSETP DSETP FSET", f"{_CONDITIONS} NAN NUM MIN MAX AND OR XOR FTZ BF")
def compare(threads: Threads, instruction: Instruction) -> None:
    *results, first, second, other = instruction.operands
    condition, *_, combination = (x for x in instruction.modifiers if x not in ("BF", "FTZ"))
    a, b = _read(threads, instruction, first), _read(threads, instruction, second)
    unordered = np.isnan(a) | np.isnan(b)
    if condition in ("MIN", "MAX"):  # whether to take the first, and whether both are NaN
        is_true = (a < b if condition == "MIN" else a > b) | (np.isnan(b) & ~np.isnan(a))
        opposite = np.isnan(a) & np.isnan(b)
    else:
        if condition in ("NAN", "NUM"):
            is_true = unordered == (condition == "NAN")
        else:
            is_true = np.where(unordered, condition.endswith("U"), COMPARISONS[condition[:2]](a, b))
        opposite = ~is_true
    predicate = threads.predicate(other)
    for result, value in zip(results, (is_true, opposite), strict=False):
        threads.write(result, COMBINATIONS[combination](value, predicate).astype(np.float32))


@register_operation("FCHK")
def check_division(threads: Threads, instruction: Instruction) -> None:
    """Whether the exponents are too extreme for the fast path of division."""
    result, *sources = instruction.operands
    a, b = ((threads.bits(x).astype(np.int64) >> 23 & 0xFF) - 127 for x in sources)
    threads.write(result, (a <= -103) | (a > 127) | (np.abs(b) >= 125) | (np.abs(a - b) >= 125))


@register_operation("MUFU", f"{' '.join(_FUNCTIONS)} RCP64H RSQ64H")
def run_special_function(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    (name,) = instruction.modifiers
    function, value = _FUNCTIONS[name.removesuffix("64H")], threads.real(source, np.float32)
    if name.endswith("64H"):  # on the upper word of a double
        value = (value.view(np.uint32).astype(np.int64) << 32).view(np.float64)
        threads.write(
            result, _flush_subnormals(function(_flush_subnormals(value))).view(np.int64) >> 32
        )
    else:
        exact = function(_flush_subnormals(value).astype(np.float64))
        threads.write(result, _flush_subnormals(exact.astype(np.float32)))


# Conversions


@register_operation("F2F", "F16 BF16 F32 F64 FTZ RZ RM RP")
def convert(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    target, origin = (x for x in instruction.modifiers if x[-1].isdigit())
    dtypes = {"F32": np.float32, "F64": np.float64}
    value = threads.real(source, dtypes[origin])
    if target in dtypes:
        _write(threads, instruction, value, dtypes[target])
    else:
        threads.write(result, _to_half_bits(value, target == "BF16"))


def _round_source(threads: Threads, instruction: Instruction) -> Array:
    rounding = next((_TO_INTEGRAL[x] for x in instruction.modifiers if x in _TO_INTEGRAL), np.rint)
    return np.asarray(rounding(_read(threads, instruction, instruction.operands[1])))


def _get_integer_type(instruction: Instruction) -> Any:
    return next((_INTEGER_TYPES[x] for x in instruction.modifiers if x in _INTEGER_TYPES), np.int32)


@register_operation("FRND", "F64 FTZ TRUNC FLOOR CEIL")
def round_to_integral(threads: Threads, instruction: Instruction) -> None:
    _write(threads, instruction, _round_source(threads, instruction), _get_dtype(instruction))


@register_operation("F2I", f"F64 FTZ NTZ TRUNC FLOOR CEIL {' '.join(_INTEGER_TYPES)}")
def to_integer(threads: Threads, instruction: Instruction) -> None:
    limits = np.iinfo(_get_integer_type(instruction))
    value = np.nan_to_num(_round_source(threads, instruction)).astype(np.longdouble)
    value = value.clip(limits.min, limits.max).astype(limits.dtype)
    (threads.write_wide if limits.bits == 64 else threads.write)(instruction.operands[0], value)


@register_operation("I2F I2FP", f"F32 F64 RZ RM RP {' '.join(_INTEGER_TYPES)}")
def from_integer(threads: Threads, instruction: Instruction) -> None:
    source, dtype = instruction.operands[1], _get_integer_type(instruction)
    if np.iinfo(dtype).bits == 64:
        value = threads.wide(source)
    else:  # a suffix, such as B2 or H1, selects a part of the word
        value = threads.bits(source) >> np.iinfo(dtype).bits * int(source.suffix[1:] or 0)
    _write(threads, instruction, value.astype(dtype).astype(np.longdouble), _get_dtype(instruction))


# Pairs of float16 or bfloat16


def _to_half_bits(value: Array, bfloat: bool) -> Array:
    if not bfloat:
        return value.astype(np.float16).view(np.uint16).astype(np.int64)
    bits = value.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.where(np.isnan(value), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def _read_halves(threads: Threads, operand: Operand, bfloat: bool) -> Array:
    """`[2, threads]`: the lower and the upper half, or those that a suffix selects."""
    bits = threads.bits(operand)
    halves = np.stack([bits >> 16 * int(x[1]) for x in (operand.suffix or "H0_H1").split("_")])
    value: Array = (
        (halves << 16).view(np.float32) if bfloat else halves.astype(np.uint16).view(np.float16)
    )
    value = (np.abs(value) if operand.absolute else value).astype(np.float64)
    return -value if operand.sign else value


@register_operation("F2FP", "F16 BF16 F32 PACK_AB")
def pack_halves(threads: Threads, instruction: Instruction) -> None:
    result, *sources = instruction.operands
    bfloat = "BF16" in instruction.modifiers
    high, low = (_to_half_bits(threads.real(x, np.float32), bfloat) for x in sources)
    threads.write(result, low | high << 16)


@register_operation("HADD2 HMUL2 HFMA2 HMNMX2", "F32 MMA BF16_V2 NAN")
def run_half_arithmetic(threads: Threads, instruction: Instruction) -> None:
    result, *sources = instruction.operands
    opcode, bfloat = instruction.opcode, "BF16_V2" in instruction.modifiers
    # An immediate is written as two numbers, and each operand holds the bits of both.
    repeats = [i for i, x in enumerate(sources) if x.kind == "immediate"][1:]
    values = [x for i, x in enumerate(sources) if x.kind != "predicate" and i not in repeats]
    a, b, *c = (_read_halves(threads, x, bfloat) for x in values)
    if opcode == "HMNMX2":
        exact = np.where(threads.predicate(sources[-1]), np.fmin(a, b), np.fmax(a, b))
        if "NAN" in instruction.modifiers:
            exact[np.isnan(a) | np.isnan(b)] = np.nan
    else:
        exact = a + b if opcode == "HADD2" else a * b + c[0] if c else a * b
    if "F32" in instruction.modifiers:
        threads.write(result, exact[0].astype(np.float32))
    else:
        low, high = _to_half_bits(exact, bfloat)
        threads.write(result, low | high << 16)
