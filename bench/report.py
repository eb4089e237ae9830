"""Rewrites the CPU tables of docs/benchmarks.md in place. Run it on an otherwise idle machine.

Each table replaces the lines between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import platform
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

import kernels
import training
from quantities import Inputs
from timing import Table, configure_device, describe_hardware, format_table, make_parser

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SHORT_ROW_ENTRIES = ("9 quantiles", "Log density", "Moments", "CRPS")


class Sizes(NamedTuple):
    """Each shape is a row count and a bucket count."""

    long_shape: tuple[int, int] = (4000, 5000)
    short_shapes: tuple[tuple[int, int], ...] = ((4096, 51), (4096, 255))
    training_shapes: tuple[tuple[int, int], ...] = (
        (256, 51),
        (4096, 51),
        (4096, 255),
        (4096, 5000),
    )
    budget: float = 0.3  # seconds for each measurement
    compiles: bool = True


TINY_SIZES = Sizes((8, 20), ((8, 5),), ((8, 5),), 0, False)


def make_short_row_table(sizes: Sizes, device: torch.device) -> Table:
    batches = [Inputs(*shape, device) for shape in sizes.short_shapes]

    def measure_row(label: str) -> list[object]:
        row: list[object] = [label]
        for inputs in batches:
            own, in_torch = kernels.measure_entry(label, inputs, sizes.budget, sizes.compiles)
            row += [own / len(inputs.logits) * 1e9, in_torch / own]
        return row

    header = [""]
    for _, bucket_count in sizes.short_shapes:
        header += [f"{bucket_count} buckets, ns a row", "Speedup"]
    return header, map(measure_row, SHORT_ROW_ENTRIES)


def measure_sections(sizes: Sizes, device: torch.device) -> Iterator[tuple[str, Iterable[str]]]:
    """The name and the lines of each section."""
    software = f"Python {platform.python_version()}; tabpfn {version('tabpfn')}"
    yield "platform", [f"Platform: {software}; {describe_hardware(device)}."]
    inputs = Inputs(*sizes.long_shape, device)
    yield "quantities", format_table(*kernels.make_table(inputs, "", sizes.budget, sizes.compiles))
    yield "short-rows", format_table(*make_short_row_table(sizes, device))
    table = training.make_table(sizes.training_shapes, device, sizes.budget, sizes.compiles)
    yield "training", format_table(*table)


def replace_section(text: str, name: str, lines: list[str]) -> str:
    pattern = rf"(?<=<!-- begin {name} -->\n).*?(?=<!-- end {name} -->)"
    body = "\n" + "\n".join(lines) + "\n\n"
    text, count = re.subn(pattern, lambda _: body, text, flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{PAGE} must have one pair of markers for {name!r}, but has {count}")
    return text


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(device="cpu")
    parser.add_argument("--tiny", action="store_true", help="check the script; write nothing")
    args = parser.parse_args()
    device, sections = configure_device(args), {}
    for name, lines in measure_sections(TINY_SIZES if args.tiny else Sizes(), device):
        sections[name] = []
        print()
        for line in lines:
            sections[name].append(line)
            print(line, flush=True)
    text = PAGE.read_text("utf-8")
    for name, lines in sections.items():
        text = replace_section(text, name, lines)
    if not args.tiny:
        PAGE.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
