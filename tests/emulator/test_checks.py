"""The emulator reports each kind of fault, and passes the same kernel without it."""

import ctypes

import pytest
import torch

from bardist import _C, Bars

FAULTS = {
    "read_after_write": "race: read after a write by thread",
    "write_after_reads": "race: write after a read by several warps",
    "race_on_returned_struct": "race: write after a write by thread",
    "write_after_write": "race: write after a write by thread",
    "barrier_of_other_lanes": "race: read after a write by thread",
    "chain_of_barriers": "race: read after a write by thread 0",
    "shuffle_as_barrier": "race: read after a write by thread",
    "race_between_blocks": "race: read after a write by another block",
    "shared_of_earlier_block": "read of unwritten byte 0 of the shared memory",
    "beyond_shared": "out of bounds: nearest is byte 256 of the shared memory",
    "beyond_input": "out of bounds: nearest is byte 256 of the input",
    "write_to_input": "write to an input",
    "misaligned_vector": "misaligned access",
    "stale_read_only_load": "__ldg of what this grid wrote",
    "barrier_in_branches": "divergent barrier: threads meet by different calls",
    "barrier_not_reached": "waits for threads that never come",
    "shuffle_outside_mask": "a shuffle reads a lane outside its mask",
}


def run_small_kernel(name, faulty):
    """Whether faults.cu's kernel gave all ones, and what the emulator said."""
    run = ctypes.CDLL(_C.__file__).run_small_kernel
    run.argtypes = ctypes.c_char_p, ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p
    run.restype = ctypes.c_char_p
    memory = torch.cat([torch.ones(256), torch.zeros(128)])
    ones, output = memory[:64], memory[256:]
    report = run(name.encode(), faulty, ones.data_ptr(), output.data_ptr()).decode()
    return bool(output.eq(1).all()), report


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_with_its_line(name):
    _, report = run_small_kernel(name, faulty=True)
    assert FAULTS[name] in report
    assert "faults.cu:" in report
    assert run_small_kernel(name, faulty=False) == (True, "no error")


def test_shuffles_and_votes_give_what_cuda_gives():
    assert run_small_kernel("exchanges", faulty=False) == (True, "no error")


def test_a_real_kernel_fails_without_one_of_its_barriers(monkeypatch):
    bars = Bars(torch.randn(1, 5000), torch.arange(5001.0))
    median = bars.icdf(0.5)
    with monkeypatch.context() as patch:
        patch.setenv("EMULATOR_SKIP_BARRIER", "2")
        with pytest.raises(RuntimeError, match=r"(?s)(race: |read of unwritten).*csrc/"):
            bars.icdf(0.5)
    assert bars.icdf(0.5) == median
