"""Prints every GPU figure in one run. A case or baseline that fails is reported and skipped.

`--only` takes a regular expression, which is searched in each case's path:

    targets/CASE    quantities/DTYPE/BUCKETS/CASE    criterion/METHOD    training/LOSS
    shaping/CASE    totals/CASE                      predict/FIT_MODE    graphs/CASE

A time is that of back-to-back calls: the larger of the host's time and the device's. The exit
status is 1 if a case of bardist's failed.
"""

import functools
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import bardist
import training
from bardist import metrics
from quantities import CASES, Inputs, make_upstream_criterion
from timing import (
    SMALL_MODEL,
    Call,
    configure_device,
    make_parser,
    measure_read,
    measure_seconds,
    print_table,
)

type Cell = float | str  # a measurement, or the reason that there is none
type Row = list[object]


class Sizes(NamedTuple):
    bucket_counts: tuple[int, ...] = (51, 255, 5000)
    row_counts: tuple[int, int, int] = (1, 1000, 100_000)
    shaping_row_counts: tuple[int, ...] = (1, 1000, 20_000)
    training_shapes: tuple[tuple[int, int], ...] = (
        (1000, 51),
        (1000, 255),
        (1000, 5000),
        (65_536, 255),
        (16_384, 5000),
    )
    training_row_count: int = 1000
    predictions: tuple[tuple[str, int], ...] = (  # `fit_mode`, and the number of test rows
        ("fit_preprocessors", 1000),
        ("fit_with_cache", 1),
        ("fit_with_cache", 20_000),
    )
    member_count: int = 8
    is_full_size: bool = True
    budget: float = 0.03  # seconds for each measurement


TINY_SIZES = Sizes(
    (20,), (1, 12, 24), (12,), ((12, 20),), 30, (("fit_with_cache", 2),), 1, False, 0
)

# The maximum reads of the logits on an H100 or H200, by case and by whether it includes backward.
TARGETS = {
    ("9 quantiles", False): 1.10,
    ("cdf", False): 1.10,
    ("Log density", False): 1.10,
    ("99 quantiles", False): 1.15,
    ("Moments", False): 1.15,
    ("CRPS", False): 1.5,
    ("Expected improvement", False): 1.5,
    ("Entropy", False): 1.5,
    ("Log density", True): 3.2,
    ("CRPS", True): 4.0,
}

# Each takes a criterion, bardist's or TabPFN's, the logits and the inputs.
CRITERION_CALLS: dict[str, Callable[[Any, torch.Tensor, Inputs], object]] = {
    "forward": lambda criterion, x, inputs: criterion(x, inputs.y),
    "pdf": lambda criterion, x, inputs: criterion.pdf(x, inputs.y),
    "cdf": lambda criterion, x, inputs: criterion.cdf(x, inputs.y[:, None]),
    "icdf": lambda criterion, x, _: criterion.icdf(x, 0.3),
    "median": lambda criterion, x, _: criterion.median(x),
    "quantile": lambda criterion, x, _: criterion.quantile(x),
    "ucb": lambda criterion, x, _: criterion.ucb(x, 0.0),
    "sample": lambda criterion, x, _: criterion.sample(x),
    "mean": lambda criterion, x, _: criterion.mean(x),
    "mean_of_square": lambda criterion, x, _: criterion.mean_of_square(x),
    "variance": lambda criterion, x, _: criterion.variance(x),
    "mode": lambda criterion, x, _: criterion.mode(x),
    "ei": lambda criterion, x, inputs: criterion.ei(x, inputs.y),
    "pi": lambda criterion, x, inputs: criterion.pi(x, inputs.y),
    "get_probs_for_different_borders": lambda criterion, x, inputs: (
        criterion.get_probs_for_different_borders(x, inputs.new_borders)
    ),
    "average_bar_distributions_into_this": lambda criterion, x, _: (
        criterion.average_bar_distributions_into_this([criterion] * 2, [x, x])
    ),
}


