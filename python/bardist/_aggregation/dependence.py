"""The multivariate normal distributions of a Gaussian copula: a full matrix, or one factor."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from bardist._core.inputs import Values, as_values

_SEED = 0
# Quasi-random points are yielded for this many variables at a time.
BLOCK_SIZE = 64
_SINGULAR_MESSAGE = (
    "log_prob needs a density, but correlation is singular; shrink it toward the identity"
)


class CorrelationMatrix(NamedTuple):
    """On the CPU in float64, with the principal components in descending order."""

    eigenvalues: Tensor  # [H]
    eigenvectors: Tensor  # [H, H], in columns
    is_identity: bool

    def draw(
        self, shape: Sequence[int], device: torch.device, generator: torch.Generator | None
    ) -> Tensor:
        """`[*shape, H]`: random normal scores."""
        noise = _draw_normal((*shape, len(self.eigenvalues)), device, generator)
        return noise @ self._compute_factor().T.to(device, non_blocking=True)

    def generate_blocks(self, sample_count: int, device: torch.device) -> Iterator[Tensor]:
        """`[h, sample_count]` quasi-random normal scores of consecutive variables."""
        factor = self._compute_factor()
        # A reflection gives the sum of the scores to the first Sobol coordinate, the most even one.
        normal = factor.sum(0)
        normal[0] += math.copysign(float(normal.norm()), float(normal[0]))
        if normal.any():
            factor = factor - 2 * torch.outer(factor @ normal, normal) / normal.square().sum()
        scores = factor @ _generate_sobol_normal(len(factor), sample_count)
        yield from scores.to(device, non_blocking=True).split(BLOCK_SIZE)

    def compute_log_density_ratio(self, scores: Tensor) -> Tensor:
        """`[...]`: the log density of `[..., H]` scores, minus that under independence."""
        if self.eigenvalues[-1] == 0:
            raise ValueError(_SINGULAR_MESSAGE)
        whitening = (self.eigenvectors * self.eigenvalues.rsqrt()).to(
            scores.device, non_blocking=True
        )
        squares: Tensor = scores.square() - (scores @ whitening).square()
        return (squares.sum(-1) - float(self.eigenvalues.log().sum())) / 2

    def _compute_factor(self) -> Tensor:
        factor = self.eigenvectors * self.eigenvalues.sqrt()
        normalized: Tensor = factor / factor.norm(dim=1, keepdim=True)
        return normalized


class CommonFactor(NamedTuple):
    """`size` variables with the same correlation between any two. See `CorrelationMatrix`."""

    correlation: float
    size: int

    @property
    def is_identity(self) -> bool:
        return self.correlation == 0

    def draw(
        self, shape: Sequence[int], device: torch.device, generator: torch.Generator | None
    ) -> Tensor:
        noise = _draw_normal((*shape, self.size + 1), device, generator)
        common, individual = noise[..., :1], noise[..., 1:]
        return math.sqrt(self.correlation) * common + math.sqrt(1 - self.correlation) * individual

    def generate_blocks(self, sample_count: int, device: torch.device) -> Iterator[Tensor]:
        """The first principal component, the mean score, gets the first Sobol coordinate.

        The blocks reuse the other coordinates, each with the points in another order.
        """
        generator = torch.Generator().manual_seed(_SEED)
        points = _generate_sobol_normal(min(self.size, BLOCK_SIZE) + 2, sample_count)
        points = points.to(device, non_blocking=True)
        common = points[0] * (self._get_first_eigenvalue() / self.size) ** 0.5
        remaining_sum, block_points = torch.zeros_like(common), points[1:]
        for remaining in range(self.size, 0, -BLOCK_SIZE):
            size = min(remaining, BLOCK_SIZE)
            # The deviations from the mean sum to 0, so each block's sum is drawn given the others'.
            block_sum = remaining_sum * (size / remaining)
            block_sum += block_points[0] * (size * (1 - size / remaining)) ** 0.5
            remaining_sum = remaining_sum - block_sum
            noise = block_points[1 : size + 1]
            deviations = noise + (block_sum - noise.sum(0)) / size
            yield torch.add(common, deviations, alpha=(1 - self.correlation) ** 0.5)
            order = torch.randperm(sample_count, generator=generator)
            block_points = points[1:].index_select(1, order.to(device, non_blocking=True))

    def compute_log_density_ratio(self, scores: Tensor) -> Tensor:
        if self.correlation == 1:
            raise ValueError(_SINGULAR_MESSAGE)
        first, others = self._get_first_eigenvalue(), 1 - self.correlation
        variance, mean = torch.var_mean(scores, -1, correction=0)
        squares = self.size * (mean**2 * (1 - 1 / first) + variance * (1 - 1 / others))
        return (squares - math.log(first) - (self.size - 1) * math.log(others)) / 2

    def _get_first_eigenvalue(self) -> float:
        return 1 + (self.size - 1) * self.correlation


type Dependence = CorrelationMatrix | CommonFactor


def as_dependence(correlation: Values, size: int) -> Dependence:
    """Validate a copula's `correlation` argument. A tensor on a GPU is copied to the host."""
    if isinstance(correlation, Tensor):
        if correlation.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("GaussianCopula has no gradient in correlation; detach it")
        correlation = correlation.detach().cpu()
    values = as_values("correlation", correlation, torch.empty(0))
    if values.shape == (size, size) or (size == 1 and values.shape == (1,)):
        return _decompose(values.reshape(size, size))
    if values.ndim:
        raise ValueError(
            f"correlation must be a number or a matrix of shape {(size, size)}, to match the last "
            f"batch dimension of d, got shape {tuple(values.shape)}"
        )
    if not 0 <= values <= 1:
        raise ValueError(
            f"correlation must lie in [0, 1] if it is a number, got {float(values)}; pass a matrix "
            "for negative correlations"
        )
    return CommonFactor(float(values) if size > 1 else 0.0, size)


