"""One launch of a kernel, as the CUDA runtime receives it."""

import math
from typing import NamedTuple

from gpu_budget.interpreter.sass import Function


class Launch(NamedTuple):
    function: Function
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    arguments: list[bytes]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def shared_bytes(self) -> int:
        return self.function.static_shared_bytes + self.dynamic_shared_bytes
