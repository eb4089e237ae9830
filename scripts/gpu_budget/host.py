"""Asks the real launcher, in host.cu, what it would launch on an H100."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from gpu_budget.compiler import LIBRARY, LISTING
from gpu_budget.interpreter.launch import Launch
from gpu_budget.interpreter.memory import Memory, uninitialised
from gpu_budget.interpreter.sass import RESERVED_SHARED_BYTES, Function, parse
from gpu_budget.interpreter.threads import WARP

_Shape = POINTER(ctypes.c_uint * 3)
_ResidentBlocks = CFUNCTYPE(c_int, c_char_p, c_int, c_size_t)
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Launch = CFUNCTYPE(None, c_char_p, _Shape, _Shape, c_size_t, POINTER(c_void_p))


class _Callbacks(ctypes.Structure):
    _fields_ = (("resident_blocks", _ResidentBlocks), ("launch", _Launch))


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int64), ("row_stride", c_int64))


class Request(ctypes.Structure):
    _fields_ = (
        ("quantity", c_char_p),
        *((name, c_int64) for name in ("rows", "buckets", "columns", "accumulate")),
        *((name, c_double) for name in ("temperature", "scale")),
        *((name, Matrix) for name in ("logits", "borders", "log_weights", "argument")),
        *((name, Matrix) for name in ("result", "grad_logits")),
    )


def resident_blocks(function: Function, threads: int, dynamic_shared_bytes: int) -> int:
    """How many blocks an H100's multiprocessor holds. Each quarter of it has 16,384 registers."""
    warps = -(-threads // WARP)
    registers = -(-function.registers // 8) * 8 * WARP
    shared = RESERVED_SHARED_BYTES + function.static_shared_bytes + dynamic_shared_bytes
    by_shared = 228 * 1024 // (-(-shared // 128) * 128)
    return min(32, 64 // warps, 16384 // registers * 4 // warps, by_shared)


class Host:
    def __init__(self, directory: Path) -> None:
        self.functions, self.variables = parse((directory / LISTING).read_text(), Memory.VARIABLES)
        self.library = ctypes.CDLL(str(directory / LIBRARY))
        self.library.run.argtypes = POINTER(Request), _Allocate
        self.library.run.restype = ctypes.c_bool

    def launches(self, request: Request, memory: Memory) -> list[Launch]:
        """In their order. This adds the workspace that they need to the memory."""
        launches = []

        def resident(name: bytes, threads: int, shared_bytes: int) -> int:
            return resident_blocks(self.functions[name.decode()], threads, shared_bytes)

        def record(name: bytes, grid: Any, block: Any, shared_bytes: int, pointers: Any) -> None:
            function = self.functions[name.decode()]
            sizes = (size for _, size in function.parameters)
            values = [ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes)]
            launches.append(Launch(function, tuple(grid[0]), tuple(block[0]), shared_bytes, values))

        callbacks = _Callbacks(_ResidentBlocks(resident), _Launch(record))
        self.library.set_callbacks(ctypes.byref(callbacks))
        allocate = _Allocate(lambda _, size: memory.allocate("workspace", uninitialised(size)))
        if not self.library.run(request, allocate) or not launches:
            raise RuntimeError("the launcher failed")
        memory.place(Memory.VARIABLES, "variables", np.frombuffer(self.variables, np.uint8))
        return launches
