"""The regressor's ensemble: runs the members, and mixes their distributions on the kernels."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from tqdm.auto import tqdm

from bardist._bars import Bars
from bardist._core.arrays import copy_to_device
from bardist._core.quantities import log_probs, rebin_masses
from bardist._core.rows import Rows, get_rows
from bardist._transforms.gradient_scaling import GradientScaling
from bardist._transforms.mixture import arithmetic_mix, geometric_mix
from bardist._transforms.rebin import MASS_SCALE, rebin
from bardist.tabpfn._internals import (
    FORWARD_SECONDS,
    InferenceEngineBatchedNoPreprocessing,
    InferenceEngineExplicitKVCache,
    UpstreamRegressor,
    handle_oom_errors,
    resolved_average_before_softmax,
    resolved_softmax_temperature,
    settings,
    temper_and_correct_logits,
)
from bardist.tabpfn._members import MemberGrid, make_member_grid
from bardist.tabpfn.criterion import FullSupportBarDistribution

Array = npt.NDArray[Any]

# With a cached context, rows go through the network in blocks whose members' logits take this much.
_CPU_BLOCK_BYTES, _GPU_BLOCK_BYTES = 2**27, 2**31


class EnsembleRegressor(UpstreamRegressor):
    znorm_space_bardist_: FullSupportBarDistribution
    # By estimator id. A member's borders are computed at its first prediction after a fit.
    _member_grids: dict[int, MemberGrid]

    @functools.cached_property
    def _host_borders(self) -> Array:
        """The standardised borders. `fit` copies them, so that `predict` need not wait for that."""
        return self.znorm_space_bardist_.borders.cpu().numpy()

    def _reset_caches(self) -> None:
        self._member_grids = {}
        self._host_borders = self.znorm_space_bardist_.borders.cpu().numpy()

    def _compute_logits(self, X: Array, groups: Array | None) -> Tensor:
        result = None
        for rows, logits in self._iterate_logit_blocks(X, groups):
            if isinstance(rows, slice) and len(logits) == len(X):
                return logits
            if result is None:
                result = logits.new_empty(len(X), logits.shape[-1])
            if not isinstance(rows, slice):
                rows = copy_to_device("rows", torch.from_numpy(rows), logits.device)
            result[rows] = logits
            del logits
        assert result is not None
        return result

    def _iterate_logit_blocks(self, X: Array, groups: Array | None) -> Iterator[tuple[Any, Tensor]]:
        blocks = _split_rows(len(X), self._get_block_size(len(X)), groups)
        geometric = self.inference_config_.POOL_GROUP_PREDICTIONS == "geometric_mean"
        one_block, metrics, seconds = len(blocks) == 1, self.executor_._speed_metrics, 0.0
        show = self.show_progress_bar
        for rows in _add_progress_bar(blocks, len(blocks), "block", show and not one_block):
            logits = self._aggregate_cleaned_logits(X[rows], show_progress_bar=show and one_block)
            seconds += metrics[FORWARD_SECONDS]
            metrics[FORWARD_SECONDS] = seconds
            if groups is not None:
                logits = _pool_groups(logits, groups[rows], geometric)
            yield rows, logits
            del logits

    def _get_block_size(self, row_count: int) -> int:
        limit = settings.tabpfn.max_regressor_predict_rows
        if limit == 0 or not isinstance(self.executor_, InferenceEngineExplicitKVCache):
            return row_count
        is_cpu = self.devices_[0].type == "cpu"
        budget = _CPU_BLOCK_BYTES if is_cpu else _GPU_BLOCK_BYTES
        item_bytes = 8 if self.forced_inference_dtype_ is torch.float64 else 4
        # The sum, which is float64 on a GPU, and the readout take as much as a few more members.
        tensor_count = self.n_estimators_ + (3 if is_cpu else 7)
        row_bytes = tensor_count * self.znorm_space_bardist_.num_bars * item_bytes
        return int(min(limit, max(budget // row_bytes, 1)))

    def _aggregate_cleaned_logits(
        self,
        X: Array,
        *,
        apply_downsample_correction: bool = True,
        show_progress_bar: bool | None = None,
    ) -> Tensor:
        if isinstance(self.executor_, InferenceEngineBatchedNoPreprocessing):
            raise ValueError("after fit_from_preprocessed, call forward; predictions need fit")
        if self.fit_mode == "fit_preprocessors":
            self.executor_.use_torch_inference_mode(use_inference=not self.differentiable_input)
        outputs = self.executor_.iter_outputs(
            X, autocast=self.use_autocast_, task_type="regression"
        )
        show = self.show_progress_bar if show_progress_bar is None else show_progress_bar
        outputs = _add_progress_bar(outputs, self.n_estimators_, "estimator", show)
        geometric = resolved_average_before_softmax(self)
        average = geometric_mix if geometric else arithmetic_mix
        n_train = self.n_train_samples_
        with handle_oom_errors(self.devices_, X, model_type="regressor", n_train_samples=n_train):
            members = map(self._make_member_bars, outputs)
            mixed = average(members, self.znorm_space_bardist_.borders, tails=True)
        log_weights = None
        if apply_downsample_correction and self.downsample_correction_log_weights_ is not None:
            log_weights = copy_to_device(
                "log_weights", self.downsample_correction_log_weights_, mixed.logits.device
            )
        return temper_and_correct_logits(
            mixed.logits, temperature=self.ensemble_softmax_temperature_, log_weights=log_weights
        )

    def _make_member_bars(self, output_and_config: tuple[Tensor, Any]) -> Bars:
        output, config = output_and_config
        grids = self._member_grids
        if config.estimator_id not in grids:
            grids[config.estimator_id] = self._make_grid(
                config, self._host_borders, self.y_train_mean_, self.y_train_std_, output.device
            )
        return grids[config.estimator_id].make_bars(output, resolved_softmax_temperature(self))

    def _make_grid(
        self, config: Any, borders: Array, mean: float, std: float, device: torch.device
    ) -> MemberGrid:
        repair = self.inference_config_.FIX_NAN_BORDERS_AFTER_TARGET_TRANSFORM
        return make_member_grid(config, borders, mean, std, repair, device)

    def _translate_batched_logits(
        self,
        *,
        output: Tensor,
        config: Any,
        znorm_borders: Tensor,
        std_borders: Array,
        znorm_mean: float,
        znorm_std: float,
    ) -> Tensor:
        """One member's term of the sum that `predict_batched` takes."""
        grid = self._make_grid(config, std_borders, znorm_mean, znorm_std, znorm_borders.device)
        member = grid.make_bars(output, resolved_softmax_temperature(self))
        if resolved_average_before_softmax(self):
            return rebin(get_rows(member), znorm_borders, (True, True)).logits
        return rebin_masses(get_rows(member), znorm_borders, MASS_SCALE)

    def _average_batched(self, total: Tensor, count: int, borders: Tensor) -> Tensor:
        """The ensemble's log-probabilities, from the sum of those terms."""
        if resolved_average_before_softmax(self):
            return log_probs(Rows(total, borders, None, float(count), (True, True)))
        return GradientScaling().log_mass(total, MASS_SCALE * count)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_member_grids": {}}
        state.pop("_host_borders", None)
        return state


