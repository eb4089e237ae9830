"""Times per-row borders, each shaping operation, and scoringrules and skpro on the same jobs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import plain
from bardist import Bars, cat, mix
from timing import configure_device, make_parser, measure_seconds, print_table

BUDGET = 0.2  # seconds for each figure
DECILES = np.arange(1, 10) / 10


# Plain torch with borders for each row. Like plain.py, it skips tails and point masses.


def find_bucket(borders: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    k = (torch.searchsorted(borders, y) - 1).clamp(0, borders.shape[-1] - 2)
    return k, borders.gather(-1, k), borders.gather(-1, k + 1)


def get_centres(borders: Tensor) -> Tensor:
    return (borders[:, 1:] + borders[:, :-1]) / 2


def icdf(logits: Tensor, borders: Tensor, levels: Tensor) -> Tensor:
    p = logits.softmax(-1)
    cumulative, levels = p.cumsum(-1), levels.expand(len(p), -1).contiguous()
    k = torch.searchsorted(cumulative, levels).clamp_max(p.shape[-1] - 1)
    low, high = borders.gather(-1, k), borders.gather(-1, k + 1)
    return high - (high - low) * (cumulative.gather(-1, k) - levels) / p.gather(-1, k)


def cdf(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    return (logits.softmax(-1) * (borders[:, 1:] <= y)).sum(-1)


def log_prob(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    k, low, high = find_bucket(borders, y)
    return logits.log_softmax(-1).gather(-1, k) - (high - low).log()


def crps(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    below = logits.softmax(-1).cumsum(-1)
    return ((below - (borders[:, 1:] >= y).to(below)).square() * borders.diff()).sum(-1)


def expected_improvement(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    return (logits.softmax(-1) * (get_centres(borders) - y).clamp_min(0)).sum(-1)


def moments(logits: Tensor, borders: Tensor, _: Tensor) -> Tensor:
    weighted = logits.softmax(-1) * get_centres(borders)
    return (weighted * get_centres(borders)).sum(-1) - weighted.sum(-1).square()


def entropy(logits: Tensor, borders: Tensor, _: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return (log_p.exp() * (borders.diff().log() - log_p)).sum(-1)


def print_per_row_borders(rows: int, device: torch.device) -> None:
    """The borders are float64, as the shaping operations leave them."""
    logits, borders = plain.make_example(rows, 5000, device)
    shared = Bars(logits, borders.double())
    per_row = shared.affine(torch.rand(rows, device=device) + 0.5)
    y, levels = torch.randn(rows, device=device), torch.arange(1, 10, device=device) / 10
    column = y[:, None].double()
    tasks = {
        "9 quantiles": (lambda d: d.quantiles(levels), icdf, levels),
        "cdf": (lambda d: d.cdf(y), cdf, column),
        "Log density": (lambda d: d.log_prob(y), log_prob, column),
        "CRPS": (lambda d: d.crps(y), crps, column),
        "Expected improvement": (lambda d: d.expected_improvement(y), expected_improvement, column),
        "Mean and variance": (Bars.moments, moments, column),
        "Entropy": (Bars.entropy, entropy, column),
    }

    def measure_line(
        name: str, query: Callable, baseline: Callable, argument: Tensor
    ) -> list[object]:
        compiled = torch.compile(baseline, dynamic=False)
        compiled(logits, per_row.borders, argument)
        shared_time, per_row_time, *others = (
            measure_seconds(call, device, BUDGET) * 1e3
            for call in (
                lambda: query(shared),
                lambda: query(per_row),
                lambda: baseline(logits, per_row.borders, argument),
                lambda: compiled(logits, per_row.borders, argument),
            )
        )
        return [
            name,
            shared_time,
            per_row_time,
            per_row_time / shared_time,
            *others,
            min(others) / per_row_time,
        ]

    header = ["Shared", "Per row", "Ratio", "Eager torch", "Compiled", "Gain on the better"]
    print_table(
        [f"Milliseconds, {rows:,} rows", *header], (measure_line(n, *t) for n, t in tasks.items())
    )


def make_operations(rows: int, device: torch.device) -> dict[str, Callable[[], Bars]]:
    logits, borders = plain.make_example(rows, 5000, device)
    d, factors = Bars(logits, borders), torch.rand(rows, device=device) + 0.5
    signed, per_row, other = factors - 1, d.affine(factors), d.affine(1.1)
    bounded, counts = d.truncate(-5, 5), d.clip(0, 20).affine(5)
    bounded_per_row, counts_per_row = bounded.affine(factors), counts.affine(factors)
    deciles, draws = d.quantiles(DECILES), d.sample((100,))
    return {
        "`affine`, numbers": lambda: d.affine(2, 1),
        "`affine`, per row": lambda: d.affine(factors, 1),
        "`affine`, mixed signs": lambda: d.affine(signed),
        "`truncate`, numbers": lambda: d.truncate(-1, 2),
        "`truncate`, in both tails": lambda: d.truncate(-30, 30),
        "`truncate`, per row": lambda: d.truncate(-1, factors),
        "`clip`, numbers": lambda: d.clip(-1, 2),
        "`clip`, per row": lambda: d.clip(-1, factors),
        "`clip`, per row in a tail": lambda: d.clip(-1, 60 * factors),
        "`transform`, shared": lambda: bounded.transform(torch.exp),
        "`transform`, per row": lambda: bounded_per_row.transform(torch.exp),
        "`round`, 101 integers": counts.round,
        "`round`, per row": counts_per_row.round,
        "`coarsen(50)`": lambda: d.coarsen(50),
        "`coarsen(50)`, clipped": lambda: counts.coarsen(50),
        "`from_quantiles`, deciles": lambda: Bars.from_quantiles(DECILES, deciles),
        "`from_samples`, 100 draws": lambda: Bars.from_samples(draws),
        "`cat`, equal borders": lambda: cat([d, d]),
        "`cat`, different borders": lambda: cat([d, per_row]),
        "`rebin`": lambda: other.rebin(borders),
        "`mix` of two, on their union": lambda: mix([d, other]),
        "`mix` of two, on given borders": lambda: mix([d, other], borders),
    }


def print_operations(rows: int, device: torch.device) -> None:
    one, many = make_operations(1, device), make_operations(rows, device)
    print_table(
        ["Operation", "1 row, µs", f"{rows:,} rows, ms"],
        (
            [
                name,
                measure_seconds(one[name], device, 0.05) * 1e6,
                measure_seconds(call, device, BUDGET) * 1e3,
            ]
            for name, call in many.items()
        ),
    )


class Job(NamedTuple):
    name: str
    build: Callable[[], Bars]
    query: Callable[[Bars], Tensor]
    peer_calls: list[Callable[[], object]]


def make_scoringrules_jobs(rows: int) -> Iterator[Job]:
    """The CRPS from the same numpy arrays, on the better of the peer's numpy and numba code."""
    import scoringrules as sr

    rng = np.random.default_rng(0)
    y, centre, scale = rng.normal(size=rows), rng.normal(size=rows), rng.random(rows) + 0.5

    def make_job(
        name: str, build: Callable, score: Callable, *args: object, **options: object
    ) -> Job:
        def call(numba: bool) -> object:
            with sr.config_context(numba=numba):
                return score(y, *args, **options)

        return Job(name, build, lambda d: d.crps(y), [partial(call, False), partial(call, True)])

    histograms, borders = (
        each.numpy() for each in plain.make_example(rows, 5000, torch.device("cpu"))
    )
    yield make_job(
        "5,000 buckets (the peer takes their centres)",
        lambda: Bars(histograms, borders, tails=False),
        sr.crps_ensemble,
        np.tile((borders[1:] + borders[:-1]) / 2, (rows, 1)),
        ens_w=torch.from_numpy(histograms).softmax(-1).numpy(),
        sorted_ensemble=True,
    )
    positions, weights = np.linspace(-4, 4, 1000), rng.dirichlet(np.ones(1000), rows)
    yield make_job(
        "1,000 weighted samples",
        lambda: Bars.from_samples(positions, weights, dim=1),
        sr.crps_ensemble,
        np.tile(positions, (rows, 1)),
        ens_w=weights,
        sorted_ensemble=True,
    )
    ensemble = centre[:, None] + rng.normal(size=(rows, 100))
    yield make_job(
        "Ensembles of 100",
        lambda: Bars.from_samples(ensemble, dim=1),
        sr.crps_ensemble,
        ensemble,
    )
    deciles = np.quantile(ensemble, DECILES, axis=-1).T.copy()
    yield make_job(
        "Deciles (the peer approximates)",
        lambda: Bars.from_quantiles(DECILES, deciles),
        sr.crps_quantile,
        deciles,
        DECILES,
    )
    ends = deciles[:, [0, -1]].copy()
    yield make_job(
        "Uniform with mass on its ends",
        lambda: Bars.from_quantiles([0.1, 0.9], ends, tails=False),
        sr.crps_uniform,
        *ends.T,
        0.1,
        0.1,
    )
    normal = Bars(np.zeros(2), [-0.6744897501960817, 0, 0.6744897501960817])
    yield make_job("Normal", lambda: normal.affine(scale, centre), sr.crps_normal, centre, scale)
    yield make_job(
        "Normal clipped at 0",
        lambda: normal.affine(scale, centre).clip(low=0),
        sr.crps_cnormal,
        centre,
        scale,
        0.0,
    )


