"""The fastest plain torch for each quantity on shared borders, as a baseline.

These skip the tails, point masses and far-tail accuracy, and some do not interpolate within a
bucket, so they do less work than bardist. Levels are `[n]` or `[rows, n]`; points are `[rows, 1]`.
"""

import torch
from torch import Tensor


def make_example(row_count: int, bucket_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Logits like TabPFN's, heavy-tailed and noisy, and borders that widen toward the ends."""
    position = torch.linspace(0, 1, bucket_count, device=device)
    centre, width = torch.rand(2, row_count, 1, device=device)
    logits = (position - centre).div_(0.02 + 0.2 * width).square_().log1p_().mul_(-4)
    borders = torch.linspace(-4, 4, bucket_count + 1, device=device).sinh()
    return logits.add_(torch.rand_like(logits)), borders


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _compute_centres(borders: Tensor) -> Tensor:
    return (borders[1:] + borders[:-1]) / 2


def _invert_cdf(p: Tensor, borders: Tensor, levels: Tensor) -> Tensor:
    cumulative = p.cumsum(-1)
    levels = levels.to(p.dtype).expand(len(p), -1).contiguous()
    k = torch.searchsorted(cumulative, levels).clamp_max(p.shape[-1] - 1)
    high = borders[k + 1]
    return high - (high - borders[k]) * (cumulative.gather(-1, k) - levels) / p.gather(-1, k)


def icdf(logits: Tensor, borders: Tensor, levels: Tensor) -> Tensor:
    return _invert_cdf(softmax(logits), borders, levels)


def sample(logits: Tensor, borders: Tensor, draw_count: int) -> Tensor:
    return icdf(logits, borders, torch.rand(len(logits), draw_count, device=logits.device))


def cdf(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    return (softmax(logits) * (borders[1:] <= y)).sum(-1)


def log_prob(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    k = torch.searchsorted(borders[1:-1], y)
    return log_softmax(logits).gather(-1, k) - (borders[k + 1] - borders[k]).log()


def _compute_excess(p: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    """E[max(y - Y, 0)]."""
    return (p * (y - _compute_centres(borders)).clamp_min(0)).sum(-1, keepdim=True)


def expected_improvement(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    return _compute_excess(softmax(logits), borders, y)


def expected_shortfall(logits: Tensor, borders: Tensor, level: Tensor) -> Tensor:
    p = softmax(logits)
    y = _invert_cdf(p, borders, level)
    return y - _compute_excess(p, borders, y) / level


def crps(logits: Tensor, borders: Tensor, y: Tensor) -> Tensor:
    below = softmax(logits).cumsum(-1)
    return ((below - (borders[1:] >= y).to(below)).square() * borders.diff()).sum(-1)


def variance(logits: Tensor, borders: Tensor) -> Tensor:
    p, centres = softmax(logits), _compute_centres(borders)
    return p @ centres.square() - (p @ centres).square()


def entropy(logits: Tensor, borders: Tensor) -> Tensor:
    log_p = log_softmax(logits)
    return (log_p.exp() * (borders.diff().log() - log_p)).sum(-1)
