"""The registers of a block's threads, and how operands read and write them."""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_budget.interpreter.launch import Launch
from gpu_budget.interpreter.memory import Array, Memory, uninitialised
from gpu_budget.interpreter.sass import (
    RESERVED_SHARED_BYTES,
    Instruction,
    InterpreterError,
    Operand,
)

WARP = 32
WORD = 2**32 - 1
STACK_BYTES = 4096
# In constant bank 0: the parameters, and the generic address at which they also appear.
_PARAMETERS_OFFSET, _PARAMETERS_ADDRESS_OFFSET = 0x210, 0x198

# By the counter's name, and then by the instruction's index.
type Counts = defaultdict[str, Counter[int]]


class Threads:
    """Each thread has its own copy of its warp's uniform registers."""

    def __init__(self, launch: Launch, block: int, memory: Memory, counts: Counts) -> None:
        self.memory, self.counts = memory, counts
        self.count = -(-launch.threads // WARP) * WARP
        self.index = np.arange(self.count)
        self.lane = self.index % WARP
        self.active: Array = self.index < launch.threads  # those that run the instruction
        self.position = 0  # the instruction's index
        self.registers: defaultdict[str, Array] = defaultdict(self._make_register)
        self.predicates: defaultdict[str, Array] = defaultdict(lambda: np.zeros(self.count, bool))
        self.predicates["PT"] = self.predicates["UPT"] = np.ones(self.count, bool)
        self.constants = _make_constant_banks(launch)
        self.special = self._make_special_registers(launch, block)
        shared = uninitialised(RESERVED_SHARED_BYTES + launch.shared_bytes)
        memory.place(Memory.SHARED, "shared", shared)
        memory.place(Memory.PARAMETERS, "parameters", self.constants[0][_PARAMETERS_OFFSET:])
        memory.place(Memory.LOCAL, "local", uninitialised(self.count * STACK_BYTES))

    def add_count(self, counter: str, amount: Any) -> None:
        self.counts[counter][self.position] += int(amount)

    def bits(self, operand: Operand, word: int = 0) -> Array:
        """One of an operand's 32-bit words, without its sign."""
        if operand.kind == "register":
            return self.registers[_offset_register(operand.name, word)]
        if operand.kind == "immediate":
            return np.full(self.count, operand.value, np.uint32)
        if operand.kind == "constant":
            return np.frombuffer(self.constant(operand, 4 * word, 4), np.uint32)
        raise InterpreterError(f"{operand.name} has no value")

    def constant(self, operand: Operand, offset: int, width: int) -> Array:
        start = np.where(self.active, self.address(operand), 0) + offset
        bank = self.constants[int(operand.name, 16)]
        return np.asarray(bank[start[:, None] + np.arange(width)])

    def address(self, operand: Operand, wide: bool = False) -> Array:
        total = np.full(self.count, operand.value)
        for term in operand.terms:
            is_pair = term.suffix == "64" or (wide and term.suffix != "U32")
            scale = int(term.suffix[1:]) if term.suffix.startswith("X") else 1
            total += self.wide(term) if is_pair else self.bits(term).astype(np.int64) * scale
        return total if wide else total & WORD

    def unsigned(self, operand: Operand) -> Array:
        """In 64 bits, so that a sum keeps its carry."""
        return apply_sign(self.bits(operand).astype(np.int64), operand.sign)

    def integer(self, operand: Operand, signed: bool) -> Array:
        value = self.unsigned(operand) & WORD
        return (value ^ 2**31) - 2**31 if signed else value

    def wide(self, operand: Operand) -> Array:
        value = self._read_pair(operand)
        return -value if operand.sign == "-" else ~value if operand.sign == "~" else value

    def real(self, operand: Operand, dtype: Any) -> Array:
        if dtype is np.float32:
            value = self.bits(operand).view(dtype)
        elif operand.kind == "immediate":  # the upper word of a double
            value = (self.bits(operand).astype(np.int64) << 32).view(dtype)
        else:
            value = self._read_pair(operand).view(dtype)
        value = np.abs(value) if operand.absolute else value
        return -value if operand.sign else value

    def predicate(self, operand: Operand) -> Array:
        value = self.predicates[operand.name]
        return ~value if operand.sign else value

    def write(self, operand: Operand, value: Array, word: int = 0) -> None:
        """Write a predicate, a float32's bits, or an integer's lower 32."""
        if operand.name.endswith(("RZ", "PT")):
            return
        if operand.kind == "predicate":
            file, name, value = self.predicates, operand.name, value.astype(bool)
        else:
            file, name = self.registers, _offset_register(operand.name, word)
            value = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32)
        # A new array, since an instruction's other results may still need the old one.
        file[name] = np.where(self.active, value, file[name])

    def write_wide(self, operand: Operand, value: Array) -> None:
        bits = value.view(np.int64)
        self.write(operand, bits)
        self.write(operand, bits >> 32, 1)

    def ballot(self, selected: Array) -> Array:
        """For each thread, the mask of the selected lanes of its warp."""
        masks = np.packbits(selected, bitorder="little").view(np.uint32)
        return masks.astype(np.int64).repeat(WARP)

    def _read_pair(self, operand: Operand) -> Array:
        low, high = (self.bits(operand, word).astype(np.int64) for word in (0, 1))
        return low | high << 32

    def _make_register(self) -> Array:
        return np.zeros(self.count, np.uint32)

    def _make_special_registers(self, launch: Launch, block: int) -> dict[str, Any]:
        below = (1 << self.lane) - 1
        special = {"SRZ": 0, "SR_CgaCtaId": 0, "SR_SWINHI": Memory.SHARED >> 32}
        masks = {"LT": below, "LE": 2 * below + 1, "GE": ~below, "GT": ~(2 * below + 1)}
        thread = np.unravel_index(self.index % launch.threads, launch.block, order="F")
        block_index = np.unravel_index(block, launch.grid, order="F")
        return {
            **special,
            "SR_LANEID": self.lane,
            **{f"SR_{name}MASK": mask for name, mask in masks.items()},
            **{f"SR_TID.{axis}": value for axis, value in zip("XYZ", thread, strict=True)},
            **{f"SR_CTAID.{axis}": value for axis, value in zip("XYZ", block_index, strict=True)},
        }


