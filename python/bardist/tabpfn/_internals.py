"""All that bardist uses of TabPFN. No other module imports it.

Most of this is not TabPFN's public interface. After a rename, an override would never run or an
attribute would never be read, and predictions would be silently wrong. So only the tested
release is accepted, and each name is checked at import.
"""

# ruff: noqa: E402

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

try:
    import tabpfn
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"bardist.tabpfn needs TabPFN ({error}); install bardist with its 'tabpfn' extra"
    ) from error

TESTED_RELEASE = "10.5"


def _make_mismatch_error(reason: str) -> ImportError:
    return ImportError(
        f"bardist.tabpfn is incompatible with tabpfn {tabpfn.__version__}: {reason}. Install "
        f"'tabpfn=={TESTED_RELEASE}.*' or a newer bardist; bardist.Bars.from_output works with "
        "any release."
    )


if tabpfn.__version__.split(".")[:2] != TESTED_RELEASE.split("."):
    raise _make_mismatch_error(f"it is tested with {TESTED_RELEASE} only")

from tabpfn import (
    ModelSpecs,
    TabPFNCUDAOutOfMemoryError,
    TabPFNMPSOutOfMemoryError,
    __version__,
    display_debug_info,
    load_fitted_tabpfn_model,
    save_fitted_tabpfn_model,
)
from tabpfn import TabPFNClassifier as UpstreamClassifier
from tabpfn import TabPFNRegressor as UpstreamRegressor
from tabpfn.architectures.kv_cache import KVCachePrecision
from tabpfn.architectures.shared.bar_distribution import BarDistribution as UpstreamBarDistribution
from tabpfn.architectures.shared.bar_distribution import (
    FullSupportBarDistribution as UpstreamFullSupportBarDistribution,
)
from tabpfn.base import (
    clean_predict_input,
    resolved_average_before_softmax,
    resolved_softmax_temperature,
    transform_columns,
)
from tabpfn.constants import MemorySavingMode
from tabpfn.downsample_correction import temper_and_correct_logits
from tabpfn.errors import TabPFNValidationError, handle_oom_errors
from tabpfn.inference import (
    InferenceEngine,
    InferenceEngineBatchedNoPreprocessing,
    InferenceEngineExplicitKVCache,
)
from tabpfn.inference_config import InferenceConfig
from tabpfn.inference_tuning import (
    RegressorTuningConfig,
    TuningConfig,
    find_optimal_classification_thresholds,
    find_optimal_temperature,
)
from tabpfn.preprocessing import RegressorEnsembleConfig
from tabpfn.preprocessing.ensemble import TabPFNEnsemblePreprocessor
from tabpfn.regressor import FullOutputDict, MainOutputDict, OutputType
from tabpfn.regressor import _join_outputs as join_outputs
from tabpfn.settings import settings
from tabpfn.utils import DevicesSpecification, transform_borders_one
from tabpfn.validation import check_input_shape_matches

__all__ = [
    "DevicesSpecification",
    "FullOutputDict",
    "InferenceConfig",
    "InferenceEngineBatchedNoPreprocessing",
    "InferenceEngineExplicitKVCache",
    "KVCachePrecision",
    "MainOutputDict",
    "MemorySavingMode",
    "ModelSpecs",
    "OutputType",
    "RegressorEnsembleConfig",
    "TabPFNCUDAOutOfMemoryError",
    "TabPFNMPSOutOfMemoryError",
    "TabPFNValidationError",
    "TuningConfig",
    "UpstreamBarDistribution",
    "UpstreamClassifier",
    "UpstreamFullSupportBarDistribution",
    "UpstreamRegressor",
    "__version__",
    "check_input_shape_matches",
    "clean_predict_input",
    "display_debug_info",
    "find_optimal_classification_thresholds",
    "find_optimal_temperature",
    "handle_oom_errors",
    "join_outputs",
    "load_fitted_tabpfn_model",
    "resolved_average_before_softmax",
    "resolved_softmax_temperature",
    "save_fitted_tabpfn_model",
    "settings",
    "temper_and_correct_logits",
    "transform_borders_one",
    "transform_columns",
]

# The functions that are called, with their parameters.
FUNCTIONS: dict[Callable[..., Any], str] = {
    check_input_shape_matches: "X estimator",
    clean_predict_input: "estimator X",
    find_optimal_classification_thresholds: "metric_name y_true y_pred_probas n_classes"
    " sample_weight",
    find_optimal_temperature: "raw_logits y_true logits_to_probabilities_fn"
    " current_default_temperature sample_weight",
    handle_oom_errors: "devices X model_type n_train_samples",
    join_outputs: "parts output_type join",
    load_fitted_tabpfn_model: "path device",
    resolved_average_before_softmax: "estimator",
    resolved_softmax_temperature: "estimator",
    save_fitted_tabpfn_model: "estimator path",
    temper_and_correct_logits: "logits temperature log_weights",
    transform_borders_one: "borders target_transform znorm_mean znorm_std"
    " repair_nan_borders_after_transform",
    transform_columns: "model X",
}

_TUNING = "X y sample_weight label_reliability"
_FOLDS = "X y holdout_frac n_folds sample_weight label_reliability"

