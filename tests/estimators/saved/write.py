"""Saves objects with the installed release of bardist, in the directory of its version.

Run `python write.py VERSION` here once for each release: the files stand for what its users have
saved. 0.1.0 is commit 49baffa, and 0.2.0 is commit ecfd9b0. A pickled estimator contains its
network, so all releases share an untrained one of a few thousand weights.
"""

import json
import lzma
import pickle
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from tabpfn.architectures import tabpfn_v3_5
from tabpfn.inference_config import InferenceConfig
from tabpfn.preprocessing import PreprocessorConfig

import bardist
from bardist import Bars
from bardist.tabpfn import (
    BarDistribution,
    FullSupportBarDistribution,
    TabPFNClassifier,
    TabPFNRegressor,
)

MODEL_PATH = "untrained-v3.5.safetensors"
ROWS = [[-1.5, 0.25], [0.0, -0.75], [0.5, 1.0], [2.0, 0.5]]
TARGETS = [0.0, 0.5, 1.0, 3.0]
LOGITS = torch.tensor([[0.5, -1, 0, 2], [0, 1, -2, 0.25]])
LEVELS = [0.05, 0.6, 0.95]


def compute_outputs(saved):
    """The results that loading must preserve, as one flat list."""
    if isinstance(saved, Bars):
        parts = [saved.quantiles(LEVELS), saved.mean, saved.crps(0.5), saved.log_prob(1.0)]
    elif isinstance(saved, BarDistribution):
        parts = [saved.icdf(LOGITS, 0.05), saved.mean(LOGITS), saved(LOGITS, torch.ones(2))]
    elif isinstance(saved, TabPFNClassifier):
        parts = [saved.predict_proba(make_table(saved))]
    elif isinstance(saved, TabPFNRegressor):
        main = saved.predict(make_table(saved), output_type="main", quantiles=LEVELS)
        parts = [main["mean"], main["quantiles"]]
    elif isinstance(saved, bardist.Conformal):
        forecast = Bars(LOGITS, [-1.0, 0, 0.5, 1, 3])
        parts = [saved.interval(forecast, 0.8), saved.region(forecast, 0.8).size]
        parts.append(saved.calibrate(forecast).quantiles(LEVELS))
    elif isinstance(saved, bardist.Region):
        parts = [saved.size, saved.intervals, saved.contains(0.75)]
    elif isinstance(saved, GridSearchCV):
        parts = [saved.score(np.array(ROWS), TARGETS)]
    elif isinstance(saved, dict):
        parts = [compute_outputs(Bars.from_output(saved))]
    else:
        scorer, estimator = saved
        parts = [scorer(estimator, np.array(ROWS), TARGETS, [1, 2, 3, 4])]
    return np.concatenate([np.ravel(part) for part in parts]).tolist()


def make_table(estimator):
    return torch.tensor(ROWS) if estimator.differentiable_input else np.array(ROWS)


def write_model():
    config = tabpfn_v3_5.TabPFNV3p5Config(
        max_num_classes=3,
        num_buckets=100,
        embed_dim=4,
        dist_embed_num_blocks=1,
        dist_embed_num_heads=1,
        dist_embed_num_inducing_points=2,
        feat_agg_num_blocks=1,
        feat_agg_num_heads=1,
        feat_agg_num_cls_tokens=1,
        nlayers=1,
        icl_num_heads=1,
        icl_num_kv_heads_test=None,
        decoder_head_dim=4,
        decoder_num_heads=1,
        softmax_scaling_mlp_hidden_dim=2,
        fourier_encoding_num_frequencies=2,
    )
    model = tabpfn_v3_5.get_architecture(config)
    with torch.no_grad():
        for weights in model.parameters():
            weights.add_(0.2 * torch.randn_like(weights))
        model.regression_borders.copy_(torch.linspace(-4, 4, 101))
    inference = InferenceConfig(
        PREPROCESS_TRANSFORMS=[PreprocessorConfig("none", categorical_name="numeric")],
        FINGERPRINT_FEATURE=False,  # a hash of the rows, which may differ between machines
        REGRESSION_Y_PREPROCESS_TRANSFORMS=(None,),
        N_ESTIMATORS=2,
    )
    header = {
        "architecture_name": "tabpfn_v3_5",
        "config": asdict(config),
        "inference_config": asdict(inference),
    }
    save_file(model.state_dict(), MODEL_PATH, {k: json.dumps(v) for k, v in header.items()})


