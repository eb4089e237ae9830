"""A pytest plugin that sends every kernel call to the program in CROSS_RUNNER (see runner.cpp)."""

import os
import shlex
import struct
import subprocess

import pytest
import torch

from bardist._ops import launch

INPUTS = ("logits", "borders", "log_weights", "argument")
OUTPUTS = ("result", "grad_logits", "grad_argument")
# In the order of `Dtype` in csrc/core/call.h.
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64]


@pytest.fixture(autouse=True, scope="session")
def remote_kernels():
    command = shlex.split(os.environ["CROSS_RUNNER"])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:
        calls = []
        launch._run = lambda *args: calls.append(send(runner, *args))
        yield
    assert calls


def send(runner, request, outputs):
    call, shape = request._asdict() | outputs, request.logits.shape
    sizes = (request.quantity.code, shape[:-1].numel(), shape[-1], request.columns)
    flags = (*request.tails, outputs["accumulate"], outputs["fills_result"])
    runner.stdin.write(struct.pack("8q2d", *sizes, *flags, request.temperature, request.scale))
    arrays = {}
    for name in INPUTS + OUTPUTS:
        tensor = torch.empty(0) if call[name] is None else call[name].detach()
        if name == "argument" and not call["has_columns"]:
            tensor = tensor[..., None]
        row_stride = tensor.shape[-1] if tensor.ndim > 1 else 0
        if name == "result":
            row_stride = call["columns"]
        dense = tensor.flatten().clone(memory_format=torch.contiguous_format)
        arrays[name] = array = dense.view(torch.uint8).numpy()
        runner.stdin.write(struct.pack("3q", DTYPES.index(tensor.dtype), row_stride, len(array)))
        runner.stdin.write(array)
    runner.stdin.flush()
    for name in OUTPUTS:
        if len(array := arrays[name]):
            runner.stdout.readinto(array)
            tensor = call[name]
            tensor.data.copy_(torch.from_numpy(array).view(tensor.dtype).view(tensor.shape))
