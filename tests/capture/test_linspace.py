import pytest
import torch

from tests.programs import compare, empty_cache, switched_off


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.int64])
def test_one_graph_serves_any_number_of_steps(dtype, device):
    def positions(x):
        rows = (x.shape[0] + 1) // 2
        return x[:rows] + torch.linspace(1, rows * 3, steps=rows, dtype=dtype, device=x.device)

    def program(compile):
        compiled = compile(positions, dynamic=True)
        return [compiled(torch.randn(size, device=device)) for size in (9, 14, 701)]

    assert compare(program)[0]["graphs"] == 1
    if dtype is None:
        with switched_off("keep_steps_symbolic"), empty_cache():
            assert compare(program)[0]["graphs"] == 3
