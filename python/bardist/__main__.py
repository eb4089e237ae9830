"""`python -m bardist`: reports the build's capabilities, and checks each device's results."""

import math
import sys

import torch

import bardist
from bardist import _C
from bardist._ops import launch
from bardist._ops.comparison import find_all_differences
from bardist._ops.table import QUANTITIES


def _check_known_quantile(device: str) -> bool:
    logits = torch.tensor([0, math.log(2), 0], device=device)
    quantile = bardist.Bars(logits, [-2, -1, 1, 2]).icdf(0.125).item()
    is_correct = math.isclose(quantile, -2, rel_tol=1e-6)
    verdict = "as expected" if is_correct else "but should be -2"
    print(f"icdf(0.125) on {device}: {quantile:.6f}, {verdict}")
    return is_correct


def _check_against_cpu(device: str) -> bool:
    differences = list(find_all_differences(device))
    verdict = "NOT the same as on the CPU" if differences else "the same as on the CPU"
    print(f"{len(QUANTITIES)} quantities and their gradients on {device}: {verdict}")
    for difference in differences:
        print(f"  {difference}")
    return not differences


def _report_gpus() -> dict[str, bool]:
    """Returns for each GPU whether the kernels can run on it."""
    usable = {}
    for gpu in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        reason = launch.why_cuda_is_unusable(gpu)
        verdict = "can run" if reason is None else f"cannot run: {reason}"
        print(f"GPU kernels on cuda:{gpu} ({torch.cuda.get_device_name(gpu)}): {verdict}")
        usable[f"cuda:{gpu}"] = reason is None
    if not usable:
        reason = "torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA"
        print(f"GPU kernels: cannot run: {reason}")
    return usable


def main() -> int:
    names = _C.INSTRUCTION_SETS
    print(f"bardist {bardist.__version__}, torch {torch.__version__}")
    print(f"Instruction set: {names[launch.INSTRUCTION_SET]} (of {', '.join(names)})")
    print(f"Threads: {torch.get_num_threads()}")
    print(f"CUDA architectures: {_C.CUDA_ARCHITECTURES or 'none'}")
    gpus = _report_gpus()

    devices = ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]
    verdicts = [_check_known_quantile(device) for device in devices]
    verdicts += [_check_against_cpu(gpu) for gpu, has_kernels in gpus.items() if has_kernels]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
