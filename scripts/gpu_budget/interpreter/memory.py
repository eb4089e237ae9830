"""The address space: separate regions, so that every access has a name and is checked."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from gpu_budget.interpreter.sass import InterpreterError

type Array = npt.NDArray[Any]

# The bits of an address above these give its region.
REGION_BITS = 40


@dataclass
class Region:
    """Where `size` exceeds the data, the data repeat: a few rows represent a large batch."""

    name: str
    data: Array  # bytes
    size: int
    written: list[Array] = field(default_factory=list)  # offsets

    def load(self, offsets: Array, width: int) -> Array:
        """`[len(offsets), width]` bytes."""
        return self.data[self._get_indices(offsets, width)]

    def store(self, offsets: Array, values: Array) -> None:
        self.data[self._get_indices(offsets, values.shape[1])] = values
        self.written.append(offsets)

    def _get_indices(self, offsets: Array, width: int) -> Array:
        bad = (offsets < 0) | (offsets + width > self.size) | (offsets % width != 0)
        if bad.any():
            raise InterpreterError(
                f"{width} bytes at offset {offsets[bad][0]} of {self.name}, which has {self.size}, "
                "are misaligned or out of bounds"
            )
        indices: Array = (offsets[:, None] + np.arange(width)) % len(self.data)
        return indices


def uninitialised(size: int) -> Array:
    """Bytes that read as NaN, so that a result which depends on them is wrong."""
    return np.full(size, 0xFF, np.uint8)


class Memory:
    # The generic base address of each space.
    SHARED, LOCAL, PARAMETERS, VARIABLES = (index << REGION_BITS for index in range(1, 5))

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}

    def allocate(self, name: str, values: Array, size: int | None = None) -> int:
        """Copy the values to a new region, and return its address."""
        address = max([self.VARIABLES, *self.regions]) + (1 << REGION_BITS)
        self.place(address, name, values, size)
        return address

    def place(self, address: int, name: str, values: Array, size: int | None = None) -> None:
        data = values.flatten().view(np.uint8)
        self.regions[address] = Region(name, data, size or len(data))

    def split(self, addresses: Array) -> list[tuple[Region, Array, Array]]:
        """Each region that the addresses reach, which of them do, and their offsets in it."""
        starts = addresses >> REGION_BITS << REGION_BITS
        parts = []
        for start in set(starts.tolist()):
            inside = starts == start
            if start not in self.regions:
                raise InterpreterError(f"no region contains the address {addresses[inside][0]:#x}")
            parts.append((self.regions[start], inside, addresses[inside] - start))
        return parts
