"""Times `independent_sum` against summing draws, and `GaussianCopula.sum` against plain torch."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import bardist
from bardist import Bars, GaussianCopula
from bardist.tabpfn import TabPFNRegressor
from timing import (
    SMALL_MODEL,
    Call,
    configure_device,
    make_parser,
    measure_interleaved,
    print_table,
)

DISTINCT_ROWS = 300
DECILES = torch.arange(1, 10, dtype=torch.float64) / 10
SINGLE_TOTAL_DRAWS, GROUP_DRAWS, PATH_COUNT = 20_000, 10_000, 4096
GROUP_SIZE, HORIZON = 6, 12
# The baselines work on this many rows at a time on a CPU, so that their arrays stay in the cache.
CPU_CHUNK_ROWS = 48

type TableRow = tuple[object, ...]


def make_forecasts(device: torch.device) -> dict[str, Bars]:
    """The small model's forecasts of a continuous target, and of claims with 78% zeros."""
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(300, 3)), rng.normal(size=(DISTINCT_ROWS, 3))
    y = X[:, 0] + 0.3 * rng.normal(size=300)
    losses = np.where(y > np.quantile(y, 0.78), np.exp(y), 0)
    make_model = partial(TabPFNRegressor, model_path=SMALL_MODEL, n_estimators=1, device=device)
    continuous = make_model().fit(X, y).predict_distribution(X_new).to(device)
    claims = make_model(presets="zero_inflated").fit(X, losses).predict_distribution(X_new)
    return {
        "Continuous": continuous,
        "Nine deciles": Bars.from_quantiles(DECILES, continuous.quantiles(DECILES.to(device))),
        "Counts": continuous.affine(3, 10).clip(0, 40).round(),
        "Claims, 78% zeros": claims.to(device),
    }


def repeat_rows(d: Bars, *shape: int) -> Bars:
    return d[torch.arange(math.prod(shape), device=d.device).reshape(shape) % len(d)]


