"""`bardist.independent_sum`. docs/sums.md describes the method."""

from collections.abc import Callable

import torch

from bardist._aggregation.groups import Groups, encode_groups
from bardist._aggregation.total import sum_along_dim
from bardist._bars import Bars, Forecast, make_bars, unwrap_view
from bardist._core.inputs import as_dim
from bardist._core.rows import get_rows


def independent_sum(d: Forecast, dim: int = 0, *, groups: Groups | None = None) -> Bars:
    """The distribution of the sum of the rows along `dim`, taken as independent.

    Its mean and standard deviation are within 1e-3 of its standard deviation, and its quantiles
    from 0.1% to 99.9% within 2e-3. Rows that lie on multiples of a common step are summed on those.
    Otherwise one point mass is preserved: that every row is 0.

    Forecasts from one model share its error, so their real total is wider than this. See
    `Conformal.calibrate_sum` and `GaussianCopula`.

    Args:
        d: The rows to sum.
        dim: A batch dimension of `d`.
        groups: One label for each row along `dim`.

    Returns:
        A `Bars` without `dim`. With `groups`, `dim` has one total for each label, in sorted order.

    Example:
        >>> coins = Bars.from_samples([0.0, 1.0]).expand((3,))
        >>> independent_sum(coins, groups=["b", "a", "b"]).icdf(0.9).tolist()
        [1.0, 2.0]
    """
    return call_eagerly(_compute_sum, unwrap_view(d), dim, groups)


def call_eagerly[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Outside any compiled graph. The values decide every shape, so tracing would gain nothing."""
    if torch.compiler.is_compiling():  # as a decorator, `disable` would import the compiler
        function = torch.compiler.disable(function)
    return function(*arguments)


def _compute_sum(d: object, dim: int, groups: Groups | None) -> Bars:
    if not isinstance(d, Bars):
        raise TypeError(
            f"independent_sum takes a Bars, got {type(d).__name__}; join several with cat first"
        )
    rows, dim = get_rows(d), as_dim(dim)
    shape = rows.batch_shape
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"dim={dim} is out of range for the batch shape {tuple(shape)}")
    dim %= len(shape)
    if groups is None:
        totals = rows if shape[dim] == 1 else sum_along_dim(rows, dim)
        return make_bars(totals.reshape((*shape[:dim], *shape[dim + 1 :])), d)
    labels, codes = encode_groups(groups, shape[dim])
    if len(labels) == shape[dim]:
        return make_bars(rows.select((*[slice(None)] * dim, codes.argsort())), d)
    return make_bars(sum_along_dim(rows, dim, codes, len(labels)), d)
