"""Drop-in replacements for TabPFN's estimators and criteria. Needs the `tabpfn` extra.

Every other public name of `tabpfn` is here too, unchanged, so `__version__` is TabPFN's.
"""

from bardist.tabpfn._internals import (
    ModelSpecs,
    TabPFNCUDAOutOfMemoryError,
    TabPFNMPSOutOfMemoryError,
    __version__,
    display_debug_info,
)
from bardist.tabpfn._warnings import skip_overrides_in_upstream_warnings
from bardist.tabpfn.classifier import TabPFNClassifier
from bardist.tabpfn.criterion import BarDistribution, FullSupportBarDistribution
from bardist.tabpfn.model_loading import load_fitted_tabpfn_model, save_fitted_tabpfn_model
from bardist.tabpfn.regressor import TabPFNRegressor
from bardist.tabpfn.scaling import PredictionScaling

__all__ = [
    "BarDistribution",
    "FullSupportBarDistribution",
    "ModelSpecs",
    "PredictionScaling",
    "TabPFNCUDAOutOfMemoryError",
    "TabPFNClassifier",
    "TabPFNMPSOutOfMemoryError",
    "TabPFNRegressor",
    "__version__",
    "display_debug_info",
    "load_fitted_tabpfn_model",
    "save_fitted_tabpfn_model",
]

skip_overrides_in_upstream_warnings()
