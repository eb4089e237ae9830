"""The Kullback-Leibler divergence between distributions on equal borders."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bardist import _ops
from bardist._core.inputs import may_have_point_masses, require
from bardist._core.quantities import log_probs
from bardist._core.rows import Rows
from bardist._ops.checks import check_device
from bardist._ops.mps import get_result_device
from bardist._ops.request import get_sum_dtype

_UNEQUAL = (
    "kl_divergence(p, q) needs equal borders and tails; replace q by "
    "q.rebin(p.borders, tails=p.tails)"
)


def kl_divergence(p: Rows, q: Rows) -> Tensor:
    """`sum(p * log(p / q))` over the buckets, within each of which both have the same shape."""
    check_device("the second distribution", q.logits, p.logits)
    batch_shape = p.batch_shape
    try:
        if q.batch_shape != batch_shape:
            batch_shape = torch.broadcast_tensors(p.logits[..., 0], q.logits[..., 0])[0].shape
    except RuntimeError:
        raise ValueError(
            f"the batch shapes {tuple(p.batch_shape)} and {tuple(q.batch_shape)} do not broadcast"
        ) from None
    if p.buckets != q.buckets:
        raise ValueError(_UNEQUAL)
    if torch.is_grad_enabled() and (p.borders.requires_grad or q.borders.requires_grad):
        raise NotImplementedError("bardist has no gradient in borders; detach them")
    if p.borders is not q.borders:
        require(p.borders == q.borders, _UNEQUAL)
    if p.tails != q.tails:
        require(
            (p.has_tail(False) == q.has_tail(False)) & (p.has_tail(True) == q.has_tail(True)),
            _UNEQUAL,
        )

    borders = p.borders
    if may_have_point_masses(borders, 2):
        is_distinct = borders[..., :-2] < borders[..., 2:]
        p, q = (_merge_point_masses(rows, is_distinct) for rows in (p, q))
    log_q = log_probs(q)
    logits = p.logits.double() if log_q.dtype is torch.float64 else p.logits
    logits = logits if logits.shape[:-1] == batch_shape else logits.expand(*batch_shape, -1)
    total: Tensor = _ops.divergence(
        logits, p.log_weights, p.temperature, log_q.to(get_sum_dtype(logits))
    ).squeeze(-1)
    if total.requires_grad:  # an infinite divergence has no gradient
        total = total.masked_fill(total == math.inf, math.inf)
    dtype = torch.promote_types(total.dtype, borders.dtype)
    return total.to(get_result_device(dtype, p.logits)).to(dtype)


def _merge_point_masses(rows: Rows, is_distinct: Tensor) -> Rows:
    """Merge point masses at one position into the first. `is_distinct` starts at bucket 1."""
    log_masses = log_probs(rows)
    is_distinct = F.pad(is_distinct, (1, 0), value=True).to(log_masses.device)
    buckets = torch.arange(rows.buckets, device=log_masses.device)
    first = (buckets * is_distinct).cummax(-1).values
    log_masses, first = torch.broadcast_tensors(log_masses, first)
    # A log-sum-exp over each run of buckets. Empty ones are kept away from log(0)'s gradient.
    floor = torch.full_like(log_masses, torch.finfo(log_masses.dtype).min)
    max_log = floor.scatter_reduce(-1, first, log_masses.detach(), "amax")
    masses = (log_masses - max_log.gather(-1, first)).exp()
    sums = torch.zeros_like(masses).scatter_add(-1, first, masses)
    is_empty = sums == 0
    logits = (max_log + sums.masked_fill(is_empty, 1).log()).masked_fill(is_empty, -math.inf)
    return Rows(logits, rows.borders, None, 1.0, rows.tails)
