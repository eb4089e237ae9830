"""The quantities that the benchmarks time, each with its baselines in plain torch and TabPFN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import plain
from bardist import Bars
from timing import Call


class Inputs:
    """A batch of distributions, with the arguments that the quantities take."""

    def __init__(
        self,
        row_count: int,
        bucket_count: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        logits, self.borders = plain.make_example(row_count, bucket_count, device)
        self.logits = logits.to(dtype)
        self.y = torch.randn(row_count, device=device)
        self.grid = torch.linspace(-20, 20, 100, device=device)[:, None]
        self.new_borders = self.borders * 1.01
        self.levels = {n: torch.arange(1, n + 1, device=device) / (n + 1) for n in (1, 9, 99)}

    def make_bars(self, logits: Tensor) -> Bars:
        return Bars(logits, self.borders, validate_args=False)

    def bind(self, function: Callable[[Tensor], Any], with_backward: bool = False) -> Call:
        """A call of `function` on the logits, optionally with the gradient of the result's sum."""
        if not with_backward:
            return lambda: function(self.logits)
        leaf = self.logits.detach().requires_grad_()
        return lambda: torch.autograd.grad(function(leaf).sum(), leaf)


class Case(NamedTuple):
    compute: Callable[[Bars, Inputs], Tensor]
    # These take the logits, and TabPFN's criterion before them.
    compute_in_torch: Callable[[Tensor, Inputs], Tensor] | None = None
    compute_upstream: Callable[[Any, Tensor, Inputs], object] | None = None
    has_gradient: bool = True

    def bind(self, inputs: Inputs, with_backward: bool = False) -> Call:
        """Includes the construction of the `Bars`, without validation."""
        return inputs.bind(lambda x: self.compute(inputs.make_bars(x), inputs), with_backward)

    def bind_torch(
        self, inputs: Inputs, with_backward: bool = False, is_compiled: bool = False
    ) -> Call:
        function = self.compute_in_torch
        if is_compiled:
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)
        return inputs.bind(lambda x: function(x, inputs), with_backward)

    def bind_upstream(self, inputs: Inputs, with_backward: bool = False) -> Call:
        criterion = make_upstream_criterion(inputs.borders)
        return inputs.bind(lambda x: self.compute_upstream(criterion, x, inputs), with_backward)


def make_upstream_criterion(borders: Tensor) -> Any:
    from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution

    return FullSupportBarDistribution(borders)


def _compute_upstream_crps(criterion: Any, logits: Tensor, inputs: Inputs) -> Tensor:
    from tabpfn.regression_metrics import ranked_probability_score_loss_from_bar_logits

    return ranked_probability_score_loss_from_bar_logits(
        logits_BQL=logits[None], targets_BQ=inputs.y[None], bardist_loss_fn=criterion
    )


def _make_quantile_case(count: int) -> Case:
    return Case(
        lambda d, inputs: d.quantiles(inputs.levels[count]),
        lambda x, inputs: plain.icdf(x, inputs.borders, inputs.levels[count]),
        lambda criterion, x, _: [criterion.icdf(x, (i + 1) / (count + 1)) for i in range(count)],
    )


def _at_outcomes(function: Callable[..., Tensor]) -> Callable[[Tensor, Inputs], Tensor]:
    return lambda x, inputs: function(x, inputs.borders, inputs.y[:, None])


CASES = {
    "1 quantile": _make_quantile_case(1),
    "9 quantiles": _make_quantile_case(9),
    "99 quantiles": _make_quantile_case(99),
    "100 draws": Case(
        lambda d, _: d.rsample((100,)),
        lambda x, inputs: plain.sample(x, inputs.borders, 100),
        lambda criterion, x, _: [criterion.sample(x) for _ in range(100)],
    ),
    "cdf": Case(
        lambda d, inputs: d.cdf(inputs.y),
        _at_outcomes(plain.cdf),
        lambda criterion, x, inputs: criterion.cdf(x, inputs.y[:, None]),
    ),
    "Log density": Case(
        lambda d, inputs: d.log_prob(inputs.y),
        _at_outcomes(plain.log_prob),
        lambda criterion, x, inputs: criterion(x, inputs.y),
    ),
    "Moments": Case(
        lambda d, _: d.moments()[1],
        lambda x, inputs: plain.variance(x, inputs.borders),
        lambda criterion, x, _: criterion.variance(x),
    ),
    "CRPS": Case(
        lambda d, inputs: d.crps(inputs.y), _at_outcomes(plain.crps), _compute_upstream_crps
    ),
    "Expected improvement": Case(
        lambda d, inputs: d.expected_improvement(inputs.y),
        _at_outcomes(plain.expected_improvement),
        lambda criterion, x, inputs: criterion.ei(x, inputs.y),
    ),
    "Expected shortfall": Case(
        lambda d, _: d.expected_shortfall(0.1),
        lambda x, inputs: plain.expected_shortfall(x, inputs.borders, inputs.levels[9][:1]),
    ),
    "Entropy": Case(lambda d, _: d.entropy(), lambda x, inputs: plain.entropy(x, inputs.borders)),
    "1 draw": Case(lambda d, _: d.rsample(), None, lambda criterion, x, _: criterion.sample(x)),
    "cdf at 100 points": Case(lambda d, inputs: d.cdf(inputs.grid)),
    "log_sf": Case(lambda d, inputs: d.log_sf(inputs.y)),
    "Log expected improvement": Case(lambda d, inputs: d.log_expected_improvement(inputs.y)),
    "Mean": Case(lambda d, _: d.mean),
    "Mode": Case(lambda d, _: d.mode, has_gradient=False),
    "probs": Case(lambda d, _: d.probs),
    "log_probs": Case(lambda d, _: d.log_probs),
    "rebin": Case(lambda d, inputs: d.rebin(inputs.new_borders, tails=True).logits),
    "KL divergence": Case(lambda d, _: torch.distributions.kl_divergence(d, d)),
    "Central interval": Case(lambda d, _: d.interval(0.9)),
    "Shortest interval": Case(lambda d, _: d.interval(0.9, shortest=True), has_gradient=False),
    "Region": Case(lambda d, _: d.region(0.9).size, has_gradient=False),
}
