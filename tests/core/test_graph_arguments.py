"""Python numbers and dynamic batches under `torch.compile`, `torch.export` and CUDA graphs."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from bardist import Bars
from bardist._core import arrays
from conftest import needs_cuda
from samples import assert_same, make_random_bars
from synchronization import count_host_waits


def query_with_numbers(d, point, level):
    return (
        d.cdf(point),
        d.crps(point),
        d.icdf(level),
        d.interval(level),
        d.quantiles([level, 0.99]),
        d.pinball_loss(point, level),
        d.log_prob([[point], [0.5]]),
    )


def test_python_floats_do_not_recompile(device):
    d, counter = make_random_bars((3,), 9, device=device), CompileCounterWithBackend("aot_eager")

    def query(logits, point, level, temperature):
        bars = Bars(logits, d.borders, temperature=temperature)
        return *query_with_numbers(bars, point, level), bars.region(level).size

    torch.compiler.reset()
    compiled = torch.compile(query, fullgraph=True, backend=counter)
    for step in range(5):
        arguments = d.logits, step / 7 - 1, 0.03 + step / 13, 0.6 + step / 9
        assert_same(compiled(*arguments), query(*arguments))
        if step == 1:
            compile_count = counter.frame_count
    assert counter.frame_count == compile_count
    with pytest.raises(Exception, match="must lie between 0 and 1"):
        compiled(d.logits, 0.5, 90.0, 1.0)


class Scores(torch.nn.Module):
    def forward(self, logits, borders, y):
        d = Bars(logits, borders)
        scores = d.crps(y), d.icdf(0.3), d.pinball_loss(y, 0.9), d.log_prob_between(y, y + 1)
        return *scores, d.quantiles([0.1, 0.9]), d.pit(y), d.interval([[0.5], [0.8]])


@pytest.mark.parametrize("border_dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("per_row", [False, True])
def test_export_supports_a_dynamic_batch(per_row, border_dtype, device):
    def make_inputs(row_count):
        d = make_random_bars((row_count,), 9, device=device)
        borders = d.borders + torch.rand(row_count, 1, device=device) if per_row else d.borders
        return d.logits, borders.to(border_dtype), torch.randn(row_count, device=device)

    rows = {0: torch.export.Dim("rows")}
    shapes = rows, rows if per_row else None, rows
    exported = torch.export.export(Scores(), make_inputs(4), dynamic_shapes=shapes).module()
    for row_count in (1, 2, 9, 10):
        inputs = make_inputs(row_count)
        torch.testing.assert_close(exported(*inputs), Scores()(*inputs))


def test_numbers_lists_and_arrays_do_not_synchronize(device):
    d = make_random_bars((3,), 9, device=device)
    with count_host_waits(device) as waits:
        query_with_numbers(d, 0.3, 0.9)
        d.cdf([0, 1, 2]), d.icdf(np.array([0.1, 0.2, 0.3])), d.sf(np.float32(1)), d.pit(0.3)
        d.median, d.sample((2,)), d.reshape(3, 1), d.detach(), d.numpy()
        Bars(d.logits, range(10), log_weights=[0] * 9, validate_args=False)
    assert waits == []


@pytest.mark.parametrize("shape", [(3, 9), (64, 600)])
def test_region_and_log_prob_between_synchronize_once(shape, device):
    d = make_random_bars(shape[:1], shape[1], device=device)
    for call in (lambda: d.region(0.9), lambda: d.log_prob_between(0.3, [[0.30001], [2]])):
        with count_host_waits(device) as waits:
            call()
        assert len(waits) == 1, waits


def test_captured_values_are_filled_up_to_a_limit(device):
    values = torch.tensor([[0.1, -np.inf, 3], [np.nan, 1e-300, 0]], dtype=torch.float64).t()
    assert_same(arrays._fill_on_device("points", values, device), values.to(device))
    with pytest.raises(ValueError, match="points must be a CUDA tensor or have at most 256 values"):
        arrays._fill_on_device("points", torch.zeros(257), device)


@needs_cuda
def test_cuda_graph_captures_numbers_and_lists():
    d, graph = make_random_bars((3,), 9, device="cuda"), torch.cuda.CUDAGraph()
    query_with_numbers(d, 0.3, 0.9)
    with torch.cuda.graph(graph):
        actual = query_with_numbers(d, 0.3, 0.9)
    d.logits.normal_()
    query_with_numbers(d, -1.0, 0.2)  # reuses the pinned buffers of the first call
    graph.replay()
    assert_same(actual, query_with_numbers(d, 0.3, 0.9))
