"""After the network, a prediction waits for the device only to return numpy results."""

import pytest
import torch

from parity import make_transform_options
from synchronization import count_host_waits
from tables import (
    DOWNSAMPLE,
    HOLDOUT,
    NEW_ROWS,
    add_groups,
    make_claims_table,
    make_classifier,
    make_rare_class_table,
    make_regressor,
    replay_network_outputs,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONS = {
    "default": {},
    "geometric": {"average_before_softmax": True},
    "cancelled buckets": make_transform_options("1_plus_log", REGRESSION_TARGET_SIGN_FLIP=True),
    "sampler": {"inference_config": DOWNSAMPLE},
    "preset": HOLDOUT | {"presets": "zero_inflated", "prediction_scaling": "holdout_reweighted"},
    "groups": {"group_col": "site", "inference_config": {"POOL_GROUP_PREDICTIONS": "mean"}},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_predict_waits_once_and_predict_distribution_never(options, device):
    X, y = make_claims_table()
    model, rows = (
        make_regressor(**options, device=device).fit(add_groups(X), y),
        add_groups(NEW_ROWS),
    )
    replay_network_outputs(model, rows)
    model._reset_caches()  # as after `fit`
    for output_type in ("distribution", "mean", "median", "mode", "quantiles", "main", "full"):
        with count_host_waits(device) as waits:
            model.predict(rows, output_type=output_type)
        assert len(waits) == (output_type != "distribution"), (output_type, waits)


def test_class_weights_do_not_wait(device):
    model = make_classifier(inference_config=DOWNSAMPLE, device=device).fit(
        *make_rare_class_table()
    )
    logits = torch.randn(2, 30, 2, device=device)
    with count_host_waits(device) as waits:
        model.logits_to_probabilities(logits)
    assert not waits