def apply_sign(word: Array, sign: str) -> Array:
    """An adder negates by inverting and adding 1, which matters to the carry."""
    return (word ^ WORD) + (sign == "-") if sign else word


def _offset_register(name: str, words: int) -> str:
    if words == 0 or name.endswith("Z"):
        return name
    file, _, number = name.partition("R")
    return f"{file}R{int(number) + words}"


def _make_constant_banks(launch: Launch) -> dict[int, Array]:
    """The driver fills bank 0 with the launch's shape and parameters."""
    banks = {bank: bytearray(data) for bank, data in launch.function.constant_banks.items()}
    shape = (*launch.block, *launch.grid, Memory.SHARED, Memory.LOCAL, STACK_BYTES)
    struct.pack_into("<6I2Q2I", banks[0], 0, *shape, launch.dynamic_shared_bytes)
    struct.pack_into("<Q", banks[0], _PARAMETERS_ADDRESS_OFFSET, Memory.PARAMETERS)
    for (offset, size), value in zip(launch.function.parameters, launch.arguments, strict=True):
        banks[0][_PARAMETERS_OFFSET + offset : _PARAMETERS_OFFSET + offset + size] = value
    return {bank: np.frombuffer(data, np.uint8) for bank, data in banks.items()}


type Operation = Callable[[Threads, Instruction], None]
# By opcode: its implementation, and the modifiers that it supports or can ignore.
OPERATIONS: dict[str, tuple[Operation, frozenset[str]]] = {}


def register_operation(opcodes: str, modifiers: str = "") -> Callable[[Operation], Operation]:
    def register(function: Operation) -> Operation:
        OPERATIONS.update(dict.fromkeys(opcodes.split(), (function, frozenset(modifiers.split()))))
        return function

    return register
