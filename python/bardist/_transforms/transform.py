"""`transform`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from bardist._C import MAX_BUCKETS
from bardist._core.inputs import as_values
from bardist._core.quantities import log_probs
from bardist._core.rows import Rows
from bardist._transforms.arguments import reject_gradient
from bardist._transforms.buckets import (
    cast_like_logits,
    flip_descending_rows,
    get_float64_borders,
    get_tail_flags,
    has_mass,
    scale_masses,
    split_rows,
)
from bardist._transforms.cat import cat
from bardist._transforms.checks import DeferredChecks, find_indices, is_vmapped
from bardist._transforms.even_split import split_evenly
from bardist._transforms.memory import allocate_if_large, get_block_rows
from bardist._transforms.refine import (
    LINEAR_TOLERANCE,
    Function,
    MonotoneFunction,
    Pieces,
    refine_pieces,
)

ROUNDING_ERROR_IN_ULPS = 8


def transform(rows: Rows, f: Function) -> Rows:
    """The distribution of `f(Y)`, for a monotone function that acts on each element of a tensor."""
    if not callable(f):
        raise TypeError(f"transform needs a function of tensors, such as torch.exp, not {f!r}")
    if (result := _transform_evenly(rows, f)) is not None:
        return result
    if rows.shares_borders:
        return _transform_adaptively(rows, f)
    block_rows = get_block_rows(rows.buckets, rows.borders)  # bounds the working memory
    blocks = [_transform_adaptively(block, f) for block in split_rows(rows, block_rows)]
    return (blocks[0] if len(blocks) == 1 else cat(blocks)).reshape(rows.batch_shape)


def _transform_evenly(rows: Rows, f: Function) -> Rows | None:
    """The fast path, for a bounded distribution and a nearly linear `f`."""
    borders = rows.borders.reshape(-1, rows.buckets + 1)
    has_tail = rows.has_tail(False) | rows.has_tail(True)
    split = split_evenly(lambda points: _call_function(f, points).double(), borders, has_tail)
    if split is None:
        return None
    values = split.values.view(*rows.borders.shape[:-1], -1)
    if split.parts is not None:
        source = torch.repeat_interleave(split.parts, output_size=values.shape[-1] - 1)
        log_fractions = split.parts.double().log_().neg_().index_select(0, source)
        rows = _repeat_buckets(rows, source, log_fractions)
    rows = rows._replace(borders=values, tails=(False, False))
    return flip_descending_rows(rows, values[..., -1] < values[..., 0], *split.directions)


def _transform_adaptively(rows: Rows, function: Function) -> Rows:
    """Of rows with shared borders, or with one batch dimension."""
    borders, checks = torch.atleast_2d(get_float64_borders(rows)), DeferredChecks()
    low, high = borders[:, :-1], borders[:, 1:]
    is_used = _find_used_buckets(rows, low)
    has_density = is_used & (high > low)
    sides = zip(get_tail_flags(rows), (0, -1), ("below", "above"), strict=True)
    for has_tail, outer, side in sides:
        if has_tail:
            checks.require(
                ~has_density[:, outer].any(),
                f"transform needs a bounded distribution, but this one has a tail {side}. Call "
                "truncate or clip first: distant low-probability buckets could dominate the result",
            )

    f, values = _map_borders(function, borders)
    values, direction = _make_monotone(f, borders, values, is_used, checks)
    f_low, f_high = values[:, :-1], values[:, 1:]
    errors = f.compute_interpolation_error(low, high, f_low, f_high)
    needs_split = has_density & ~(errors <= (f_high - f_low).abs() * LINEAR_TOLERANCE)
    split_count, *directions = checks.read_sizes(
        "transform", needs_split.sum(), direction < 0, direction > 0
    )
    rows = rows._replace(tails=(False, False))
    if split_count:
        index = row, _ = find_indices(needs_split, split_count)
        unsplit_counts, bucket_count = rows.buckets - needs_split.sum(-1), rows.buckets

        def read_piece_count(pieces: Pieces, parts: Tensor) -> int:
            nonlocal bucket_count
            owner = row.index_select(0, pieces.bucket)
            sign = direction[:, 0].index_select(0, owner)
            _require_finite(pieces.low, pieces.f_low, checks)
            _require_ascending(f, pieces.high, pieces.f_low * sign, pieces.f_high * sign, checks)
            sizes = parts.sum(), unsplit_counts.index_add(0, owner, parts)
            piece_count, bucket_count = map(int, checks.read_sizes("transform", *sizes))
            if bucket_count > MAX_BUCKETS:
                raise ValueError(
                    f"approximating f within tolerance needs more than {MAX_BUCKETS} buckets; "
                    "call coarsen first"
                )
            return piece_count

        ends = (each[index] for each in (low, high, f_low, f_high))
        pieces = Pieces(torch.arange(len(row), device=row.device), low.new_ones(len(row)), *ends)
        pieces, counts = refine_pieces(f, pieces, errors[index], read_piece_count)
        rows, values = _replace_buckets(rows, values, index, pieces, counts, bucket_count)
        values = (values * direction).cummax(-1).values * direction
    if rows.shares_borders:
        values, direction = values[0], direction[0]
    return flip_descending_rows(rows._replace(borders=values), direction[..., 0] < 0, *directions)


def _find_used_buckets(rows: Rows, like: Tensor) -> Tensor:
    """Which buckets have mass: in each row, or in any row if the borders are shared."""
    if is_vmapped(rows.logits) or rows.logits.numel() == 0:
        # Only the log-weights can then mask a bucket.
        return has_mass(rows._replace(logits=torch.zeros_like(like)))
    is_used = has_mass(rows)
    if rows.shares_borders:  # `any` takes several times as long
        return is_used.reshape(-1, rows.buckets).view(torch.uint8).amax(0, keepdim=True).bool()
    return is_used


def _call_function(f: Function, points: Tensor) -> Tensor:
    """`f` may work in place, and overwrite the points."""
    flat = points.flatten()
    values = as_values("the result of f", f(flat), flat)
    reject_gradient("the result of f", values)
    if values.shape != flat.shape:
        raise ValueError(
            f"f must be elementwise, but maps the shape {tuple(flat.shape)} to "
            f"{tuple(values.shape)}; affine takes a scale and a shift for each row"
        )
    return values.reshape(points.shape)


def _map_borders(f: Function, borders: Tensor) -> tuple[MonotoneFunction, Tensor]:
    """The function with the precision that it computes in, and its values at the borders."""
    values = _call_function(f, borders.clone())
    function = MonotoneFunction(
        lambda points: _call_function(f, points.clone()).double(),
        ROUNDING_ERROR_IN_ULPS * torch.finfo(values.dtype).eps,
    )
    return function, values.double()


def _make_monotone(
    f: MonotoneFunction, borders: Tensor, values: Tensor, is_used: Tensor, checks: DeferredChecks
) -> tuple[Tensor, Tensor]:
    """Check `f` at the borders of the buckets with mass, and fill in the others monotonically.

    Also returns `[rows, 1]`: 1 where the values ascend, and -1 where they descend.
    """
    is_relevant = pad(is_used, (0, 1)) | pad(is_used, (1, 0))
    values = torch.where(is_relevant, values, 0)
    _require_finite(borders, values, checks)
    first = values.gather(-1, is_relevant.byte().argmax(-1, keepdim=True))
    trailing_count = is_relevant.flip(-1).byte().argmax(-1, keepdim=True)
    last = values.gather(-1, is_used.shape[-1] - trailing_count)
    checks.require(
        (last - first).isfinite().all(), "f takes the borders beyond the range of a float64"
    )
    direction = torch.where(last < first, -1.0, 1.0).to(values.dtype)
    values = values * direction
    # A point mass takes one value, since a vectorized f may round its two borders apart.
    is_relevant &= ~pad(is_relevant[:, :-1] & (borders[:, :-1] == borders[:, 1:]), (1, 0))
    running_max = torch.where(is_relevant, values, first * direction).cummax(-1).values
    _require_ascending(
        f, borders, running_max, torch.where(is_relevant, values, running_max), checks
    )
    return running_max * direction, direction


def _require_finite(points: Tensor, values: Tensor, checks: DeferredChecks) -> None:
    def format_message() -> str:
        is_invalid = ~values.isfinite()
        return (
            f"f must be finite wherever there is mass, but f({points[is_invalid][0]:g}) is "
            f"{values[is_invalid][0]:g}; truncate or clip to where it is finite"
        )

    checks.require((values * 0).sum() == 0, format_message)  # faster than `isfinite`


def _require_ascending(
    f: MonotoneFunction, points: Tensor, before: Tensor, after: Tensor, checks: DeferredChecks
) -> None:
    descends = before - after > f.rounding_error * before.abs()
    checks.require(
        ~descends.any(),
        lambda: (
            f"f must be monotone wherever there is mass, but is not near {points[descends][0]:g}"
        ),
    )


def _replace_buckets(
    rows: Rows,
    values: Tensor,
    index: tuple[Tensor, ...],
    pieces: Pieces,
    counts: Tensor,
    bucket_count: int,
) -> tuple[Rows, Tensor]:
    """Replace the buckets at `index` by `counts` pieces each. Short rows end in empty buckets."""
    parts = counts.new_ones(len(values), rows.buckets).index_put_(index, counts)
    ends = parts.cumsum(-1)
    starts = ends - parts  # of each old bucket among the new ones
    source = ends.new_zeros(len(ends), bucket_count).scatter_(-1, starts[:, 1:], 1).cumsum_(-1)
    # Each piece's position in the flattened new borders.
    offsets = starts[index] + index[0] * (bucket_count + 1) - (counts.cumsum(0) - counts)
    positions = offsets.index_select(0, pieces.bucket)
    positions += torch.arange(len(positions), device=positions.device)

    values = values[:, -1:].repeat(1, bucket_count + 1).scatter_(-1, starts, values[:, :-1])
    values.view(-1).scatter_(0, positions, pieces.f_low)
    is_padding = torch.arange(bucket_count + 1, device=ends.device) >= ends[:, -1:]
    log_fractions = torch.zeros_like(values).masked_fill_(is_padding, -math.inf)
    log_fractions.view(-1).scatter_(0, positions, pieces.fraction.log())
    log_fractions = log_fractions[:, :-1]
    if rows.shares_borders:
        return _repeat_buckets(rows, source[0], log_fractions[0]), values
    logits = log_probs(rows).gather(-1, source.to(rows.logits.device))
    logits = logits + cast_like_logits(log_fractions, rows)
    return Rows(logits, rows.borders, None, 1.0, rows.tails), values


def _repeat_buckets(rows: Rows, source: Tensor, log_fractions: Tensor) -> Rows:
    """In every row, new bucket j has a fraction of the mass of the old bucket `source[j]`."""
    log_weights = None if rows.log_weights is None else rows.log_weights.index_select(0, source)
    index = source.to(rows.logits.device).expand(*rows.batch_shape, -1)
    out = allocate_if_large(index.shape, rows.logits.dtype, rows.logits)
    logits = torch.gather(rows.logits, -1, index, out=out)
    return scale_masses(rows._replace(logits=logits, log_weights=log_weights), log_fractions)
