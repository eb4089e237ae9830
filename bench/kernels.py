"""Times the quantities beside the best plain torch and TabPFN, in reads of the logits.

The best torch is the faster of eager and compiled. The default batch does not fit in cache.
"""

import re

from quantities import CASES, Inputs
from timing import Table, configure_device, make_parser, measure_read, measure_seconds, print_table

# By label: the name of the case, and whether it includes the backward pass.
ENTRIES = {name: (name, False) for name, case in CASES.items() if case.compute_in_torch} | {
    "Log density with backward": ("Log density", True)
}
# TabPFN takes one level or draw a call. These loops are timed as multiples of one call.
UPSTREAM_REPETITIONS = {
    "9 quantiles": ("1 quantile", 9),
    "99 quantiles": ("1 quantile", 99),
    "100 draws": ("1 draw", 100),
}


def measure_entry(
    label: str, inputs: Inputs, budget: float, compiles: bool = True
) -> tuple[float, float]:
    """The seconds of bardist, and those of the best torch."""
    name, backward = ENTRIES[label]
    case, device = CASES[name], inputs.logits.device
    baselines = [
        measure_seconds(case.bind_torch(inputs, backward, is_compiled), device, budget)
        for is_compiled in {False, compiles}
    ]
    return measure_seconds(case.bind(inputs, backward), device, budget), min(baselines)


def make_table(
    inputs: Inputs, pattern: str = "", budget: float = 0.5, compiles: bool = True
) -> Table:
    row_count, device = len(inputs.logits), inputs.logits.device
    read = measure_read(inputs.logits, budget)

    def measure_row(label: str) -> list[object]:
        name, backward = ENTRIES[label]
        own, in_torch = measure_entry(label, inputs, budget, compiles)
        row: list[object] = [label, own / read, in_torch / read, in_torch / own]
        if CASES[name].compute_upstream is None:
            return [*row, "none", ""]
        name, call_count = UPSTREAM_REPETITIONS.get(name, (name, 1))
        call = CASES[name].bind_upstream(inputs, backward)
        upstream = call_count * measure_seconds(call, device, 0)
        return [*row, upstream / read, upstream / own]

    title = f"Reads, of {read / row_count * 1e6:.2g} µs a row"
    header = [title, "bardist", "Best torch", "Speedup", "TabPFN", "Speedup"]
    return header, (measure_row(label) for label in ENTRIES if re.search(pattern, label))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, help="default: 4,000 on a CPU, 100,000 on a GPU")
    parser.add_argument("--buckets", type=int, default=5000)
    parser.add_argument("--only", default="", metavar="REGEX", help="time the matching quantities")
    args = parser.parse_args()
    device = configure_device(args)
    row_count = args.rows or (4000 if device.type == "cpu" else 100_000)
    print_table(*make_table(Inputs(row_count, args.buckets, device), args.only))


if __name__ == "__main__":
    main()
