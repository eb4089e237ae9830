"""Loads and stores, with counts of the bytes read and of shared memory's bank conflicts."""

import numpy as np

from gpu_budget.interpreter.memory import Array, Memory
from gpu_budget.interpreter.sass import Instruction, Operand
from gpu_budget.interpreter.threads import STACK_BYTES, WARP, Threads, register_operation

_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "32": 4, "64": 8, "128": 16}
_CACHE_HINTS = "CONSTANT STRONG SM GPU SYS EF EL LU EU NA BYPASS LTC64B LTC128B LTC256B"
_MODIFIERS = f"E {' '.join(_WIDTHS)} {_CACHE_HINTS}"
_BANKS, _BANK_BYTES = 32, 4


def _get_width(instruction: Instruction) -> int:
    return next((_WIDTHS[x] for x in instruction.modifiers if x in _WIDTHS), 4)


def _compute_addresses(threads: Threads, operand: Operand, space: str) -> Array:
    """The active threads' addresses. `space` is S (shared), L (local), G (global) or generic."""
    start = {"S": Memory.SHARED, "L": Memory.LOCAL}.get(space, 0)
    addresses = start + threads.address(operand, wide=not start)
    is_local = (addresses >= Memory.LOCAL) & (addresses < Memory.LOCAL + STACK_BYTES)
    return np.asarray(addresses + is_local * threads.index * STACK_BYTES)[threads.active]


def _count_wavefronts(threads: Threads, indices: Array, offsets: Array, width: int) -> None:
    """Shared memory serves a warp 128 bytes in a pass, and only one word from each bank."""
    unit = max(width, _BANK_BYTES)
    lanes = _BANKS * _BANK_BYTES // unit
    requested = np.unique(indices // lanes << 32 | offsets // unit)
    in_bank = np.bincount((requested >> 32) * lanes + requested % lanes, minlength=threads.count)
    passes = in_bank.reshape(-1, lanes).max(1)
    threads.add_count("passes", passes.sum())
    threads.add_count("conflicts", passes.sum() - np.count_nonzero(passes))


def _load(threads: Threads, addresses: Array, width: int) -> Array:
    values = np.empty((len(addresses), width), np.uint8)
    for region, inside, offsets in threads.memory.split(addresses):
        values[inside] = region.load(offsets, width)
        indices = threads.index[threads.active][inside]
        if region.name == "shared":
            _count_wavefronts(threads, indices, offsets, width)
        elif region.name not in ("local", "parameters"):
            # An address that several threads of a warp request is read once.
            size = len(np.unique(offsets * threads.count + indices // WARP)) * width
            threads.add_count("bytes", size)
            threads.add_count(f"bytes of {region.name}", size)
            threads.add_count(f"narrow bytes of {region.name}", size * (width < 16))
    return values


def _store(threads: Threads, addresses: Array, values: Array) -> None:
    for region, inside, offsets in threads.memory.split(addresses):
        region.store(offsets, values[inside])
        if region.name == "shared":
            _count_wavefronts(
                threads, threads.index[threads.active][inside], offsets, values.shape[1]
            )


@register_operation("LD LDG LDS LDL LDC ULDC", _MODIFIERS)
def load(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    width = _get_width(instruction)
    if source.kind == "constant":
        values = threads.constant(source, 0, width)
    else:
        values = np.zeros((threads.count, width), np.uint8)
        addresses = _compute_addresses(threads, source, instruction.opcode[2:])
        values[threads.active] = _load(threads, addresses, width)
    signed = "S8" in instruction.modifiers or "S16" in instruction.modifiers
    for word, value in enumerate(values.view(f"{'i' if signed else 'u'}{min(width, 4)}").T):
        threads.write(result, value, word)


@register_operation("ST STG STS STL", _MODIFIERS)
def store(threads: Threads, instruction: Instruction) -> None:
    target, source = instruction.operands
    width = _get_width(instruction)
    words = np.stack([threads.bits(source, word) for word in range(max(width // 4, 1))], 1)
    values = words.view(np.uint8)[threads.active, :width]
    _store(threads, _compute_addresses(threads, target, instruction.opcode[2:]), values)


@register_operation("LDGSTS", _MODIFIERS)
def copy_to_shared(threads: Threads, instruction: Instruction) -> None:
    """The copy completes immediately, so a missing wait is not detected."""
    target, source, *condition = instruction.operands
    targets, active_threads = _compute_addresses(threads, target, "S"), threads.active
    values = np.zeros((threads.count, _get_width(instruction)), np.uint8)
    for predicate in condition:  # where it is false, the target is filled with zeros
        threads.active = active_threads & threads.predicate(predicate)
    values[threads.active] = _load(
        threads, _compute_addresses(threads, source, "G"), values.shape[1]
    )
    threads.active = active_threads
    _store(threads, targets, values[active_threads])


@register_operation("NOP YIELD ENDCOLLECTIVE LDGDEPBAR ERRBAR")
@register_operation("DEPBAR MEMBAR", "LE SC ALL CTA GPU")
@register_operation("CCTL UBLKPF", "E PF1 PF2 L2 IVALL")
def wait_or_prefetch(threads: Threads, instruction: Instruction) -> None:
    """These take an issue slot, and affect only timing."""
