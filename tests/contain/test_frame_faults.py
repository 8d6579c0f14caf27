"""A fault in Dynamo costs a call or a frame, and the user's own errors stay the user's."""

import contextlib
import functools
import math
import operator
import re

import pytest
import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.compat.releases import RELEASE
from firesteel.ir.origin import CompilerError
from tests.programs import between, compare, leaf, matches_eager, stages, start, switched_off


@functools.lru_cache
def scale_for(shape):
    return 1 / shape[0]


@torch.compiler.allow_in_graph
def hashes_its_shape(x):
    """As einops did before version 0.7."""
    return x * scale_for(tuple(x.shape))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_code_that_needs_plain_sizes_gets_them_and_later_a_graph_break():
    def program(compile):
        compiled = compile(lambda x: hashes_its_shape(x.sin()).cos())
        return [compiled(torch.randn(length)) for length in range(2, 12)]

    report, warned = compare(program, faults=["capture"])
    assert report["fallbacks"][0]["file"] == __file__
    assert report["graphs"] < 10
    assert len(warned) == 1 and "anew for each size" in warned[0]


def test_a_call_that_cannot_be_traced_costs_only_itself():
    @torch.compiler.allow_in_graph
    def needs_data(x):
        return x + 1 / (type(x) is torch.Tensor)

    def program(compile):
        return compile(lambda x: needs_data(x.sin()).cos())(torch.randn(3))

    report, [warning] = compare(program, faults=["capture"])
    assert report["kernels"] >= 2 and "That call now runs as Python" in warning
    with switched_off("at_failing_calls"):
        assert start(program)[1]["kernels"] < report["kernels"]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_entry_point_contains_faults_in_capture_too(fullgraph):
    compiled = torch.compile(
        lambda x: hashes_its_shape(x), backend="firesteel", fullgraph=fullgraph, dynamic=True
    )
    with pytest.warns(UserWarning, match="capture failed"):
        assert compiled(torch.ones(4)).tolist() == [0.25] * 4


@pytest.mark.no_kernels("strict mode raises first")
def test_strict_raises_a_fault_in_capture():
    with pytest.raises(CompilerError, match=r"capture failed.*unhashable"):
        firesteel.compile(lambda x: hashes_its_shape(x), strict=True, dynamic=True)(torch.ones(4))


@pytest.mark.no_kernels("its graph never runs")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_frame_that_cannot_be_captured_runs_as_python(monkeypatch, fullgraph):
    def explode(*args, **kwargs):
        raise KeyError("planted in the guards")

    def program(compile):
        calls = []

        def outer(x):
            calls.append(len(calls))
            return x.sin()

        compiled = compile(outer, fullgraph=fullgraph)
        return compiled(torch.ones(3)), compiled(torch.ones(3)), calls

    monkeypatch.setattr("torch._dynamo.guards.CheckFunctionManager.__init__", explode)
    report, warned = compare(program, faults=["capture"], kernels=False)
    assert stages(report) == ["capture"]
    assert "outer now runs as Python" in warned[0]


def test_callee_of_a_frame_that_cannot_be_captured_is_compiled(monkeypatch):
    def outer(x):
        return (lambda x: x.sin() * 2)(x) + 1

    def run_unless_outer(translator):
        if translator.f_code is outer.__code__:
            raise KeyError("planted in the translator")
        run(translator)

    run = InstructionTranslator.run
    monkeypatch.setattr(InstructionTranslator, "run", run_unless_outer)
    report, [warning] = compare(lambda compile: compile(outer)(torch.randn(4)), faults=["capture"])
    assert "outer now runs as Python" in warning and report["kernels"] == 1


def test_a_compiled_method_whose_name_is_read():
    class Filters:
        def double(self, x):
            return x * 2

    def program(compile):
        method = compile(Filters().double)
        return compile(lambda x: method(x) + len(method.__name__))(torch.randn(4))

    compare(program, faults=["capture"] * (RELEASE in [(2, 12), (2, 13)]))


