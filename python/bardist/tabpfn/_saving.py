"""Writes and reads `.tabpfn_fit` files, through TabPFN's functions.

bardist's files list `prediction_scaling` among the constructor's arguments, so upstream TabPFN
rejects them rather than drop the scaling.
"""

import copy
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bardist.tabpfn._internals import (
    CLASS_NAME_KEY,
    PARAMETERS_FILE,
    UpstreamClassifier,
    UpstreamRegressor,
    load_fitted_tabpfn_model,
    save_fitted_tabpfn_model,
)


def save_estimator(estimator: Any, path: Path) -> None:
    if isinstance(estimator, UpstreamRegressor):
        estimator._raise_if_multi_target("save_fit_state", "Pickle the regressor instead.")
    if (prior := vars(estimator).get("target_prior")) is not None:
        # JSON would turn a mapping's labels into strings, so that is restored from `target_prior_`.
        estimator = copy.copy(estimator)
        estimator.target_prior = None if hasattr(prior, "items") else list(map(float, prior))
    with tempfile.TemporaryDirectory() as directory:
        written = Path(directory) / path.name
        save_fitted_tabpfn_model(estimator, written)
        _move_atomically(written, path.resolve())


def _move_atomically(source: Path, target: Path) -> None:
    """A move between file systems is a copy, so make that beside the target, and then rename."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as directory:
        staged = Path(shutil.move(source, directory))
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, staged)
        staged.replace(target)


def load_estimator(path: Path, device: Any, classes: Sequence[type[Any]]) -> Any:
    """The saved estimator, as the one of `classes` that is of its kind."""
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(path) as archive:
        parameters = json.loads(archive.read(PARAMETERS_FILE))
        added = {"prediction_scaling": parameters.pop("prediction_scaling", "auto")}
        if "target_prior" in parameters:
            added["target_prior"] = parameters.pop("target_prior")
        cls = _select_class(parameters[CLASS_NAME_KEY], classes, path)
        readable = Path(directory) / path.name
        _copy_with_parameters(archive, readable, parameters)
        upstream = load_fitted_tabpfn_model(readable, device=device)
    estimator = cls()
    vars(estimator).update(vars(upstream), **added)
    estimator._finish_loading()
    return estimator


def _select_class(name: str, classes: Sequence[type[Any]], path: Path) -> type[Any]:
    for cls in classes:
        for upstream_class in (UpstreamClassifier, UpstreamRegressor):
            if name == upstream_class.__name__ and issubclass(cls, upstream_class):
                return cls
    raise TypeError(f"{path} holds a {name}, not a {' or '.join(c.__name__ for c in classes)}")


def _copy_with_parameters(source: zipfile.ZipFile, path: Path, parameters: dict[str, Any]) -> None:
    with zipfile.ZipFile(path, "w") as target:
        target.writestr(PARAMETERS_FILE, json.dumps(parameters))
        for name in set(source.namelist()) - {PARAMETERS_FILE}:
            with source.open(name) as reader, target.open(name, "w", force_zip64=True) as writer:
                shutil.copyfileobj(reader, writer)
