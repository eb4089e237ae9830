"""Discretizes rows on evenly spaced points, and multiplies their Fourier transforms."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._aggregation.chunks import ReduceChunks, get_chunk_elements, get_chunk_rows
from bardist._aggregation.extent import Extent
from bardist._aggregation.summands import Summands
from bardist._core.quantities import evaluate_columns, summarize
from bardist._core.rows import Rows

# Point `k` beyond a row's core lies `_TAIL_STRIDE * k + k**2 // _STRIDE_GROWTH` steps from it.
_TAIL_STRIDE, _STRIDE_GROWTH = 8, 16
# Narrow rows are convolved up to this many at a time, with short transforms.
_MAX_RADIX = 4
# Added to each factor of a spectrum, so that the backward pass can divide by it.
_TINY = 1e-150


class Lattice(NamedTuple):
    """Row `i` of total `g` lies on the points `centres[g, i] + j * step[g]`, for integers `j`.

    The total lies on `length` points, from `first` steps above the sum of the centres.
    """

    step: Tensor  # [G]
    first: Tensor  # [G], integers
    centres: Tensor  # [G, n]
    cuts: Tensor  # [G, n, 2]: the mass beyond these is moved onto them
    cores: Tensor  # [G, n, 2]: beyond these, the points are several steps apart
    length: int = 0
    is_discrete: bool = False  # whether all mass lies on the points, but for rounding

    def select(self, totals: Tensor, length: int) -> Lattice:
        """Those totals, which must have that length."""
        step, first, centres, cuts, cores = (field[totals] for field in self[:5])
        return Lattice(step, first, centres, cuts, cores, length, self.is_discrete)

    def refine(self, factor: int) -> Lattice:
        refined = self._replace(
            step=self.step / factor, first=self.first * factor, length=self.length * factor
        )
        return refined if factor == 1 else refined._replace(cores=self.cuts)

    def align(self, masses: Tensor, shift: Tensor | int = 0) -> Tensor:
        """Rotate masses that have the sum of the centres at index `shift` to start at `first`."""
        index = torch.arange(self.length, device=masses.device) - self.length
        index = index + ((self.first + shift) % self.length)[:, None]
        return masses.gather(1, index.add_(index < 0, alpha=self.length))


class Spectrum(NamedTuple):
    """The Fourier transforms of `G` sums."""

    values: Tensor  # [G, length // 2 + 1]
    shift: Tensor  # [G]: the index at which the inverse transform has the sum of the centres
    added_variance: Tensor  # [G]: what sharpening has removed again, in squared steps

    def __mul__(self, other: Spectrum) -> Spectrum:  # type: ignore[override]
        return Spectrum(
            self.values * other.values,
            self.shift + other.shift,
            self.added_variance + other.added_variance,
        )

    def invert(self, lattice: Lattice) -> Tensor:
        return lattice.align(torch.fft.irfft(self.values, lattice.length), self.shift)


class RowChunk(NamedTuple):
    """`c` rows of each total."""

    row_index: Tensor  # [G, c]: into the flat rows
    entry_index: Tensor  # [G, c]: into a flattened `[G, n]` tensor
    cuts: Tensor  # [G, c, 2]: in whole steps below and above the centre
    cores: Tensor  # [G, c, 2]: likewise
    point_counts: tuple[int, int]  # the most points in any row, below and above its centre
    width: int  # the most steps that any row spans, with a spare one at each end

    @property
    def indices(self) -> tuple[Tensor, ...]:
        return self.row_index, self.entry_index, self.entry_index


def get_fft_length(minimum: int) -> int:
    """An even length of at least `minimum`, with small factors only."""
    return min(base << (math.ceil(minimum / base) - 1).bit_length() for base in (2, 6, 10))


def make_lattice(
    extent: Extent, step: Tensor, centres: Tensor, row_count: Tensor
) -> tuple[Lattice, list[int]]:
    """A lattice that holds each total, and their lengths."""
    origin, margin = centres.sum(1), 4 + (4 * row_count.double() ** (1 / 3)).ceil()
    first = ((extent.low - origin) / step).floor() - margin
    point_count = ((extent.high - origin) / step).ceil() + margin + 1 - first
    offsets = extent.cuts - centres[..., None]
    row_width = offsets.amax((1, 2)).clamp(min=0) - offsets.amin((1, 2)).clamp(max=0)
    minimums = point_count.maximum((row_width / step).ceil() + 5)
    lengths = [get_fft_length(minimum) for minimum in minimums.long().tolist()]
    first = (first - (first.new_tensor(lengths) - point_count) // 2).long()
    return Lattice(step, first, centres, extent.cuts, extent.cuts), lengths


def discretize(rows: Rows, lattice: Lattice, chunk: RowChunk) -> tuple[Tensor, Tensor]:
    """`[G, c, P]` each: points in steps from a row's centre, and its masses, less 1 at the centre.

    The mass between two points is divided linearly between them, which preserves the mean. The
    results are then the second differences of the expected excess over the points. The centre has
    the index `chunk.point_counts[0]`. A row with fewer points repeats its last, with a mass of 0.
    """
    centres, step = lattice.centres.take(chunk.entry_index)[..., None], lattice.step[:, None, None]
    if lattice.is_discrete:
        rows = rows._replace(borders=((rows.borders - centres) / step).round())
        centres, step = torch.zeros_like(centres), torch.ones_like(step)

    def discretize_side(side: int, sign: int, quantity: str) -> tuple[Tensor, Tensor, Tensor]:
        count = torch.arange(chunk.point_counts[side] + 1, dtype=step.dtype, device=step.device)
        beyond = (count - chunk.cores[..., side, None]).clamp_(min=0)
        steps = beyond.square().div_(_STRIDE_GROWTH).floor_().add_(beyond, alpha=_TAIL_STRIDE - 1)
        steps = steps.add_(count).clamp_(max=chunk.cuts[..., side, None])
        excess = evaluate_columns(rows, quantity, torch.addcmul(centres, steps, sign * step))
        # Minus the mean probability beyond the points of each interval.
        slopes = F.pad(excess.diff() / steps.diff().clamp_(min=1).mul_(step), (0, 1))
        return steps[..., 1:], slopes.diff(), slopes[..., :1]

    # Each side evaluates the excess that is small there, and therefore accurate.
    lower_steps, lower, lower_centre = discretize_side(0, -1, "excess_below")
    upper_steps, upper, upper_centre = discretize_side(1, 1, "excess_above")
    return (
        torch.cat([-lower_steps, torch.zeros_like(centres), upper_steps], -1),
        torch.cat([lower, lower_centre + upper_centre, upper], -1),
    )


def compute_linear_spectrum(summands: Summands, is_included: Tensor, lattice: Lattice) -> Spectrum:
    """The transform of the sum of the included rows, each discretized linearly."""

    def compute_factor(chunk: RowChunk, logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.double() if lattice.is_discrete else logits
        dense = _discretize_densely(get_chunk(summands.rows, chunk, logits), lattice, chunk)[0]
        return _transform_sum(dense, lattice.length), torch.zeros_like(lattice.step)

    return _multiply_spectra(compute_factor, summands, is_included, lattice)


def compute_row_spectra(summands: Summands, lattice: Lattice) -> Tensor:
    """`[G, c, length // 2 + 1]`: the rows' own transforms, in any order and with any phase."""
    spectra = []
    for chunk in split_into_chunks(summands.rows, summands.row_index, summands.is_row, lattice):
        rows = get_chunk(summands.rows, chunk, summands.rows.logits[chunk.row_index].double())
        spectra.append(torch.fft.rfft(_discretize_densely(rows, lattice, chunk)[0], lattice.length))
    return torch.cat(spectra, 1)


