"""The inputs of a case, and what the CPU kernels make of them."""

from collections.abc import Callable

import torch
from torch import Tensor

from bardist import Bars
from gpu_budget.cases import Case

# A batch repeats this many rows. It is a prime, so that those of one block all differ.
DISTINCT_ROWS = 37
_SEED = 0


class Example:
    """Tensors with two dimensions have DISTINCT_ROWS rows; all rows share the others."""

    def __init__(self, case: Case, buckets: int) -> None:
        self.case = case
        torch.manual_seed(_SEED)
        centre, width, stretch, level = torch.rand(4, DISTINCT_ROWS, 1)
        # As in the benchmarks: heavy-tailed and noisy, on borders that widen toward the ends.
        distance = (torch.linspace(0, 1, buckets) - centre) / (0.02 + 0.2 * width)
        logits = torch.rand_like(distance) - 4 * distance.square().log1p()
        self.logits = logits.to(getattr(torch, case.dtype))
        grid = torch.linspace(-4, 4, buckets + 1).sinh().to(getattr(torch, case.borders_dtype))
        is_rebin = case.quantity == "rebin"
        # `predict` adds up tempered members, some of them on a transformed target's borders.
        self.temperature, self.scale = (0.9, 2.0**64) if is_rebin else (1.0, 1.0)
        self.accumulate = is_rebin
        self.columns = buckets if is_rebin else case.columns
        self.borders = _inverse_power_transform(grid, 0.7) if is_rebin else grid
        self.log_weights = -torch.rand(buckets) if case.log_weights else None
        points = Bars(logits, grid).icdf(level[:, 0])[:, None]
        if case.has_per_row_borders:
            self.borders, points = self.borders * (0.5 + stretch), points * (0.5 + stretch)

        levels = torch.linspace(0, 1, self.columns + 2, dtype=torch.float64)[1:-1]
        if case.backward:
            levels = _off_the_borders(levels, Bars(self.logits, grid, log_weights=self.log_weights))
        seed = torch.randint(2**63 - 1, (1,), generator=torch.manual_seed(_SEED))
        arguments = {"icdf": levels, "shortfall_below": levels / 5, "draws": seed, "rebin": grid}
        takes_none = case.quantity in ("moments", "entropy")
        self.argument = None if takes_none else arguments.get(case.quantity, points)
        # A backward call reads its gradient here, and an accumulating one the sum so far.
        self.result = torch.rand(DISTINCT_ROWS, self.columns) * self.scale / self.columns
        self.result = self.result if is_rebin else self.result.to(grid.dtype)
        self.grad_logits = torch.full_like(self.logits, torch.nan) if case.backward else None

    def expected(self, row: int) -> Tensor:
        """A row of the result or, in a backward call, of the logits' gradient."""
        logits = _of_row(self.logits, row).float().requires_grad_(self.case.backward)
        bars = self._bars(logits, row)
        x = torch.empty(0) if self.argument is None else _of_row(self.argument, row)
        methods: dict[str, Callable[[], Tensor]] = {
            "icdf": lambda: bars.icdf(x),
            "draws": lambda: self._draws(bars, row),
            "cdf": lambda: bars.cdf(x),
            "log_prob": lambda: bars.log_prob(x),
            "moments": lambda: torch.stack(bars.moments()),
            "excess_above": lambda: bars.expected_improvement(x),
            "shortfall_below": lambda: bars.expected_shortfall(x),
            "entropy": lambda: bars.entropy()[None],
            "crps": lambda: bars.crps(x),
            "rebin": lambda: _of_row(self.result, row) + self.scale * bars.rebin(x).probs,
        }
        result: Tensor = methods[self.case.quantity]()
        if self.case.backward:
            (result,) = torch.autograd.grad(result, logits, _of_row(self.result, row))
        return result

    def sensitivity(self, row: int) -> Tensor | float:
        """How far a relative error of 1 in the masses moves the gradient of quantiles.

        The share of a level's own bucket is what the other buckets leave of the level.
        """
        if not (self.case.backward and self.case.quantity == "icdf") or self.argument is None:
            return 0.0
        bars, levels = self._bars(_of_row(self.logits, row).float(), row), self.argument
        quantiles = bars.icdf(levels)
        moved = torch.minimum(levels, 1 - levels).float() / bars.log_prob(quantiles).exp()
        own = torch.searchsorted(bars.borders, quantiles) - 1
        return torch.bincount(own, moved * _of_row(self.result, row), self.logits.shape[1])

    def _bars(self, logits: Tensor, row: int) -> Bars:
        return Bars(logits, _of_row(self.borders, row), True, self.temperature, self.log_weights)

    def _draws(self, bars: Bars, row: int) -> Tensor:
        """Draws depend on the row's place in the batch."""
        batch = bars.expand((row + 1,))
        return batch.sample((self.columns,), generator=torch.manual_seed(_SEED))[:, row]


def _of_row(tensor: Tensor, row: int) -> Tensor:
    return tensor[row % DISTINCT_ROWS] if tensor.ndim == 2 else tensor


def _off_the_borders(levels: Tensor, bars: Bars) -> Tensor:
    """A quantile's gradient jumps at a border, so rounding must not decide its bucket."""
    at_borders = bars.probs.double().cumsum(-1).flatten().sort().values
    while True:
        below, above = (torch.searchsorted(at_borders, levels + x) for x in (-1e-6, 1e-6))
        if below.equal(above):
            return levels
        levels = levels + 2e-6 * (below != above)


def _inverse_power_transform(x: Tensor, power: float) -> Tensor:
    """Yeo and Johnson's."""
    exponent = torch.where(x < 0, 2 - power, power)
    return x.sign() * ((1 + exponent * x.abs()) ** (1 / exponent) - 1)
