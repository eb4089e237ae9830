"""Times the losses of a histogram head, each with its backward pass, in microseconds a step.

`cross_entropy` is given each outcome's bucket, so it does not search for it as `log_prob` does.
bardist is timed through `bardist.losses`, and as the mean of the method of `Bars`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import plain
from bardist import losses
from quantities import Inputs
from timing import Call, Table, configure_device, make_parser, measure_interleaved, print_table

type Loss = Callable[[Tensor], Tensor]


class Implementations(NamedTuple):
    """Functions from the logits to one mean loss."""

    from_losses: Loss
    from_method: Loss
    from_torch: Loss


def make_losses(inputs: Inputs) -> dict[str, Implementations]:
    make_bars, borders = inputs.make_bars, inputs.borders
    y = make_bars(inputs.logits).sample().clamp(borders[0], borders[-1])
    labels, column = torch.searchsorted(borders[1:-1], y), y[:, None]
    return {
        "Log loss": Implementations(
            lambda x: losses.log_loss(y, make_bars(x)),
            lambda x: -make_bars(x).log_prob(y).mean(),
            lambda x: cross_entropy(x, labels),
        ),
        "CRPS": Implementations(
            lambda x: losses.crps(y, make_bars(x)),
            lambda x: make_bars(x).crps(y).mean(),
            lambda x: plain.crps(x, borders, column).mean(),
        ),
    }


def make_step(loss: Loss, inputs: Inputs) -> Call:
    leaf = inputs.logits.detach().requires_grad_()
    return lambda: torch.autograd.grad(loss(leaf), leaf)


def make_table(
    shapes: Sequence[tuple[int, int]],
    device: torch.device,
    budget: float = 0.5,
    compiles: bool = True,
) -> Table:
    """`shapes` holds pairs of a row count and a bucket count."""

    def measure_rows() -> Iterator[list[object]]:
        for shape in shapes:
            inputs = Inputs(*shape, device)
            for name, implementations in make_losses(inputs).items():
                torch.compiler.reset()
                compiled = [torch.compile(implementations.from_torch, dynamic=False)] * compiles
                steps = [make_step(loss, inputs) for loss in (*implementations, *compiled)]
                fused, method, *baselines = measure_interleaved(steps, device, budget)
                times = [each * 1e6 for each in (fused, method, min(baselines))]
                yield [name, *(f"{size:,}" for size in shape), *times, min(baselines) / fused]

    header = ["Loss", "Rows", "Buckets", "`losses`, µs", "Method, µs", "Best torch, µs", "Speedup"]
    return header, measure_rows()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--buckets", type=int, nargs="+", default=[51, 255, 1024, 5000])
    parser.add_argument("--rows", type=int, nargs="+", default=[4096])
    args = parser.parse_args()
    shapes = [(row_count, bucket_count) for bucket_count in args.buckets for row_count in args.rows]
    print_table(*make_table(shapes, configure_device(args)))


if __name__ == "__main__":
    main()