def _decompose(matrix: Tensor) -> CorrelationMatrix:
    tolerance = 1e-5  # float64 entries may have been rounded to float32
    matrix = matrix.double()
    if not matrix.isfinite().all():
        raise ValueError("correlation must be finite, but contains NaN or an infinity")
    if (asymmetry := (matrix - matrix.T).abs().max()) > tolerance:
        raise ValueError(
            f"correlation must be symmetric, but differs from its transpose by {asymmetry:.3g}"
        )
    diagonal = matrix.diagonal()
    if len(wrong := diagonal[(diagonal - 1).abs() > tolerance]):
        raise ValueError(
            f"correlation must have 1 on its diagonal, got {wrong[0]:.6g}; divide a covariance "
            "matrix by the standard deviations first"
        )
    matrix = ((matrix + matrix.T) / 2).fill_diagonal_(1)
    eigenvalues, eigenvectors = (each.flip(-1) for each in torch.linalg.eigh(matrix))
    if eigenvalues[-1] < -tolerance * eigenvalues[0]:
        raise ValueError(
            "correlation must be positive semidefinite, but has the eigenvalue "
            f"{eigenvalues[-1]:.3g}"
        )
    eigenvalues = eigenvalues.where(eigenvalues > 1e-12 * eigenvalues[0], 0)
    return CorrelationMatrix(eigenvalues, eigenvectors, int(matrix.count_nonzero()) == len(matrix))


def _draw_normal(
    shape: Sequence[int], device: torch.device, generator: torch.Generator | None
) -> Tensor:
    source = device if generator is None else generator.device
    return torch.randn(shape, dtype=torch.float64, device=source, generator=generator).to(device)


def _generate_sobol_normal(dimension: int, count: int) -> Tensor:
    """`[dimension, count]`: the normal scores of scrambled Sobol points."""
    engine = SobolEngine(dimension, scramble=True, seed=_SEED)
    levels = engine.draw(count, dtype=torch.float64) + 2.0 ** -(engine.MAXBIT + 1)
    scores: Tensor = torch.special.ndtri(levels.T.contiguous())
    return scores
