"""The table, and the profile and listing that help to tune a kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from gpu_budget.cases import Case
from gpu_budget.host import resident_blocks
from gpu_budget.interpreter.sass import INSTRUCTION_BYTES, Instruction
from gpu_budget.interpreter.threads import WARP
from gpu_budget.measure import Measurement
from gpu_budget.rules import KINDS, figures

_ROW = "{:46}{:>13}{:>10}{:>12}{:>10}{:>8}{:>7}{:>9}{:>8}{:>10}"
HEADER = _ROW.format(
    *("case", "instructions", "barriers", "shared kB", "registers", "threads", "blocks"),
    *("read kB", "passes", "conflicts"),
)
_PROFILE_HEADER = "  instr. barriers   passes conflicts  read kB    local  generic  doubles"
# The profile leaves out lines with fewer instructions a bucket, unless they have a barrier.
_LEAST_SHOWN = 0.1


def table_row(case: Case, measurement: Measurement) -> str:
    launch = measurement.launch
    limits = [f" /{limit:3}" for limit in case.budget] if case.budget else [" " * 5] * 3
    instructions, barriers, shared = figures(measurement)
    return _ROW.format(
        case.name,
        f"{instructions:.1f}{limits[0]}",
        f"{barriers:.4g}{limits[1]}",
        f"{shared:.2f}{limits[2]}",
        launch.function.registers,
        launch.threads,
        resident_blocks(launch.function, launch.threads, launch.dynamic_shared_bytes),
        f"{measurement.total('bytes') / 1000:.1f}",
        f"{measurement.total('passes'):.0f}",
        f"{measurement.total('conflicts'):.0f}",
    )


def profile(measurement: Measurement) -> Iterator[str]:
    """Instructions are for a bucket, and the rest for a row."""
    yield f"\n{_PROFILE_HEADER}  by line, with what it inlines"
    tree = _totals(measurement, lambda x: [x.lines[::-1][: n + 1] for n in range(len(x.lines))])
    for path in sorted(tree, key=lambda x: [(-tree[x[: n + 1]][0], x[n]) for n in range(len(x))]):
        yield from _profile_row(tree[path], " " * (len(path) - 1) + path[-1])
    yield f"\n{_PROFILE_HEADER}  by innermost line"
    yield from _largest_first(_totals(measurement, lambda x: [x.lines[:1]]))
    yield f"\n{_PROFILE_HEADER}  by opcode"
    yield from _largest_first(_totals(measurement, lambda x: [(x.opcode,)]))
    for what in measurement.counts:
        if what.startswith("bytes of"):
            narrow = measurement.total(f"narrow {what}")
            yield f"{what}: {measurement.total(what):.0f}, and {narrow:.0f} of them in narrow loads"
    yield ""


def listing(measurement: Measurement) -> Iterator[str]:
    """The instructions that a row runs: by how many warps and threads, and their conflicts."""
    function = measurement.launch.function
    labels = {index: name for name, index in function.labels.items()}
    yield "   warps  threads conflicts"
    for index in sorted(measurement.of("issued")):
        if index in labels:
            yield f"{labels[index]}:"
        instruction = function.instructions[index]
        counts = (measurement.of(what).get(index, 0) for what in ("issued", "threads", "conflicts"))
        yield (
            f"{' '.join(f'{count:8.6g}' for count in counts)}  {index * INSTRUCTION_BYTES:05x}  "
            f"{str(instruction)[:60]:60}  {' < '.join(instruction.lines)}"
        )


def _totals(
    measurement: Measurement, keys: Callable[[Instruction], list[tuple[str, ...]]]
) -> dict[tuple[str, ...], list[float]]:
    """The columns of the profile, summed under each of the keys of each instruction."""
    totals: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0] * (5 + len(KINDS)))
    scales = {"issued": WARP / measurement.buckets, "barriers": 1, "passes": 1, "conflicts": 1}
    for index in measurement.of("issued"):
        instruction = measurement.launch.function.instructions[index]
        threads = measurement.of("threads").get(index, 0)
        row = [measurement.of(what).get(index, 0) * scale for what, scale in scales.items()]
        row.append(measurement.of("bytes").get(index, 0) / 1000)
        row += [threads * is_one(instruction) for is_one in KINDS.values()]
        for key in keys(instruction):
            totals[key] = [a + b for a, b in zip(totals[key], row, strict=True)]
    return totals


def _largest_first(totals: dict[tuple[str, ...], list[float]]) -> Iterator[str]:
    for key in sorted(totals, key=totals.__getitem__, reverse=True):
        yield from _profile_row(totals[key], "".join(key))


def _profile_row(columns: list[float], label: str) -> Iterator[str]:
    instructions, *others = columns
    if instructions >= _LEAST_SHOWN or others[0]:
        cells = "".join(f"{round(value, 1):9.6g}" if value else " " * 9 for value in others)
        yield f"{instructions:8.2f}{cells}   {label}"
