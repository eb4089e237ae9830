"""Pickles and `.tabpfn_fit` files: bardist's, TabPFN's, and those of earlier releases."""

import errno
import functools
import io
import json
import lzma
import os
import pickle
import runpy
import shutil
import stat
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bardist.tabpfn as drop_in
from bardist import metrics
from bardist.tabpfn.model_loading import load_fitted_tabpfn_model, save_fitted_tabpfn_model
from tables import (
    DOWNSAMPLE,
    HOLDOUT,
    NEW_ROWS,
    TWO_FOLDS,
    UPSTREAM_CLASSES,
    make_claims_table,
    make_classifier,
    make_rare_class_table,
    make_regressor,
    make_upstream_classifier,
    make_upstream_regressor,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_outputs(estimator):
    if estimator.estimator_type == "classifier":
        return estimator.predict_proba(NEW_ROWS)
    full = estimator.predict(NEW_ROWS, output_type="full")
    return np.c_[full["mean"], full["criterion"].median(full["logits"])]


def fit_downsampled(make, **options):
    table = (
        make_claims_table(400)
        if make in (make_regressor, make_upstream_regressor)
        else make_rare_class_table()
    )
    return make(inference_config=DOWNSAMPLE, **options).fit(*table)


MODES = [
    (make, mode) for make in (make_regressor, make_classifier) for mode in drop_in.PredictionScaling
]
MODES.remove((make_regressor, "balanced"))


@pytest.mark.parametrize(("make", "mode"), MODES)
def test_estimator_round_trips_through_file_and_pickle(make, mode, tmp_path):
    estimator = fit_downsampled(make, prediction_scaling=mode, tuning_config=TWO_FOLDS)
    expected, path = compute_outputs(estimator), tmp_path / "saved.tabpfn_fit"
    estimator.save_fit_state(path)
    for restored in (
        type(estimator).load_from_fit_state(path, device="cpu"),
        pickle.loads(pickle.dumps(estimator)),
    ):
        assert type(restored) is type(estimator)
        assert restored.get_params() == estimator.get_params()
        assert restored.prediction_scaling_ is estimator.prediction_scaling_
        np.testing.assert_array_equal(compute_outputs(restored), expected)
    with pytest.raises(TypeError, match="prediction_scaling"):
        UPSTREAM_CLASSES[type(estimator)].load_from_fit_state(path)


@pytest.mark.parametrize(
    ("make", "options", "mode"),
    [
        (make_upstream_regressor, {}, "sampler"),
        (make_upstream_classifier, {}, "sampler"),
        (make_upstream_classifier, {"balance_probabilities": True}, "balanced"),
    ],
)
def test_load_from_fit_state_reads_upstream_files(make, options, mode, tmp_path):
    upstream, path = fit_downsampled(make, **options), tmp_path / "saved.tabpfn_fit"
    upstream.save_fit_state(path)
    matching, other = sorted(
        UPSTREAM_CLASSES, key=lambda cls: UPSTREAM_CLASSES[cls] is not type(upstream)
    )
    loaded = matching.load_from_fit_state(path, device="cpu")
    assert (loaded.prediction_scaling_, loaded.sampler_shifted_prior_) == (mode, True)
    np.testing.assert_allclose(compute_outputs(loaded), compute_outputs(upstream), atol=1e-5)
    with pytest.raises(TypeError, match="holds a"):
        other.load_from_fit_state(path)


def test_saved_objects_name_only_these_classes():
    """Moving or renaming one of them would break what users have saved."""
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    model = fit_downsampled(
        make_regressor, **HOLDOUT | {"prediction_scaling": "holdout_reweighted"}
    )
    saved = [model, model.predict_distribution(NEW_ROWS), fit_downsampled(make_classifier)]
    saved += [metrics.neg_crps_scorer, metrics.neg_log_loss_scorer]
    Recorder(io.BytesIO(pickle.dumps(saved))).load()
    assert {name for name in named if name.startswith("bardist")} == {
        "bardist._bars.Bars",
        "bardist._interop.scorer.Scorer",
        "bardist.metrics.crps",
        "bardist.metrics.log_loss",
        "bardist.tabpfn.classifier.TabPFNClassifier",
        "bardist.tabpfn.criterion.FullSupportBarDistribution",
        "bardist.tabpfn.regressor.TabPFNRegressor",
        "bardist.tabpfn.scaling.PredictionScaling",
    }


@pytest.mark.parametrize(
    "make", [make_regressor, make_classifier, make_upstream_regressor, make_upstream_classifier]
)
def test_model_loading_functions_round_trip(make, tmp_path):
    estimator, path = fit_downsampled(make), tmp_path / "new directory" / "saved.tabpfn_fit"
    save_fitted_tabpfn_model(estimator, str(path))
    loaded = load_fitted_tabpfn_model(str(path), device="cpu")
    assert type(loaded) in UPSTREAM_CLASSES
    assert isinstance(loaded, type(estimator))
    np.testing.assert_allclose(compute_outputs(loaded), compute_outputs(estimator), atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "prior"),
    [
        ([0, 1], {1: 0.02, 0: 0.98}),
        ([3, 7], {np.int64(3): np.float32(0.75), np.int64(7): np.float32(0.25)}),
        ([False, True], pd.Series({False: 0.9, True: 0.1})),
        (["0", "1"], {"0": 0.5, "1": 0.5}),
        (["b", "a"], np.array([0.25, 0.75], np.float32)),
    ],
)
def test_target_prior_round_trips(labels, prior, tmp_path):
    X, y = make_rare_class_table(60)
    y = np.array(labels)[y]
    model = make_classifier(target_prior=prior).fit(X, y)
    model.save_fit_state(path := tmp_path / "saved.tabpfn_fit")
    assert model.target_prior is prior
    for restored in (
        load_fitted_tabpfn_model(path, device="cpu"),
        pickle.loads(pickle.dumps(model)),
    ):
        convert = dict if hasattr(prior, "items") else list
        assert convert(restored.target_prior) == convert(prior)
        np.testing.assert_array_equal(compute_outputs(restored), compute_outputs(model))
        np.testing.assert_array_equal(compute_outputs(restored.fit(X, y)), compute_outputs(model))


