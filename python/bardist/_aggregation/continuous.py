"""Totals with a density: chooses each one's lattice, and refines it until the total is accurate."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bardist._aggregation.chunks import split_totals
from bardist._aggregation.compound import MAX_SINGLE_CLAIM_COUNT, CompoundBinomial
from bardist._aggregation.extent import Extent, compute_extent
from bardist._aggregation.histogram import (
    Buckets,
    compute_moment_error,
    degrade_masses,
    estimate_quantile_error,
)
from bardist._aggregation.lattice import (
    Lattice,
    compute_linear_spectrum,
    compute_sharpened_spectrum,
    make_lattice,
    subtract_atom,
)
from bardist._aggregation.periodicity import find_period
from bardist._aggregation.summands import Summands
from bardist._core.rows import Rows

_TOLERANCE = 1e-3  # for the estimated error, in the total's standard deviations
_LOST_MASS = 5e-6  # what may be moved in from each far tail
_MIN_CORRECTION_POINTS = 512
_MAX_INITIAL_POINTS = 2**15
_MAX_POINTS = 2**22


# By the factor that refines their lattice: a batch's correction masses, and their added variance.
type _Corrections = dict[int, tuple[Tensor, Tensor]]


class _Configuration(NamedTuple):
    """What the totals of one batch have in common.

    Rare claims leave sharp features in a total, and a fine lattice for each row is slow. So a main
    term pools those rows, and a small correction on a coarser lattice undoes the pooling.
    """

    length: int  # of the lattice before refinement
    main_factor: int  # by which the main term refines it
    correction_factor: int
    has_atom: bool
    has_rare_rows: bool
    has_single_claim: bool
    has_atoms_at_zero: bool  # `CompoundBinomial` has a shortcut for these


class _Errors(NamedTuple):
    """Estimated, in the total's standard deviations."""

    quantile: float
    moment: float
    correction: float


class _Plan:
    """The lattices of `G` totals, and their initial configurations."""

    def __init__(self, summands: Summands, extent: Extent, step: Tensor) -> None:
        complements, atom = summands.complements.detach(), summands.atoms.detach().prod(1)
        has_single_claim = complements.sum(1) < MAX_SINGLE_CLAIM_COUNT
        has_heavy_atom = atom > 1e-6
        is_rare = (complements > 0) & (complements < 0.1)
        has_rare_rows = has_single_claim | (has_heavy_atom & (is_rare.sum(1) >= 16))
        self.summands, self.is_rare = summands, is_rare & has_rare_rows[:, None]

        step = _round_down(step)
        spare_halvings = (_get_width(extent) / step / _MIN_CORRECTION_POINTS).log2().floor()
        factor = 1 << (spare_halvings.clamp(min=0) * has_rare_rows).long()
        step = step * factor
        # The lattice passes through the atoms. Without them, a few more bits keep its points exact.
        has_atom = summands.has_atom
        origins = summands.atom_positions * has_atom[:, None]
        unit = step.where(has_atom, step / 64)[:, None]
        centres = origins + ((summands.medians - origins) / unit).round() * unit
        lattice, lengths = make_lattice(extent, step, centres, summands.is_row.sum(1))
        # If the other rows smooth a row's low-probability tails, those need few points.
        is_smoothed = ~has_heavy_atom & (summands.variances.amax(1) < 0.8 * summands.stddev**2)
        cores = summands.get_ranges(5).where(is_smoothed[:, None, None], lattice.cuts)
        self.lattice = lattice._replace(cores=cores)
        at_zero = has_rare_rows & ~origins.any(1)
        flags = torch.stack([has_atom, has_rare_rows, has_single_claim, at_zero], 1).tolist()
        # A batch reuses its correction while only its main term is refined.
        self.corrections: defaultdict[tuple[int, ...], _Corrections] = defaultdict(dict)
        self.configurations = {
            total: _Configuration(lengths[total], main_factor, 1, *flags[total])
            for total, main_factor in enumerate(factor.tolist())
        }

    def evaluate(
        self, configurations: Mapping[int, _Configuration]
    ) -> Iterator[tuple[Tensor, Rows, dict[int, _Errors]]]:
        """Those totals in batches, each with its indices and its errors."""
        rows = self.summands.rows
        batches = split_totals(rows, configurations, lambda each: each.length * each.main_factor)
        parts = self.summands.split([totals for _, totals in batches])
        for (configuration, totals), part in zip(batches, parts, strict=True):
            lattice = self.lattice.select(totals, configuration.length)
            numbers = tuple(totals.tolist())
            corrections = self.corrections[numbers]
            result, errors = _evaluate_batch(
                part, self.is_rare[totals], lattice, configuration, corrections
            )
            yield (
                totals,
                result,
                dict(zip(numbers, map(_Errors._make, errors.tolist()), strict=True)),
            )


