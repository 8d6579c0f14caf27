"""A compile in one thread does not end the calls of another."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.fx import _symbolic_trace
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import firesteel
from firesteel.compat.releases import RELEASE
from tests.marks import since
from tests.programs import assert_close, compare

REFUSAL = "using FX to symbolically trace"


def call_while_tracing(compile, x):
    """What a compiled function gives in another thread, in the midst of AOTAutograd's trace."""
    served, answers = compile(lambda x: x.sin() + 1), []
    served(x)

    @torch.compiler.allow_in_graph
    def interrupted(y):
        if get_proxy_mode() is not None:
            with ThreadPoolExecutor(1) as pool:
                answers.append(pool.submit(served, x))
        return y.cos()

    assert_close(firesteel.compile(lambda y: interrupted(y), strict=True)(x), x.cos())
    return answers[0].result()


@pytest.mark.parametrize(
    "compile",
    [partial(firesteel.compile, strict=True), partial(torch.compile, backend="firesteel")],
)
def test_a_compiled_function_runs_while_another_thread_traces(compile, randn):
    x = randn(4)
    assert_close(call_while_tracing(compile, x), x.sin() + 1)


@pytest.mark.skipif(RELEASE > (2, 12), reason="it does not")
def test_torch_alone_refuses_that_call(randn):
    """Another backend does without the patch "overlook_other_compiles"."""
    with pytest.raises(RuntimeError, match=REFUSAL):
        call_while_tracing(partial(torch.compile, backend="eager"), randn(4))


def test_tracing_a_compiled_function_with_fx_is_still_refused(randn):
    compiled = firesteel.compile(lambda x: x.sin(), strict=True)
    compiled(randn(4))
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.fx.symbolic_trace(lambda x: compiled(x))


@since(2, 9, lacking="is_fx_symbolic_tracing")
def test_a_model_that_asks_whether_fx_is_tracing_is_one_graph():
    def asking(x):
        return x.cos() if _symbolic_trace.is_fx_symbolic_tracing() else x.sin()

    compare(lambda compile: compile(asking, fullgraph=True)(torch.randn(4)))
