"""Times the convenience methods of `Bars` against the calls that they replace.

Each ratio should be at most 1.2.
"""

from collections.abc import Iterator

import torch

import bardist
from bardist import Bars
from timing import Call, configure_device, make_parser, measure_interleaved, print_table


def make_cases(d: Bars) -> Iterator[tuple[str, Call, Call]]:
    """Each method, and its equivalent from other calls."""
    view, y, row_count = d.numpy(), d.sample(), len(d)
    exposure = 1 + torch.rand_like(y)
    low, high = y - d.stddev / 2, y + d.stddev / 2
    narrow_high = low + d.stddev / 1000

    def compute_pinball_loss() -> torch.Tensor:
        error = y - d.icdf(0.9)
        return torch.maximum(0.9 * error, -0.1 * error)

    def subtract_tails(high: torch.Tensor) -> torch.Tensor:
        cdf_low, cdf_high, sf_low, sf_high = (
            method(bound) for method in (d.log_cdf, d.log_sf) for bound in (low, high)
        )
        below = cdf_high + (-(cdf_low - cdf_high).expm1()).log()
        above = sf_low + (-(sf_high - sf_low).expm1()).log()
        return torch.where(cdf_high < sf_low, below, above)

    yield "d.numpy().mean", lambda: d.numpy().mean, lambda: d.mean.numpy(force=True)
    yield "view.crps(y)", lambda: view.crps(y), lambda: d.crps(y).numpy(force=True)
    yield (
        "d.reshape(-1, 10)",
        lambda: d.reshape(-1, 10),
        lambda: Bars(d.logits.reshape(row_count // 10, 10, -1), d.borders),
    )
    yield "d.detach()", d.detach, lambda: Bars(d.logits.detach(), d.borders.detach())
    yield "stack([d, d])", lambda: bardist.stack([d, d]), lambda: bardist.cat([d[None], d[None]])
    yield "-d", lambda: -d, lambda: d.affine(-1)
    yield "d + 3", lambda: d + 3, lambda: d.affine(1, 3)
    yield "d / 2", lambda: d / 2, lambda: d.affine(0.5)
    yield "exposure * d", lambda: exposure * d, lambda: d.affine(exposure)
    yield "d / exposure", lambda: d / exposure, lambda: d.affine(1 / exposure)
    yield "d.pinball_loss(y, 0.9)", lambda: d.pinball_loss(y, 0.9), compute_pinball_loss
    yield (
        "d.log_prob_between(low, high)",
        lambda: d.log_prob_between(low, high),
        lambda: subtract_tails(high),
    )
    yield (
        "the same, 0.001 standard deviations wide",
        lambda: d.log_prob_between(low, narrow_high),
        lambda: subtract_tails(narrow_high),
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--buckets", type=int, default=255)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds for each call")
    args = parser.parse_args()
    device = configure_device(args)

    def measure_cases() -> Iterator[list[object]]:
        for row_count in args.rows:
            borders = torch.linspace(-6, 6, args.buckets + 1, device=device)
            distance = borders[1:] - torch.randn(row_count, 1, device=device)
            for name, *calls in make_cases(Bars(-distance.square() / 2, borders)):
                actual, reference = measure_interleaved(calls, device, args.budget)
                yield [name, row_count, 1e6 * actual, 1e6 * reference, actual / reference]

    print_table(["Call", "Rows", "µs", "Equivalent, µs", "Ratio"], measure_cases())


if __name__ == "__main__":
    main()