def compute_sharpened_spectrum(
    summands: Summands, is_included: Tensor, lattice: Lattice
) -> Spectrum:
    """The transform of the sum of the included rows, each with its exact variance and its atom."""
    atom_steps = ((summands.atom_positions - lattice.centres) / lattice.step[:, None]).round()

    def multiply(is_included: Tensor, dtype: torch.dtype) -> Spectrum:
        def compute_factor(
            chunk: RowChunk, logits: Tensor, variances: Tensor, atoms: Tensor
        ) -> tuple[Tensor, Tensor]:
            rows = get_chunk(summands.rows, chunk, logits.to(dtype))
            if dtype is not logits.dtype:
                variances = summarize(rows, "variance")
            dense, lattice_variances = _discretize_densely(rows, lattice, chunk)
            added = lattice_variances - variances / lattice.step[:, None] ** 2
            dense, added = _sharpen(dense, chunk, added, atoms, atom_steps.take(chunk.entry_index))
            return _transform_sum(dense, lattice.length), added

        inputs = summands.variances.flatten(), summands.atoms.flatten()
        return _multiply_spectra(compute_factor, summands, is_included, lattice, *inputs)

    # Differences over a step that is short for a row would cancel too much of a float32. If it is
    # short for the total, the rounding of the variances would amplify the highest frequencies.
    step = lattice.step[:, None]
    needs_float64 = (summands.variances > (16 * step) ** 2) | (
        summands.stddev[:, None] > 330 * step
    )
    if not (is_included & ~needs_float64).any():
        return multiply(is_included, torch.float64)
    spectrum = multiply(is_included & ~needs_float64, summands.rows.logits.dtype)
    return spectrum * multiply(is_included & needs_float64, torch.float64)