class Forecasts:
    """The operands of the shaping operations and the totals, each built on first use."""

    def __init__(self, row_count: int, bucket_count: int, device: torch.device) -> None:
        self.inputs = inputs = Inputs(row_count, bucket_count, device)
        self.d = bardist.Bars(inputs.logits, inputs.borders)
        self.other = bardist.Bars(inputs.logits.flip(0), inputs.new_borders)
        self.scale = 1 + torch.rand(row_count, device=device)
        self.groups = torch.arange(row_count, device=device) // 6

    @functools.cached_property
    def bounded(self) -> bardist.Bars:
        return self.d.truncate(-5, 5)

    @functools.cached_property
    def deciles(self) -> torch.Tensor:
        return self.d.quantiles(self.inputs.levels[9])

    @functools.cached_property
    def conformal(self) -> bardist.Conformal:
        held_out = Inputs(1000, self.d.logits.shape[-1], self.scale.device)
        forecast = held_out.make_bars(held_out.logits)
        return bardist.Conformal(forecast, forecast.sample())

    @functools.cached_property
    def series(self) -> Any:
        """The rows as series of 12 correlated steps."""
        steps = torch.arange(12, device=self.scale.device)
        correlation = 0.8 ** (steps - steps[:, None]).abs().double()
        series_count = len(self.d) // 12
        return bardist.GaussianCopula(
            self.d[: series_count * 12].reshape(series_count, 12), correlation
        )


DECILES = [level / 10 for level in range(1, 10)]
SHAPING_CALLS: dict[str, Callable[[Forecasts], object]] = {
    "Bars, validated": lambda f: bardist.Bars(f.inputs.logits, f.inputs.borders),
    "quantiles, list of 9": lambda f: f.d.quantiles(DECILES),
    "affine, numbers": lambda f: f.d.affine(2.0, 1.0),
    "affine, per row": lambda f: f.d.affine(f.scale),
    "clip, numbers": lambda f: f.d.clip(0, 5),
    "clip, per row": lambda f: f.d.clip(0, f.scale),
    "clip, in a tail": lambda f: f.d.clip(0, 40),
    "truncate, numbers": lambda f: f.d.truncate(0, 5),
    "truncate, per row": lambda f: f.d.truncate(0, f.scale),
    "transform": lambda f: f.bounded.transform(torch.exp),
    "round": lambda f: f.bounded.round(),
    "coarsen": lambda f: f.d.coarsen(50),
    "rebin": lambda f: f.d.rebin(f.inputs.new_borders),
    "mix of two": lambda f: bardist.mix([f.d, f.other]),
    "cat of two": lambda f: bardist.cat([f.d, f.other]),
    "from_quantiles": lambda f: bardist.Bars.from_quantiles(DECILES, f.deciles),
    "metrics.crps": lambda f: metrics.crps(f.inputs.y, f.d),
    "metrics.log_loss": lambda f: metrics.log_loss(f.inputs.y, f.d),
    "Conformal": lambda f: bardist.Conformal(f.d, f.inputs.y),
    "Conformal.interval": lambda f: f.conformal.interval(f.d, 0.9),
    "Conformal.region": lambda f: f.conformal.region(f.d, 0.9).size,
    "Conformal.calibrate, median": lambda f: f.conformal.calibrate(f.d).median,
}
TOTAL_CALLS: dict[str, Callable[[Forecasts], object]] = {
    "independent_sum": lambda f: bardist.independent_sum(f.d),
    "20,000 draws a row, summed": lambda f: [f.d.sample((2000,)).sum(1) for _ in range(10)],
    "independent_sum, groups of 6": lambda f: bardist.independent_sum(f.d, groups=f.groups),
    "Conformal.calibrate_sum": lambda f: f.conformal.calibrate_sum(f.d),
    "GaussianCopula.sum, 12 steps": lambda f: f.series.sum(),
    "GaussianCopula.sum, one factor": lambda f: bardist.GaussianCopula(f.d, 0.3).sum(),
}


@dataclass
class Benchmark:
    device: torch.device
    sizes: Sizes
    pattern: str
    failure_count: int = 0

    def select(self, path: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if re.search(self.pattern, f"{path}/{name}")]

    def measure(
        self, make_call: Callable[..., Call], *args: Any, is_baseline: bool = False
    ) -> Cell:
        """The microseconds of the call that `make_call(*args)` returns."""
        try:
            return measure_seconds(make_call(*args), self.device, self.sizes.budget) * 1e6
        except Exception as error:
            self.failure_count += not is_baseline
            return describe_failure(error)

    def measure_read(self, inputs: Inputs) -> float:
        return measure_read(inputs.logits, self.sizes.budget) * 1e6

    def make_inputs(self, row_count: int) -> Inputs:
        return Inputs(row_count, self.sizes.bucket_counts[-1], self.device)


def describe_failure(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:80]}"


def divide(numerator: Cell, denominator: Cell) -> Cell:
    """The quotient; or the numerator's reason, if one of them is no measurement."""
    if isinstance(numerator, str):
        return numerator
    return "" if isinstance(denominator, str) else numerator / denominator


