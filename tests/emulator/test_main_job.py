"""`predict`, then quantiles, draws and scores, on the emulated kernels and on the CPU's."""

from unittest import mock

import torch

import tables
from bardist import _C, Bars


def main_job(model, X, y):
    results = {"predict": torch.as_tensor(model.predict(X))}
    forecast = model.predict_distribution(X)
    logits = forecast.logits.clone().requires_grad_()
    bars = Bars(logits, forecast.borders)
    results |= {
        "quantiles": bars.quantiles([0.05, 0.5, 0.95]),
        "draws": bars.rsample((100,), generator=torch.Generator().manual_seed(0)),
        "log_prob": bars.log_prob(y),
        "crps": bars.crps(y),
    }
    for name in ("quantiles", "draws", "log_prob", "crps"):
        (gradient,) = torch.autograd.grad(results[name].sum(), logits)
        results[f"gradient of {name}"] = gradient
    return results


def test_the_main_job(cpu_kernels):
    model = tables.make_regressor().fit(*tables.make_linear_table())
    X, y = tables.make_linear_table(6, seed=1)
    with cpu_kernels():
        want = main_job(model, X, y)
    with mock.patch.object(_C, "run_on_cpu", side_effect=AssertionError("ran on the CPU")):
        got = main_job(model, X, y)
    for name in want:
        scale = want[name].abs().max().item()
        torch.testing.assert_close(got[name], want[name], rtol=0, atol=2e-5 * scale, msg=name)
