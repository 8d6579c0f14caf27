"""torchao's weight-only tensors go to our products, which read them as they are stored."""

import pytest
import torch

import firesteel
from tests.references import assert_as_close_as_eager

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::torchao", "ignore:.*invalid escape sequence"),
]


def recipe(name):
    from torchao import quantization as q

    return {
        "int8": q.Int8WeightOnlyConfig(set_inductor_config=False),
        "float8": q.Float8WeightOnlyConfig(set_inductor_config=False),
        "int4": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(64)),
    }[name]


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("name", ["int8", "float8", "int4"])
@torch.no_grad()
def test_a_few_rows_times_a_weight_only_tensor(name, rows, device, randn):
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 520, device=device, dtype=torch.bfloat16)
    quantize_(layer, recipe(name))
    x = randn(rows, 1024, dtype=torch.bfloat16)
    exact = x.double() @ layer.weight.dequantize().double().t() + layer.bias
    compiled = firesteel.compile(layer, strict=True, fullgraph=True)
    for _ in range(4):  # On a GPU, the later calls are replayed.
        assert_as_close_as_eager([compiled(x)], [layer(x)], [exact])
    assert device == "cpu" or not firesteel.report().to_dict()["library_calls"]