def _add_progress_bar(steps: Any, count: int, unit: str, show: bool) -> Any:
    return tqdm(steps, total=count, desc="TabPFN inference", unit=unit) if show else steps


def _pool_groups(logits: Tensor, groups: Array, geometric: bool) -> Tensor:
    """Each row's logits replaced by the log of its group's arithmetic or geometric mean.

    It equals TabPFN's `pool_rows`, which waits for a GPU to count the groups.
    """
    index, sizes = (
        copy_to_device("groups", torch.from_numpy(array), logits.device)
        for array in np.unique(groups, return_inverse=True, return_counts=True)[1:]
    )
    if geometric:  # the floor keeps one row from ruling out a bucket for its whole group
        terms = logits.log_softmax(-1).clamp(min=math.log(torch.finfo(logits.dtype).tiny))
    else:
        terms = logits.softmax(-1)
    sums = terms.new_zeros(len(sizes), terms.shape[-1]).index_add_(0, index, terms)
    means = sums / sizes[:, None]
    return (means.log_softmax(-1) if geometric else means.log())[index]


def _split_rows(count: int, size: int, groups: Array | None) -> list[Any]:
    """Indices of blocks of about `size` rows. A pooled group stays within one block."""
    if groups is None or count <= size:
        return [slice(start, start + size) for start in range(0, count, size)]
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    starts = np.unique(np.searchsorted(sorted_groups, sorted_groups[::size]))
    return np.split(order, starts[1:])
