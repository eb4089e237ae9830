"""`python -m bardist`, and the other tests that need a new process."""

import json
import os
import subprocess
import sys

import pytest

from bardist._C import INSTRUCTION_SETS
from conftest import ROOT, needs_cuda


def run_python(*args, **environment):
    command = [sys.executable, *args]
    return subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_instruction_set_passes_self_check_and_kernel_tests(name):
    report = run_python("-m", "bardist", BARDIST_ISA=name)
    assert report.returncode == 0
    assert f"Instruction set: {name} " in report.stdout
    assert "on cpu: -2.000000, as expected" in report.stdout
    if name != INSTRUCTION_SETS[-1]:  # which the other tests use
        files = (
            f"tests/kernels/test_{part}.py"
            for part in ("cases", "contracts", "sampling", "gradients", "mean_loss")
        )
        tests = run_python("-m", "pytest", "-q", "-k", "not cuda", *files, BARDIST_ISA=name)
        assert tests.returncode == 0, tests.stdout


def test_unknown_instruction_set_is_rejected():
    assert "BARDIST_ISA must be one of" in run_python("-m", "bardist", BARDIST_ISA="sse").stderr


@pytest.fixture(scope="module")
def first_call_report():
    """What a new process observes while it imports bardist and makes its first kernel call."""
    script = """
import json, sys

has_torch = []
def record_import(event, args):
    if event == "import" and args[0] == "bardist._C":
        has_torch.append("torch._C" in sys.modules)
sys.addaudithook(record_import)

import bardist, numpy, torch
torch.set_num_threads(4)
bardist.Bars(numpy.zeros((200, 1000)), range(1001)).mean  # this starts the threads
has_subnormals = bool((torch.full((1_000_000,), 1e-30) * 1e-10 > 0).all())
print(json.dumps(dict(has_torch=has_torch, has_subnormals=has_subnormals, modules=[*sys.modules])))
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_torch_loads_before_kernels(first_call_report):
    """A wheel finds its OpenMP runtime among the libraries that torch has loaded."""
    assert set(first_call_report["has_torch"]) == {True}


def test_kernel_threads_preserve_floating_point_mode(first_call_report):
    assert first_call_report["has_subnormals"]


def test_import_loads_no_optional_dependency(first_call_report):
    optional = {"tabpfn", "torch._dynamo", "matplotlib", "pandas", "sklearn", "scipy"}
    assert not optional & set(first_call_report["modules"])


@needs_cuda
def test_first_call_works_inside_cuda_graph_capture():
    """That call also loads the kernels and requests shared memory."""
    script = """
import warnings, torch, bardist
warnings.filterwarnings("error", "bardist copies tensors")
logits, borders = torch.zeros(8, 5000, device="cuda"), torch.linspace(-3, 3, 5001, device="cuda")
y = torch.full((8,), 0.1, device="cuda")

def compute_scores(logits, borders, y):
    bars = bardist.Bars(logits, borders, validate_args=False)
    return torch.stack([bars.icdf(y), bars.crps(y), bars.mean])

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    actual = compute_scores(logits, borders, y)
logits.normal_()
graph.replay()
torch.testing.assert_close(actual.cpu(), compute_scores(logits.cpu(), borders.cpu(), y.cpu()))
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