def compare(own: Cell, baseline: Cell) -> list[Cell]:
    """Both times, and the speedup."""
    return [own, baseline, "" if isinstance(baseline, str) else divide(baseline, own)]


def print_targets(benchmark: Benchmark) -> None:
    labels = {name + " with backward" * backward: (name, backward) for name, backward in TARGETS}
    if not (selected := benchmark.select("targets", labels)):
        return
    inputs = benchmark.make_inputs(benchmark.sizes.row_counts[-1])
    read = benchmark.measure_read(inputs)
    bandwidth = inputs.logits.nbytes / read / 1e3
    print(f"\nOne read of {tuple(inputs.logits.shape)}: {read:,.0f} µs, {bandwidth:,.0f} GB/s")

    def measure_row(label: str) -> Row:
        name, backward = labels[label]
        case, target = CASES[name], TARGETS[name, backward]
        reads = divide(benchmark.measure(case.bind, inputs, backward), read)
        in_torch = benchmark.measure(case.bind_torch, inputs, backward, is_baseline=True)
        upstream: Cell = "none"
        if case.compute_upstream:
            upstream = benchmark.measure(case.bind_upstream, inputs, backward, is_baseline=True)
        verdict = "yes" if isinstance(reads, float) and reads <= target else "no"
        return [label, reads, target, verdict, divide(in_torch, read), divide(upstream, read)]

    header = ["Reads", "bardist", "Target", "Met", "Eager torch", "TabPFN"]
    print_table(header, map(measure_row, selected))


def print_quantities(benchmark: Benchmark) -> None:
    for bucket_count in reversed(benchmark.sizes.bucket_counts):
        for dtype in ("float32", "float16"):
            if names := benchmark.select(f"quantities/{dtype}/{bucket_count}", CASES):
                print_quantity_table(benchmark, names, bucket_count, dtype)


def print_quantity_table(
    benchmark: Benchmark, names: list[str], bucket_count: int, dtype: str
) -> None:
    row_counts = benchmark.sizes.row_counts
    batches = [Inputs(n, bucket_count, benchmark.device, getattr(torch, dtype)) for n in row_counts]
    read = benchmark.measure_read(batches[-1])
    print(f"\n{dtype}, {bucket_count:,} buckets; one read of the largest batch: {read:,.1f} µs")

    def measure_row(name: str) -> Row:
        case, row = CASES[name], [name]
        for backward in (False, True):
            if backward and not case.has_gradient:
                return row + [""] * (len(batches) + 1)
            times = [benchmark.measure(case.bind, inputs, backward) for inputs in batches]
            row += [*times, divide(times[-1], read)]
        return row

    columns = [*(f"{row_count:,}" for row_count in row_counts), "Reads"]
    header = ["µs, by rows", *columns, f"With backward: {columns[0]}", *columns[1:]]
    print_table(header, map(measure_row, names))


def print_criterion(benchmark: Benchmark) -> None:
    if not (names := benchmark.select("criterion", CRITERION_CALLS)):
        return
    from bardist.tabpfn import FullSupportBarDistribution

    batches = [benchmark.make_inputs(row_count) for row_count in benchmark.sizes.row_counts[:2]]

    def bind(name: str, make_criterion: Callable[..., Any], inputs: Inputs) -> Call:
        criterion = make_criterion(inputs.borders)
        return functools.partial(CRITERION_CALLS[name], criterion, inputs.logits, inputs)

    def measure_row(name: str) -> Row:
        row: Row = [name]
        for inputs in batches:
            row += compare(
                benchmark.measure(bind, name, FullSupportBarDistribution, inputs),
                benchmark.measure(bind, name, make_upstream_criterion, inputs, is_baseline=True),
            )
        return row

    header = ["Criterion, µs"]
    for inputs in batches:
        header += [f"{len(inputs.logits):,} row(s)", "TabPFN", "Speedup"]
    print_table(header, map(measure_row, names))


def print_training(benchmark: Benchmark) -> None:
    def measure_rows() -> Iterator[Row]:
        for shape in benchmark.sizes.training_shapes:
            inputs = Inputs(*shape, benchmark.device)
            losses = training.make_losses(inputs)
            for name in names:
                loss, _, baseline = losses[name]
                times = compare(
                    benchmark.measure(training.make_step, loss, inputs),
                    benchmark.measure(training.make_step, baseline, inputs, is_baseline=True),
                )
                yield [name, *(f"{size:,}" for size in shape), *times]

    if names := benchmark.select("training", ["Log loss", "CRPS"]):
        print("\nThe log loss's baseline is `cross_entropy`.")
        header = ["Training step, µs", "Rows", "Buckets", "bardist", "Eager torch", "Speedup"]
        print_table(header, measure_rows())


