"""Instructions that exchange values within a warp."""

from typing import Any

import numpy as np

from gpu_budget.interpreter.sass import Instruction
from gpu_budget.interpreter.threads import WARP, Threads, register_operation

# Each with its neutral value.
_REDUCTIONS: dict[str, tuple[Any, int]] = {
    "AND": (np.bitwise_and, -1),
    "OR": (np.bitwise_or, 0),
    "XOR": (np.bitwise_xor, 0),
    "SUM": (np.add, 0),
    "MIN": (np.minimum, 2**32),
    "MAX": (np.maximum, -(2**32)),
}


@register_operation("SHFL", "IDX UP DOWN BFLY")
def shuffle(threads: Threads, instruction: Instruction) -> None:
    in_range, result, value, selector, bounds = instruction.operands
    (mode,) = instruction.modifiers
    lane, selected = threads.lane, threads.unsigned(selector) % WARP
    segment = (threads.unsigned(bounds) >> 8) % WARP
    limit = lane & segment | threads.unsigned(bounds) % WARP & ~segment
    source = {
        "IDX": lane & segment | selected & ~segment,
        "UP": lane - selected,
        "DOWN": lane + selected,
        "BFLY": lane ^ selected,
    }[mode]
    valid = source >= limit if mode == "UP" else source <= limit
    threads.write(result, threads.bits(value)[threads.index + np.where(valid, source - lane, 0)])
    threads.write(in_range, valid)


@register_operation("VOTE VOTEU", "ANY ALL EQ")
def vote(threads: Threads, instruction: Instruction) -> None:
    *masks, outcome, predicate = instruction.operands
    active_lanes = threads.ballot(threads.active)
    true_lanes = threads.ballot(threads.active & threads.predicate(predicate))
    outcomes = {
        "ANY": true_lanes != 0,
        "ALL": true_lanes == active_lanes,
        "EQ": (true_lanes == 0) | (true_lanes == active_lanes),
    }
    threads.write(outcome, outcomes[instruction.modifiers[0]])
    for mask in masks:
        threads.write(mask, true_lanes)


@register_operation("MATCH", "ANY")
def match(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    values = threads.bits(source).reshape(-1, 1, WARP)
    same = (values == values.swapaxes(1, 2)) & threads.active.reshape(-1, 1, WARP)
    threads.write(result, np.packbits(same, bitorder="little").view(np.uint32))


@register_operation("REDUX", f"{' '.join(_REDUCTIONS)} S32")
def reduce(threads: Threads, instruction: Instruction) -> None:
    result, source = instruction.operands
    function, neutral = _REDUCTIONS[(*instruction.modifiers, "AND")[0]]
    value = np.where(
        threads.active, threads.integer(source, "S32" in instruction.modifiers), neutral
    )
    threads.write(result, function.reduce(value.reshape(-1, WARP), 1).repeat(WARP))
