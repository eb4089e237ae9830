"""Instructions on integers, bits and predicates. An opcode with a leading U is a uniform one."""

from typing import Any

import numpy as np

from gpu_budget.interpreter.memory import Array
from gpu_budget.interpreter.sass import Instruction, Operand
from gpu_budget.interpreter.threads import WORD, Threads, apply_sign, register_operation

COMPARISONS: dict[str, Any] = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}
COMBINATIONS: dict[str, Any] = {"AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor}


def _split_carries_and_sources(
    threads: Threads, instruction: Instruction
) -> tuple[list[Operand], list[Operand], Any]:
    """Predicates before the sources receive the carry, and those after them supply one."""
    remaining = instruction.operands[1:]
    first = next(i for i, x in enumerate(remaining) if x.kind != "predicate")
    carry = sum(threads.predicate(x) for x in remaining[first:] if x.kind == "predicate")
    return remaining[:first], [x for x in remaining if x.kind != "predicate"], carry


def _write_sum(threads: Threads, result: Operand, carries: list[Operand], total: Array) -> None:
    threads.write(result, total)
    for count, predicate in enumerate(carries):
        threads.write(predicate, total >> 32 > count)


@register_operation("MOV UMOV R2UR")
def move(threads: Threads, instruction: Instruction) -> None:
    threads.write(instruction.operands[0], threads.bits(instruction.operands[1]))


@register_operation("S2R S2UR CS2R", "32")
def read_special_register(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    value = np.full(threads.count, threads.special[source.name], np.int64)
    is_pair = instruction.opcode == "CS2R" and not instruction.modifiers
    (threads.write_wide if is_pair else threads.write)(result, value)


@register_operation("SEL USEL")
def select(threads: Threads, instruction: Instruction) -> None:
    result, a, b, first = instruction.operands
    threads.write(result, np.where(threads.predicate(first), threads.bits(a), threads.bits(b)))


@register_operation("IADD3 UIADD3 VIADD", "X")
def add(threads: Threads, instruction: Instruction) -> None:
    carries, sources, carry = _split_carries_and_sources(threads, instruction)
    total = sum(map(threads.unsigned, sources)) + carry
    _write_sum(threads, instruction.operands[0], carries, total)


@register_operation("IMAD UIMAD", "MOV IADD SHL U32 X WIDE HI")
def multiply_add(threads: Threads, instruction: Instruction) -> None:
    result, modifiers = instruction.operands[0], instruction.modifiers
    carries, (a, b, c), carry = _split_carries_and_sources(threads, instruction)
    signed = "U32" not in modifiers
    product = threads.integer(a, signed) * threads.integer(b, signed)
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return _write_sum(threads, result, carries, (product & WORD) + threads.unsigned(c) + carry)
    total = product + threads.wide(c) + carry
    if "WIDE" in modifiers:
        threads.write_wide(result, total)
    else:
        threads.write(result, total >> 32)
    for predicate in carries:
        threads.write(predicate, total.view(np.uint64) < product.view(np.uint64))


@register_operation("LEA ULEA", "HI X SX32")
def shift_add(threads: Threads, instruction: Instruction) -> None:
    carries, (a, b, *high, shift), carry = _split_carries_and_sources(threads, instruction)
    value = threads.bits(a).astype(np.int64)
    if "SX32" in instruction.modifiers:
        value = value.astype(np.int32).astype(np.int64)
    elif high:
        value |= threads.bits(high[0]).astype(np.int64) << 32
    shifted = value << shift.value >> (32 if "HI" in instruction.modifiers else 0) & WORD
    total = apply_sign(shifted, a.sign) + threads.unsigned(b) + carry
    _write_sum(threads, instruction.operands[0], carries, total)


@register_operation("SHF USHF", "L R W U32 S32 U64 S64 HI")
def funnel_shift(threads: Threads, instruction: Instruction) -> None:
    result, low, distance, high = instruction.operands
    modifiers = set(instruction.modifiers)
    width = 64 if modifiers & {"U64", "S64"} else 32
    shift = threads.unsigned(distance)
    shift = shift % width if "W" in modifiers else np.minimum(shift, width)
    value = threads.unsigned(low) | threads.unsigned(high) << 32
    if "L" in modifiers:
        value = value << shift
    elif modifiers & {"S32", "S64"}:
        value = value >> shift
    else:
        value = (value.view(np.uint64) >> shift.view(np.uint64)).view(np.int64)
    threads.write(result, value >> 32 if "HI" in modifiers else value)


@register_operation("IABS")
def take_absolute(threads: Threads, instruction: Instruction) -> None:
    threads.write(instruction.operands[0], np.abs(threads.integer(instruction.operands[1], True)))


@register_operation("IMNMX VIMNMX VIMNMX3 VIADDMNMX", "U32")
def select_extremum(threads: Threads, instruction: Instruction) -> None:
    result, *sources, selects_minimum = instruction.operands
    signed = "U32" not in instruction.modifiers
    values = [threads.integer(x, signed) for x in sources]
    if instruction.opcode == "VIADDMNMX":
        values = [(values[0] + values[1]).astype(np.int32 if signed else np.uint32), values[2]]
    extreme = np.where(threads.predicate(selects_minimum), np.min(values, 0), np.max(values, 0))
    threads.write(result, extreme)


@register_operation("ISETP UISETP", "LT LE GT GE EQ NE U32 AND OR XOR EX")
def compare(threads: Threads, instruction: Instruction) -> None:
    result, opposite, a, b, other, *of_lower_words = instruction.operands
    modifiers = instruction.modifiers
    x, y = (threads.integer(operand, "U32" not in modifiers) for operand in (a, b))
    is_true = COMPARISONS[modifiers[0]](x, y)
    if of_lower_words:
        is_true = np.where(x == y, threads.predicate(of_lower_words[0]), is_true)
    combine = next(COMBINATIONS[name] for name in modifiers if name in COMBINATIONS)
    predicate = threads.predicate(other)
    threads.write(result, combine(is_true, predicate))
    threads.write(opposite, combine(~is_true, predicate))


def _apply_truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


@register_operation("LOP3 ULOP3", "LUT")
def run_logic(threads: Threads, instruction: Instruction) -> None:
    *is_nonzero, result, a, b, c, table, other = instruction.operands
    value = _apply_truth_table(table.value, *map(threads.bits, (a, b, c)))
    threads.write(result, value)
    for predicate in is_nonzero:
        threads.write(predicate, (value != 0) | threads.predicate(other))


@register_operation("PLOP3 UPLOP3", "LUT")
def run_predicate_logic(threads: Threads, instruction: Instruction) -> None:
    operands = instruction.operands
    # A register operand supplies its sign bit.
    sources = [
        threads.predicate(x) if x.kind == "predicate" else threads.bits(x) >= 2**31
        for x in operands[2:5]
    ]
    for result, table in zip(operands[:2], operands[5:], strict=True):
        threads.write(result, _apply_truth_table(table.value, *sources))


@register_operation("P2R UP2UR", "B1 B2 B3")
def pack_predicates(threads: Threads, instruction: Instruction) -> None:
    result, file, remaining, mask = instruction.operands
    shift = 8 * int(instruction.modifiers[0][1]) if instruction.modifiers else 0
    packed = sum(threads.predicates[f"{file.name[:-1]}{i}"] * 2**i for i in range(7))
    kept = threads.unsigned(remaining) & ~(mask.value << shift)
    threads.write(result, kept | (packed & mask.value) << shift)


@register_operation("R2P")
def unpack_predicates(threads: Threads, instruction: Instruction) -> None:
    _, source, mask = instruction.operands
    packed = threads.bits(source) >> 8 * int(source.suffix[1:] or 0)
    for i in range(7):
        if mask.value >> i & 1:
            threads.write(Operand("predicate", f"P{i}"), packed >> i & 1)


@register_operation("PRMT UPRMT")
def permute_bytes(threads: Threads, instruction: Instruction) -> None:
    result, low, selectors, high = instruction.operands
    source_bytes = threads.unsigned(low) | threads.unsigned(high) << 32
    value = np.zeros_like(source_bytes)
    for position in range(4):
        selector = threads.unsigned(selectors) >> 4 * position
        byte = source_bytes >> 8 * (selector & 7) & 0xFF
        value |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    threads.write(result, value)


@register_operation("SGXT USGXT", "U32")
def extend(threads: Threads, instruction: Instruction) -> None:
    result, source, width = instruction.operands
    size = 1 << np.minimum(threads.unsigned(width), 32)
    sign = 0 if "U32" in instruction.modifiers else size >> 1
    threads.write(result, (threads.unsigned(source) % size ^ sign) - sign)


@register_operation("BMSK UBMSK")
def make_bit_mask(threads: Threads, instruction: Instruction) -> None:
    start, width = (np.minimum(threads.unsigned(x), 32) for x in instruction.operands[1:])
    threads.write(instruction.operands[0], (1 << width) - 1 << start)


@register_operation("POPC UPOPC BREV UBREV")
def count_or_reverse_bits(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    positions = np.arange(32)
    bits = threads.unsigned(source)[:, None] >> positions & 1
    threads.write(result, (bits if "POPC" in instruction.opcode else bits << 31 - positions).sum(1))


@register_operation("FLO UFLO", "U32 SH")
def find_leading_one(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    value = threads.integer(source, "U32" not in instruction.modifiers)
    position = np.frexp(np.where(value < 0, ~value, value))[1] - 1
    if "SH" in instruction.modifiers:
        position = np.where(position < 0, position, 31 - position)
    threads.write(result, position)
