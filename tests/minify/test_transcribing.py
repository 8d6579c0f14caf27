import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from firesteel.minify.case import BackendSpec
from firesteel.minify.script import render_definitions, render_script
from firesteel.minify.transcribe import transcribe


def define(case):
    names = {}
    exec(render_definitions(case), names)
    return names


def indexing(x):
    y = x.clone()
    y[..., 1::2] = -math.inf
    y += 1
    return y[None, :2, [0, 2]].T.clamp(min=-1.5) ** 2


def several_results(x):
    values, order = x.sort(dim=-1, descending=True)
    left, right = values.chunk(2, 1)
    return torch.cat([right, left], 1).gather(1, order).to(torch.float64) * math.cos(x.shape[0])


def library(x):
    y = F.gelu(F.linear(x, x), approximate="tanh") + torch.ones(3, device="cpu")
    return torch.linalg.vector_norm(torch.einsum("ij,jk->ik", y, x), dim=0) / x.shape[1]


def checkpointed(x):
    return checkpoint(lambda y: y.sin() * 2, x.exp(), use_reentrant=False) + 1


def autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        square = x @ x.t()
        with torch.autocast("cpu", enabled=False):
            exact = x.t() @ x
    return square.float() @ x @ exact


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("function", [indexing, several_results, library, checkpointed, autocast])
def test_a_script_computes_what_the_graph_did(capture, function):
    torch.manual_seed(1)
    x = torch.randn(3, 4)
    case, values = capture(function, x, dynamic=function is several_results)
    assert case.left_out == ()
    # Dynamo has to capture the script whole, as it did the program.
    again = torch.compile(define(case)["function"], backend="eager", fullgraph=True)
    results = again(*values.values())
    torch.testing.assert_close(results[-1], function(x), rtol=0, atol=0)


def test_an_aten_graph_is_written_without_autograd():
    def function(x):
        return F.layer_norm(x, [4]).softmax(-1)

    x = torch.randn(3, 4, requires_grad=True)
    case, _ = transcribe(make_fx(function, tracing_mode="fake")(x), [x], BackendSpec("eager"))
    assert not case.backward
    assert any(result.equal(function(x)) for result in define(case)["function"](x))


def test_inputs_keep_their_types_strides_and_symbolic_sizes(capture):
    inputs = [
        torch.randn(6, 8).to(torch.float8_e5m2).t()[1:, ::2],
        torch.tensor([5, 9, 7], dtype=torch.int32).expand(4, 3),
        torch.ones(0, 2, dtype=torch.bool),
        torch.tensor(1.0, dtype=torch.float64, requires_grad=True),
    ]
    torch._dynamo.mark_dynamic(inputs[1], 0)
    case, _ = capture(lambda *xs: [x.double() * 2 for x in xs], *inputs)
    made = define(case)["make_inputs"]()

    def layout(x):
        return x.dtype, x.shape, x.stride(), x.storage_offset(), x.requires_grad

    assert list(map(layout, made)) == list(map(layout, inputs))
    assert 5 <= made[1].min() <= made[1].max() <= 9
    assert [spec.symbolic for spec in case.tensors.values()] == [(), (0,), (), ()]
    assert case.backward


def test_a_custom_op_gives_way_to_an_input(capture):
    @torch.library.custom_op("minify_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2)

    twice.register_fake(lambda x: x.repeat(2))
    case, _ = capture(lambda x: twice(x).cos(), torch.ones(3))
    assert case.left_out == ("minify_test.twice.default",)
    assert [spec.shape for spec in case.tensors.values()] == [(6,)]
    assert "minify_test" not in render_script(case)


def test_a_note_cannot_become_code(capture):
    case, _ = capture(torch.sin, torch.ones(3))
    script = render_script(case, ["error\nraise SystemExit\r\x1b[2J"])
    assert script.splitlines()[1] == "# errorraise SystemExit[2J"
