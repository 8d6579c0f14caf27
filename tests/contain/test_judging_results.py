import pytest
import torch

from firesteel.contain.snapshot import copies_of
from firesteel.contain.verify import Verifier, WrongResult
from firesteel.targets.tensors import with_strides


@pytest.fixture
def x():
    return torch.randn(100_000, generator=torch.Generator().manual_seed(0))


def with_last(value):
    def wrong(x):
        result = x.sin()
        result[-1] = value
        return [result]

    return wrong


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [3.0, float("nan"), float("inf")])
def test_one_wrong_element_in_many_is_found(x, dtype, value):
    with pytest.raises(WrongResult, match=r"output 0 has .* at element 99999"):
        Verifier(lambda x: [x.sin()], [x.to(dtype)]).check(with_last(value))


def test_result_nearer_the_truth_than_eagers_passes(x):
    verifier = Verifier(lambda x: [(x + 300) - 300], [x.bfloat16()])
    verifier.check(lambda x: [x.clone()])


def test_sum_in_another_order_passes_although_it_cancels(x):
    Verifier(lambda x: [(x - x.mean()).sum()], [x]).check(lambda x: [(x - x.mean()).flip(0).sum()])


def test_wrong_gradient_is_found(x):
    verifier = Verifier(lambda x: [x * 2], [x.requires_grad_()])
    with pytest.raises(WrongResult, match="the gradient of input 0"):
        verifier.check(lambda x: [x + x.detach()])


def test_missing_write_wrong_type_and_wrong_integer_are_found():
    verifier = Verifier(lambda x: [x.add_(1) * 2], [torch.arange(5)])
    for wrong, message in [
        (lambda x: [(x + 1) * 2], "input 0 afterwards"),
        (lambda x: [x.add_(1).int() * 2], "is torch.int32"),
        (lambda x: [x.add_(1) * 2 + (x == 3)], "has 7 at element 2"),
    ]:
        with pytest.raises(WrongResult, match=message):
            verifier.check(wrong)


def test_random_numbers_do_not_hide_a_wrong_result(x):
    verifier = Verifier(lambda x: [x + torch.rand_like(x)], [x])
    verifier.check(lambda x: [torch.rand_like(x).double().add(x).float()])
    with pytest.raises(WrongResult):
        verifier.check(lambda x: [x + torch.rand_like(x) * 1.001])


def test_copies_keep_strides_and_overlaps():
    grid = torch.arange(12.0).view(3, 4)
    whole, column = copies_of([grid, grid[:, 1]], torch.float64)
    whole += 1
    assert column.tolist() == [2, 6, 10] and column.stride() == (4,)
    assert grid[0, 0] == 0


def test_restriding_keeps_values():
    rows = torch.arange(3.0).repeat(2, 1)
    for strides in ((1, 2), (0, 1)):
        assert with_strides(rows, strides).stride() == strides
        assert torch.equal(with_strides(rows, strides), rows)
