"""On a GPU, the same expectations check the simulation against torch's own count."""

import numpy as np
import pytest
import torch

from bardist import Bars
from synchronization import count_host_waits


def assign(tensor, index, value):
    tensor.clone()[index] = value


SYNCHRONIZING_CALLS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "copy to host, then reads": lambda x: (x.cpu() + 1).numpy().sum() + 1,
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "mask assignment": lambda x: assign(x, x > 1, x[0]),
    "scalar tensor index": lambda x: x[x.argmax()],
    "list index": lambda x: x[[0, 2]],
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "list to device": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "new_tensor": lambda x: x.new_tensor([1.0, 2.0]),
    "array to device": lambda x: torch.from_numpy(np.ones(3)).to(x.device),
    "border validation": lambda x: Bars(x[1:], x),
}
ASYNCHRONOUS_CALLS = {
    "arithmetic": lambda x: (x * 2).to(x.device, torch.float64).cumsum(0),
    "factory": lambda x: torch.full((2,), 1.0, device=x.device),
    "host tensor": lambda x: (torch.arange(3) + 1).tolist(),
    "tensor index": lambda x: x[x.argsort()],
    "scalar mask assignment": lambda x: assign(x, x > 1, 0.0),
    "output_size": lambda x: x.repeat_interleave(x.long(), output_size=6),
    "pinned copy": lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True),
    "quantities": lambda x: Bars(x[1:], x, validate_args=False).icdf(0.5),
}


@pytest.mark.parametrize("name", SYNCHRONIZING_CALLS)
def test_count_host_waits_records_synchronization(name, device):
    x = torch.arange(4.0, device=device)
    with count_host_waits(device) as waits:
        SYNCHRONIZING_CALLS[name](x)
    # On CUDA, an op with a data-dependent shape may synchronize more than once.
    assert len(waits) >= 1 if device.type == "cuda" else len(waits) == 1, waits


@pytest.mark.parametrize("name", ASYNCHRONOUS_CALLS)
def test_count_host_waits_ignores_asynchronous_call(name, device):
    x = torch.arange(4.0, device=device)
    with count_host_waits(device) as waits:
        ASYNCHRONOUS_CALLS[name](x)
    assert waits == []


def test_count_host_waits_records_location(device):
    x = torch.ones((), device=device)
    with count_host_waits(device) as waits:
        x.item()
    assert waits[0].startswith(f"{__file__}:")
