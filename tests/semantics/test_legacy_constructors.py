"""`torch.Tensor(...)` and its kin tell sizes from data as they do in eager mode."""

import numpy as np
import pytest
import torch

from tests.programs import compare, matches_eager


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_size_is_a_shape(dynamic):
    def sample(mean):
        spread = torch.Tensor(mean.size()).fill_(0.5)
        return spread, mean + torch.FloatTensor(mean.size()).normal_() * spread

    needs = [] if dynamic else ["name_the_size"]
    compare(lambda compile: compile(sample, dynamic=dynamic)(torch.randn(5, 2)), needs=needs)


@matches_eager(rules=["legacy_constructor"], needs=["at_converted_data"])
def test_an_array_is_converted(compile):
    return compile(lambda x, array: torch.Tensor(array) * x)(torch.ones(3), np.arange(3.0))


@matches_eager(needs=["keep_long_integers"])
def test_a_changing_integer_keeps_its_upper_half(compile):
    step = compile(lambda x, number: x + torch.LongTensor([number]))
    return [step(torch.arange(2), 2**40 + offset) for offset in range(3)]
