"""Seeded random calls of every quantity, compared with the CPU kernels under the race check.

EMULATOR_SEEDS=100:200 runs other seeds.
"""

import math
import os
import random

import pytest
import torch

from bardist._ops.comparison import Case, find_differences, make_random_request
from bardist._ops.table import QUANTITIES

pytestmark = pytest.mark.usefixtures("against_cpu_kernels")

SEEDS = range(*map(int, os.environ.get("EMULATOR_SEEDS", "0:40").split(":")))
DTYPES = [torch.float32] * 3 + [torch.float64] * 2 + [torch.float16, torch.bfloat16]


def random_case(quantity, rng):
    buckets = rng.choice(
        [
            round(70_000 ** rng.random()),
            round(70_000 ** rng.random()),
            2 ** rng.randrange(1, 14) + rng.choice([-1, 0, 1]),
            rng.choice([1, 2, 5000, 5000, 5000, 70_000]),
        ]
    )
    values = rng.choice([1, 1, 2, 9, 33, 99, 300, 1100])
    # Each level of a shortest interval costs a pass over the row.
    values = min(values, 2 if quantity.name == "shortest_interval" else 500_000 // buckets)
    most_rows = max(min(30_000 // buckets, 2000 // values, 600), 2)
    return Case(
        row_count=rng.choice([1, rng.randint(2, most_rows), most_rows]),
        bucket_count=buckets,
        value_count=values,
        dtype=rng.choice(DTYPES),
        layout=rng.choice(["contiguous", "contiguous", "unaligned", "transposed"]),
        is_weighted=rng.random() < 0.3,
        has_per_row_borders=rng.random() < 0.3,
        tails=(rng.random() < 0.6, rng.random() < 0.6),
    )


def some(tensor, share):
    return torch.rand(tensor.shape) < share


def with_awkward_logits(request, rng):
    """Rows with empty buckets, a narrow peak whose sides underflow, one bucket, or a bad logit."""
    for row in request.logits:
        peak, kind = rng.randrange(len(row)), rng.randrange(8)
        distance = (torch.arange(len(row)) - peak).abs()
        if kind == 0:
            row[some(row, 0.5) & (distance > 0)] = -math.inf
        elif kind == 1:
            row -= distance * rng.choice([30, 2000]) / len(row)
        elif kind == 2:
            row[distance > 0] = -math.inf
        elif kind == 3:
            row[peak] = rng.choice([math.nan, math.inf])
    return request


def with_point_masses(request, rng):
    if request.borders is None:
        return request
    borders = request.borders.masked_fill(some(request.borders, 0.25), -4).cummax(-1).values
    return request._replace(borders=borders)


def with_edge_values(request, rng):
    values, op = request.argument, request.quantity.op
    if op == "rebin":
        return request._replace(argument=request.borders, columns=request.logits.shape[-1])
    if op in ("invert", "evaluate"):
        edges = [0, 1] if op == "invert" else [*request.borders.flatten()[:9], math.inf, -math.inf]
        values[some(values, 0.2)] = rng.choice(edges)
        values[some(values, 0.01)] = math.nan
    return request


def with_other_strides(request, rng):
    if request.quantity.op not in ("invert", "evaluate"):
        return request
    values = request.argument.to(rng.choice([torch.float32, torch.float64]))
    return request._replace(argument=rng.choice([values[0], values.T.contiguous().T]))


def with_other_dtypes(request, rng):
    def cast(tensor):
        return None if tensor is None else tensor.to(rng.choice([torch.float32, torch.float64]))

    return request._replace(borders=cast(request.borders), log_weights=cast(request.log_weights))


def with_unaligned_vectors(request, rng):
    def shift(tensor):
        return None if tensor is None else torch.cat([tensor[..., :1], tensor], -1)[..., 1:]

    return request._replace(borders=shift(request.borders), log_weights=shift(request.log_weights))


CHANGES = [
    with_awkward_logits,
    with_point_masses,
    with_edge_values,
    with_other_strides,
    with_other_dtypes,
    with_unaligned_vectors,
]


@pytest.mark.parametrize("name", QUANTITIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_call_matches_the_cpu_kernels(name, seed, switch_device, monkeypatch):
    switch_device()
    rng = random.Random(f"{name} {seed}")
    # The limits of an H100, a consumer GPU and Turing, and ones that leave little shared memory.
    monkeypatch.setenv("EMULATOR_SHARED_KB", rng.choice(["227", "99", "99", "64", "48", "33"]))
    monkeypatch.setenv("EMULATOR_MULTIPROCESSORS", rng.choice(["1", "2", "3", "132"]))
    case = random_case(QUANTITIES[name], rng)
    request = make_random_request(QUANTITIES[name], case, torch.manual_seed(rng.getrandbits(32)))
    changes = [change for change in CHANGES if rng.random() < 0.4]
    for change in changes:
        request = change(request, rng)
    print(case, *(change.__name__ for change in changes))
    assert list(find_differences(request, case.layout, "cpu")) == []
