"""A tensor whose `.data` is replaced is the same object, with another type, layout or size."""

import pytest
import torch
from torch import nn

from tests.programs import between, compare, empty_cache, matches_eager, switched_off

SWAPS = {
    "type": lambda data: data.half(),
    "strides": lambda data: data.repeat_interleave(2)[::2],
    "size": lambda data: data[:1].clone(),
}


def swapping(tensor, swap, step):
    results = [step() for _ in range(3)]
    tensor.data = SWAPS[swap](tensor.data)
    return results, step()


@pytest.mark.parametrize("swap", SWAPS)
def test_buffer_of_a_module(swap):
    def program(compile):
        norm, x = nn.LayerNorm(4), torch.randn(3, 4)
        norm.register_buffer("gain", torch.randn(4))
        return swapping(norm.gain, swap, compile(lambda: norm(x) * norm.gain))

    compare(program)
    with switched_off("flatten_guards"), empty_cache():  # as for any tensor that stays in the tree
        compare(
            program,
            needs=[
                "guard_tensors_of_all_keys",
                *between((2, 7), (2, 11), "dynamo.skip_tensor_guards_with_matching_dict_tags"),
            ],
        )


@pytest.mark.parametrize("swap", SWAPS)
def test_tensor_with_a_static_address(swap):
    def program(compile):
        gain, x = torch.randn(4), torch.randn(3, 4)
        torch._dynamo.mark_static_address(gain, guard=True)
        return swapping(gain, swap, compile(lambda: x * gain + 1))

    compare(program, needs=between((2, 7), None, "contain.graph.guard_held_tensors"))


@matches_eager
def test_state_of_an_optimizer(compile):
    weight = nn.Parameter(torch.randn(40))
    weight.grad, optimizer = torch.randn(40), torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    optimizer.step()
    swapping(optimizer.state[weight]["momentum_buffer"], "strides", compile(optimizer.step))
    return weight, optimizer.state[weight]


@pytest.mark.parametrize("swap", SWAPS)
def test_attribute_of_a_module(swap):
    def program(compile):
        norm, x = nn.LayerNorm(4), torch.randn(3, 4)
        norm.gain = torch.randn(4)
        return swapping(norm.gain, swap, compile(lambda: norm(x) * norm.gain))

    compare(program, needs=["guard_tensors_in_dicts"])