def split_batch(d: Bars) -> Iterator[Bars]:
    chunk_rows = CPU_CHUNK_ROWS if d.logits.is_cpu else 6000
    size = max(1, chunk_rows // d.batch_shape[1:].numel())
    return (d[first : first + size] for first in range(0, len(d), size))


def set_expected_claims(claims: Bars, expected_count: float) -> Bars:
    """The same claim sizes, with the point mass at 0 raised to leave that many claims in all."""
    logits, probability = claims.log_probs, expected_count / len(claims)
    logits[:, 0] = logits[:, 1:].logsumexp(-1) + np.log((1 - probability) / probability)
    return Bars(logits, claims.borders, claims.tails)


def sum_draws(d: Bars) -> Tensor:
    return sum(part.sample((SINGLE_TOTAL_DRAWS,)).sum(1) for part in split_batch(d))


def sort_group_draws(d: Bars) -> Tensor:
    return torch.cat(
        [part.sample((GROUP_DRAWS,)).sum(-1).T.sort().values for part in split_batch(d)]
    )


def generate_levels(correlation: Tensor) -> Tensor:
    """`[HORIZON, PATH_COUNT]` levels that all series share, as they do in `GaussianCopula`."""
    noise = torch.randn(HORIZON, PATH_COUNT, device=correlation.device)
    return torch.special.ndtr(torch.linalg.cholesky(correlation).float() @ noise)


def sum_paths_of_histograms(d: Bars, correlation: Tensor) -> Tensor:
    """Plain torch in float32, with uniform tails. Sorted levels make `searchsorted` faster."""
    levels, order = generate_levels(correlation).sort()
    inverse, borders, totals = order.argsort(), d.borders.float(), []
    for part in split_batch(d):
        masses = part.logits.softmax(-1)
        cdf, shape = masses.cumsum(-1), (len(masses), HORIZON, PATH_COUNT)
        index = torch.searchsorted(cdf, levels.expand(shape).contiguous()).clamp_(
            max=len(borders) - 2
        )
        fraction = (cdf.gather(-1, index) - levels).div_(masses.gather(-1, index))
        draws = borders[1:].take(index) - fraction.mul_(borders.diff().take(index))
        totals.append(draws.gather(-1, inverse.expand(shape)).sum(1).sort().values)
    return torch.cat(totals)


def sum_paths_of_deciles(deciles: Tensor, correlation: Tensor) -> Tensor:
    """Plain torch in float32, with linear tails. A path's sum is then linear in the deciles."""
    position = 10 * generate_levels(correlation) - 1
    index = position.long().clamp(0, 7)[:, None]
    fraction = position[:, None] - index
    weights = position.new_zeros(HORIZON, 9, PATH_COUNT)
    weights.scatter_(1, index, 1 - fraction).scatter_(1, index + 1, fraction)
    return (deciles.flatten(1) @ weights.flatten(0, 1)).sort().values


def time_single_totals(forecasts: dict[str, Bars], row_count: int) -> Iterator[TableRow]:
    cases = {name: repeat_rows(d, row_count) for name, d in forecasts.items()}
    cases["Continuous, scaled by 0.01 to 100"] = cases["Continuous"].affine(
        np.geomspace(0.01, 100, row_count)
    )
    if row_count >= 30:
        cases["Two claims expected"] = set_expected_claims(cases["Claims, 78% zeros"], 2)
    for name, d in cases.items():
        calls = partial(bardist.independent_sum, d), partial(sum_draws, d)
        yield name, f"{row_count:,}", *compare(calls, d.device)


def time_grouped_totals(forecasts: dict[str, Bars], total_count: int) -> Iterator[TableRow]:
    labels = np.arange(total_count).repeat(GROUP_SIZE)
    for name, distinct in forecasts.items():
        d = repeat_rows(distinct, total_count * GROUP_SIZE)
        calls = (
            partial(bardist.independent_sum, d, groups=labels),
            partial(sort_group_draws, d.reshape(total_count, GROUP_SIZE)),
        )
        yield name, f"{total_count:,}", *compare(calls, d.device)


def time_copula(forecasts: dict[str, Bars], series_count: int) -> Iterator[TableRow]:
    device = forecasts["Continuous"].device
    lags = torch.arange(HORIZON, dtype=torch.float64, device=device)
    correlation = 0.8 ** (lags - lags[:, None]).abs()
    for name in ("Continuous", "Nine deciles", "Claims, 78% zeros"):
        d = repeat_rows(forecasts[name], series_count, HORIZON)
        if name == "Nine deciles":
            deciles = d.quantiles(DECILES.to(device)).float()
            baseline = partial(sum_paths_of_deciles, deciles, correlation)
        else:
            baseline = partial(sum_paths_of_histograms, d, correlation)
        calls = (lambda d=d: GaussianCopula(d, correlation).sum()), baseline
        yield name, f"{series_count:,}", *compare(calls, device)


def compare(calls: tuple[Call, Call], device: torch.device) -> TableRow:
    seconds, baseline_seconds = measure_interleaved(calls, device)
    return 1e3 * seconds, 1e3 * baseline_seconds, baseline_seconds / seconds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[30, 3000], help="of one total")
    parser.add_argument("--totals", type=int, nargs="*", default=[1000], help="of 6 rows each")
    parser.add_argument("--series", type=int, nargs="*", default=[2000], help="of 12 steps each")
    args = parser.parse_args()
    forecasts = make_forecasts(configure_device(args))
    for function, sizes, header in [
        (time_single_totals, args.rows, ("Rows", "`independent_sum`, ms", "Draws, ms")),
        (time_grouped_totals, args.totals, ("Totals", "`independent_sum`, ms", "Sorted draws, ms")),
        (time_copula, args.series, ("Series", "`GaussianCopula.sum`, ms", "Plain torch, ms")),
    ]:
        rows = (row for size in sizes for row in function(forecasts, size))
        print_table(("Forecasts", *header, "Gain"), rows)


if __name__ == "__main__":
    main()