def pool_masses(rows: Rows, index: Tensor, weights: Tensor, lattice: Lattice) -> Tensor:
    """`[G, length]`: the weighted sum of `discretize` over `rows[index]`, with the centre first."""

    def compute_term(chunk: RowChunk, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        _, masses = discretize(get_chunk(rows, chunk, logits.double()), lattice, chunk)
        lower, upper = (weights[:, None] @ masses)[:, 0].tensor_split([chunk.point_counts[0]], -1)
        lower = F.pad(lower.flip(-1), (lattice.length - lower.shape[-1], 0))
        return lower + F.pad(upper, (0, lattice.length - upper.shape[-1])), lower.new_zeros(())

    chunks = split_into_chunks(rows, index, weights > 0, lattice._replace(cores=lattice.cuts))
    masses: Tensor = ReduceChunks.apply(
        compute_term, chunks, False, rows.logits, weights.flatten()
    )[0]
    return masses


def split_into_chunks(
    rows: Rows, index: Tensor, is_included: Tensor, lattice: Lattice
) -> list[RowChunk]:
    """Chunks of rows with similar widths. A row that is not included has only its centre."""
    signs = lattice.step.new_tensor([-1, 1])
    cuts, cores = (
        ((ends - lattice.centres[..., None]) * signs / lattice.step[:, None, None])
        .ceil()
        .clamp(min=0)
        * is_included[..., None]
        for ends in (lattice.cuts, lattice.cores)
    )
    cores = cores.minimum(cuts)
    widths = (cuts.sum(-1) + 3) * is_included
    order = widths.argsort(dim=1, descending=True, stable=True)
    entry_index = order + order.shape[1] * torch.arange(len(order), device=order.device)[:, None]
    vertex = _TAIL_STRIDE * _STRIDE_GROWTH / 2
    point_counts = cores + ((vertex**2 + _STRIDE_GROWTH * (cuts - cores)).sqrt() - vertex).ceil()
    sizes = torch.cat([widths[..., None], point_counts], -1).flatten(0, 1)[entry_index]
    max_widths, below, above = sizes.amax(0).long().T.tolist()

    chunks, start, stop = [], 0, sum(map(bool, max_widths))
    max_points = max(get_chunk_elements(lattice.step) // len(order), lattice.length)
    while start < stop:
        count = min(max_points // max_widths[start], get_chunk_rows(rows) // len(order))
        columns = slice(start, min(start + max(count, 1), stop))
        entries = entry_index[:, columns]
        chunk_cuts, chunk_cores = (each.flatten(0, 1)[entries] for each in (cuts, cores))
        counts = max(below[columns]), max(above[columns])
        chunks.append(
            RowChunk(
                index.take(entries), entries, chunk_cuts, chunk_cores, counts, max_widths[start]
            )
        )
        start = columns.stop
    return chunks


def get_chunk(rows: Rows, chunk: RowChunk, logits: Tensor) -> Rows:
    borders = rows.borders if rows.shares_borders else rows.borders[chunk.row_index]
    return rows._replace(logits=logits, borders=borders.double())


def _get_columns(steps: Tensor, chunk: RowChunk) -> Tensor:
    """The indices of those points in an array that starts one step below each row's lower cut."""
    return (steps + (chunk.cuts[..., :1] + 1)).long()


def _discretize_densely(rows: Rows, lattice: Lattice, chunk: RowChunk) -> tuple[Tensor, Tensor]:
    """`[G, c, width]` masses at the indices of `_get_columns`, and their variances in steps."""
    steps, masses = discretize(rows, lattice, chunk)
    masses[..., chunk.point_counts[0]] += 1
    dense = masses.new_zeros(*masses.shape[:-1], chunk.width)
    moments = masses * steps
    variances = torch.linalg.vecdot(moments, steps) - moments.sum(-1) ** 2
    return dense.scatter_add_(-1, _get_columns(steps, chunk), masses), variances


def _sharpen(
    dense: Tensor, chunk: RowChunk, added: Tensor, atoms: Tensor, atom_steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Remove the `added` variance from each row, with a three-tap filter that skips its atom.

    The second result is the variance removed from each total.
    """
    inner_steps = atom_steps.clamp(-chunk.cuts[..., 0], chunk.cuts[..., 1])
    atoms = atoms * (inner_steps == atom_steps)
    complements = (1 - atoms).clamp(min=1e-15)
    # Linear discretization adds at most a quarter of a squared step; any more is rounding error.
    strength = (added / complements).clamp(0, 0.25)
    moved = dense * (strength[..., None] / 2)
    moved.scatter_add_(
        -1, _get_columns(inner_steps[..., None], chunk), (-atoms * strength / 2)[..., None]
    )
    sharpened = dense.add(moved, alpha=2)
    sharpened[..., 1:] -= moved[..., :-1]
    sharpened[..., :-1] -= moved[..., 1:]
    return sharpened, (strength * complements).sum(1).detach()


def _transform_sum(masses: Tensor, length: int) -> Tensor:
    """`[G, length // 2 + 1]`: the product of the transforms of `[G, c, width]` masses."""
    while (radix := min(_MAX_RADIX, masses.shape[1], length // (2 * masses.shape[-1]))) > 1:
        width = radix * (masses.shape[-1] - 1) + 1
        short_length = get_fft_length(width)
        spectra = torch.fft.rfft(masses, short_length)
        if padding := -masses.shape[1] % radix:
            spectra = F.pad(spectra, (0, 0, 0, padding), value=1)
        masses = torch.fft.irfft(spectra.unflatten(1, (-1, radix)).prod(2), short_length)[
            ..., :width
        ]
    spectra = torch.fft.rfft(masses, length)
    product: Tensor = spectra[:, 0] if spectra.shape[1] == 1 else spectra.prod(1)
    return product + _TINY


def _multiply_spectra(
    compute_factor: Callable[..., tuple[Tensor, Tensor]],
    summands: Summands,
    is_included: Tensor,
    lattice: Lattice,
    *inputs: Tensor,
) -> Spectrum:
    chunks = split_into_chunks(summands.rows, summands.row_index, is_included, lattice)
    if not chunks:
        ones = lattice.step.new_ones((), dtype=torch.complex128)
        shape = len(lattice.step), lattice.length // 2 + 1
        return Spectrum(
            ones.expand(shape), torch.zeros_like(lattice.first), torch.zeros_like(lattice.step)
        )
    values, added = ReduceChunks.apply(compute_factor, chunks, True, summands.rows.logits, *inputs)
    shift = torch.cat([chunk.cuts[..., 0] + 1 for chunk in chunks], 1).sum(1).long()
    return Spectrum(values, shift, added)


def subtract_atom(masses: Tensor, summands: Summands, lattice: Lattice) -> Tensor:
    """`[G, length]` masses without the total's atom, if it has one."""
    steps = ((summands.atom_positions - lattice.centres).sum(1) / lattice.step).round().long()
    column = (steps - lattice.first) % lattice.length
    return masses.scatter_add(1, column[:, None], -summands.atoms.prod(1, keepdim=True))
