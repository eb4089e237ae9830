"""The two functions of `tabpfn.model_loading` that save and load a fitted estimator."""

from pathlib import Path

from bardist.tabpfn import _saving
from bardist.tabpfn._internals import DevicesSpecification, UpstreamClassifier, UpstreamRegressor
from bardist.tabpfn.classifier import TabPFNClassifier
from bardist.tabpfn.regressor import TabPFNRegressor


def save_fitted_tabpfn_model(
    estimator: UpstreamClassifier | UpstreamRegressor, path: Path | str
) -> None:
    """Write a fitted estimator, bardist's or TabPFN's, to a `.tabpfn_fit` file without weights.

    If that fails, an earlier file at `path` stays as it was.
    """
    _saving.save_estimator(estimator, Path(path))


def load_fitted_tabpfn_model(
    path: Path | str, *, device: DevicesSpecification = "auto"
) -> TabPFNClassifier | TabPFNRegressor:
    """Read a `.tabpfn_fit` file, bardist's or TabPFN's, as one of bardist's estimators."""
    classes = [TabPFNClassifier, TabPFNRegressor]
    estimator: TabPFNClassifier | TabPFNRegressor = _saving.load_estimator(
        Path(path), device, classes
    )
    return estimator
