"""Parses the output of `nvdisasm -gi -hex`."""

import re
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

INSTRUCTION_BYTES = 16
# The first kilobyte of a block's shared memory belongs to the system.
RESERVED_SHARED_BYTES = 1024

_INSTRUCTION = re.compile(r"\s+/\*\w+\*/\s+(?:@(\S+) )?(\S+?)( .*?)?;\s*/\* 0x(\w{8})")
_SOURCE = re.compile(r'\s*//## File "[^"]*?([^"/]*)", line (\d+)')
_DATA = re.compile(r"\s+(?:/\*\w+\*/\s+)?\.(byte|short|word|dword|zero)\s+(.*)")
_DATA_BYTES = {"byte": 1, "short": 2, "word": 4, "dword": 8}


class InterpreterError(Exception):
    """The machine code performed an invalid or unsupported operation."""


class Operand(NamedTuple):
    kind: str  # register, predicate, immediate, constant, address or name
    name: str = ""
    value: int = 0  # an immediate's bits, or an offset
    sign: str = ""  # "-", "~" or "!"
    absolute: bool = False
    suffix: str = ""  # such as H0_H0 or 64
    terms: tuple[Operand, ...] = ()  # the registers that an address adds up


@dataclass
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    guard_text: str
    operand_text: str
    immediate: int  # from the encoding, since the text hides the payload of a NaN
    lines: tuple[str, ...]  # of the source, from the innermost inlined function

    @cached_property
    def guard(self) -> Operand | None:
        return _parse_operand(self.guard_text, 0) if self.guard_text else None

    @cached_property
    def operands(self) -> list[Operand]:
        words = self.operand_text.partition("(*")[0].replace(".reuse", "").replace(",", " ")
        return [_parse_operand(word, self.immediate) for word in words.split()]

    def __str__(self) -> str:
        guard = f"@{self.guard_text} " if self.guard_text else ""
        return f"{guard}{'.'.join((self.opcode, *self.modifiers))} {self.operand_text}"


@dataclass
class Function:
    """A kernel, with the subroutines that it calls."""

    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # indices of instructions
    parameters: list[tuple[int, int]] = field(default_factory=list)  # offsets and sizes
    constant_banks: dict[int, bytes] = field(default_factory=dict)
    registers: int = 0
    static_shared_bytes: int = 0


def parse(listing: str, variables_address: int) -> tuple[dict[str, Function], bytes]:
    """The kernels by mangled name, and the global variables, which will lie at that address."""
    pieces = re.split(r"^\t\.section\t([^,]+),.*$", listing, flags=re.MULTILINE)
    sections = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    symbols: dict[str, int] = {}
    variables = _parse_data(sections.get(".nv.global.init", ""), symbols, variables_address)
    registers = re.findall(
        r"EIATTR_REGCOUNT.*?index@\((.*?)\).*?\.word\s+(\w+)", sections[".nv.info"], re.DOTALL
    )
    functions = {}
    for name, count in registers:
        function = functions[name] = _parse_code(sections[f".text.{name}"])
        function.registers = int(count, 16)
        function.parameters = _parse_parameters(sections[f".nv.info.{name}"])
        shared = _parse_data(sections.get(f".nv.shared.{name}", ""), {})
        function.static_shared_bytes = max(len(shared) - RESERVED_SHARED_BYTES, 0)
        for bank in range(5):
            text = sections.get(f".nv.constant{bank}.{name}", sections.get(f".nv.constant{bank}"))
            function.constant_banks[bank] = _parse_data(text or "", dict(symbols))
    return functions, variables


def _parse_code(section: str) -> Function:
    function = Function()
    source: tuple[str, ...] = ()
    frames: list[str] = []
    for line in section.splitlines():
        if match := _SOURCE.match(line):
            frames.append(f"{match[1]}:{match[2]}")
        elif match := _INSTRUCTION.match(line):
            source, frames = tuple(frames) or source, []
            opcode, *modifiers = match[2].split(".")
            guard, operands, immediate = match[1] or "", (match[3] or "").strip(), int(match[4], 16)
            function.instructions.append(
                Instruction(opcode, tuple(modifiers), guard, operands, immediate, source)
            )
        elif line.endswith(":"):
            function.labels[line[:-1]] = len(function.instructions)
    return function


def _parse_data(section: str, symbols: dict[str, int], address: int = 0) -> bytes:
    """A section's bytes. It may refer to `symbols`, and its own labels are added to them."""
    data = bytearray()
    for line in section.splitlines():
        if line.endswith(":"):
            symbols[line[:-1]] = address + len(data)
        elif match := _DATA.match(line):
            for word in match[2].split(", "):
                value = int(word, 0) if word[0].isdigit() else symbols.get(word, 0)
                zeros = match[1] == "zero"
                data += bytes(value) if zeros else value.to_bytes(_DATA_BYTES[match[1]], "little")
    return bytes(data)


def _parse_parameters(info: str) -> list[tuple[int, int]]:
    entries = []
    for entry in info.split("//----- nvinfo : "):
        if entry.startswith("EIATTR_KPARAM_INFO\n"):
            position, offset, flags = struct.unpack("<HHI", _parse_data(entry, {})[-8:])
            entries.append((position, offset, flags >> 18))
    return [(offset, size) for _, offset, size in sorted(entries)]


def _parse_operand(text: str, immediate: int) -> Operand:
    if re.fullmatch(r"-?0x\w+", text):
        return Operand("immediate", value=int(text, 16) % 2**32)
    if re.fullmatch(r"[-+]?(\d.*|INF|[QS]NAN)", text):
        return Operand("immediate", value=immediate)
    sign = text[0] if text[0] in "-~!" else ""
    absolute, text = "|" in text, text.removeprefix(sign).replace("|", "")
    if match := re.fullmatch(r"(?:c\[(\w+)\]|desc\[\w+\])?\[(.*)\](?:\.(\w+))?", text):
        terms = [_parse_operand(term, 0) for term in match[2].split("+")]
        offset = sum((x.value ^ 2**31) - 2**31 for x in terms if x.kind == "immediate")
        registers = tuple(x for x in terms if x.kind == "register")
        kind = "constant" if match[1] else "address"
        return Operand(kind, match[1] or "", offset, sign, absolute, match[3] or "", registers)
    if match := re.fullmatch(r"(U?R(?:\d+|Z))(?:\.(\w+))?", text):
        return Operand("register", match[1], 0, sign, absolute, match[2] or "")
    if re.fullmatch(r"U?P[\dT]", text):
        return Operand("predicate", text, sign=sign)
    return Operand("name", text.strip("`()"), sign=sign)