def sum_continuous(summands: Summands) -> Iterator[tuple[Tensor, Rows]]:
    """The totals in batches, each with its indices."""
    mean, stddev = summands.mean, summands.stddev
    ulp = mean.abs().nextafter(mean.new_full((), math.inf)) - mean.abs()
    if len(unresolved := (ulp > _TOLERANCE * stddev).nonzero()):
        total = int(unresolved[0])
        raise ValueError(
            f"a float64 cannot resolve a standard deviation of {stddev[total]:.3g} around a mean "
            f"of {mean[total]:.3g}; subtract the rows' offsets with affine first"
        )
    extent = compute_extent(summands, _LOST_MASS)
    width = _get_width(extent)
    step = _choose_initial_step(summands).maximum(width / _MAX_INITIAL_POINTS)
    plan = _Plan(summands, extent, step)

    pending = plan.configurations
    while pending:
        current, pending = pending, {}
        for totals, result, errors in plan.evaluate(current):
            for total, total_errors in errors.items():
                if refined := _refine(current[total], total_errors):
                    if refined == current[total]:
                        raise _make_width_error(width[total] / stddev[total])
                    pending[total] = refined
            accepted = [index for index, total in enumerate(errors) if total not in pending]
            if len(accepted) == len(errors):
                yield totals, result
            elif accepted:
                index = totals.new_tensor(accepted)
                yield totals[index], result.select(index)
        if pending and current is plan.configurations:
            _check_resolvable(summands, width, list(pending))


def _refine(configuration: _Configuration, errors: _Errors) -> _Configuration | None:
    """The next configuration: None if this one is accurate, and the same at the limit."""

    def count_halvings(error: float) -> int:  # if the error is proportional to the step
        return math.ceil(math.log2(min(8, 1.01 * error / _TOLERANCE)))

    length, main_factor, correction_factor, *_ = configuration
    error = max(errors.quantile, 2 * errors.moment)
    if errors.correction >= max(error, _TOLERANCE):
        factor = min(main_factor, correction_factor << count_halvings(errors.correction))
        return configuration._replace(correction_factor=factor)
    if error < _TOLERANCE:
        return None
    spare_halvings = int(math.log2(2 * _MAX_POINTS / (length * main_factor)))
    return configuration._replace(
        main_factor=main_factor << min(count_halvings(error), spare_halvings)
    )


@torch.no_grad()
def _check_resolvable(summands: Summands, width: Tensor, totals: list[int]) -> None:
    """Raise if one of those totals is inaccurate even with the shortest step that its width allows.

    The trial leaves out the far tails, so it needs a small fraction of the points.
    """
    relative_widths = (width / summands.stddev).tolist()
    wide = sorted(each for each in totals if relative_widths[each] > _MAX_POINTS * _TOLERANCE / 2)
    if not wide:
        return
    if (widest := max(relative_widths[total] for total in wide)) > _MAX_POINTS / 10:
        raise _make_width_error(widest)
    index = torch.tensor(wide, device=width.device)
    (part,) = summands.split([index])
    extent = compute_extent(part, 10 * _LOST_MASS, keeps_variance=False)
    plan = _Plan(part, extent, width[index] / _MAX_POINTS)
    for _, _, errors in plan.evaluate(plan.configurations):
        for total, total_errors in errors.items():
            if not total_errors.quantile < _TOLERANCE / 2:
                raise _make_width_error(relative_widths[wide[total]])


