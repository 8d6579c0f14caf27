"""The libraries' own kernels are replayed at new addresses, and no memory stays behind."""

import gc
import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from firesteel.targets.cuda.graphs import pool, recorder, sequence
from firesteel.targets.cuda.graphs.recorder import CudaRecorder
from tests.runtime.replay.layers import CLOSE, layers, strictly

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def launches(monkeypatch, caplog):
    """For each replay, whether it was a graph."""
    seen, launch = [], sequence.LaunchSequence.__call__

    def counted(replay, *arguments):
        launch(replay, *arguments)
        seen.append(replay._graph is not None)

    caplog.set_level(logging.WARNING, "firesteel.progress")  # A slow compile is no refusal.
    caplog.set_level(logging.INFO, recorder.__name__)
    monkeypatch.setattr(sequence.LaunchSequence, "__call__", counted)
    return seen


def indices(x, high):
    return (x.detach().float().abs() * 1e4).long() % high


def convolve(x, w):
    return F.conv2d(x, w / 8, padding=1)


def last_channels(x):
    return x.contiguous(memory_format=torch.channels_last)


# A function, and the shape of each argument.
CALLS = {
    "one_row": (lambda x, w: x @ w.t(), [(1, 4096), (512, 4096)]),
    "large": (lambda x, w, b: F.linear(x, w, b), [(2048, 1024), (3072, 1024), (3072,)]),
    "long_sums": (lambda x, w: x.t() @ w, [(8192, 16), (8192, 320)]),
    "odd": (lambda x, w: x @ w, [(77, 333), (333, 1001)]),
    "batched": (lambda x, w: x @ w, [(12, 128, 64), (12, 64, 128)]),
    "convolution": (convolve, [(2, 64, 32, 32), (64, 64, 3, 3)]),
    "channels_last": (
        lambda *a: convolve(*map(last_channels, a)),
        [(2, 64, 64, 64), (32, 64, 3, 3)],
    ),
    "attention": (F.scaled_dot_product_attention, [(2, 8, 512, 64)] * 3),
    "embedding": (lambda x, w: F.embedding(indices(x, 300), w), [(8, 1024), (300, 64)]),
    "sorting": (lambda x: x.float().sort().values + x.float().topk(5).values.sum(), [(4, 5000)]),
    "scatter": (lambda x: x.float().scatter_add(1, indices(x, 64), x.float()), [(8, 64)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_a_library_call_and_its_gradient(randn, launches, caplog, name, dtype):
    call, shapes = CALLS[name]

    def function(*inputs):
        """With library calls beside it, so that there is enough to record."""
        result = call(*inputs).float()
        return result.flatten()[:64].logcumsumexp(0).sin().logcumsumexp(0), result

    compiled, held = strictly(function), []
    for _ in range(5):
        inputs = [randn(*shape, dtype=dtype, grad=True) for shape in shapes]
        held.append(inputs)  # so that the next ones lie elsewhere
        runs = []
        for each in (compiled, function):
            summary, result = each(*inputs)
            loss = result.square().mean().sqrt() * 64 + summary.sum() * 0
            found = torch.autograd.grad(loss, inputs, allow_unused=True)
            runs.append([result, *(gradient for gradient in found if gradient is not None)])
        for got, wanted in zip(*runs, strict=True):
            assert (got - wanted).float().norm() <= 5e-3 * wanted.float().norm()
    assert not caplog.messages and sum(launches) >= 2 * 3


def test_a_template_that_misses_an_address_fails_its_trial(randn, launches, caplog, monkeypatch):
    def commands_for(cuda, node, relocations):
        wrong = [each._replace(slot=0) if each.slot == 1 else each for each in relocations]
        return original(cuda, node, wrong)

    def products(x, w):
        return ((x @ w).sin() @ w).cos()

    original = CudaRecorder._commands_for
    monkeypatch.setattr(CudaRecorder, "_commands_for", commands_for)
    x, w, compiled = randn(16, 16), randn(16, 16), strictly(products)
    for _ in range(5):
        torch.testing.assert_close(compiled(x, w), products(x, w), **CLOSE)
    assert "gave other results" in caplog.text and not any(launches)


def test_intermediates_of_over_512_mebibytes(gpu, randn, launches):
    def loss(x, w):
        return (x @ w).logsumexp(-1).logcumsumexp(0)

    x, w, compiled = randn(2048, 32), randn(32, 70_000), strictly(loss)
    for _ in range(4):
        torch.testing.assert_close(compiled(x, w), loss(x, w), **CLOSE)
    assert sum(launches) == 2


def test_without_room_for_a_graph_the_commands_are_launched_in_turn(randn, launches):
    x, w, compiled = randn(256, 256).half(), randn(256, 256).half(), strictly(layers)
    expected, *_ = [compiled(x, w) for _ in range(3)]
    sequence.drop_graphs()
    launches.clear()
    results = [compiled(x.clone(), w) for _ in range(300)]
    assert all(torch.equal(result, expected) for result in results)
    assert launches == [False] * 256 + [True] * 44


def test_under_deterministic_algorithms(randn, launches, caplog):
    def function(x, w):
        return convolve(convolve(x, w).sin(), w).cos()

    x, w, compiled = randn(2, 16, 8, 8), randn(16, 16, 3, 3), strictly(function)
    torch.use_deterministic_algorithms(True)
    try:
        first, *later = [compiled(x.clone(), w) for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(each, first) for each in later)
    assert not caplog.messages and sum(launches) == 2


def test_a_call_runs_no_more_python_for_more_weights(randn, launches):
    def chain(x, weights):
        for weight in weights:
            x = x @ weight
        return x.sin()

    def python_calls(count):
        x, weights, events = randn(4, 16), [randn(16, 16) / 4 for _ in range(count)], []
        compiled = strictly(chain)
        for _ in range(5):
            compiled(x, weights)
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        try:
            compiled(x, weights)
        finally:
            sys.setprofile(None)
        return len(events)

    assert python_calls(400) < 1.2 * python_calls(10) and sum(launches) == 2 * 4


def test_a_users_own_graph_keeps_its_workspace(randn, launches):
    x, w, stream = randn(16, 8192).half(), randn(8192, 64).half(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = x @ w
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        product = x @ w
    for rows in (8, 24):
        y, v, compiled = randn(rows, 16), randn(16, 16), strictly(layers, dynamic=False)
        for _ in range(5):
            torch.testing.assert_close(compiled(y, v), layers(y, v), **CLOSE)
    with torch.cuda.stream(stream):
        bystanders = [torch.zeros(32 << 20, dtype=torch.uint8, device=x.device) for _ in range(2)]
        graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(product, expected) and not any(each.any() for each in bystanders)
    assert sum(launches) == (6 if torch.cuda.get_allocator_backend() == "native" else 0)
    del graph
    gc.collect()


def test_a_users_memory_history_goes_on(randn, launches):
    if torch.cuda.get_allocator_backend() != "native":
        pytest.skip("this allocator keeps none")
    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    torch.cuda.memory._record_memory_history(context=None)
    try:
        for _ in range(4):
            torch.testing.assert_close(compiled(x, w), layers(x, w), **CLOSE)
        assert torch._C._cuda_isHistoryEnabled() and sum(launches) == 2
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_the_pool_of_cudamallocasync_is_changed_only_during_a_replay(randn, monkeypatch):
    if torch.cuda.get_allocator_backend() != "cudaMallocAsync":
        pytest.skip("this allocator has no such pool")

    def launch(graph, stream):
        during.append(pool.is_opportunistic(own))
        original(graph, stream)

    own, during, original = pool.default_pool(0), [], sequence._Graph.launch
    monkeypatch.setattr(sequence._Graph, "launch", launch)
    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    for _ in range(4):
        torch.testing.assert_close(compiled(x, w), layers(x, w), **CLOSE)
        assert pool.is_opportunistic(own)
    with pool.reusing_in_stream_order(own):  # as a user or another thread may have it
        compiled(x, w)
        assert not pool.is_opportunistic(own)
    assert during == [False] * 3 and pool.is_opportunistic(own)


@pytest.mark.parametrize("leave", ["del model, compiled", "model.cpu()"])
def test_all_memory_is_given_back(leave):
    source = f"""
import gc, torch, firesteel
from firesteel.targets.cuda.graphs import sequence
layers = [(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Dropout()) for _ in range(4)]
model = torch.nn.Sequential(*(each for layer in layers for each in layer)).cuda()
compiled = firesteel.compile(model, strict=True)
del layers
for _ in range(5):
    compiled(torch.randn(64, 256, device="cuda")).sum().backward()
assert len(sequence._with_graphs) == 2
{leave}
gc.collect()
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() == 0, torch.cuda.memory_reserved()
"""
    ended = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
