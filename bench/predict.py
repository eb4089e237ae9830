"""Times the regressor's `predict` against upstream's: the whole call, and after the network.

The second replays stored network outputs. The full-size architecture has random weights, which take
as long as trained ones. `--memory` instead reports the peak memory that one `predict` adds.
"""

import argparse
import functools
import multiprocessing
import resource
from collections.abc import Iterator
from typing import Any

import numpy as np
import tabpfn
import torch
from sklearn.datasets import make_friedman1

import bardist.tabpfn
from models import make_full_size_model
from timing import (
    SMALL_MODEL,
    Call,
    configure_device,
    make_parser,
    measure_interleaved,
    print_table,
)

LIBRARIES = {"bardist": bardist.tabpfn, "TabPFN": tabpfn}
OUTPUTS: dict[str, dict[str, Any]] = {
    "mean": {},
    "main": {"output_type": "main"},
    "99 quantiles": {"output_type": "quantiles", "quantiles": [i / 100 for i in range(1, 100)]},
}


def fit_regressor(library: Any, training_row_count: int = 300, **options: Any) -> Any:
    """`library` is `bardist.tabpfn` or `tabpfn`, and `options` go to its regressor."""
    regressor = library.TabPFNRegressor(**{"n_estimators": 8} | options)
    return regressor.fit(*make_friedman1(training_row_count, random_state=0))


def bind_predict(regressor: Any, row_count: int, output: str) -> Call:
    """The whole of `predict`, for a key of `OUTPUTS`."""
    X = make_friedman1(row_count, random_state=1)[0]
    return functools.partial(regressor.predict, X, **OUTPUTS[output])


def store_network_outputs(regressor: Any, row_count: int) -> None:
    """Make later predictions of that many rows skip the network."""
    X, executor = make_friedman1(row_count, random_state=1)[0], regressor.executor_
    stored = list(
        executor.iter_outputs(X, autocast=regressor.use_autocast_, task_type="regression")
    )
    executor.iter_outputs = lambda *_, **__: iter(stored)


def measure_model(
    name: str, model: Any, row_count: int, device: torch.device
) -> Iterator[list[object]]:
    regressors = [
        fit_regressor(each, model_path=model, device=device) for each in LIBRARIES.values()
    ]

    def measure_output(output: str) -> list[float]:
        calls = [bind_predict(regressor, row_count, output) for regressor in regressors]
        own, upstream = measure_interleaved(calls, device)
        return [own * 1e3, upstream * 1e3, upstream / own]

    whole_call = {output: measure_output(output) for output in OUTPUTS}
    for regressor in regressors:
        store_network_outputs(regressor, row_count)
    for output in OUTPUTS:
        yield [name, row_count, output, *whole_call[output], *measure_output(output)]


def measure_peak_memory(library: str, fit_mode: str, rows: int, threads: int) -> float:
    torch.set_num_threads(threads)
    estimator = fit_regressor(
        LIBRARIES[library], model_path=SMALL_MODEL, fit_mode=fit_mode, device="cpu"
    )
    X = np.random.default_rng(0).random((rows, 10))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    estimator.predict(X, output_type="main")
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def report_memory(args: argparse.Namespace) -> None:
    def measure_in_new_process(library: str, fit_mode: str, rows: int) -> float | str:
        if library == "TabPFN" and rows > 50_000:
            return "not run"
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            return fresh_process.apply(measure_peak_memory, (library, fit_mode, rows, args.threads))

    cases = [
        ("fit_preprocessors", 5000),
        ("low_memory", 5000),
        *(("fit_with_cache", rows) for rows in args.memory),
    ]
    print_table(
        ["`fit_mode`", "Rows", *(f"{library}, MB" for library in LIBRARIES)],
        (
            [*case, *(measure_in_new_process(library, *case) for library in LIBRARIES)]
            for case in cases
        ),
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--rows", type=int, nargs="*", default=[1, 2000], help="for the small model"
    )
    parser.add_argument("--full-size-rows", type=int, nargs="*", default=[500])
    parser.add_argument(
        "--memory", type=int, nargs="+", metavar="ROWS", help="on Linux, on the CPU"
    )
    args = parser.parse_args()
    device = configure_device(args)
    if args.memory:
        return report_memory(args)
    runs = [("small", SMALL_MODEL, rows) for rows in args.rows]
    runs += [("full size", make_full_size_model(), rows) for rows in args.full_size_rows]
    header = [
        "Model",
        "Rows",
        "Output",
        "Whole, ms",
        "TabPFN",
        "Speedup",
        "After the network, ms",
        "TabPFN",
        "Speedup",
    ]
    print_table(header, (row for run in runs for row in measure_model(*run, device)))


if __name__ == "__main__":
    main()
