import pytest
import torch

from firesteel.ir.origin import CompilerError, Origin
from firesteel.minify.script import render_definitions
from firesteel.minify.shrink import Shrinker
from firesteel.minify.symptom import symptom_of


def shrunk(case, is_faulty):
    """Like a real trial, this one also demands that the case works in eager mode."""

    def fails(case):
        names = {}
        exec(render_definitions(case), names)
        try:
            names["run"](names["function"])
        except (RuntimeError, IndexError):
            return False
        return is_faulty(case)

    shrinker = Shrinker(case, fails, lambda case: None)
    shrinker.shrink(values_may_matter=False)
    return shrinker.best


def has(*ops):
    return lambda case: all(any(op in step.code for step in case.steps) for op in ops)


def test_two_distant_ops_are_all_that_is_left(capture):
    def function(x):
        x = x.atan()
        for _ in range(15):
            x = x.sin() * 2
        return x.max(1).values.erf() + 1

    case, _ = capture(function, torch.randn(20, 30, requires_grad=True))
    best = shrunk(case, has("atan", "erf"))
    assert [step.code.partition(".")[2] for step in best.steps] == ["atan()", "erf()"]
    assert [spec.shape for spec in best.tensors.values()] == [(2, 2), (2,)]
    assert not best.backward


def test_sizes_shrink_in_the_arguments_too_and_stop_where_the_fault_does(capture):
    case, _ = capture(lambda x: x.reshape(50, 3, 100), torch.randn(50, 300))
    best = shrunk(case, lambda case: case.tensors["x"].shape[0] > 16)
    assert best.tensors["x"].shape[0] == 17


def test_sizes_that_are_equal_by_chance_shrink_apart(capture):
    case, _ = capture(torch.sin, torch.randn(32, 32))
    best = shrunk(case, lambda case: case.tensors["x"].shape[0] == 32)
    assert best.tensors["x"].shape == (32, 2)


def test_strides_keep_their_order_gaps_and_broadcasts(capture):
    x = torch.randn(10, 1, 40)[..., :20].expand(10, 7, 20).permute(2, 1, 0)
    spec = shrunk(capture(torch.sin, x)[0], has("sin")).tensors["x"]
    assert (spec.shape, spec.strides) == ((2, 2, 2), (1, 0, 4))


def test_indices_shrink_with_the_table(capture):
    case, _ = capture(lambda table, i: table[i], torch.randn(900, 8), torch.tensor([700, 899, 800]))
    assert [spec.shape for spec in shrunk(case, has("[")).tensors.values()] == [(2, 2), (2,)]


def test_a_symbolic_integer_outlives_its_tensor(capture):
    def function(x, y):
        return y.repeat(x.shape[0] * 2)

    best = shrunk(capture(function, torch.ones(9), torch.ones(5), dynamic=True)[0], has("repeat"))
    assert len(best.steps) == 1
    assert ".size(0)" in render_definitions(best)


def raised(error):
    try:
        raise error
    except Exception as caught:
        return symptom_of(caught)


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ("buf12 has sizes [3, 40, 5] in /tmp/a1/k.cpp", "buf0 has sizes [2] in /tmp/b/j.cpp", True),
        ("no kernel for float16", "no kernel for float32", False),
        ("no kernel for sin", "no kernel for cos", False),
        ("C++ failed\nk.cpp:3: error: no cos", "C++ failed\nj.cpp:9: error: no cos", True),
        ("C++ failed\nk.cpp:3: error: no cos", "C++ failed\nk.cpp:3: error: bad cast", False),
        ("\n\nWhile executing %a", "\n\nWhile executing %b", True),
    ],
)
def test_errors_are_alike_when_only_incidental_details_differ(first, second, alike):
    assert raised(RuntimeError(first)).is_like(raised(RuntimeError(second))) == alike


def test_an_error_is_known_by_its_root_cause():
    wrapped = CompilerError("building", "KeyError: 1", [Origin("a", "aten.sin")])
    wrapped.__cause__ = KeyError(1)
    assert symptom_of(wrapped).text == "KeyError: 1"
    assert not raised(KeyError(1)).is_like(raised(IndexError(1)))