def print_operations(
    benchmark: Benchmark,
    section: str,
    calls: dict[str, Callable[[Forecasts], object]],
    row_counts: list[int],
) -> None:
    if not (names := benchmark.select(section, calls)):
        return
    batches = [
        Forecasts(n, benchmark.sizes.bucket_counts[-1], benchmark.device) for n in row_counts
    ]
    print_table(
        [f"{section.capitalize()}: µs, by rows", *(f"{row_count:,}" for row_count in row_counts)],
        (
            [name, *(benchmark.measure(functools.partial, calls[name], each) for each in batches)]
            for name in names
        ),
    )


def print_shaping(benchmark: Benchmark) -> None:
    print_operations(benchmark, "shaping", SHAPING_CALLS, [*benchmark.sizes.shaping_row_counts])


def print_totals(benchmark: Benchmark) -> None:
    row_counts = [count for count in benchmark.sizes.shaping_row_counts if count > 1]
    print_operations(benchmark, "totals", TOTAL_CALLS, row_counts)


def print_predict(benchmark: Benchmark) -> None:
    sizes = benchmark.sizes
    if not (fit_modes := benchmark.select("predict", dict(sizes.predictions))):
        return
    import predict  # these need TabPFN
    from models import make_full_size_model

    model = make_full_size_model() if sizes.is_full_size else SMALL_MODEL

    @functools.lru_cache(maxsize=2)
    def fit(library: str, fit_mode: str) -> Any:
        return predict.fit_regressor(
            predict.LIBRARIES[library],
            sizes.training_row_count,
            model_path=model,
            n_estimators=sizes.member_count,
            device=benchmark.device,
            fit_mode=fit_mode,
        )

    def bind(library: str, fit_mode: str, row_count: int, output: str) -> Call:
        return predict.bind_predict(fit(library, fit_mode), row_count, output)

    def measure_row(*case: Any) -> Row:
        own = benchmark.measure(bind, "bardist", *case)
        upstream = benchmark.measure(bind, "TabPFN", *case, is_baseline=True)
        return [*case, *compare(divide(own, 1e3), divide(upstream, 1e3))]

    print(f"\n{sizes.member_count} member(s), fitted on {sizes.training_row_count:,} rows")
    print_table(
        ["`predict`: `fit_mode`", "Rows", "Output", "bardist, ms", "TabPFN, ms", "Speedup"],
        (
            measure_row(fit_mode, row_count, output)
            for fit_mode, row_count in sizes.predictions
            if fit_mode in fit_modes
            for output in predict.OUTPUTS
        ),
    )


def print_graphs(benchmark: Benchmark) -> None:
    """A replay has no cost on the host, so it shows the device's part of a call's time."""
    names = benchmark.select("graphs", dict.fromkeys(name for name, _ in TARGETS))
    if not names or benchmark.device.type != "cuda":
        return
    batches = [benchmark.make_inputs(row_count) for row_count in benchmark.sizes.row_counts[:2]]

    def capture(name: str, inputs: Inputs) -> Call:
        call, graph = CASES[name].bind(inputs), torch.cuda.CUDAGraph()
        call()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    print_table(
        ["CUDA graph replay: µs, by rows", *(f"{len(inputs.logits):,}" for inputs in batches)],
        ([name, *(benchmark.measure(capture, name, each) for each in batches)] for name in names),
    )


# A failed capture can leave the stream unusable, so the graphs come last.
SECTIONS = (
    print_targets,
    print_criterion,
    print_training,
    print_quantities,
    print_shaping,
    print_totals,
    print_predict,
    print_graphs,
)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="time the matching cases")
    parser.add_argument("--tiny", action="store_true", help="check the script, with tiny sizes")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    benchmark = Benchmark(configure_device(args), TINY_SIZES if args.tiny else Sizes(), args.only)
    start_time = time.perf_counter()
    for print_section in SECTIONS:
        try:
            print_section(benchmark)
        except Exception as error:
            benchmark.failure_count += not isinstance(error, ModuleNotFoundError)
            print(f"\n{print_section.__name__.removeprefix('print_')}: {describe_failure(error)}")
    elapsed = time.perf_counter() - start_time
    print(f"\nFinished in {elapsed:.0f} s; {benchmark.failure_count} of bardist's cases failed")
    return int(benchmark.failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
