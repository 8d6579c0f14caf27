"""Under deterministic algorithms, what a program never writes is NaN, or the largest integer."""

import pytest
import torch

from tests.programs import compare


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.half, torch.int16, torch.bool, torch.cfloat]
)
def test_each_way_to_make_an_empty_tensor(dtype, device):
    def half_written(x):
        made = [
            torch.empty(4, 3, dtype=dtype, device=device),
            torch.empty_strided((4, 3), (1, 8), dtype=dtype, device=device),
            torch.empty_like(x.t(), dtype=dtype).t(),
            x.new_empty((4, 3), dtype=dtype),
            x.to(dtype)[:1].clone().resize_(4, 3),
        ]
        for tensor in made[:-1]:
            tensor[:2] = x[:2]
        return made, torch.empty(2, dtype=dtype, device=device), x + 1

    compare(lambda compile: compile(half_written)(torch.randn(4, 3, device=device)))
