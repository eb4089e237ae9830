"""Runs a case in the interpreter, checks its results, and finds the cost of one row."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_budget.cases import Case
from gpu_budget.example import DISTINCT_ROWS, Example
from gpu_budget.host import Host, Matrix, Request
from gpu_budget.interpreter.block import Block
from gpu_budget.interpreter.launch import Launch
from gpu_budget.interpreter.memory import Memory, Region
from gpu_budget.interpreter.sass import InterpreterError
from gpu_budget.interpreter.threads import Counts

_LARGE_BATCH = 100_000
_ROWS_AVERAGED = 4
# A relative error in the masses is an absolute one in these.
_LOGARITHMS = ("log_prob", "entropy")
# In the order of `Dtype` in csrc/core/call.h.
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64)


class Measurement(NamedTuple):
    launch: Launch
    buckets: int
    counts: dict[str, dict[int, float]]  # for one row: by what was counted, then by instruction

    def of(self, what: str) -> dict[int, float]:
        return self.counts.get(what, {})

    def total(self, what: str) -> float:
        return sum(self.of(what).values())


def measure(host: Host, case: Case, buckets: int) -> Measurement:
    """What a row adds to a block's work. A block that takes few rows shares out its start, too."""
    example = Example(case, buckets)
    large = _Call(host, example, _LARGE_BATCH)
    launch = large.launches[-1]
    if (1 + _ROWS_AVERAGED) * launch.blocks <= _LARGE_BATCH:
        rows_before, before = _Call(host, example, launch.blocks).run(1)
        rows, counts = _Call(host, example, (1 + _ROWS_AVERAGED) * launch.blocks).run(1)
        rows -= rows_before
        for what, by_instruction in before.items():
            counts[what].subtract(by_instruction)
    else:
        rows, counts = large.run(_ROWS_AVERAGED)
    a_row = {what: {i: n / rows for i, n in each.items() if n} for what, each in counts.items()}
    return Measurement(launch, buckets, a_row)


class _Call:
    def __init__(self, host: Host, example: Example, rows: int) -> None:
        self.example, self.rows, self.memory = example, rows, Memory()
        names = ("logits", "borders", "log_weights", "argument", "result", "grad_logits")
        matrices = {name: self._matrix(name, getattr(example, name)) for name in names}
        request = Request(
            quantity=example.case.quantity.encode(),
            rows=rows,
            buckets=example.logits.shape[1],
            columns=example.columns,
            accumulate=example.accumulate,
            temperature=example.temperature,
            scale=example.scale,
            **matrices,
        )
        self.launches = host.launches(request, self.memory)
        output = "grad_logits" if example.case.backward else "result"
        self.output: Region = self.memory.regions[matrices[output].data]
        self.output_dtype: torch.dtype = getattr(example, output).dtype

    def run(self, least_rows: int) -> tuple[int, Counts]:
        """Fill the tables, and run the first blocks. Returns how many rows those took."""
        *table_launches, launch = self.launches
        for tables in table_launches:
            for index in range(tables.blocks):
                Block(tables, index, self.memory, defaultdict(Counter)).run()
        counts: Counts = defaultdict(Counter)
        row_bytes = len(self.output.data) // DISTINCT_ROWS
        for index in itertools.count():
            Block(launch, index, self.memory, counts).run()
            if not self.output.written:
                raise InterpreterError("the kernel wrote no result")
            rows = np.unique(np.concatenate(self.output.written) // row_bytes).tolist()
            if len(rows) >= least_rows:
                break
        for row in rows:
            self._check(row)
        return len(rows), counts

    def _check(self, row: int) -> None:
        results = torch.from_numpy(self.output.data).view(self.output_dtype)
        actual = results.view(DISTINCT_ROWS, -1)[row % DISTINCT_ROWS].float()
        expected = self.example.expected(row)
        limits = torch.finfo(self.output_dtype)
        relative = max(limits.eps, 1e-5)
        # A gradient's entries are differences, so the small ones inherit the large ones' errors.
        absolute = 1e-6 * expected.abs().max() + limits.tiny * limits.eps
        absolute = absolute + 1e-6 * self.example.sensitivity(row)
        if self.example.case.quantity in _LOGARITHMS and not self.example.case.backward:
            relative, absolute = 4e-6, torch.tensor(4e-6)
        wrong = ~((actual - expected).abs() <= relative * expected.abs() + absolute)
        if wrong.any():
            column = int(wrong.nonzero()[0])
            raise InterpreterError(
                f"row {row} differs from the CPU's in {int(wrong.sum())} columns; in column "
                f"{column} it is {actual[column]:.9g}, not {expected[column]:.9g}"
            )

    def _matrix(self, name: str, tensor: Tensor | None) -> Matrix:
        if tensor is None:
            return Matrix()
        row_stride = tensor.shape[1] if tensor.ndim == 2 else 0
        size = self.rows * row_stride * tensor.itemsize
        address = self.memory.allocate(name, tensor.contiguous().view(torch.uint8).numpy(), size)
        return Matrix(address, _DTYPES.index(tensor.dtype), row_stride)
