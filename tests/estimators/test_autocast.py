"""Under autocast, which TabPFN turns on for GPUs and for processors with bfloat16 instructions."""

import numpy as np
import pytest
import tabpfn.utils
import torch

from parity import OPTIONS, assert_full_matches, assert_outputs_match
from tables import (
    DOWNSAMPLE,
    NEW_ROWS,
    make_classifier,
    make_linear_table,
    make_rare_class_table,
    make_regressor,
    make_upstream_classifier,
    make_upstream_regressor,
    to_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AUTOCAST = {"inference_precision": "autocast"}


@pytest.fixture(autouse=True)
def bfloat16_processor(monkeypatch):
    """torch emulates the instructions where they are missing."""
    monkeypatch.setattr(tabpfn.utils, "_cpu_supports_fast_bf16", lambda: True)


def record_network_outputs(model):
    outputs, run = [], model.executor_.iter_outputs

    def iter_outputs(*args, **options):
        for output, config in run(*args, **options):
            outputs.append(output)
            yield output, config

    model.executor_.iter_outputs = iter_outputs
    return outputs


@pytest.mark.parametrize(
    "name",
    ["default", "cache", "average_before_softmax", "flip", "cancelled_buckets", "downsampled"],
)
def test_regressor_matches_upstream_under_autocast(name, device):
    table, options = OPTIONS[name]
    X, y = table()
    model, upstream = (
        make(**options | AUTOCAST, device=device).fit(X, y)
        for make in (make_regressor, make_upstream_regressor)
    )
    network_outputs = record_network_outputs(model)
    actual, expected = (each.predict(NEW_ROWS, output_type="full") for each in (model, upstream))
    assert {output.dtype.itemsize for output in network_outputs} == {2}

    # Rounded logits give buckets of the same density, and each of those is a mode.
    modes = (torch.from_numpy(full["mode"]).to(device) for full in (actual, expected))
    losses = (expected["criterion"](expected["logits"].double(), mode) for mode in modes)
    torch.testing.assert_close(*losses, rtol=0, atol=1e-5)
    assert_full_matches(actual | {"mode": expected["mode"]}, expected, y)


@pytest.mark.parametrize("config", [None, DOWNSAMPLE], ids=["all rows", "downsampled"])
def test_classifier_matches_upstream_under_autocast(config, device):
    actual, expected = (
        make(**AUTOCAST, inference_config=config, device=device)
        .fit(*make_rare_class_table())
        .predict_proba(NEW_ROWS)
        for make in (make_classifier, make_upstream_classifier)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_predict_batched_matches_upstream_under_autocast():
    X, y = make_linear_table()
    actual, expected = (
        make(**AUTOCAST).predict_batched([X, X], [y, -y], [NEW_ROWS] * 2)
        for make in (make_regressor, make_upstream_regressor)
    )
    assert_outputs_match(actual, expected, y)


@pytest.mark.parametrize("average_before_softmax", [False, True])
def test_gradient_at_network_output_matches_upstream(average_before_softmax):
    """Further back, the network's own half-precision arithmetic amplifies each rounding."""
    X, y = to_tensors(make_linear_table(60))
    options = {"differentiable_input": True, "average_before_softmax": average_before_softmax}
    model, upstream = (
        make(**options, **AUTOCAST).fit_with_differentiable_input(X.requires_grad_(), y)
        for make in (make_regressor, make_upstream_regressor)
    )
    actual_outputs, upstream_outputs = (
        record_network_outputs(model),
        record_network_outputs(upstream),
    )
    rows = torch.tensor(NEW_ROWS, dtype=torch.float32)
    actual_mean = model.predict_distribution(rows).mean
    upstream_mean = upstream.raw_space_bardist_.mean(upstream._aggregate_cleaned_logits(rows))
    actual = torch.stack(torch.autograd.grad(actual_mean.sum(), actual_outputs))
    expected = torch.stack(torch.autograd.grad(upstream_mean.sum(), upstream_outputs))
    assert actual.dtype == torch.bfloat16
    one_rounding = torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(
        actual, expected, rtol=one_rounding, atol=1e-5 * expected.abs().max().item()
    )


def test_default_precision_matches_upstream_without_bfloat16_instructions(monkeypatch):
    monkeypatch.setattr(tabpfn.utils, "_cpu_supports_fast_bf16", lambda: False)
    X, y = make_linear_table()
    actual, expected = (
        make(inference_precision="auto").fit(X, y).predict(NEW_ROWS, output_type="full")
        for make in (make_regressor, make_upstream_regressor)
    )
    assert_full_matches(actual, expected, y)
