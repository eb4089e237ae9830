"""The buckets of each ensemble member, in the standardised target's units."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from bardist._bars import Bars
from bardist._core.arrays import copy_to_device
from bardist.tabpfn._internals import (
    RegressorEnsembleConfig,
    TabPFNValidationError,
    transform_borders_one,
)


class MemberGrid(NamedTuple):
    borders: Tensor
    log_weights: Tensor | None  # -inf where the inverse target transform is undefined
    reverses_buckets: bool

    def make_bars(self, output: Tensor, temperature: float) -> Bars:
        """The distribution that the member's network output describes."""
        logits = output.flip(-1) if self.reverses_buckets else output
        return Bars(logits, self.borders, True, temperature, self.log_weights, validate_args=False)


@torch.inference_mode(False)  # it is cached, and a later prediction may record a gradient
def make_member_grid(
    config: RegressorEnsembleConfig,
    model_borders: npt.NDArray[np.floating],
    mean: float,
    std: float,
    repair: bool,
    device: torch.device,
) -> MemberGrid:
    borders = -model_borders[::-1] if config.flip_target else model_borders
    cancelled, descending = None, False
    if config.target_transform is not None:
        cancelled, descending, borders = transform_borders_one(
            borders,
            config.target_transform,
            znorm_mean=mean,
            znorm_std=std,
            repair_nan_borders_after_transform=repair,
        )
    if not np.isfinite(borders).all():
        raise TabPFNValidationError(
            "The inverse of the target transform gives borders that are not finite. Set "
            "FIX_NAN_BORDERS_AFTER_TARGET_TRANSFORM=True in inference_config, or choose other "
            "REGRESSION_Y_PREPROCESS_TRANSFORMS."
        )
    log_weights = None
    if cancelled is not None:
        mask = torch.from_numpy(np.where(cancelled, -np.inf, 0)).float()
        log_weights = copy_to_device("log_weights", mask, device)
    # An inverse transform may round neighbouring borders out of order.
    ascending = copy_to_device("borders", torch.from_numpy(np.maximum.accumulate(borders)), device)
    return MemberGrid(ascending, log_weights, config.flip_target != descending)
