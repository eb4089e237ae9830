"""Small tables and estimators for the tests."""

import os

import numpy as np
import pandas as pd
import tabpfn
import torch

import bardist.tabpfn
from conftest import MODEL_PATH

# Building the network takes half of a small fit, so fits share it.
os.environ["TABPFN_MODEL_CACHE_SIZE"] = "16"

UPSTREAM_CLASSES = {
    bardist.tabpfn.TabPFNRegressor: tabpfn.TabPFNRegressor,
    bardist.tabpfn.TabPFNClassifier: tabpfn.TabPFNClassifier,
}
# By default, TabPFN picks the precision by the processor. test_autocast.py covers that.
SMALL_MODEL_OPTIONS = {
    "model_path": MODEL_PATH,
    "n_estimators": 2,
    "device": "cpu",
    "inference_precision": torch.float32,
}
DOWNSAMPLE = {"SUBSAMPLE_SAMPLES": 120, "SAMPLE_SUBSAMPLING_METHOD": "majority_downsample"}
TWO_FOLDS = {"tuning_holdout_frac": 0.5, "tuning_n_folds": 2}
HOLDOUT = {"prediction_scaling": "holdout", "tuning_config": TWO_FOLDS}


def make_regressor(**options):
    return bardist.tabpfn.TabPFNRegressor(**SMALL_MODEL_OPTIONS | options)


def make_classifier(**options):
    return bardist.tabpfn.TabPFNClassifier(**SMALL_MODEL_OPTIONS | options)


def make_upstream_regressor(**options):
    return tabpfn.TabPFNRegressor(**SMALL_MODEL_OPTIONS | options)


def make_upstream_classifier(**options):
    return tabpfn.TabPFNClassifier(**SMALL_MODEL_OPTIONS | options)


def make_linear_table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, X[:, 0] + 0.3 * rng.normal(size=rows)


def make_claims_table(rows=200, seed=0):
    """78% zeros."""
    X, y = make_linear_table(rows, seed)
    return X, np.where(y > np.quantile(y, 0.78), np.exp(y), 0)


def make_rare_class_table(rows=400, seed=0):
    X, y = make_linear_table(rows, seed)
    risk = y + np.random.default_rng(seed + 1).normal(size=rows)
    return X, (risk > np.quantile(risk, 0.88)).astype(int)


def add_groups(X):
    return pd.DataFrame(X, columns=list("abc")).assign(site=np.arange(len(X)) % 7)


def replay_network_outputs(regressor, X):
    """Make later predictions reuse the network's outputs for `X`, whatever rows they get."""
    run, cache = regressor.executor_.iter_outputs, []

    def iterate_outputs(*arguments, **options):
        if not cache:
            cache.extend(run(*arguments, **options))
        return ((output.clone(), config) for output, config in cache)

    regressor.executor_.iter_outputs = iterate_outputs
    regressor.predict(X)


def to_tensors(table):
    return tuple(torch.tensor(values, dtype=torch.float32) for values in table)


NEW_ROWS = make_linear_table(30, seed=9)[0]


def predict_mean(estimator, X=NEW_ROWS):
    """A regressor's mean, or a classifier's probability of its second class."""
    is_classifier = estimator.estimator_type == "classifier"
    return estimator.predict_proba(X)[:, 1] if is_classifier else estimator.predict(X)
