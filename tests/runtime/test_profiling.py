import pytest
import torch

import firesteel
from tests.eager import assert_same


def layer(x, weight):
    hidden = (x @ weight).sin()
    return (hidden @ weight).cos() + 1


FIRST, SECOND = (f"test_profiling.py:{layer.__code__.co_firstlineno + n}" for n in (1, 2))


@pytest.mark.parametrize("with_stack", [False, True])
def test_a_trace_has_each_kernels_name_and_line(with_stack, randn):
    x, weight = randn(64, 64), randn(64, 64, grad=True)
    compiled = firesteel.compile(layer, strict=True)
    for _ in range(4):  # By now a GPU replays it.
        compiled(x, weight).sum().backward()
    with torch.autograd.profiler.profile(with_stack=with_stack, use_kineto=True) as profile:
        result = compiled(x, weight)
        (gradient,) = torch.autograd.grad(result.sum(), weight)
    expected = layer(x, weight)
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        gradient, *torch.autograd.grad(expected.sum(), weight), rtol=1e-2, atol=1e-1
    )
    labels = [event.name for event in profile.function_events if "test_profiling.py:" in event.name]
    kernels = [label for label in labels if label.startswith("firesteel_")]
    assert any("sin" in label and FIRST in label for label in kernels)
    assert any("cos" in label and SECOND in label for label in kernels)
    assert any("mm" in label for label in labels)
    assert_same(compiled(x, weight), result)


def test_a_files_name_stays_text():
    scope = {}
    exec(compile("def f(x):\n return x.sin() + 1", "a'\"\\\n)b.py", "exec"), scope)
    compiled, x = firesteel.compile(scope["f"], strict=True), torch.ones(3)
    compiled(x)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        assert_same(compiled(x), scope["f"](x))
    assert any(event.name.startswith("firesteel_sin") for event in profile.function_events)
