"""Times `Bars.region` against sorting each row in torch, and `Conformal`'s methods."""

from collections.abc import Iterator

import torch
from sklearn.datasets import load_diabetes
from torch import Tensor

import plain
from bardist import Bars, Conformal
from bardist.tabpfn import TabPFNRegressor
from timing import SMALL_MODEL, configure_device, make_parser, measure_seconds, print_table

COVERAGE = 0.9


def compute_size_by_sorting(logits: Tensor, widths: Tensor) -> Tensor:
    """Only the region's size, in whole buckets and without tails."""
    masses = logits.softmax(-1)
    order = (masses / widths).argsort(-1, descending=True)
    sorted_masses = masses.gather(-1, order)
    return (widths[order] * (sorted_masses.cumsum(-1) - sorted_masses < COVERAGE)).sum(-1)


def make_forecasts(rows: int, device: torch.device) -> Iterator[tuple[str, Bars]]:
    X, y = load_diabetes(return_X_y=True)
    model = TabPFNRegressor(model_path=SMALL_MODEL, n_estimators=2, random_state=0)
    network = model.fit(X[:200], y[:200]).predict_distribution(X[200:]).to(device)
    yield "The small model's", network[torch.arange(rows) % network.batch_shape[0]]

    yield "Noisy, with heavy tails", Bars(*plain.make_example(rows, 5000, device))

    borders = torch.linspace(-8, 8, 5001, device=device)
    distance = borders[1:] - torch.randn(rows, 1, device=device)
    two_peaks = torch.logaddexp(-2 * (distance - 2) ** 2, -((distance + 2) ** 2))
    yield "Two smooth peaks", Bars(two_peaks, borders)
    yield "The same in bfloat16", Bars(two_peaks.bfloat16(), borders)
    yield "White noise", Bars(torch.randn(rows, 5000, device=device), borders)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    args = parser.parse_args()
    device = configure_device(args)
    cases = dict(make_forecasts(args.rows, device))

    def compare(name: str, d: Bars) -> list[object]:
        rows, widths = d.batch_shape[0], d.borders.diff().float()
        actual = measure_seconds(lambda: d.region(COVERAGE), device) / rows
        reference = (
            measure_seconds(lambda: compute_size_by_sorting(d.logits.float(), widths), device)
            / rows
        )
        pieces = d.region(COVERAGE).intervals[..., 0].isfinite().sum().item() / rows
        return [name, rows, pieces, 1e6 * actual, 1e6 * reference, reference / actual]

    print_table(
        ["Rows of 5,000 buckets", "Rows", "Mean pieces", "`region`, µs a row", "Sorting", "Gain"],
        (compare(name, d) for name, d in cases.items()),
    )

    d = next(iter(cases.values()))
    y = d.sample() + d.stddev
    conformal = Conformal(d, y)
    calls = {
        "Conformal(forecast, y)": lambda: Conformal(d, y),
        "interval": lambda: conformal.interval(d, COVERAGE),
        "region": lambda: conformal.region(d, COVERAGE),
        "calibrate": lambda: conformal.calibrate(d),
    }
    print_table(
        ["Call", "µs a row"],
        (
            [f"`{name}`", 1e6 * measure_seconds(call, device) / args.rows]
            for name, call in calls.items()
        ),
    )


if __name__ == "__main__":
    main()