def make_skpro_jobs(rows: int) -> Iterator[Job]:
    """Histograms of 100 buckets with their own borders. The peer's are built beforehand."""
    import pandas as pd
    from skpro import distributions as sk

    rng = np.random.default_rng(0)
    borders = rng.uniform(0.01, 0.03, (rows, 101)).cumsum(-1)
    masses, y = rng.dirichlet(np.ones(100), rows), rng.uniform(0.5, 1.5, rows)
    logits, column, level = np.log(masses), pd.DataFrame(y), pd.DataFrame(np.full(rows, 0.9))

    def make_bars(shift: float = 0) -> Bars:
        return Bars(logits, borders + shift, tails=False)

    def make_reference(shift: float = 0) -> sk.Histogram:
        bins, bin_mass = [[row + shift] for row in borders], [[row] for row in masses]
        return sk.Histogram(bins, bin_mass, column.index, column.columns)

    def make_cdf_job(name: str, build: Callable[[], Bars], peer: Any) -> Job:
        return Job(name, build, lambda d: d.cdf(y), [lambda: peer.cdf(column)])

    def make_quantile_job(name: str, build: Callable[[], Bars], peer: Any) -> Job:
        return Job(name, build, lambda d: d.icdf(0.9), [lambda: peer.ppf(level)])

    histogram = make_reference()
    yield Job("Mean", make_bars, lambda d: d.mean, [histogram.mean])
    yield make_cdf_job("cdf", make_bars, histogram)
    yield make_quantile_job("Quantile", make_bars, histogram)
    yield Job(
        "Log density", make_bars, lambda d: d.log_prob(y), [lambda: histogram.log_pdf(column)]
    )
    yield Job(
        "CRPS",
        make_bars,
        lambda d: d.crps(y),
        [lambda: histogram.energy(column) - histogram.energy().to_numpy() / 2],
    )
    yield make_quantile_job(
        "Quantile after `truncate`",
        lambda: make_bars().truncate(0.5, 1.5),
        sk.TruncatedDistribution(histogram, lower=0.5, upper=1.5),
    )
    yield make_quantile_job(
        "Quantile after `transform`",
        lambda: make_bars().transform(torch.exp),
        sk.TransformedDistribution(histogram, np.exp, inverse_transform=np.log),
    )
    yield make_cdf_job(
        "cdf after `mix`",
        lambda: mix([make_bars(), make_bars(0.1)], weights=[0.7, 0.3]),
        sk.Mixture([("a", histogram), ("b", make_reference(0.1))], weights=[0.7, 0.3]),
    )
    deciles = make_bars().quantiles(DECILES).numpy()
    frame = pd.DataFrame(deciles.T.ravel(), pd.MultiIndex.from_product([DECILES, range(rows)]))
    yield make_cdf_job(
        "cdf after `from_quantiles`",
        lambda: Bars.from_quantiles(DECILES, deciles, tails=False),
        sk.HistogramQPD(frame, tails="mass"),
    )


