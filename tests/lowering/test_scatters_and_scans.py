import random

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.ir.kinds.scan import Scan
from firesteel.ir.kinds.scatter import Scatter
from firesteel.ir.program import Call
from tests.eager import assert_same, check
from tests.lowered import CPU, GPU, gpu_programs
from tests.references import check_by_float64, interpreted


def spread(positions, x):
    return positions[None, :, None].expand(x.size(0), -1, x.size(2))


# Each takes a target, positions along its second dimension, and a source.
SCATTERS = {
    "index_copy": lambda x, i, y: x.index_copy(1, i, y.sin()),
    "index_add": lambda x, i, y: x.index_add(1, i.int(), y, alpha=2),
    "index_fill": lambda x, i, y: x.index_fill(1, i - 4, 7),
    "index_put": lambda x, i, y: x.transpose(0, 1).index_put([i - 4], y[0, :, None] * 2),
    "two_indices": lambda x, i, y: x.index_put([i[:2, None] % 3, i], y[:2], accumulate=True),
    "scatter": lambda x, i, y: x.scatter(1, spread(i, x), y),
    "one_hot": lambda x, i, y: torch.zeros_like(x).scatter(1, spread(i, x), 1.0) * x,
    "scatter_add": lambda x, i, y: x.scatter_add(1, spread(i, x)[:2], y),
    "scatter_max": lambda x, i, y: x.scatter_reduce(1, spread(i, x), y, "amax"),
    "in_place": lambda x, i, y: x.index_copy_(1, i, y + 1).sum(1),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_repeated_positions_give_what_the_cpu_gives(name, randn, device):
    """A GPU's eager kernels race there."""
    inputs = randn(3, 9, 21), torch.tensor([4, 0, 8, 4, 0, 4], device=device), randn(3, 6, 21)
    expected = SCATTERS[name](*(each.cpu().clone() for each in inputs))
    assert_same(firesteel.compile(SCATTERS[name], strict=True)(*inputs).cpu(), expected)
    assert not firesteel.report().to_dict()["library_calls"]


@pytest.mark.parametrize("count", [8, 11])
def test_all_positions_may_be_one_that_is_computed(count, randn, device):
    def fill(x, place):
        return x.index_fill(0, (place * 3).expand(count) % 17, 2)

    check(fill, randn(17), torch.tensor(4, device=device))


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", SCATTERS)
def test_the_reference_expansion_of_a_scatter(name, target):
    torch.manual_seed(0)
    inputs = torch.randn(3, 9, 5), torch.tensor([4, 0, 8, 4]), torch.randn(3, 4, 5)
    [program] = interpreted(SCATTERS[name], *inputs, device=target)
    takes_turns = name not in ("index_fill", "one_hot")
    assert any(type(step) is Scatter for step in program.steps) == takes_turns


def test_gradients_and_symbolic_sizes(randn, device):
    def case(length):
        positions = torch.randperm(length, device=device)[:5]
        return randn(3, length, 8, grad=True), positions, randn(3, 5, 8, grad=True)

    library = () if device == "cpu" else None  # A GPU takes no unknown number of turns.
    check(SCATTERS["index_copy"], *case(9), then=[case(30)], dynamic=True, library=library)


def test_a_gpu_leaves_many_turns_to_the_library():
    inputs = torch.ones(2, 999, 4), torch.arange(500), torch.ones(2, 500, 4)
    [program] = gpu_programs(SCATTERS["index_add"], *inputs)
    assert isinstance(program.steps[-1], Call)


@pytest.mark.parametrize("count", [1, 2])
def test_a_position_out_of_range_raises_and_overwrites_nothing(count):
    cache, positions = torch.zeros(4, 3), torch.tensor([9, 9][:count])
    compiled = firesteel.compile(lambda x, i, y: x.index_copy_(0, i, y + 1), strict=True)
    compiled(torch.zeros(4, 3), positions - 8, torch.ones(count, 3))
    with pytest.raises(IndexError, match="9 is out of bounds"):
        compiled(cache, positions, torch.ones(count, 3))
    assert not cache.any()


@pytest.mark.parametrize("seed", range(10))
def test_random_scans(seed, randn):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 40]), rng.choice([2, 7, 130, 4100]), rng.choice([1, 1, 33])]
    x = randn(*shape, dtype=[torch.float32, torch.bfloat16][seed % 2], grad=seed % 3 == 0)
    dim = rng.choice([1, 1, 0, -1])
    check_by_float64(lambda x: (x.flip(1) * 2).cumsum(dim), x, dynamic=seed == 4)


def test_scans_of_integers_and_products(randn):
    def positions(mask, x):
        return (mask.cumsum(-1) - 1).masked_fill(~mask, 1), (1 + x / 99).cumprod(0)

    check(positions, randn(5, 300, dtype=torch.bool), randn(70, 3))


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_scan_takes_in_what_comes_before_and_after(target):
    [program] = interpreted(
        lambda x: F.silu(x.exp().cumsum(1) - x), torch.randn(4, 50), device=target
    )
    assert [type(step) for step in program.steps] == [Scan]
