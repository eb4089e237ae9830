import functools
import os
from pathlib import Path

import pytest
import torch

os.environ["TABPFN_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already occupy every core. Tests of threading choose their own count.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

ROOT = Path(__file__).parent.parent
MODEL_PATH = str(ROOT / "examples" / "model" / "tiny-v3.5.safetensors")

HAS_CUDA = torch.cuda.is_available()
needs_cuda = pytest.mark.needs_cuda


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_cuda: is left out without a CUDA device")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if HAS_CUDA or not item.get_closest_marker("needs_cuda")]


def pytest_terminal_summary(terminalreporter):
    if not HAS_CUDA:
        terminalreporter.write_line("No CUDA device: nothing was tested on a GPU.", yellow=True)


@pytest.fixture(params=["cpu", "cuda"] if HAS_CUDA else ["cpu"])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def weighted_network(monkeypatch):
    """No public architecture takes row weights yet, so this one multiplies the features by them."""
    from tabpfn.architectures.tabpfn_v3_5 import TabPFNV3p5

    @functools.wraps(original := TabPFNV3p5.forward)
    def forward(self, x, *args, row_weights_NB2, sample_weight_mode, **options):
        rows = len(row_weights_NB2)
        x = torch.cat([x[:rows] * row_weights_NB2[..., :1], x[rows:]])
        return original(self, x, *args, **options)

    monkeypatch.setattr(TabPFNV3p5, "forward", forward)
    monkeypatch.setattr(TabPFNV3p5, "get_supported_sample_weight_modes", lambda self: ("learned",))
