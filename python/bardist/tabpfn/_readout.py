"""Converts the ensemble's log-probabilities to the distribution and to `predict`'s outputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from bardist._bars import Bars
from bardist._core.inputs import get_value_device
from bardist.tabpfn._zero_inflated import count_zero_buckets, pool_and_cap

# By name; "quantiles" is [rows, levels], and the others are [rows].
type Outputs = dict[str, npt.NDArray[np.float64]]

OUTPUTS_OF_TYPE = {
    "mean": ("mean",),
    "median": ("median",),
    "mode": ("mode",),
    "quantiles": ("quantiles",),
    "main": ("mean", "median", "mode", "quantiles"),
    "full": ("mean", "median", "mode", "quantiles"),
}


class Readout(NamedTuple):
    model_borders: Tensor  # in the standardised target's units
    host_borders: npt.NDArray[np.floating]  # a copy, to count buckets without waiting for a GPU
    mean: float
    std: float
    preset_cap: float | None = None  # the largest training target, under the nonnegative readout
    scale: float = 1.0  # the prediction scaling
    shift: float = 0.0
    mean_factor: float = 1.0  # from `calibrate_mean`
    upper_bound: float | None = None  # a finite `cap` argument

    def replace_cap(self, cap: float | None) -> Readout:
        """The readout for `predict`'s argument `cap`, which replaces the preset's."""
        if cap is None:
            return self
        return self._replace(
            preset_cap=None if self.preset_cap is None else math.inf,
            upper_bound=None if cap == math.inf else cap,
        )

    def make_distribution(self, logits: Tensor, *, fill_gap: bool = True) -> Bars:
        borders = self._to_target_units(self._get_standard_borders(logits))
        if self.preset_cap is None:
            bars = Bars(logits, borders, validate_args=False)
        else:
            zero_count = count_zero_buckets(self._to_target_units(self._get_host_borders()))
            bars = pool_and_cap(
                logits, borders, zero_count, self.count_below_cap(), fill_gap=fill_gap
            )
        return bars if self.upper_bound is None else bars.truncate(high=self.upper_bound)

    def count_below_cap(self) -> int:
        """The number of buckets that start below the preset's cap."""
        assert self.preset_cap is not None
        return int((self.get_unscaled_borders()[:-1] < self.preset_cap).sum())

    def get_unscaled_borders(self) -> npt.NDArray[np.float64]:
        """The borders in the target's units, before the prediction scaling."""
        return self._get_host_borders() * self.std + self.mean

    def compute_outputs(self, logits: Tensor, output_type: str, levels: Sequence[float]) -> Outputs:
        """The outputs of that type, which reach the host in one copy."""
        names, logits = OUTPUTS_OF_TYPE[output_type], logits.detach()
        levels = levels if "quantiles" in names else []
        tensors = {"mode": self._compute_mode(logits)} if "mode" in names else {}
        if output_type != "mode":  # which needs no distribution, and so no copy of the logits
            bars = self.make_distribution(logits, fill_gap=False)  # TabPFN leaves the gap
            if "mean" in names:
                tensors["mean"] = bars.mean * self.mean_factor
            if output_type != "mean":
                values = bars.quantiles([0.5, *levels])
                # If zero lies below the grid, only the lower tail reaches it.
                values = values if self.preset_cap is None else values.clamp(min=0)
                tensors["median"], tensors["quantiles"] = values[:, 0], values[:, 1:]
        # The quantiles come last. In this layout each output is contiguous.
        table = torch.vstack([tensors[name].t() for name in names]).cpu().numpy()
        return {
            name: table[index:].T if name == "quantiles" else table[index]
            for index, name in enumerate(names)
        }

    def _get_standard_borders(self, logits: Tensor) -> Tensor:
        return self.model_borders.to(get_value_device(logits)).double()

    def _get_host_borders(self) -> npt.NDArray[np.float64]:
        return self.host_borders.astype(np.float64)

    def _to_target_units(self, standardised: Any) -> Any:
        return (standardised * self.std + self.mean) * self.scale + self.shift

    def _compute_mode(self, logits: Tensor) -> Tensor:
        """The mode before any pooling, from widths that the target's offset has not rounded."""
        borders, zero_count = self._get_standard_borders(logits), 0
        kept_count = bucket_count = len(borders) - 1
        if self.preset_cap is not None:
            zero_count = count_zero_buckets(self.get_unscaled_borders())
            kept_count = self.count_below_cap()
        if self.upper_bound is not None:
            starts = self._to_target_units(self._get_host_borders()[:-1])
            kept_count = max(int((starts < self.upper_bound).sum()), 1)
        mask = None
        if kept_count < bucket_count:
            padding = (0, bucket_count - kept_count)
            mask = F.pad(borders.new_zeros(kept_count), padding, value=-torch.inf)
        standardised = Bars(logits, borders, log_weights=mask, validate_args=False).mode
        mode: Tensor = self._to_target_units(standardised)
        if zero_count > 0:
            mode = mode.masked_fill(standardised <= borders[zero_count], 0)
        return mode if self.upper_bound is None else mode.clamp(max=self.upper_bound)


def format_outputs(outputs: Outputs, output_type: str, **full_fields: Any) -> Any:
    """The outputs in the form that TabPFN returns them."""
    result: dict[str, Any] = dict(outputs)
    if "quantiles" in result:
        result["quantiles"] = list(np.ascontiguousarray(result["quantiles"].T))
    if output_type == "full":
        return result | full_fields
    return result if output_type == "main" else result[output_type]
