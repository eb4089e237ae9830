"""`python -m bardist`, with the emulator in the place of a GPU."""

import pytest

from bardist import _C, __main__
from bardist._ops import comparison

pytestmark = pytest.mark.usefixtures("against_cpu_kernels")


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setattr(__main__, "_report_gpus", lambda: {"cpu": True})


def test_right_kernels_pass(capsys):
    assert __main__.main() == 0
    assert "gradients on cpu: the same as on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "output", "report"),
    [
        ("cdf", "result", "the result"),
        ("rebin", "result", "the result"),
        ("crps", "grad_logits", "the gradient in the logits"),
        ("icdf", "grad_argument", "the gradient in the levels"),
    ],
)
def test_a_kernel_that_is_wrong_by_a_thousandth_fails(name, output, report, monkeypatch, capsys):
    def run_wrongly(request, outputs, *where, run=_C.run_on_cuda):
        workspace_bytes = run(request, outputs, *where)
        is_written = (outputs["grad_logits"] is None) == (output == "result")
        if not workspace_bytes and is_written and request.quantity.name == name:
            outputs[output][-1] *= 1.001
        return workspace_bytes

    monkeypatch.setattr(_C, "run_on_cuda", run_wrongly)
    monkeypatch.setattr(comparison, "CASES", [comparison.CASES[0]._replace(row_count=2)])
    assert __main__.main() == 1
    *_, verdict, difference = capsys.readouterr().out.splitlines()
    assert verdict.endswith("NOT the same as on the CPU")
    assert difference.startswith(f"  {name}, 5000 buckets of torch.float32: {report} at [1, ")