@matches_eager(faults=["capture"])
def test_gather_into_a_buffer_at_changing_sizes(compile):
    pick = compile(lambda source, index, out: torch.gather(source + 1, 0, index, out=out) * 2)
    buffers = [torch.zeros(rows, 3) for rows in (2, 5, 4)]
    return [pick(torch.randn(6, 3), torch.randint(6, b.shape), b) for b in buffers], buffers


@matches_eager(faults=between((2, 8), None, "capture"))
def test_range_between_two_tensor_elements(compile):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        between = compile(lambda ends: torch.arange(ends[0], ends[1]) + 1)
        return between(torch.tensor([2, 6])), between(torch.tensor([1, 9]))


@matches_eager(faults=["capture"])
def test_size_marked_dynamic_that_the_code_fixes(compile):
    x = torch.randn(5)
    torch._dynamo.mark_dynamic(x, 0)
    return compile(lambda x: x + torch.ones(5))(x)


@pytest.mark.parametrize(
    ("formula", "needs"),
    [
        (lambda n: round(n, -2), ["round_to_digits"]),
        (lambda n: 7 if round(n, ndigits=-1) > 340 else 3, ["round_to_digits"]),
        (lambda n: n * 0.1 // 0.1, []),
        (lambda n: n // 0.1, ["floor_exact_quotient"]),
        (lambda n: n * 0.5 // 0.1, ["floor_exact_quotient"]),
        (lambda n: (200 - n) // 7 + n % -7 + math.ceil(n / 3), []),
    ],
)
def test_arithmetic_on_a_symbolic_size_is_pythons(formula, needs):
    def program(compile):
        compiled = compile(lambda x: x.sum() + formula(len(x)), dynamic=True)
        return [compiled(torch.zeros(length)) for length in (130, 250, 345, 350)]

    compare(program, needs=needs)


@matches_eager
def test_a_formula_of_an_integer_that_no_op_uses_is_returned(compile):
    distance = compile(lambda x, number: (x + 1, abs(4 - number)))
    return [distance(torch.ones(2), number) for number in (2, 3, 9)]


def raised_by(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_users_errors_are_eagers_and_leave_the_function_compiled(fullgraph):
    def program(compile):
        def project(x, index):
            if x.dim() > 1:
                raise ValueError("one row only")
            return x.add_(1)[index] @ torch.ones(2)

        x, compiled = torch.zeros(4), compile(project, fullgraph=fullgraph)
        indices = map(torch.tensor, ([0, 9], [0, 1, 2], [0, 1]))
        return [raised_by(compiled, x, i) for i in indices], raised_by(compiled, x[None], 0), x

    report, _ = compare(program)
    assert report["kernels"] > 0


@matches_eager(
    needs=[*between((2, 7), None, "guard_global_hooks"), "dynamo.skip_nnmodule_hook_guards"]
)
def test_hooks_and_adapters_added_after_the_first_call_take_effect(compile):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    compiled, x = compile(model), torch.randn(2, 3)
    results = [compiled(x)]
    with model[0].register_forward_hook(lambda module, inputs, output: output * 2):
        results.append(compiled(x))
    with model[0].register_forward_hook(lambda *given: given[-1] * len(given), with_kwargs=True):
        results.append(compiled(x))
    with model[0].register_forward_hook(lambda *given: given[-1] * len(given)):
        results.append(compiled(x))
    with nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: inputs[0] + 1):
        results.append(compiled(x))
    plain, low_rank = model[1].forward, torch.randn(3, 1)
    model[1].forward = lambda x: plain(x) + x @ low_rank @ low_rank.T
    return results, compiled(x)


@matches_eager(needs=["contain.frame.prefer_older_code"])
def test_checkpoints_replay_the_graph_that_they_first_ran(compile):
    weight = leaf(4, 4)
    block = compile(lambda x: (x @ weight).softmax(0).sum(0).exp() * x.mean(0).cos())
    sum(checkpoint(block, leaf(n, 4), use_reentrant=False).sum() for n in (3, 5, 7)).backward()
    return weight.grad


@matches_eager
def test_function_disabled_without_its_callees_stays_disabled(compile):
    @torch.compiler.disable(recursive=False)
    def mark(x):
        return x + torch.compiler.is_compiling()

    return compile(lambda x: mark(x * 2))(torch.randn(2))


def test_graph_breaks_and_recompiles_are_reported_with_their_reasons():
    def branch(x, name):
        return x + len(name) if x.sum() > 0 else x

    def program(compile):
        compiled = compile(branch)
        return compiled(torch.ones(2), "a"), compiled(torch.ones(2), "bc")

    report, warned = compare(program)
    [event] = report["graph_breaks"]
    assert (event["file"], event["line"]) == (__file__, branch.__code__.co_firstlineno + 1)
    assert "Data-dependent" in event["reason"]
    assert "name" in report["recompiles"][0]["reason"]
    assert not warned


def test_recompile_limit_is_reported_with_the_guard():
    def program(compile):
        compiled = compile(lambda x, label: x * len(label) if label != "none" else x)
        return [compiled(torch.ones(2), "a" * length) for length in range(1, 6)]

    with torch._dynamo.config.patch(cache_size_limit=2):
        report, warned = compare(program, faults=["recompiling"])
    assert stages(report) == ["recompiling"]
    assert len(warned) == 1 and re.search(r"label('\])? == 'a", warned[0])


def test_torchs_own_modules_do_not_share_one_recompile_limit():
    def program(compile):
        models = [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), torch.cos, operator.neg]
        return [compile(model)(torch.ones(2)) for model in models]

    with torch._dynamo.config.patch(cache_size_limit=2):
        report, _ = compare(program)
    assert report["graphs"] == 5


def in_a_loop_with_a_break(models, x):
    for model in models:
        x = model(x)
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize("is_patched", [True, False])
def test_a_sequential_is_compiled_when_its_caller_runs_as_python(is_patched):
    def program(compile):
        models, x = [nn.Sequential(nn.LayerNorm(64), nn.SiLU())], torch.randn(4, 64)
        return compile(in_a_loop_with_a_break)(models, x), compile(torch.sin)(x)

    with contextlib.nullcontext() if is_patched else switched_off("skip_unless_sequential"):
        assert compare(program)[0]["kernels"] == 1 + is_patched


def test_sequentials_beyond_their_shared_limit_still_have_their_layers_compiled():
    class Wave(nn.Module):
        def forward(self, x):
            return x.sin() * 2

    models = [nn.Sequential(layer) for layer in (nn.SiLU(), nn.Tanh(), nn.GELU(), Wave())]
    x = torch.randn(4, 8)
    with torch._dynamo.config.patch(cache_size_limit=2):
        result = firesteel.compile(in_a_loop_with_a_break, strict=True)(models, x)
    torch.testing.assert_close(result, in_a_loop_with_a_break(models, x))
    report = firesteel.report().to_dict()
    assert report["kernels"] == 3
    assert [firing["rule"] for firing in report["eager_by_design"]] == ["shared_limit"]


def test_a_sequential_that_is_compiled_in_place():
    model, x = nn.Sequential(nn.Tanh(), nn.SiLU()), torch.randn(4, 8)
    expected = model(x)
    model.compile(backend="firesteel")
    torch.testing.assert_close(model(x), expected)
    assert firesteel.report().to_dict()["kernels"] == 1


@pytest.mark.no_kernels("every frame runs as Python")
def test_a_fault_in_capturing_a_torch_layer_with_hooks_is_contained(monkeypatch):
    def fail(*_args, **_kwargs):
        raise AssertionError("planted")

    model, x = nn.Tanh(), torch.randn(4)
    model.register_forward_hook(lambda _module, _inputs, result: result + 1)
    monkeypatch.setattr("torch._dynamo.output_graph.OutputGraph.compile_subgraph", fail)
    with pytest.warns(Warning, match="Firesteel"):
        result = firesteel.compile(in_a_loop_with_a_break)([model], x)
    torch.testing.assert_close(result, x.tanh() + 1)
