from collections.abc import Mapping
from typing import Any

from torch import Tensor

CUDA_ARCHITECTURES: str
INSTRUCTION_SETS: list[str]
MAX_BUCKETS: int
QUANTITIES: list[dict[str, Any]]

def run_on_cpu(call: Mapping[str, object], instruction_set: int, threads: int, /) -> None: ...
def run_on_cuda(
    call: Mapping[str, object], device: int, stream: int, workspace: Tensor | None, /
) -> int: ...
def borders_are_valid(borders: Tensor, rows: int, count: int, /) -> bool: ...
def why_cuda_is_unusable(device: int, /) -> str | None: ...
