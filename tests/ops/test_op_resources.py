"""The ops' use of memory, threads, CUDA streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bardist import Bars
from bardist._ops.launch import EMULATES_CUDA
from conftest import needs_cuda
from peak_memory import measure_peak_increase, needs_linux
from samples import METHODS, assert_same, make_random_bars


@needs_linux
@pytest.mark.skipif(EMULATES_CUDA, reason="the emulator allocates device memory on the host")
def test_gradient_is_only_allocation_of_logits_size():
    setup = """
        import torch, bardist
        from samples import METHODS

        def run_methods(logits, requires_grad):
            for name in ("quantiles", "crps", "log_prob", "variance", "rsample"):
                d = bardist.Bars(logits.requires_grad_(requires_grad), range(2001))
                result = METHODS[name](d)
                if requires_grad:
                    torch.autograd.grad(result.sum(), logits)

        torch.set_num_threads(2)
        logits = torch.randn(8000, 2000)
        for requires_grad in (False, True):
            run_methods(logits[:100].detach(), requires_grad)
    """
    forward, backward = measure_peak_increase(
        setup, "run_methods(logits, False)", "run_methods(logits, True)"
    )
    logit_bytes = 8000 * 2000 * 4
    assert forward < 0.2 * logit_bytes
    assert 0.8 * logit_bytes < backward < 1.2 * logit_bytes


def test_concurrent_calls_match_sequential_calls(device):
    batches = [make_random_bars((40,), 2000 + i, device=device) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(METHODS["crps"], batches))
    assert_same(actual, list(map(METHODS["crps"], batches)))


def test_offsets_beyond_int32_are_addressed(device):
    # Rows that overlap in memory reach the offsets of a huge tensor; only three are ever touched.
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    logits = storage.as_strided((3, 1000), (2**30 + 500, 1))
    d = make_random_bars((3,), 1000, torch.bfloat16, device)
    logits.copy_(d.logits)
    assert_same(Bars(logits, d.borders).median, d.median)


@needs_cuda
def test_cuda_tensor_beyond_int32_elements_is_processed():
    d = make_random_bars((1,), 5000, torch.bfloat16, "cuda")
    logits = d.logits.repeat(2**31 // 5000 + 2, 1).requires_grad_()
    scores = Bars(logits, d.borders).log_prob(0.1)
    (gradient,) = torch.autograd.grad(scores.sum(), logits)
    assert (scores == d.log_prob(0.1)).all()
    assert torch.equal(gradient[-1], gradient[0])


@needs_cuda
def test_cuda_side_stream_is_used():
    d = make_random_bars((2000,), 5000, device="cuda")
    expected, stream = Bars(d.logits * 2, d.borders).crps(0.1), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        actual = Bars(d.logits * 2, d.borders, validate_args=False).crps(0.1)
    stream.synchronize()
    assert_same(actual, expected)


@needs_cuda
def test_cuda_graph_replay_draws_new_values():
    d = make_random_bars((8,), 5000, device="cuda")
    d.sample((4,)), d.crps(0.1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        draws, score = d.sample((4,)), d.crps(0.1)
    graph.replay()
    first = draws.clone()
    d.logits.mul_(2)
    graph.replay()
    assert_same(score, d.crps(0.1))
    d.logits.div_(2)
    graph.replay()
    assert not torch.equal(draws, first)
