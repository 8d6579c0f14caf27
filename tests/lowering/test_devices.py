"""Lowering is a function of its graph and its devices, and not of the machine that it runs on."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from firesteel.ir.dtypes import DType
from firesteel.ir.kinds.contraction import Contraction
from firesteel.ir.printer import program_text
from firesteel.lowering.lower import lower
from tests.lowered import CPU, plain_graphs
from tests.marks import since


@pytest.mark.parametrize(
    ("dtype", "change", "is_generated"),
    [
        (torch.float32, {}, True),
        (torch.float32, {"lanes": 4}, False),
        (torch.float32, {"threads": 64}, True),
        (torch.bfloat16, {}, True),
        (torch.bfloat16, {"matrix_units": frozenset([DType.bfloat16])}, False),
    ],
)
def test_the_device_decides_whether_a_product_is_generated(dtype, change, is_generated):
    [(graph, _, _)] = plain_graphs(F.linear, *torch.ones(2, 256, 256, dtype=dtype).unbind())
    program = lower(graph, {"cpu": replace(CPU, **change)})
    assert any(isinstance(kernel, Contraction) for kernel in program.kernels) == is_generated


@since(2, 9, lacking="attention that takes fewer heads of keys")
def test_lowering_leaves_its_graph_as_it_was():
    def attend(query, key):
        repeated = key[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8)
        return F.scaled_dot_product_attention(query, repeated, repeated)

    def wiring():
        return [(node.args, list(node.users)) for node in graph.all_nodes]

    [(graph, _, _)] = plain_graphs(attend, torch.randn(1, 6, 5, 8), torch.randn(1, 2, 5, 8))
    before, every_node = wiring(), {node.name for node in graph.nodes}
    shared, apart = (program_text(lower(graph, {"cpu": CPU}, each)) for each in (set(), every_node))
    assert wiring() == before
    calls = [text.rpartition("for_cpu.default(")[2].partition("\n")[0] for text in (shared, apart)]
    assert ["clone" in call for call in calls] == [False, True]
