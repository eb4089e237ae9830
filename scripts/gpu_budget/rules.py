"""What a case must keep to: its budget, and the rules for loops over buckets."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from gpu_budget.cases import Budget, Case
from gpu_budget.interpreter.sass import Instruction
from gpu_budget.interpreter.threads import WARP
from gpu_budget.measure import Measurement

# Unrolling hides a loop, so loops over buckets are found as the work that a shorter row saves.
# Rows of this length are aligned too, and their searches take as many steps.
FEWER_BUCKETS = 4104


def _is_double(instruction: Instruction) -> bool:
    is_arithmetic = instruction.opcode in ("DADD", "DMUL", "DFMA", "DSETP")
    return is_arithmetic or "F64" in instruction.modifiers


KINDS: dict[str, Callable[[Instruction], bool]] = {
    "local memory": lambda x: x.opcode in ("LDL", "STL"),
    "generic accesses": lambda x: x.opcode in ("LD", "ST"),
    "doubles": _is_double,
}
# Rates for a bucket. The first is for all such accesses together. The second is for any one
# operation: it catches a loop that takes four buckets at a time, but not one over whole chunks.
_ACCESS_RATE, _DOUBLE_RATE = 1 / 32, 1 / 5
# Answers look up single buckets, and that is no more than this share of the bytes.
_NARROW_SHARE = 0.05


def figures(measurement: Measurement) -> tuple[float, float, float]:
    """In the order of a budget's."""
    instructions = measurement.total("issued") * WARP / measurement.buckets
    return instructions, measurement.total("barriers"), measurement.launch.shared_bytes / 1000


def _growth(full: Measurement, shorter: Measurement, kind: str) -> dict[str, float]:
    """How many more instructions of a kind the threads run for one more bucket, by their origin."""
    growth: dict[str, float] = defaultdict(float)
    for measurement, sign in ((full, 1), (shorter, -1)):
        for index, count in measurement.of("threads").items():
            instruction = measurement.launch.function.instructions[index]
            if KINDS[kind](instruction):
                operation = f"{instruction.opcode} at {' < '.join(instruction.lines)}"
                growth[operation] += sign * count / (full.buckets - shorter.buckets)
    return growth


def violations(case: Case, full: Measurement, shorter: Measurement) -> Iterator[str]:
    for name, value, most in zip(Budget._fields, figures(full), case.budget or (), strict=False):
        if value > most:
            yield f"{name} over budget"
    if full.launch.block != shorter.launch.block:
        yield f"{FEWER_BUCKETS} buckets get another block, so the loops cannot be told by comparing"
    for kind in ("local memory", "generic accesses"):
        growth = _growth(full, shorter, kind)
        if (rate := sum(growth.values())) >= _ACCESS_RATE:
            yield f"{kind}, {rate:.2f} a bucket, mostly {max(growth, key=growth.__getitem__)}"
    # With per-row borders, each row makes its own tables, and those need doubles.
    if not case.has_per_row_borders:
        for operation, rate in _growth(full, shorter, "doubles").items():
            if rate >= _DOUBLE_RATE:
                yield f"doubles, {rate:.2f} a bucket, {operation}"
    for array in ("logits", "log_weights"):
        if full.total(f"narrow bytes of {array}") > _NARROW_SHARE * full.total(f"bytes of {array}"):
            yield f"narrow loads of {array}"
