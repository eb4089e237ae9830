"""Timing and Markdown tables for the benchmarks."""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from bardist import _C
from bardist._ops import launch

SMALL_MODEL = str(Path(__file__).parent.parent / "examples" / "model" / "tiny-v3.5.safetensors")

type Call = Callable[[], object]
type Table = tuple[Sequence[str], Iterable[Sequence[object]]]  # the header and the rows

# A call that takes more seconds than this is not repeated within a round.
_SLOW_CALL_SECONDS = 1.0


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1)
    return parser


def configure_device(args: argparse.Namespace) -> torch.device:
    """Applies the options of `make_parser`, seeds torch, and prints the hardware."""
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    device = torch.device(args.device)
    print(describe_hardware(device), flush=True)
    return device


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"torch {torch.__version__}; {torch.cuda.get_device_name(device)}"
    instruction_set = _C.INSTRUCTION_SETS[launch.INSTRUCTION_SET]
    return f"torch {torch.__version__}; {instruction_set}, {torch.get_num_threads()} thread(s)"


def measure_seconds(call: Call, device: torch.device, budget: float = 0.5) -> float:
    return measure_interleaved([call], device, budget)[0]


def measure_interleaved(
    calls: Sequence[Call], device: torch.device, budget: float = 0.5
) -> list[float]:
    """The minimum seconds per call, over rounds that last about `budget` seconds for each call.

    Interleaving exposes all calls to the same background load. In a round, a call runs once to warm
    the caches, and then repeatedly for 1 ms. On a GPU it repeats for 10 ms without synchronizing,
    so the result is the larger of the host's time and the device's.
    """
    batch_seconds = 1e-2 if device.type == "cuda" else 1e-3

    def measure_batch(call: Call, repeat_count: int = 1) -> float:
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start_time) / repeat_count

    def run_round(call: Call, minimum: float) -> float:
        minimum = min(minimum, measure_batch(call))
        if minimum > _SLOW_CALL_SECONDS:
            return minimum
        return min(minimum, measure_batch(call, max(1, int(batch_seconds / minimum))))

    # The first call may compile, import, or fault in new pages, so it is outside the budget.
    minima = [measure_batch(call) for call in calls]
    deadline = time.perf_counter() + budget * len(calls)
    while True:
        minima = [run_round(*pair) for pair in zip(calls, minima, strict=True)]
        if time.perf_counter() >= deadline:
            return minima


def measure_read(logits: torch.Tensor, budget: float = 0.5) -> float:
    """The seconds of one read of the logits: the fastest of torch's reductions."""
    reads = (lambda: logits.amax(-1), lambda: logits.sum(-1), logits.sum)
    return min(measure_interleaved(reads, logits.device, budget))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The lines of a Markdown table."""
    yield f"| {' | '.join(header)} |"
    yield f"|{'---|' * len(header)}"
    for row in rows:
        yield f"| {' | '.join(map(_format_cell, row))} |"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as `rows` yields it."""
    print()
    for line in format_table(header, rows):
        print(line, flush=True)


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"
