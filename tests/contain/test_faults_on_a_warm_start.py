"""A fault that shows only in a cached graph costs what it would in a fresh one, and the entry."""

from functools import partial

import pytest
import torch

from firesteel.ir.origin import CompilerError
from tests import planting
from tests.programs import assert_close, eagerly, leaf, stages, start


def layers(x, weight, total):
    total += 1
    hidden = (x @ weight).tanh()
    return ((hidden @ weight).sin() + total).sum()


def train(compile, calls=2):
    weight, total, compiled = leaf(4, 4), torch.zeros(4), compile(layers)
    losses = [compiled(torch.randn(3, 4), weight, total) for _ in range(calls)]
    return losses, torch.autograd.grad(sum(losses), weight), total


def infer(compile):
    with torch.no_grad():
        return compile(layers)(torch.randn(3, 4), torch.randn(4, 4), torch.zeros(4))


def of_graphs(events):
    return {event: count for event, count in events.items() if event.endswith(" a graph")}


def fill_cache(monkeypatch, program, ops, **arguments):
    with monkeypatch.context() as patch:
        planting.mark(patch, ops)
        assert start(program, strict=True, **arguments)[3]["saved a graph"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("stage", ["loading", "launching"])
@pytest.mark.parametrize(
    ("program", "op"), [(infer, "tanh"), (train, "sin"), (train, "tanh_backward")]
)
def test_the_op_is_blamed_and_the_entry_dropped(monkeypatch, program, op, stage, dynamic):
    fill_cache(monkeypatch, program, [op], dynamic=dynamic)
    with monkeypatch.context() as patch:
        planting.BY_STAGE[stage](patch, [op])
        actual, report, warned, events = start(program, dynamic=dynamic)
        assert events["loaded a graph"] == events["loaded a frame"] == 1
        _, cold_report, _, events = start(program, dynamic=dynamic)
        assert not events["loaded a graph"]
    assert_close(actual, eagerly(program))
    assert stages(report) == [stage] and len(warned) == 1
    assert f"aten.{op}.default" in report["fallbacks"][0]["op"]
    for key in ("fallbacks", "graphs", "kernels", "library_calls"):
        assert report[key] == cold_report[key]
    assert of_graphs(start(program, strict=True, dynamic=dynamic)[3]) == {"saved a graph": 1}


def test_strict_names_the_op_and_drops_the_entry(monkeypatch):
    fill_cache(monkeypatch, infer, ["tanh"])
    with monkeypatch.context() as patch:
        planting.in_launching(patch, ["tanh"])
        with pytest.raises(CompilerError, match=r"launching failed for aten\.tanh"):
            start(infer, strict=True)
    assert of_graphs(start(infer, strict=True)[3]) == {"saved a graph": 1}


def test_a_fault_of_the_entry_alone_costs_no_kernel(monkeypatch):
    fill_cache(monkeypatch, train, ["sin"])
    kernels = start(train, strict=True)[1]["kernels"]
    planting.change_loading(monkeypatch, [], lambda launch: planting.fail)
    actual, report, [warning], _ = start(train)
    assert_close(actual, eagerly(train))
    assert report["kernels"] == kernels and "compiled anew" in warning


def test_a_graph_that_is_traced_otherwise_by_now_is_not_mixed_with_the_cached_one(monkeypatch):
    program = partial(train, calls=1)  # Only a first call keeps the inputs that it overwrites.
    fill_cache(monkeypatch, program, ["tanh_backward"])
    planting.change_loading(monkeypatch, [], lambda launch: planting.fail)
    monkeypatch.setattr("firesteel.api.own_compiler.interface_of", lambda graph: "another")
    actual, report, _, _ = start(program)
    assert_close(actual, eagerly(program))
    assert [fallback["op"] for fallback in report["fallbacks"]] == ["a whole graph"]


def test_the_users_error_leaves_the_entry():
    def program(compile):
        pick = compile(lambda x, index: x[index] * 2)
        pick(torch.ones(3), torch.tensor([1]))
        with pytest.raises(IndexError):
            pick(torch.ones(3), torch.tensor([7]))

    events = [of_graphs(start(program, strict=True)[3]) for _ in range(3)]
    assert events == [{"saved a graph": 1}, {"loaded a graph": 1}, {"loaded a graph": 1}]


def test_a_backward_graph_is_still_compiled_after_its_entry_was_saved(monkeypatch):
    """Saving must leave the graph as it was, since a later fault has it compiled again."""
    failures = []

    def failing_when_told(launch):
        return lambda *arguments: (failures.pop() if failures else launch)(*arguments)

    def fail():
        raise CompilerError("launching", "planted")

    def program(compile):
        weight, compiled = leaf(4), compile(lambda w: w.tanh().sum())
        for step in range(3):
            loss = compiled(weight)
            failures[:] = [lambda *_: fail()] * (step == 1)
            loss.backward()
        return weight.grad

    planting.change_loading(monkeypatch, ["tanh_backward"], failing_when_told)
    actual, report, _, events = start(program)
    assert_close(actual, eagerly(program))
    assert events["saved a graph"] == 1 and stages(report) == ["launching"]
    assert (report["kernels"], report["library_calls"]) == (2, {})
