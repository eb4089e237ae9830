"""The launcher's decisions: which GPU is unusable, what it asks the driver, and its grids."""

import contextlib
import ctypes
import functools

import pytest
import torch

from bardist import _C, Bars
from bardist._ops import launch

OUT_OF_MEMORY = "2"
PERMANENT_ERRORS = {"35": "driver version", "209": "no kernel image"} | dict.fromkeys(
    ("98", "221", "222", "223", "500"), "another error"
)


class Counters(ctypes.Structure):
    """As in emulator.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("calls", "attribute_queries", "occupancy_queries")),
        *((name, ctypes.c_int64) for name in ("workspace_bytes", "launches")),
        ("blocks", ctypes.c_int64 * 4),
    )


def count_requests(call):
    counters = Counters.in_dll(ctypes.CDLL(_C.__file__), "emulator_counters")
    ctypes.memset(ctypes.addressof(counters), 0, ctypes.sizeof(counters))
    call()
    return Counters.from_buffer_copy(counters)


@pytest.fixture
def has_kernels(monkeypatch):
    """Asks as a first call on cuda:0 does, with its own cache."""
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return functools.partial(functools.cache(launch._has_cuda_kernels.__wrapped__), 0)


def make_bars(row_count, bucket_count):
    return Bars(torch.randn(row_count, bucket_count), torch.arange(bucket_count + 1.0))


def test_transient_error_raises_and_is_not_cached(has_kernels, monkeypatch):
    monkeypatch.setenv("EMULATOR_ATTRIBUTES_ERROR", OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match="out of memory"):
        has_kernels()
    monkeypatch.delenv("EMULATOR_ATTRIBUTES_ERROR")
    assert has_kernels()


@pytest.mark.parametrize(("error", "reason"), PERMANENT_ERRORS.items())
def test_permanent_error_sends_calls_to_the_cpu(error, reason, has_kernels, monkeypatch):
    monkeypatch.setenv("EMULATOR_ATTRIBUTES_ERROR", error)
    with pytest.warns(UserWarning, match=reason):
        assert not has_kernels()


def test_call_with_tables_crosses_once_and_queries_the_device_once(switch_device):
    switch_device()
    d = make_bars(3, 5000)
    first, second = (count_requests(lambda: d.crps(7.5)) for _ in range(2))
    assert (first.calls, first.attribute_queries, first.occupancy_queries) == (1, 2, 1)
    assert (second.calls, second.attribute_queries, second.occupancy_queries) == (1, 0, 0)
    assert second.workspace_bytes > 0
    other_shape = count_requests(lambda: make_bars(3, 51).crps(7.5))
    assert (other_shape.attribute_queries, other_shape.occupancy_queries) == (0, 1)


METHODS_WITH_TABLES = {
    "crps": lambda d: d.crps(7.5),
    "moments": Bars.moments,
    "entropy": Bars.entropy,
    "mode": lambda d: d.mode,
    "log_weights": lambda d: Bars(d.logits, d.borders, log_weights=d.logits[0]).median,
    "rebin": lambda d: torch.ops.bardist.rebin(
        d.logits, d.borders, None, 1.0, (True, True), d.borders * 0.9, 1.0
    ),
}


@pytest.mark.parametrize("name", METHODS_WITH_TABLES)
def test_small_tables_need_no_launch_of_their_own(name):
    d = make_bars(40, 255)
    counters = count_requests(lambda: METHODS_WITH_TABLES[name](d))
    assert counters.workspace_bytes > 0
    assert counters.launches == 1


@pytest.mark.parametrize("name", METHODS_WITH_TABLES)
def test_large_tables_are_filled_by_many_blocks(name):
    d = make_bars(1, 5000)
    counters = count_requests(lambda: METHODS_WITH_TABLES[name](d))
    table_grids = counters.blocks[: counters.launches - 1]
    assert table_grids
    assert min(table_grids) >= 5000 / 128


def test_scratch_in_global_memory_still_occupies_every_multiprocessor(switch_device, monkeypatch):
    d = Bars(torch.zeros(30_000).expand(6, -1), torch.arange(30_001.0))
    for multiprocessor_count in (1, 5):
        monkeypatch.setenv("EMULATOR_MULTIPROCESSORS", str(multiprocessor_count))
        switch_device()
        counters = count_requests(lambda: d.median)
        assert counters.blocks[0] == multiprocessor_count
        assert counters.workspace_bytes > multiprocessor_count * 4 * 30_000
