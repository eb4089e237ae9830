"""Losses for training a histogram head: the mean score of a batch, as a tensor with a gradient.

Each takes one outcome for each row. On a CPU it is faster than the mean of the method of `Bars`,
since one pass over the logits computes the loss and its gradient.
"""

from torch import Tensor

from bardist._bars import Forecast, as_forecast
from bardist._core.inputs import Values, as_values
from bardist._core.outcomes import reshape_to_batch
from bardist._core.rows import get_rows
from bardist._ops import mean_loss
from bardist._ops.table import QUANTITIES

__all__ = ["crps", "log_loss"]


def log_loss(y: Values, d: Forecast) -> Tensor:
    """The mean negative log density, `-d.log_prob(y).mean()`, as a scalar tensor.

    Args:
        y: The outcomes, of shape `d.batch_shape`.
        d: The forecasts.

    Example:
        >>> logits = torch.zeros(2, 4, requires_grad=True)
        >>> log_loss([0.5, 2.5], Bars(logits, [0, 1, 2, 3, 4], tails=False)).backward()
    """
    return _compute_loss("log_prob", y, d, negates=True)


def crps(y: Values, d: Forecast) -> Tensor:
    """The mean continuous ranked probability score, `d.crps(y).mean()`, as a scalar tensor.

    Args:
        y: The outcomes, of shape `d.batch_shape`.
        d: The forecasts.
    """
    return _compute_loss("crps", y, d, negates=False)


def _compute_loss(quantity: str, y: Values, d: Forecast, negates: bool) -> Tensor:
    rows = get_rows(as_forecast(d))
    outcomes = reshape_to_batch("y", as_values("y", y, rows.logits), rows.batch_shape)
    return mean_loss(QUANTITIES[quantity], rows.arguments(), outcomes, negates)
