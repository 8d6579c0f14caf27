"""No read or write crosses a call that orders memory. A stand-in for another stream's work
changes or looks at a tensor inside that call, so a step on the wrong side gives another value."""

from types import SimpleNamespace

import pytest
import torch

import firesteel
from firesteel.compat.releases import RELEASE
from firesteel.ir.program import Call, Kernel
from tests.eager import assert_same
from tests.lowered import CPU, GPU, plain_graphs, scheduled

landing = []  # the tensors that a wait adds one to


def land(*_arguments):
    for tensor in landing:
        tensor.data.add_(1)


@torch.library.custom_op("barriers::wait", mutates_args=())
def wait(slot: int) -> None:
    land()


@torch.library.custom_op("barriers::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


wait.register_fake(lambda slot: None)
double.register_fake(torch.empty_like)
torch.fx.has_side_effect(torch.ops.barriers.wait.default)
WAITS = {"custom": lambda: wait(0)}
if RELEASE >= (2, 10):  # Until then, Dynamo has no ops for streams.
    from torch._dynamo.variables import streams

    WAITS["event"] = lambda: torch.ops.streams.wait_event(1, 0)


def later_read(x, w, barrier):
    early = x.sin()
    barrier()
    return early, x * w


def earlier_read(x, w, barrier):
    early = w.cos()
    barrier()
    return early + x


def earlier_copy_for_the_library(x, w, barrier):
    early = w.clone()
    barrier()
    return (early.logcumsumexp(0) + x,)


def rows_on_both_sides(x, w, barrier):
    early = w.amax(1)
    barrier()
    return early, (w + x).amin(1)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    if "event" in WAITS:
        event, stream = SimpleNamespace(wait=land), SimpleNamespace(wait_event=land)
        monkeypatch.setattr(streams, "_get_event_by_index", lambda _: event)
        monkeypatch.setattr(streams, "_get_stream_by_index", lambda _: stream)
    yield
    landing.clear()


@pytest.mark.parametrize("kind", WAITS)
@pytest.mark.parametrize(
    "program", [later_read, earlier_read, earlier_copy_for_the_library, rows_on_both_sides]
)
def test_a_read_stays_on_its_side(randn, program, kind):
    x, start, compiled = randn(40, 64), randn(40, 64), firesteel.compile(program, strict=True)
    compiled(x, start, WAITS[kind])  # Tracing may run the wait, too.
    results = []
    for function in program, compiled:
        landing[:] = [start.clone()]
        results.append(function(x, landing[0], WAITS[kind]))
    assert_same(*results, atol=1e-4, rtol=1e-4)


def kinds_of_steps(function, device=CPU):
    ((graph, _, _),) = plain_graphs(
        function, torch.randn(40, 64), torch.randn(40, 64), device=device
    )
    steps = scheduled(graph, device).steps
    return [type(step) for step in steps if isinstance(step, Kernel) or step.origin]


def test_a_batch_does_not_reach_across():
    def step(x, w):
        first = torch._foreach_sin([x, x.t()])
        wait(0)
        return first, torch._foreach_sin([w])

    assert kinds_of_steps(step, GPU)[-2:] == [Call, Kernel]


def test_memory_from_before_is_not_written_over():
    def step(x, w):
        early = x.exp().sin()
        wait(0)
        return early * w

    ((graph, _, _),) = plain_graphs(step, torch.randn(40, 64), torch.randn(40, 64))
    before, after = scheduled(graph, CPU).kernels
    assert set(before.writes).isdisjoint(after.writes)


@pytest.mark.parametrize("call", [double, torch.rand_like])
def test_pure_and_random_calls_are_no_barriers(call):
    assert kinds_of_steps(lambda x, w: (x.sin(), call(w), x * w)).count(Kernel) == 1
