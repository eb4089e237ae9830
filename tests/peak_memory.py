"""Measures peak memory in a child process. torch's profiler does not see the kernels' scratch."""

import os
import subprocess
import sys
import textwrap

import pytest

from conftest import ROOT

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")

# `ru_maxrss` is unsuitable: a child process inherits its parent's.
_PROGRAM = """
import re, sys

def read_peak_bytes():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024

exec(sys.argv[1])
initial_peak = read_peak_bytes()
for statement in sys.argv[2:]:
    exec(statement)
    print(read_peak_bytes() - initial_peak)
"""


def measure_peak_increase(setup, *statements):
    """After each statement, the bytes by which the peak resident size exceeds that after `setup`.

    `setup` should run the code on a small input, so that lazy imports do not count, and must not
    free a large allocation, which would raise the initial peak.
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
        # AddressSanitizer would retain freed memory.
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0",
    }
    command = [sys.executable, "-c", _PROGRAM, *map(textwrap.dedent, (setup, *statements))]
    return [int(line) for line in subprocess.check_output(command, env=environment).split()]
