"""Moves a batch's mass onto other borders."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bardist._core.inputs import Values, as_borders, as_tails, can_read_values
from bardist._core.quantities import rebin_masses
from bardist._core.rows import Rows, Tails
from bardist._ops import add_masses
from bardist._ops.checks import check_target
from bardist._ops.request import get_sum_dtype
from bardist._transforms.buckets import get_tail_flags
from bardist._transforms.checks import DeferredChecks
from bardist._transforms.gradient_scaling import GradientScaling
from bardist._transforms.memory import convert_to_float64

type Weight = float | Tensor  # a tensor is `[*batch, 1]`, in float64

# Masses are summed at this scale, so that those too small for a normal float keep their logarithm.
MASS_SCALE = 2.0**64
# The float32 kernel drops buckets below about 1e-47. All of those together are negligible here.
MIN_FLOAT32_MASS = 2.0**-115 * MASS_SCALE


def rebin_onto(rows: Rows, borders: Values, tails: bool | Tails | None, validate: bool) -> Rows:
    """`Bars.rebin`, with the arguments as the user passed them."""
    checks = DeferredChecks()
    target, rows = broadcast_target(borders, rows)
    if validate:
        checks.require_valid_borders(target)
    result = rebin(rows, target, (False, False) if tails is None else as_tails(tails))
    if tails is None:
        inference = TailInference()
        inference.add(rows)
        result = result._replace(tails=inference.read_tails(result, checks))
    checks.read()
    return result


def rebin(rows: Rows, target: Tensor, tails: Tails, uses_float64: bool = False) -> Rows:
    """The rows on `target`, which is `[M + 1]` or `[*batch, M + 1]` and is not validated."""
    total = MassSum(target, uses_float64)
    total.add(rows)
    return Rows(total.compute_logits(), target, None, 1.0, tails)


def broadcast_target(borders: Values, rows: Rows) -> tuple[Tensor, Rows]:
    """The borders to rebin onto, and the rows, broadcast against each other."""
    target = as_borders(borders, rows.logits)
    if target.ndim > 1:
        broadcast = rows._replace(borders=target).broadcast()
        target, rows = broadcast.borders, rows.expand(broadcast.batch_shape)
    check_target(target, rows.logits)
    return target, rows


class MassSum:
    """A weighted sum of batches' masses on common borders, with the range of a float64.

    On a CPU, float32 rows are summed in float32, and again in float64 only if a sum is too small.
    A graph or `vmap` cannot branch on that, so it computes both and selects the same results. A GPU
    would have to synchronize, so it uses only float64.
    """

    def __init__(self, target: Tensor, uses_float64: bool = False) -> None:
        self._target, self._dtype = target, torch.float32
        self._sum, self._float64_sum = _ScaledSum(), _ScaledSum()
        self._uses_float64 = uses_float64 or not target.is_cpu
        self._small_columns: Tensor | None = None  # a mask, which is updated only when needed

    def add(self, rows: Rows, weight: Weight = 1.0) -> None:
        self._dtype = torch.promote_types(self._dtype, get_sum_dtype(rows.logits))
        self._device = rows.logits.device
        if self._sum.masses is None and (self._dtype is torch.float64 or not rows.logits.is_cpu):
            self._uses_float64 = True
        if self._uses_float64:
            self._float64_sum.add(rows, self._target, weight, in_float64=True)
            return
        masses = self._sum.add(rows, self._target, weight)
        if self._sum.scaling.is_traced:
            self._float64_sum.add(rows, self._target, weight, in_float64=True)
        elif (mask := self._find_inexact_rows(masses, rows)) is not None and mask.any():
            self._float64_sum.add(rows, self._target, weight, in_float64=True, mask=mask)

    def compute_logits(
        self, divisor: float = 1.0, combine: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """The logarithm of the sum over `divisor`. `combine` first adds columns of it together."""

        def take_log(total: _ScaledSum) -> Tensor | None:
            if total.masses is None:
                return None
            masses = total.masses if combine is None else combine(total.masses)
            return total.scaling.log_mass(masses, MASS_SCALE * divisor).to(self._dtype)

        logits, exact_logits = take_log(self._sum), take_log(self._float64_sum)
        if logits is not None and exact_logits is not None:
            # The margin covers the rounding of the logarithm.
            min_logit = math.log(MIN_FLOAT32_MASS / (MASS_SCALE * divisor)) - 0.1
            return torch.where(logits < min_logit, exact_logits, logits)
        result = exact_logits if logits is None else logits
        assert result is not None
        return result.to(self._device)

    def _find_inexact_rows(self, masses: Tensor, rows: Rows) -> Tensor | None:
        """A mask of the rows in which this batch may have lost a relevant mass, or None.

        The sums only grow, so one that is too small at the end was too small after every batch.
        """
        if masses.numel() == 0:
            return None
        masses = masses.detach()
        if self._small_columns is None:
            self._small_columns = _find_small_columns(masses)
        columns = self._small_columns
        if columns.any() and rows.shares_borders and self._target.ndim == 1:
            # The borders and log-weights alone leave some buckets empty, whatever the logits.
            logits = masses.new_zeros(rows.buckets, dtype=torch.float64)
            uniform = rebin_masses(rows._replace(logits=logits), self._target, MASS_SCALE)
            columns = columns & (uniform != 0)
        if not columns.any():
            return None
        self._small_columns = _find_small_columns(masses)
        index = (columns & self._small_columns).nonzero()
        if len(index) == 0:
            return None
        # A slice is several times faster than indexing, and can only add rows to the mask.
        return masses[..., int(index[0]) : int(index[-1]) + 1].amin(-1) < MIN_FLOAT32_MASS


def _find_small_columns(masses: Tensor) -> Tensor:
    """A mask of the columns in which some row has a small mass, or is NaN."""
    return ~(masses.reshape(-1, masses.shape[-1]).amin(0) >= MIN_FLOAT32_MASS)


class _ScaledSum:
    """Masses times `MASS_SCALE`, and the scaling of their gradient."""

    def __init__(self) -> None:
        self.masses: Tensor | None = None
        self.scaling = GradientScaling()

    def add(
        self,
        rows: Rows,
        target: Tensor,
        weight: Weight,
        in_float64: bool = False,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Add the rows, or at least those in `mask`, and return the sum."""
        rows, batch_shape = self.scaling.track_rows(rows), rows.batch_shape
        if isinstance(weight, Tensor):
            weight = self.scaling.track_values(weight.expand(*batch_shape, 1))
        if mask is None or mask.all():
            self.masses = _add_weighted(self.masses, rows, target, weight, in_float64)
            return self.masses
        weight = weight[mask] if isinstance(weight, Tensor) else weight
        target = target if target.ndim == 1 else target.expand(*batch_shape, -1)[mask]
        masses = _add_weighted(None, rows.select(mask), target, weight, in_float64)
        if self.masses is None:
            self.masses = masses.new_zeros(*batch_shape, masses.shape[-1])
        self.masses[mask] += masses
        return self.masses


