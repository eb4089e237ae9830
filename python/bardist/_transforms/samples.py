"""`Bars.from_samples`."""

import math

import torch
from torch import Tensor

from bardist._core.inputs import Values
from bardist._core.rows import Rows
from bardist._ops.mps import to_float64
from bardist._transforms.arguments import (
    as_data,
    copy_like,
    move_dim_last,
    reject_gradient,
    scale_weights,
)
from bardist._transforms.buckets import MAX_POINT_MASSES, make_point_masses
from bardist._transforms.checks import DeferredChecks


def from_samples(samples: Values, weights: Values | None = None, dim: int = 0) -> Rows:
    """The empirical distribution of the samples along `dim`: one point mass for each sample."""
    samples = as_data("samples", samples)
    reject_gradient("samples", samples)
    samples = samples.detach()
    if weights is None:
        positions = _move_samples_last(samples, dim).sort(-1).values
        log_weights = positions.new_zeros(())
    else:
        positions, log_weights = _sort_weighted(samples, as_data("weights", weights), dim)

    is_valid = (positions[..., -1:] - positions[..., :1]).isfinite()  # a NaN is sorted last
    log_weights = torch.where(is_valid, log_weights, math.nan).expand_as(positions)
    return make_point_masses(positions.masked_fill_(~is_valid, 0), log_weights).broadcast()


def _move_samples_last(samples: Tensor, dim: int) -> Tensor:
    samples = move_dim_last("samples", samples, dim)
    if not 1 <= samples.shape[-1] <= MAX_POINT_MASSES:
        raise ValueError(
            f"samples must have between 1 and {MAX_POINT_MASSES} entries along dim={dim}, "
            f"got {samples.shape[-1]}"
        )
    return samples.contiguous()


def _sort_weighted(samples: Tensor, weights: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The sorted samples and their log weights, both of shape `[*batch, n]`."""
    samples, weights = _align_weights(samples, weights, dim)
    checks = DeferredChecks()
    log_weights = scale_weights(to_float64(weights), checks).log()
    checks.read()
    log_weights = copy_like(log_weights, samples)
    # A sample without weight may be padding. It must neither extend the support nor spread a NaN.
    is_unused = log_weights == -math.inf
    maximum = torch.where(is_unused, -math.inf, samples).amax(-1, keepdim=True)
    positions, order = torch.where(is_unused, maximum, samples).sort(dim=-1, stable=True)
    return positions, log_weights.expand_as(positions).gather(-1, order)


def _align_weights(samples: Tensor, weights: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Move `dim` last in both. If only one of them is a vector, it lies along `dim`."""
    message = (
        f"weights must have one value for each sample along dim={dim}, as a vector or in the shape "
        f"of samples, {tuple(samples.shape)}; got shape {tuple(weights.shape)}"
    )
    if weights.ndim == 0 or (samples.ndim != weights.ndim and min(samples.ndim, weights.ndim) > 1):
        raise ValueError(message)
    samples = _move_samples_last(samples, 0 if samples.ndim == 1 < weights.ndim else dim)
    weights = weights if weights.ndim == 1 else move_dim_last("weights", weights, dim)
    sizes = zip(samples.shape[:-1], weights.shape[:-1], strict=False)
    if samples.shape[-1] != weights.shape[-1] or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(message)
    return samples, weights
