"""Results lie in memory as eager's do, where tracing would lay them out anew."""

import pytest
import torch
import torch.nn.functional as F

from tests.programs import compare

WRITES = {
    "zero_": lambda x: x.zero_(),
    "a function": lambda x: torch.zero_(x[0].t()),
    "scatter_": lambda x: x.scatter_(1, torch.zeros_like(x, dtype=torch.long)[:, :1], 2.0),
    "index_copy_": lambda x: x.index_copy_(0, torch.arange(1, device=x.device), x[1:2] + 1),
    "an operator": lambda x: torch.ops.aten.cumsum_.default(x, 1),
}


def with_strides(function, make, **expectations):
    def program(compile):
        result = compile(function)(make())
        return result, result.stride()

    compare(program, **expectations)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_keeps_its_targets_order(write, device):
    def step(x):
        write(doubled := x * 2)
        return doubled

    with_strides(step, lambda: torch.randn(3, 4, 5, device=device).permute(2, 0, 1))


@pytest.mark.parametrize("trains", [False, True])
def test_index_fill_of_a_part_of_a_transposed_tensor(trains, device):
    table = torch.randn(6, 5, device=device, requires_grad=trains).t()
    columns = torch.tensor([1, 4], device=device)
    with_strides(lambda x: x[:3].index_fill(1, columns, 2.0) * 3, lambda: table)


def test_roll_of_an_image_with_its_channels_last(device):
    image = torch.randn(2, 4, 5, 3, device=device).permute(0, 3, 1, 2)
    with_strides(lambda x: x.roll(1, 2) + 1, lambda: image)


@pytest.mark.parametrize("shape", [(3, 2, 4), (3, 5, 2, 4, 2)])
@pytest.mark.parametrize("factor", [2, 3.5])
def test_upsampling_of_what_is_no_image(shape, factor, device):
    signal = torch.randn(shape, device=device).movedim(0, -1)
    with_strides(lambda x: F.interpolate(x, scale_factor=factor) + 1, lambda: signal)


def test_scatter_into_a_tensor_with_gaps(device):
    def overlay(x):
        return x.slice_scatter(x[:, ::2].sin(), 1, 1, None, 2).add_(1)

    gapped = torch.randn(4, 16, device=device)[:, ::2]
    with_strides(overlay, lambda: gapped, rules=["gapped_scatter"])
