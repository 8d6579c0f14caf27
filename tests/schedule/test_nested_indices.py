"""However deeply ops that move data are nested, no index grows past a limit."""

import pytest
import torch
import torch.nn.functional as F

from firesteel.schedule.heuristics import HEAVIEST_INDEX, LARGEST_KERNEL
from tests.eager import check
from tests.lowered import CPU, GPU, plain_graphs, scheduled

LEVELS = {
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 2, 1, 0), "replicate"),
    "roll": lambda x: x.roll(1, 2).tril(3).flip(3),
    "reshape": lambda x: x.transpose(1, 3).reshape(x.shape),
    "repeat": lambda x: x.repeat(1, 1, 2, 2)[..., 1:11, 3:15],
    "cat": lambda x: torch.cat([x[..., 3:], x[..., :3]], -1),
    "gather": lambda x: x[..., torch.arange(12) * 5 % 12],
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2).reshape(x.shape),
    "clone": lambda x: x.flip(0).clone(),
}


def nested(level, depth):
    def function(x):
        for _ in range(depth):
            x = level(x)
        return x * 2

    return function


@pytest.mark.parametrize("name", LEVELS)
def test_a_large_expression_is_stored(name):
    device = GPU if list(LEVELS).index(name) % 2 else CPU
    ((graph, _, _),) = plain_graphs(
        nested(LEVELS[name], 16), torch.randn(2, 4, 10, 12), device=device
    )
    kernels = scheduled(graph, device).kernels
    assert max(kernel.weight for kernel in kernels) <= HEAVIEST_INDEX
    assert max(len(kernel.nodes) for kernel in kernels) <= LARGEST_KERNEL


@pytest.mark.parametrize("dynamic", [False, True])
def test_five_reflection_pads(randn, dynamic):
    function = nested(lambda x: F.pad(x, (1, 1), "reflect"), 5)
    check(function, randn(2, 37), dynamic=dynamic, exact=True)


def test_upsampling_into_two_convolutions_with_symbolic_sizes(randn):
    def block(x, weight, gain):
        y = F.conv2d(F.interpolate(x, scale_factor=2.0), weight * 2, stride=(1, 2), padding=1)
        return F.conv2d(y.tanh(), gain[:, None, None, None] * gain[None, :, None, None])

    weights = randn(32, 16, 5, 2) / 20, randn(32)
    first, second = ((randn(*shape), *weights) for shape in [(3, 16, 9, 12), (4, 16, 6, 7)])
    check(block, *first, then=[second], dynamic=True, library=["convolution"], atol=2e-3, rtol=2e-3)