@pytest.mark.parametrize("make", [make_regressor, make_classifier])
@pytest.mark.parametrize("save", [lambda m, path: m.save_fit_state(path), save_fitted_tabpfn_model])
def test_save_to_full_disk_keeps_previous_file(make, save, tmp_path, monkeypatch):
    model, path = fit_downsampled(make), tmp_path / "saved.tabpfn_fit"
    save(model, path)
    earlier, move = path.read_bytes(), shutil.move

    def move_to_a_full_disk(source, target):
        target = Path(target) / Path(source).name if Path(target).is_dir() else Path(target)
        if tmp_path not in target.parents:
            return move(source, target)
        target.write_bytes(Path(source).read_bytes()[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "move", move_to_a_full_disk)
    with pytest.raises(OSError, match="space"):
        save(model, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], earlier)


@pytest.mark.skipif(os.name == "nt", reason="needs links and POSIX permissions")
def test_overwrite_keeps_symlink_and_permissions(tmp_path):
    file, link = tmp_path / "private", tmp_path / "latest.tabpfn_fit"
    file.touch(mode=0o600)
    link.symlink_to(file)
    fit_downsampled(make_classifier).save_fit_state(link)
    assert link.is_symlink()
    assert zipfile.is_zipfile(file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_rejected_save_writes_nothing(tmp_path):
    X, y = make_claims_table()
    with pytest.raises(ValueError, match="tabpfn_fit"):
        make_regressor().fit(X, y).save_fit_state(tmp_path / "new" / "saved.zip")
    with pytest.raises(RuntimeError, match="fitted"):
        make_classifier().save_fit_state(tmp_path / "new" / "saved.tabpfn_fit")
    with pytest.raises(NotImplementedError, match="several targets"):
        make_regressor().fit(X, np.c_[y, y]).save_fit_state(tmp_path / "new" / "saved.tabpfn_fit")
    assert not list(tmp_path.iterdir())


# Files that earlier releases saved

SAVED = Path(__file__).parent / "saved"
SAVED_OUTPUTS = {
    (release, name): outputs
    for release in ("0.1.0", "0.2.0")
    for name, outputs in json.loads((SAVED / release / "outputs.json").read_text()).items()
}
FIT_FILES = [(path.parent.name, path.stem) for path in sorted(SAVED.glob("*/*.tabpfn_fit"))]
compute_saved_outputs = runpy.run_path(str(SAVED / "write.py"))["compute_outputs"]


@pytest.fixture
def in_model_directory(monkeypatch):
    """The files name their model by a relative path."""
    monkeypatch.chdir(SAVED)


@functools.cache
def load_saved_objects(release):
    return pickle.loads(lzma.decompress((SAVED / release / "objects.pickle.xz").read_bytes()))


def assert_matches_saved_outputs(loaded, release, name):
    actual, expected = compute_saved_outputs(loaded), SAVED_OUTPUTS[release, name]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("release", "name"), SAVED_OUTPUTS)
def test_pickle_of_earlier_release_gives_saved_outputs(release, name):
    loaded = load_saved_objects(release)[name]
    assert_matches_saved_outputs(loaded, release, name)
    assert_matches_saved_outputs(pickle.loads(pickle.dumps(loaded)), release, name)


@pytest.mark.parametrize(("release", "name"), FIT_FILES)
def test_fit_file_of_earlier_release_gives_saved_outputs(
    release, name, in_model_directory, tmp_path
):
    loaded = load_fitted_tabpfn_model(f"{release}/{name}.tabpfn_fit", device="cpu")
    assert_matches_saved_outputs(loaded, release, name)
    assert loaded.get_params() == load_saved_objects(release)[name].get_params()
    loaded.save_fit_state(path := tmp_path / "again.tabpfn_fit")
    reloaded = type(loaded).load_from_fit_state(path, device="cpu")
    assert_matches_saved_outputs(reloaded, release, name)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_loaded_classifier_can_stop_balancing_and_refit(release, in_model_directory):
    path = f"{release}/classifier-balance-probabilities.tabpfn_fit"
    loaded = load_fitted_tabpfn_model(path, device="cpu").set_params(balance_probabilities=False)
    assert_matches_saved_outputs(loaded, release, "classifier-sampler")
    X, y = make_rare_class_table(60)
    assert loaded.set_params(target_prior={0: 1, 1: 0}).fit(X, y).predict(X).sum() == 0
