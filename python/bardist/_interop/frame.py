"""A batch of forecasts as a pandas table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bardist._core.inputs import Values, require
from bardist._core.quantities import as_levels, quantiles, summarize
from bardist._core.rows import Rows

if TYPE_CHECKING:
    from pandas import DataFrame  # type: ignore[import-untyped, unused-ignore]


@torch.no_grad()
def to_frame(rows: Rows, levels: Values, index: Any) -> DataFrame:
    import pandas as pd  # an optional dependency

    batch, levels = rows.batch_shape, as_levels(levels, rows)
    require((levels >= 0) & (levels <= 1), "levels must lie between 0 and 1")
    if index is None and len(batch) > 1:
        index = pd.MultiIndex.from_product([range(size) for size in batch])
    if index is not None and len(index) != batch.numel():
        raise ValueError(f"index has {len(index)} labels, but there are {batch.numel()} rows")
    summaries = [summarize(rows, name).unsqueeze(-1) for name in ("mean", "stddev")]
    table = torch.cat([*summaries, quantiles(rows, levels)], -1)
    names = ["mean", "stddev", *map(_format_percent, levels.numpy(force=True))]
    return pd.DataFrame(table.reshape(-1, len(names)).numpy(force=True), index, names)


def _format_percent(level: np.floating[Any]) -> str:
    """From the shortest decimal that rounds to the level, so that a float32 0.05 is also 5%."""
    return f"{100 * float(str(level)):.14g}%"
