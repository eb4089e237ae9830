"""Runs a block: branches, calls, reconvergence and barriers.

The threads with the lowest program counter run first. Warps at the same instruction
run it together, and each counts as having issued it.
"""

from typing import Any

import numpy as np

from gpu_budget.interpreter import accesses, floats, integers, warps  # noqa: F401 (they register)
from gpu_budget.interpreter.launch import Launch
from gpu_budget.interpreter.memory import Array, Memory
from gpu_budget.interpreter.sass import INSTRUCTION_BYTES, Instruction, InterpreterError, Operand
from gpu_budget.interpreter.threads import OPERATIONS, WARP, Counts, Threads

_MAX_STEPS = 5_000_000
# The opcodes that this file runs, and their modifiers.
_CONTROL = {
    "BRA": {"DIV", "CONV", "U"},
    "BRX": set(),
    "CALL": {"REL", "NOINC"},
    "RET": {"REL", "NODEC"},
    "EXIT": set(),
    "BSSY": set(),
    "BSYNC": set(),
    "BREAK": set(),
    "BMOV": {"32", "CLEAR"},
    "WARPSYNC": {"ALL", "COLLECTIVE"},
    "BAR": {"SYNC", "RED", "AND", "OR", "POPC", "DEFER_BLOCKING"},
    "B2R": {"RESULT"},
}


