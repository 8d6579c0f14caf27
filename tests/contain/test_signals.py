"""An error from a signal's handler reaches the program as it is, and is nobody's fault."""

import contextlib
import faulthandler
import itertools
import signal

import pytest
import torch

import firesteel
from firesteel.capture import partition
from firesteel.contain.signals import passing_signals
from firesteel.driver import pipeline
from firesteel.runtime import launcher, plan
from firesteel.targets import tensors
from tests.programs import assert_close, leaf

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")


def time_is_up(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # as a handler that must run only once does
    raise TimeoutError(f"a real tensor holds {torch.ones(2).sum().item()}")


@pytest.fixture(autouse=True)
def handler():
    before = signal.signal(signal.SIGUSR1, time_is_up)
    yield
    signal.signal(signal.SIGUSR1, before)


def interrupt():
    signal.raise_signal(signal.SIGUSR1)


def step(x):
    return (x.sin() * 2).logcumsumexp(0).tanh()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "skipped"),
    [
        (torch._dynamo.output_graph.OutputGraph, "compile_subgraph", 0),
        (partition, "_skip_detaches", 0),
        (pipeline, "lower", 0),
        (pipeline, "start_building", 0),
        (plan, "_by_unit", 0),
        (pipeline, "lower", 1),
    ],
    ids=["capture", "autograd", "lowering", "building", "waiting", "backward"],
)
def test_while_compiling(owner, name, skipped, strict, monkeypatch):
    original, calls = getattr(owner, name), itertools.count()

    def interrupted(*args, **kwargs):
        if next(calls) == skipped:
            with contextlib.suppress(Exception):  # as much of torch's code does
                interrupt()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)
    compiled, x = firesteel.compile(step, strict=strict), leaf(5)
    with pytest.raises(TimeoutError, match="a real tensor holds 2"):
        compiled(x).sum().backward()
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, step)))
    assert not firesteel.report().to_dict()["fallbacks"]


@pytest.mark.parametrize("skipped", [0, 1], ids=["forward", "backward"])
def test_between_the_kernels_of_a_later_call(skipped, monkeypatch):
    waiting, conform = [], tensors.conform

    def interrupted(*args):
        if waiting and torch._C._current_graph_task_id() >= skipped - 1:
            waiting.pop()()
        return conform(*args)

    monkeypatch.setitem(launcher._HELPERS, "CONFORM", interrupted)
    compiled, x = firesteel.compile(step), leaf(5)
    compiled(x).sum().backward()
    waiting.append(interrupt)
    with pytest.raises(TimeoutError):
        compiled(x).sum().backward()
    assert not firesteel.report().to_dict()["fallbacks"]


def test_handlers_are_afterwards_as_they_were(tmp_path):
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        with passing_signals():
            assert signal.getsignal(signal.SIGUSR1) is not time_is_up
        interrupt()
        faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "stacks").read_text()
    assert signal.getsignal(signal.SIGUSR1) is time_is_up