def _make_width_error(relative_width: Tensor | float) -> ValueError:
    return ValueError(
        f"the sum spans {relative_width:,.0f} standard deviations, too many to resolve its peaks "
        f"with {_MAX_POINTS:,} points; clip or truncate the rows' far tails first"
    )


def _evaluate_batch(
    summands: Summands,
    is_rare: Tensor,
    lattice: Lattice,
    configuration: _Configuration,
    corrections: _Corrections,
) -> tuple[Rows, Tensor]:
    """The totals, and `[G, 3]`: the fields of `_Errors`."""
    fine = lattice.refine(configuration.main_factor)
    is_common = summands.is_row & ~is_rare
    claims = CompoundBinomial(summands, is_rare) if configuration.has_rare_rows else None
    if claims and configuration.has_single_claim:
        main, added_variance = fine.align(claims.compute_single_claim(fine)), 0 * fine.step
    else:
        spectrum = compute_sharpened_spectrum(summands, is_common, fine)
        if claims:
            spectrum = spectrum * claims.compute_spectrum(fine)
        main, added_variance = spectrum.invert(fine), spectrum.added_variance
        if configuration.has_atom:
            main = subtract_atom(main, summands, fine)

    correction: Tensor | float = 0.0
    degraded_correction = None
    if claims and not configuration.has_single_claim:
        factor = configuration.correction_factor
        coarse = lattice.refine(factor)
        if factor not in corrections:
            common = compute_sharpened_spectrum(summands, is_common, coarse)
            exact = (common * compute_linear_spectrum(summands, is_rare, coarse)).invert(coarse)
            pooled = (common * claims.compute_spectrum(coarse)).invert(coarse)
            corrections[factor] = exact - pooled, common.added_variance
        difference, coarse_variance = corrections[factor]
        correction = _upsample(difference, fine.length)
        if coarse.length < fine.length:
            degraded_correction = _upsample(
                degrade_masses(difference, coarse_variance), fine.length
            )

    masses = main + correction
    buckets = Buckets(masses, summands, fine, configuration.has_atom)
    totals = buckets.fill(masses)
    with torch.no_grad():
        degraded = buckets.fill(degrade_masses(main, added_variance) + correction)
        errors = [estimate_quantile_error(totals, degraded), compute_moment_error(totals, summands)]
        if degraded_correction is None:
            errors.append(torch.zeros_like(fine.step))
        else:
            errors.append(estimate_quantile_error(totals, buckets.fill(main + degraded_correction)))
    return totals, torch.stack(errors, 1) / summands.stddev[:, None]


def _choose_initial_step(summands: Summands) -> Tensor:
    """A step that is short enough if the total is smooth, and that shows the error if it is not."""
    count = summands.complements.detach().sum(1).clamp(min=1)
    # Discretization can add a tenth of a cubed step to each row's third cumulant.
    step = ((7e-3 / count) ** (1 / 3)).clamp(max=0.016)
    # The density jumps beside an atom.
    step = summands.stddev * step.where(summands.atoms.prod(1) <= 1e-4, step.clamp(max=0.002))
    # Discretization also damps an oscillation of `t` radians a step by about `t**4 / 50`.
    steps_per_period = math.tau / ((20 / count) ** 0.25).clamp(max=1.5)
    return step.minimum(find_period(summands, step * steps_per_period) / steps_per_period)


def _get_width(extent: Extent) -> Tensor:
    """`[G]`: of the total or of its widest row."""
    return (extent.high - extent.low).maximum(extent.cuts.diff().amax((1, 2)))


def _upsample(masses: Tensor, length: int) -> Tensor:
    """Each point's mass, divided evenly among the points of a finer lattice around it."""
    factor = length // masses.shape[1]
    if factor == 1:
        return masses
    halves = (masses / (2 * factor)).repeat_interleave(factor, 1).roll(-factor // 2, 1)
    return halves + halves.roll(1, 1)


def _round_down(values: Tensor) -> Tensor:
    """To five significant bits, so that their multiples are exact."""
    return (values.view(torch.int64) & -(1 << 48)).view(torch.float64)