def print_comparison(peer: str, rows: int, jobs: Callable[[int], Iterator[Job]]) -> None:
    def measure_milliseconds(call: Callable[[], object]) -> float:
        return measure_seconds(call, torch.device("cpu"), BUDGET) * 1e3

    def measure_line(job: Job) -> list[object]:
        d = job.build()
        difference = np.abs(np.ravel(job.peer_calls[0]()) - job.query(d).numpy()).max()
        total, query_only = (
            measure_milliseconds(lambda: job.query(job.build())),
            measure_milliseconds(lambda: job.query(d)),
        )
        for call in job.peer_calls[1:]:
            call()  # numba compiles on its first call
        other = min(map(measure_milliseconds, job.peer_calls))
        return [
            job.name,
            total,
            query_only,
            other,
            other / total,
            other / query_only,
            f"{difference:.0e}",
        ]

    header = ["bardist", "Once built", peer, "Gain", "Once built", "Largest difference"]
    print_table([f"Milliseconds, {rows:,} rows", *header], map(measure_line, jobs(rows)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--only", choices=["borders", "operations", "scoringrules", "skpro"])
    args = parser.parse_args()
    device = configure_device(args)
    tables = {
        "borders": lambda: print_per_row_borders(args.rows, device),
        "operations": lambda: print_operations(args.rows, device),
        "scoringrules": lambda: print_comparison("scoringrules", args.rows, make_scoringrules_jobs),
        "skpro": lambda: print_comparison("skpro", args.rows // 4, make_skpro_jobs),
    }
    for name, table in tables.items():
        if args.only in (None, name):
            table()


if __name__ == "__main__":
    main()
