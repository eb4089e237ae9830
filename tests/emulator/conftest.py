"""These tests need an emulator build, in which CPU tensors run on the CUDA kernels."""

import itertools
from unittest import mock

import pytest

from bardist import _C
from bardist._ops import comparison, launch

collect_ignore_glob = [] if launch.EMULATES_CUDA else ["test_*.py"]
DEVICE_INDICES = itertools.count(1)


@pytest.fixture
def switch_device(monkeypatch):
    """Sends calls to a device whose attributes the launcher has not cached."""
    run = _C.run_on_cuda

    def switch():
        index = next(DEVICE_INDICES)
        monkeypatch.setattr(_C, "run_on_cuda", lambda *args: run(*args[:-2], index, args[-1]))

    return switch


@pytest.fixture
def cpu_kernels():
    """Makes a context, or a decorator, in which CPU tensors run on the CPU kernels again."""
    return lambda: mock.patch.object(launch, "EMULATES_CUDA", False)


@pytest.fixture
def against_cpu_kernels(cpu_kernels, monkeypatch):
    """Makes `comparison` compare the emulated kernels with the CPU's."""
    monkeypatch.setattr(comparison, "run_on_cpu", cpu_kernels()(comparison.run_on_cpu))
