"""The interpreter gives ATen's results, so that it can be the judge of passes."""

import pytest
import torch
import torch.nn.functional as F

from firesteel.ir.dtypes import DType
from firesteel.ir.index import axis
from firesteel.ir.kinds.contraction import Contraction
from firesteel.ir.memory import Buffer
from firesteel.ir.origin import CompilerError
from firesteel.ir.program import Kernel, Program, Store
from firesteel.ir.scalar import load
from firesteel.lowering.lower import lower
from firesteel.runtime.interpreter import interpret
from tests.lowered import CPU, GPU, plain_graphs, scheduled
from tests.targets.cuda.programs import PROGRAMS

SMALL = {name: each for name, each in PROGRAMS.items() if name != "shared_by_rows"}


@pytest.mark.parametrize("name", SMALL)
def test_a_gpus_schedule_gives_atens_results_without_a_gpu(name):
    torch.manual_seed(0)
    function, shapes = SMALL[name]
    inputs = [torch.randn(shape) for shape in shapes]
    [(graph, given, expected)] = plain_graphs(function, *inputs, device=GPU)
    program = scheduled(graph, GPU)
    assert program.kernels
    torch.testing.assert_close(interpret(program, given), expected, rtol=1e-4, atol=1e-4)
    by_shape = {x.shape: x for x in inputs}
    if graph.effects.written:
        torch.testing.assert_close(given, [by_shape[x.shape] for x in given])


def test_matrix_products_narrow_floats_and_random_numbers():
    def layer(x, weight):
        return F.dropout(F.linear(x, weight).half().sin(), 0.5).to(torch.float8_e4m3fn).float()

    torch.manual_seed(0)
    inputs = torch.randint(3, (200, 128)).float(), torch.randint(3, (200, 128)).float()
    state = torch.get_rng_state()
    [(graph, given, expected)] = plain_graphs(layer, *inputs)
    program = lower(graph, {"cpu": CPU}, choices={node.name: True for node in graph.nodes})
    assert any(isinstance(kernel, Contraction) for kernel in program.kernels)
    torch.set_rng_state(state)
    torch.testing.assert_close(interpret(program, given), expected)


def test_a_failed_check_raises_eagers_error():
    [(graph, _, _)] = plain_graphs(lambda x, i: x[i] + 1, torch.ones(3), torch.tensor([1]))
    inputs = {3: torch.ones(3), 1: torch.tensor([7])}
    with pytest.raises(IndexError, match="7"):
        interpret(scheduled(graph, CPU), [inputs[node.meta.sizes[0]] for node in graph.inputs])


def test_a_stray_access_is_an_error_and_unwritten_memory_is_nan():
    x, y = (Buffer(name, name, DType.float32, "cpu", (4,), (1,)) for name in "xy")
    i = axis(0, 3)

    def shifted(distance):
        kernel = Kernel((i,), (), (Store(y, i.index, load(x, i.index + distance)),), ())
        return interpret(Program((x,), {}, (kernel,), (y.whole,)), [torch.arange(4.0)])

    expected = [torch.tensor([1, 2, 3, torch.nan])]
    torch.testing.assert_close(shifted(1), expected, equal_nan=True)
    with pytest.raises(CompilerError, match=r"x\[4\] is out of bounds"):
        shifted(2)
