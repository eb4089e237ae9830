"""Validates a forecast and its outcomes, or another argument with exactly one value per row."""

import torch
from torch import Tensor

from bardist._bars import Forecast, as_forecast
from bardist._core.inputs import Values, as_values
from bardist._core.rows import Rows, get_rows
from bardist._ops.mps import get_value_device


def as_outcomes(y: Values, forecast: Forecast, name: str = "y") -> Tensor:
    """Exactly one value for each row, and none of them NaN."""
    values = as_one_per_row(name, y, get_rows(as_forecast(forecast)))
    if nan_count := int(values.isnan().sum()):
        raise ValueError(f"{name} is NaN in {nan_count} of {values.numel()} rows; leave those out")
    return values


def as_one_per_row(name: str, values: Values, rows: Rows) -> Tensor:
    """A detached tensor of the batch shape, on the device of the rows' borders."""
    tensor = reshape_to_batch(name, as_values(name, values, rows.logits).detach(), rows.batch_shape)
    return tensor.to(get_value_device(rows.logits), non_blocking=tensor.is_cpu)


def reshape_to_batch(name: str, tensor: Tensor, batch: torch.Size) -> Tensor:
    """Drop or add a last dimension of 1, or raise.

    Broadcasting would score every row against every outcome, and give a plausible wrong number.
    """
    if tensor.shape == batch:
        return tensor
    # A table with one column arrives as that column.
    if tensor.shape != (*batch, 1) and (*tensor.shape, 1) != batch:
        raise ValueError(
            f"{name} needs one value for each row, in the shape {tuple(batch)}, "
            f"but has the shape {tuple(tensor.shape)}"
        )
    return tensor.reshape(batch)