# The private methods that are overridden, with their parameters after `self`.
HOOKS: dict[type, dict[str, str]] = {
    UpstreamRegressor: {
        "_aggregate_cleaned_logits": "X apply_downsample_correction show_progress_bar",
        "_compute_downsample_correction": "y_raw",
        "_compute_holdout_validation_data": _FOLDS,
        "_decode_batched_dataset": "accumulated_logits n_estimators raw_space_bardist"
        " znorm_space_bardist y_mean y_std output_type quantiles",
        "_get_tuning_regressor": "overwrite_kwargs",
        "_handle_constant_target": "n_samples output_type quantiles",
        "_maybe_tune_on_holdout": _TUNING,
        "_rebuild_raw_space_bardist": "",
        "_set_single_target": "",
        "_translate_batched_logits": "output config znorm_borders std_borders znorm_mean znorm_std",
        "_uses_majority_downsample": "",
    },
    UpstreamClassifier: {
        "_compute_downsample_correction": "y_encoded",
        "_compute_holdout_validation_data": _FOLDS,
        "_get_calibrated_softmax_temperature": "holdout_raw_logits holdout_y_true"
        " holdout_correction_weights holdout_row_weights",
        "_get_tuning_classifier": "overwrite_kwargs",
        "_maybe_calibrate_temperature_and_tune_decision_thresholds": _TUNING,
        "_raw_predict": "X return_logits return_raw_logits",
        "_uses_majority_downsample": "",
    },
}

# The other methods that are called, likewise.
METHODS: dict[type, dict[str, str]] = {
    UpstreamRegressor: {
        "_holdout_mean": "fold",
        "_raise_if_multi_target": "method instead",
        "_truncate_above": "",
    },
    UpstreamClassifier: {"_apply_balancing": "probas"},
    UpstreamBarDistribution: {"mean_loss": "logits mean_prediction_logits"},
    InferenceEngine: {
        "iter_outputs": "X autocast task_type",
        "use_torch_inference_mode": "use_inference",
    },
    TuningConfig: {"resolve": "num_samples"},
}

FORWARD_SECONDS = "predict_model_forward_seconds"  # a key of an engine's `_speed_metrics`
PARAMETERS_FILE, CLASS_NAME_KEY = "init_params.json", "__class_name__"  # in a `.tabpfn_fit` file

UPSTREAM_DIRECTORY = Path(tabpfn.__file__).parent
# The modules with warnings whose `stacklevel` reaches past the frame of an overridden method.
WARNING_MODULES = (
    tabpfn.classifier,
    tabpfn.inference_tuning,
    tabpfn.preprocessing.modality_detection,
    tabpfn.regressor,
)

_SHARED = "categorical_features_indices_ estimator_type executor_ inference_config_"

# The attributes that are read or set, and the strings that are relied on.
NAMES: dict[Any, str] = {
    UpstreamRegressor: f"{_SHARED} constant_value_ devices_ downsample_correction_log_weights_"
    " ensemble_preprocessor_ ensemble_softmax_temperature_ forced_inference_dtype_"
    " is_constant_target_ mean_calibration_scale_ n_estimators_ n_train_samples_"
    " raw_space_bardist_ target_estimators_ use_autocast_ y_train_mean_ y_train_std_"
    " znorm_space_bardist_",
    UpstreamClassifier: f"{_SHARED} class_counts_ classes_ downsample_correction_weights_"
    " eval_metric_ n_classes_ softmax_temperature_ tuned_classification_thresholds_",
    UpstreamBarDistribution: "borders ignore_nan_targets num_bars",
    InferenceConfig: "FIX_NAN_BORDERS_AFTER_TARGET_TRANSFORM POOL_GROUP_PREDICTIONS"
    " SUBSAMPLE_SAMPLES",
    InferenceEngine: "_speed_metrics",
    InferenceEngineExplicitKVCache: FORWARD_SECONDS,
    RegressorEnsembleConfig: "estimator_id flip_target target_transform",
    RegressorTuningConfig: "calibrate_mean tuning_holdout_frac tuning_n_folds",
    TabPFNEnsemblePreprocessor: "downsample_shifted_prior",
    type(settings): "tabpfn",
    type(settings.tabpfn): "max_regressor_predict_rows",
    save_fitted_tabpfn_model: f"{PARAMETERS_FILE} {CLASS_NAME_KEY}",
}


def check_internals() -> None:
    for function, expected in FUNCTIONS.items():
        _check_parameters(function.__name__, function, expected)
    for owner, methods in (*HOOKS.items(), *METHODS.items()):
        for name, expected in methods.items():
            method = getattr(owner, name, None)
            _check_parameters(f"{owner.__name__}.{name}", method, f"self {expected}")
    for owner, names in NAMES.items():
        if missing := set(names.split()) - set(_iterate_names(owner)):
            raise _make_mismatch_error(f"{owner.__name__} has no {', '.join(sorted(missing))}")


def _check_parameters(name: str, function: Callable[..., Any] | None, expected: str) -> None:
    if function is None:
        raise _make_mismatch_error(f"{name} is missing")
    if (actual := list(inspect.signature(function).parameters)) != expected.split():
        raise _make_mismatch_error(f"{name} takes {actual}, not {expected.split()}")


def _iterate_names(owner: Any) -> Iterator[Any]:
    """The members and fields of a class, and the attributes and constants in its code.

    Fitted attributes exist only after a fit, but the code that sets them names them.
    """
    if inspect.isfunction(owner):
        code = inspect.unwrap(owner).__code__
        yield from (*code.co_names, *code.co_consts)
    elif inspect.isclass(owner):
        for base in owner.__mro__:
            if base.__module__.startswith("tabpfn."):
                yield from (*vars(base), *inspect.get_annotations(base))
                for method in filter(inspect.isfunction, vars(base).values()):
                    yield from _iterate_names(method)


check_internals()