def make_training_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    return X, X[:, 0] + 0.3 * rng.normal(size=60)


def fit_estimators(release):
    X, y = make_training_data()
    claims, labels = np.where(y > 0.7, np.exp(y), 0), np.where(y > 0.7, "yes", "no")
    tensors = [torch.tensor(values, dtype=torch.float32) for values in (X, y, y > 0.7)]
    common = {"model_path": MODEL_PATH, "device": "cpu", "inference_precision": torch.float32}
    sampler = {"SUBSAMPLE_SAMPLES": 30, "SAMPLE_SUBSAMPLING_METHOD": "majority_downsample"}
    holdout = {"prediction_scaling": "holdout", "tuning_config": {"tuning_n_folds": 3}}

    def make_regressor(**options):
        return TabPFNRegressor(**common, **options)

    def make_classifier(**options):
        return TabPFNClassifier(**common, inference_config=sampler, **options)

    estimators = {
        "regressor-sampler": make_regressor(inference_config=sampler).fit(X, claims),
        "regressor-holdout-preset": make_regressor(presets="zero_inflated", **holdout).fit(
            X, claims
        ),
        "regressor-differentiable": make_regressor(
            differentiable_input=True
        ).fit_with_differentiable_input(tensors[0], tensors[1]),
        "regressor-two-targets": make_regressor().fit(X, np.c_[y, np.full(60, 2.0)]),
        "classifier-sampler": make_classifier().fit(X, labels),
        "classifier-holdout": make_classifier(**holdout).fit(X, labels),
        "classifier-balanced": make_classifier(prediction_scaling="balanced").fit(X, labels),
        "classifier-balance-probabilities": make_classifier(balance_probabilities=True).fit(
            X, labels
        ),
        "classifier-differentiable": make_classifier(
            differentiable_input=True, prediction_scaling="balanced"
        ).fit_with_differentiable_input(tensors[0], tensors[2]),
    }
    if release != "0.1.0":
        with_prior = make_classifier(target_prior={"no": 0.95, "yes": 0.05})
        estimators["classifier-target-prior"] = with_prior.fit(X, labels)
    return estimators


def make_objects_since_0_2(estimators):
    held_out = Bars(torch.randn(80, 4), [-1.0, 0, 0.5, 1, 3])
    regressor = estimators["regressor-sampler"]
    scorers = {"crps": bardist.metrics.neg_crps_scorer, "log": bardist.metrics.neg_log_loss_scorer}
    search = GridSearchCV(clone(regressor), {"n_estimators": [1]}, scoring=scorers, refit="crps")
    with_preset = estimators["regressor-holdout-preset"]
    return {
        "conformal": bardist.Conformal(held_out, 1.3 * held_out.sample() + 0.4),
        "region": held_out[:2].region(0.6),
        "bars-per-row": held_out[:2].affine([1.0, 2.0]).clip(low=0),
        "full-output": with_preset.predict(np.array(ROWS), output_type="full"),
        "search": search.fit(*make_training_data()),
        **{f"scorer-{name}": (scorer, regressor) for name, scorer in scorers.items()},
    }


def main(release):
    if not Path(MODEL_PATH).exists():
        torch.manual_seed(0)
        write_model()
    torch.manual_seed(0)
    borders = torch.tensor([-1.0, 0, 1, 1, 3])
    estimators = fit_estimators(release)
    objects = estimators | {
        "bars": Bars(LOGITS, borders),
        "bars-bounded": Bars(LOGITS, borders.double(), False, 2.0, [0, 1, -1, 0]),
        "criterion": FullSupportBarDistribution(borders),
        "criterion-bounded": BarDistribution(borders),
    }
    if release != "0.1.0":
        objects |= make_objects_since_0_2(estimators)
    directory = Path(release)
    directory.mkdir()
    expected = json.dumps({name: compute_outputs(saved) for name, saved in objects.items()})
    (directory / "outputs.json").write_text(expected.replace("], ", "],\n ") + "\n")
    # One pickle for all, so that their networks compress together.
    (directory / "objects.pickle.xz").write_bytes(lzma.compress(pickle.dumps(objects, protocol=4)))
    for name, estimator in estimators.items():
        if name != "regressor-two-targets":  # which TabPFN can only pickle
            estimator.save_fit_state(directory / f"{name}.tabpfn_fit")


if __name__ == "__main__":
    main(release=sys.argv[1])