def is_known(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    known = OPERATIONS[opcode][1] if opcode in OPERATIONS else _CONTROL.get(opcode)
    return known is not None and known.issuperset(instruction.modifiers)


class Block:
    def __init__(self, launch: Launch, index: int, memory: Memory, counts: Counts) -> None:
        self.function = launch.function
        self.threads = Threads(launch, index, memory, counts)
        self.alive = self.threads.active
        # Masks of threads, by the index of the instruction that they are at.
        self.ready: dict[int, Array] = {0: self.alive}
        self.waiting: dict[int, Array] = {}
        self.barrier_result = 0

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for _ in range(_MAX_STEPS):
                if not self.ready:
                    break
                self._step(min(self.ready))
        if self.ready or self.waiting:
            raise self._make_error(min(self.ready or self.waiting), "the block does not terminate")

    def _step(self, position: int) -> None:
        threads, instruction = self.threads, self.function.instructions[position]
        current = self.ready.pop(position)
        guard = instruction.guard
        threads.position = position
        threads.active = current & threads.predicate(guard) if guard else current
        active = np.count_nonzero(threads.active)
        threads.add_count("issued", np.count_nonzero(np.packbits(current).view(np.uint32)))
        threads.add_count("threads", active)
        try:
            if active and not is_known(instruction):
                raise InterpreterError("unsupported opcode or modifier")
            if active and instruction.opcode in _CONTROL:
                return self._run_control_instruction(instruction, current)
            if active:
                OPERATIONS[instruction.opcode][0](threads, instruction)
        except (InterpreterError, LookupError, ValueError) as error:
            raise self._make_error(position, f"{type(error).__name__}: {error}") from error
        _merge_mask(self.ready, position + 1, current)

    def _make_error(self, position: int, message: str) -> InterpreterError:
        instruction = self.function.instructions[position]
        source = " < ".join(instruction.lines)
        return InterpreterError(
            f"{message}, at {position * INSTRUCTION_BYTES:#x}: {instruction} ({source})"
        )

    def _run_control_instruction(self, instruction: Instruction, current: Array) -> None:
        threads, opcode, operands = self.threads, instruction.opcode, instruction.operands
        if operands and operands[0].kind == "predicate":  # a second guard
            threads.active = threads.active & threads.predicate(operands[0])
            operands = operands[1:]
        departing = threads.active
        if opcode in ("BRA", "BRX", "CALL", "RET"):
            departing = self._jump(instruction, operands)
        elif opcode in ("BSYNC", "WARPSYNC", "BAR"):
            _merge_mask(self.waiting, threads.position, departing)
        elif opcode == "EXIT":
            self.alive = self.alive & ~departing
        else:
            self._move_barrier_state(instruction, operands)
            departing = np.zeros_like(current)
        _merge_mask(self.ready, threads.position + 1, current & ~departing)
        if opcode in ("BSYNC", "WARPSYNC", "BAR", "EXIT", "BREAK"):
            self._release()

    def _jump(self, instruction: Instruction, operands: list[Operand]) -> Array:
        """Returns the threads that jumped."""
        threads, taken = self.threads, self.threads.active
        if instruction.opcode in ("RET", "BRX"):
            address = threads.bits(operands[0])
            if instruction.opcode == "BRX":
                following = (threads.position + 1) * INSTRUCTION_BYTES
                address = address + threads.bits(operands[1]) + following
            for target in set(address[taken].tolist()):
                _merge_mask(self.ready, target // INSTRUCTION_BYTES, taken & (address == target))
            return taken
        if "DIV" in instruction.modifiers or "CONV" in instruction.modifiers:
            diverged = self._get_lane_mask(operands) & threads.ballot(self.alive & ~taken) != 0
            taken = taken & (diverged if "DIV" in instruction.modifiers else ~diverged)
        _merge_mask(self.ready, self.function.labels[operands[-1].name], taken)
        return taken

    def _get_lane_mask(self, operands: list[Operand]) -> Any:
        """The mask that an instruction names, or else the whole warp."""
        has_mask = operands and operands[0].kind != "name"
        return self.threads.unsigned(operands[0]) if has_mask else -1

    def _move_barrier_state(self, instruction: Instruction, operands: list[Operand]) -> None:
        """In a convergence barrier (B0, B1...), each thread holds the lanes it must rejoin."""
        threads, none = self.threads, np.zeros(self.threads.count, np.uint32)
        if instruction.opcode == "BSSY":
            threads.write(operands[0], threads.ballot(threads.active))
        elif instruction.opcode == "BREAK":
            threads.write(operands[0], none)
        elif instruction.opcode == "BMOV":
            threads.write(operands[0], threads.registers[operands[1].name])
            if "CLEAR" in instruction.modifiers:
                threads.write(operands[1], none)
        else:
            for result in operands:
                threads.write(result, none + self.barrier_result)

    def _release(self) -> None:
        threads, instructions = self.threads, self.function.instructions
        at = {opcode: np.zeros_like(self.alive) for opcode in ("BAR", "WARPSYNC", "BSYNC")}
        for position, blocked in self.waiting.items():
            at[instructions[position].opcode] |= blocked
        for position, blocked in list(self.waiting.items()):
            instruction = instructions[position]
            if instruction.opcode == "BAR":
                released = blocked & (at["BAR"] == self.alive).all()
                if released.any():
                    self._pass_barrier(position, released)
            elif instruction.opcode == "WARPSYNC":
                absent = threads.ballot(self.alive & ~at["WARPSYNC"])
                released = blocked & (self._get_lane_mask(instruction.operands) & absent == 0)
            else:
                group = threads.registers[instruction.operands[-1].name]
                key = threads.index // WARP << 32 | group
                absent = key[self.alive & ~blocked & (group != 0)]
                released = blocked & ~np.isin(key, absent)
                threads.active = released
                threads.write(instruction.operands[-1], np.zeros_like(group))
            del self.waiting[position]
            _merge_mask(self.waiting, position, blocked & ~released)
            _merge_mask(self.ready, position + 1, released)

    def _pass_barrier(self, position: int, released: Array) -> None:
        instruction = self.function.instructions[position]
        if sum(x.kind != "predicate" for x in instruction.operands) > 1:
            raise InterpreterError("barriers for a part of the block are not supported")
        # Warps that arrive at different instructions still count as one barrier.
        self.threads.counts["barriers"][position] += int(released[self.alive.argmax()])
        if "RED" in instruction.modifiers:
            votes = self.threads.predicate(instruction.operands[-1])[self.alive]
            results = {"AND": votes.all(), "OR": votes.any(), "POPC": votes.sum()}
            self.barrier_result = int(results[instruction.modifiers[1]])


def _merge_mask(groups: dict[int, Array], position: int, mask: Array) -> None:
    if np.count_nonzero(mask):
        groups[position] = groups[position] | mask if position in groups else mask
