"""Quantities that combine the results of several ops."""

import math

import torch
from torch import Tensor

from bardist._core.inputs import Values, as_probabilities, as_values, can_read_values, read_flag
from bardist._core.quantities import evaluate, log_probs, stack_points, widen_points
from bardist._core.rows import Rows
from bardist._ops.checks import check_device
from bardist._ops.mps import to_float64
from bardist._ops.torch_private import is_intercepted

# A difference of two tail probabilities is recomputed if it amplifies their rounding error more.
MAX_ERROR_AMPLIFICATION = 32
MAX_CHUNK_LOGITS = 2**20
WINDOW_BUCKETS = 32  # a narrow interval is recomputed from this many buckets only


def compute_pinball_loss(rows: Rows, y: Values, level: Values) -> Tensor:
    y, level = as_values("y", y, rows.logits), as_probabilities("level", level, rows.logits)
    check_device("y", y, rows.logits)
    quantile = evaluate(rows, "icdf", level)
    if y.shape != quantile.shape:
        _check_broadcast(y=y, quantiles=quantile)
    # A tail's infinite quantile at the level 0 or 1 has the slope 0, and the loss tends to 0.
    limit = torch.finfo(quantile.dtype).max
    error = y - quantile.clamp(-limit, limit).to(y.device)
    return (torch.where(error < 0, level - 1, level) * error).to(quantile)


def compute_log_prob_between(rows: Rows, low: Values, high: Values) -> Tensor:
    """`log P(low < Y <= high)`.

    It is a difference of two probabilities in the nearer tail. That cancels for a narrow interval
    or in a valley between modes, so such entries are recomputed from their own buckets.
    """
    low, high = as_values("low", low, rows.logits), as_values("high", high, rows.logits)
    if low.shape != high.shape:
        _check_broadcast(low=low, high=high)
    bounds = stack_points(rows, widen_points(rows, low)[1], widen_points(rows, high)[1])
    result, log_tail = _subtract_tails(rows, bounds)
    # The error of a logarithm is proportional to 1 + its magnitude.
    estimate = result.detach()
    amplification = (log_tail - estimate).exp() * (1 - log_tail) / (1 - estimate).clamp(max=1e30)
    is_inexact = (amplification > MAX_ERROR_AMPLIFICATION).to(low.device) & (bounds[0] < bounds[1])
    if can_read_values(is_inexact) and not is_intercepted():
        return _recompute_entries(rows, bounds, result, is_inexact)
    if read_flag(~is_inexact):
        return result
    # In a graph or under `torch.func`, no shape can depend on the values.
    exact = _sum_overlapping_buckets(rows.expand(result.shape), bounds)
    return torch.where(is_inexact.to(result.device), exact.to(result), result)


def _recompute_entries(rows: Rows, bounds: Tensor, result: Tensor, mask: Tensor) -> Tensor:
    entries = mask.flatten().nonzero()[:, 0]
    if len(entries) == 0:
        return result
    row_count = rows.batch_shape.numel()
    row_indices = torch.arange(row_count, device=mask.device).view(rows.batch_shape)
    row_indices = row_indices.expand(result.shape).flatten()
    rows, bounds = rows.reshape((row_count,)), bounds.expand(2, *result.shape).reshape(2, -1)
    # The backward pass of every chunk would allocate a gradient for all the logits.
    chunk_size = len(entries) if result.requires_grad else MAX_CHUNK_LOGITS // rows.buckets
    exact = [
        _sum_selected_rows(rows.select(row_indices[chunk]), bounds[:, chunk])
        for chunk in entries.split(chunk_size)
    ]
    return result.flatten().index_put((entries,), torch.cat(exact).to(result)).view(result.shape)


def _sum_selected_rows(rows: Rows, bounds: Tensor) -> Tensor:
    """`_sum_overlapping_buckets` for a batch `[n]`, within a window where one suffices."""
    if rows.buckets <= WINDOW_BUCKETS or not rows.logits.is_cpu:  # splitting would synchronize
        return _sum_overlapping_buckets(rows, bounds)
    borders, points = rows.borders.double().contiguous(), bounds.detach().t().contiguous()
    start, stop = torch.searchsorted(borders, points, right=True).unbind(-1)
    # One more bucket on each side keeps the tail flags away from the buckets that overlap.
    start = (start - 2).clamp(0, rows.buckets - WINDOW_BUCKETS)
    is_wide = (stop + 1).clamp(max=rows.buckets) - start > WINDOW_BUCKETS
    result = _sum_overlapping_buckets(rows, bounds, start)
    if is_wide.any():
        wide_result = _sum_overlapping_buckets(rows.select(is_wide), bounds[:, is_wide])
        result = result.index_put((is_wide,), wide_result)
    return result


def _subtract_tails(rows: Rows, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The log probability between `bounds[0]` and `bounds[1]`, and the log of the minuend."""
    cdf_low, cdf_high = evaluate(rows, "log_cdf", bounds)
    sf_low, sf_high = evaluate(rows, "log_sf", bounds)
    is_below = cdf_high < sf_low
    minuend = torch.where(is_below, cdf_high, sf_low)
    subtrahend = torch.where(is_below, cdf_low, sf_high)
    is_positive = subtrahend < minuend
    # The masks keep the gradient of a constant result at zero.
    log_ratio = torch.where(is_positive, subtrahend - minuend, -1)
    nan_or_empty = (cdf_low + cdf_high).detach().clamp(max=-math.inf)
    result = torch.where(is_positive, minuend + (-log_ratio.expm1()).log(), nan_or_empty)
    return result, minuend.detach()


def _sum_overlapping_buckets(rows: Rows, bounds: Tensor, start: Tensor | None = None) -> Tensor:
    """The mass of the buckets that overlap the interval, times its probability given those.

    With `start`, it reads only `WINDOW_BUCKETS` buckets of each row, from that index on.
    """
    logits, borders = log_probs(rows), rows.borders
    index = torch.arange(rows.buckets + 1, device=borders.device)
    if start is not None:
        index = start.unsqueeze(-1) + index[: WINDOW_BUCKETS + 1]
        logits = logits.gather(-1, index[..., :-1])
        borders = borders.expand(*rows.batch_shape, -1).gather(-1, index)
    logits, borders = to_float64(logits), to_float64(borders)
    is_lower_tail = (index[..., :-1] == 0) & rows.has_tail(upper=False).unsqueeze(-1)
    is_upper_tail = (index[..., 1:] == rows.buckets) & rows.has_tail(upper=True).unsqueeze(-1)
    (low, high), left, right = bounds.detach().unsqueeze(-1), borders[..., :-1], borders[..., 1:]
    overlaps = ((right > low) | is_upper_tail) & ((left < high) | (right <= high) | is_lower_tail)
    overlaps = overlaps & (logits > -math.inf)
    has_mass = overlaps.any(-1)
    logits = torch.where(overlaps, logits, torch.where(has_mass, -math.inf, 0).unsqueeze(-1))
    conditional, _ = _subtract_tails(Rows(logits, borders, None, 1.0, rows.tails), bounds)
    is_positive = has_mass & (conditional > -math.inf)
    return torch.where(is_positive, logits.logsumexp(-1) + conditional, -math.inf)


def _check_broadcast(**tensors: Tensor) -> None:
    try:
        torch.broadcast_tensors(*tensors.values())
    except RuntimeError:
        shapes = (f"{name} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"{' and '.join(shapes)} do not broadcast") from None
