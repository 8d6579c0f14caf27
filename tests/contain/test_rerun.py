"""A handler for a lack of memory costs nothing until memory runs out, and then gets its error."""

import pytest
import torch

import firesteel
from firesteel.contain import rerun
from tests.programs import compare, matches_eager

NoRoom = torch.OutOfMemoryError
TOO_MANY = 2**55  # No machine has the addresses for these.


@torch.library.custom_op("firesteel_tests::hog", mutates_args=())
def hog(x: torch.Tensor, is_short: torch.Tensor) -> torch.Tensor:
    if is_short:
        raise NoRoom("CUDA out of memory. Tried to allocate 2.00 GiB")
    return x * 2


hog.register_fake(lambda x, _: torch.empty_like(x))
hog.register_autograd(lambda _, gradient: (gradient * 2, None))
ENOUGH, SHORT = torch.tensor(False), torch.tensor(True)


def attend(x, is_short):
    try:
        return hog(x.sin(), is_short)
    except NoRoom:
        return x.cos()


def layers(x, is_short):
    for _ in range(4):
        x = attend(x + 1, is_short) * 3
    return x


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_handler_breaks_no_graph(fullgraph):
    report, _ = compare(lambda compile: compile(layers, fullgraph=fullgraph)(torch.ones(3), ENOUGH))
    assert (report["graphs"], report["graph_breaks"]) == (1, [])


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "memory", [(SHORT, ENOUGH), (ENOUGH, SHORT, ENOUGH)], ids=["first", "later"]
)
def test_the_handler_gets_its_error_and_later_calls_are_compiled(memory, fullgraph):
    def program(compile):
        compiled, x = compile(layers, fullgraph=fullgraph), torch.randn(3, requires_grad=True)
        results = [compiled(x, each) for each in memory]
        return results, [torch.autograd.grad(each.sum(), x) for each in results]

    report, _ = compare(program, rules=["no_memory"], needs=["Handlers.at_op"])
    assert (report["graphs"], report["recompiles"]) == (2, [])


@matches_eager(rules=["no_memory"])
def test_the_cpus_allocator_raises_a_plain_error(compile):
    def spread(x, count):
        try:
            return (x * 2).repeat(count)
        except RuntimeError as error:
            return "allocate" in str(error)

    return [compile(spread, dynamic=True)(torch.ones(4), count) for count in (3, TOO_MANY, 5)]


@matches_eager(rules=["no_memory"])
def test_writes_draws_and_side_effects_happen_once(compile):
    def step(x, total, log, is_short):
        log.append(len(log) > 99)
        total += 1
        with torch.no_grad():
            return attend(x + total + torch.rand(3), is_short)

    compiled, total, log = compile(step), torch.zeros(3), []
    results = [compiled(torch.ones(3), total, log, each) for each in (ENOUGH, SHORT, ENOUGH)]
    return results, total, log, torch.rand(1), torch.is_grad_enabled()


@matches_eager(rules=["no_memory"])
def test_only_the_frame_after_a_break_is_run_again(compile):
    def step(x, is_short):
        beginnings.add_(1)
        x = attend(x, torch.tensor(False))
        torch._dynamo.graph_break()
        return attend(x, is_short) + 1

    beginnings = torch.zeros(())
    return [compile(step)(torch.ones(3), each) for each in (ENOUGH, SHORT)], beginnings


@matches_eager(rules=["no_memory"])
def test_every_kind_of_argument_and_variable_is_handed_on(compile):
    def step(x, /, shift, *more, is_short, scale=2, **named):
        nonlocal calls
        calls += 1
        inner = x * scale
        add = lambda: inner + shift + more[1] + named["x"] + outer  # noqa: E731
        return attend(add(), is_short)

    calls, outer, x = 0, torch.randn(3), torch.randn(3)
    return [compile(step)(x, 1, 2, 3, is_short=each, x=4) for each in (ENOUGH, SHORT)], calls


def test_an_error_that_the_handler_passes_on_reaches_the_caller():
    def fussy(x, is_short):
        try:
            return hog(x.sin(), is_short)
        except NoRoom as error:
            raise ValueError("use a smaller batch") from error

    with pytest.raises(ValueError, match="smaller batch") as raised:
        firesteel.compile(fussy, strict=True)(torch.ones(3), SHORT)
    assert type(raised.value.__cause__) is NoRoom


def test_where_writes_are_too_large_to_undo_the_graph_breaks(monkeypatch):
    def step(cache, is_short):
        cache += 1
        return attend(cache * 2, is_short)

    def program(compile):
        cache = torch.zeros(3)
        return [compile(step)(cache, each) for each in (ENOUGH, SHORT)], cache

    monkeypatch.setattr(rerun, "_MOST_COPIED", 8)
    compare(program, rules=["handled_op", "no_memory"])  # `attend` is then a frame of its own.


def test_a_gpu_runs_out_of_memory(gpu):
    def spread(x, count):
        try:
            return (x * 2).repeat(count)
        except torch.OutOfMemoryError:
            return x - 1

    def program(compile):
        compiled = compile(spread, dynamic=True)
        return [compiled(torch.ones(4, device=gpu), count) for count in (3, 3, 3, 2**38, 3)]

    compare(program, rules=["no_memory"])