def _add_weighted(
    total: Tensor | None, rows: Rows, target: Tensor, weight: Weight, in_float64: bool
) -> Tensor:
    if in_float64:
        rows = rows._replace(logits=convert_to_float64(rows.logits))
    if not isinstance(weight, Tensor):
        return add_masses(total, rows.arguments(), target, MASS_SCALE * weight)
    masses = rebin_masses(rows, target, MASS_SCALE)
    weight = weight.to(masses.dtype).to(masses.device)
    if weight.requires_grad:  # a NaN row must not reach weights that other rows use
        weight = torch.where(masses[..., :1].isnan(), weight.detach(), weight)
    masses = torch.where(weight == 0, 0, masses * weight)  # a NaN row without weight is ignored
    return masses if total is None else total + masses


class TailInference:
    """Finds the tail flags with which every row of a rebinned sum keeps its own tails."""

    def __init__(self) -> None:
        self._flags: Tails = (False, False)
        self._has_tail: Tensor | None = None  # [..., 2]

    def add(self, rows: Rows, weight: Weight = 1.0) -> None:
        lower, upper = get_tail_flags(rows)
        self._flags = (self._flags[0] or lower, self._flags[1] or upper)
        has_tail = torch.stack([rows.has_tail(False), rows.has_tail(True)], -1)
        if isinstance(weight, Tensor):
            has_tail = has_tail & (weight > 0)
        self._has_tail = has_tail if self._has_tail is None else self._has_tail | has_tail

    def get_masks(self) -> tuple[Tensor, ...]:
        """The rows with a lower tail, and those with an upper tail."""
        assert self._has_tail is not None
        return self._has_tail.unbind(-1)

    def get_tails(self, any_lower: bool, any_upper: bool) -> Tails:
        """From the flags that `DeferredChecks.read_flags` gives for `get_masks`."""
        return self._flags[0] and any_lower, self._flags[1] and any_upper

    def read_tails(self, result: Rows, checks: DeferredChecks) -> Tails:
        """A graph assumes the members' flags, and raises if they are wrong."""
        is_valid = ~result.logits[..., 0].isnan().to(result.borders.device)
        masks, with_tails = self.get_masks(), result._replace(tails=(True, True))
        sides = [upper for upper in (False, True) if self._flags[upper]]
        for upper in sides:
            gains_tail = with_tails.has_tail(upper) & ~masks[upper] & is_valid
            if can_read_values(gains_tail):
                gains_tail = gains_tail & masks[upper].any()
            checks.require(
                ~gains_tail,
                f"cannot infer tails: the result needs {'an upper' if upper else 'a lower'} tail, "
                "but some rows are bounded on that side; pass tails=(lower, upper) for all rows",
            )
        return self.get_tails(*checks.read_flags(*masks)) if sides else (False, False)
