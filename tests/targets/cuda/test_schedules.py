import pytest
import torch
import torch.nn.functional as F

import firesteel
from tests.eager import check
from tests.targets.cuda.programs import PROGRAMS, columns, rows

pytestmark = pytest.mark.usefixtures("gpu")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_schedule_matches_eager(name, dynamic, randn):
    function, shapes = PROGRAMS[name]
    check(function, *(randn(*shape) for shape in shapes), dynamic=dynamic, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", ["transposed", "gathered", "block_rows", "columns"])
def test_other_widths_of_element(name, dtype, randn):
    function, shapes = PROGRAMS[name]
    check(function, *(randn(*shape, dtype=dtype) for shape in shapes))


def test_an_input_that_is_not_aligned(randn):
    memory = randn(4100, dtype=torch.float16)
    compiled = firesteel.compile(lambda x: (x * 2, x.amax(-1)), strict=True)
    for start in (0, 1, 4):
        x = memory[start : start + 4096].view(16, 256)
        torch.testing.assert_close(compiled(x), (x * 2, x.amax(-1)), rtol=0, atol=0)


@pytest.mark.parametrize("function", [rows, columns, lambda x: x.t().contiguous() + 1])
def test_sizes_that_the_first_ones_did_not_foretell(function, randn):
    later = [(randn(*shape),) for shape in [(37, 51), (3, 9000), (700, 2), (40, 66)]]
    check(function, randn(48, 64), then=later, dynamic=True, **CLOSE)


def test_indices_outgrow_32_bits_after_compiling(gpu):
    compiled = firesteel.compile(lambda x: x + 1, strict=True, dynamic=True)
    compiled(torch.zeros(64, dtype=torch.uint8, device=gpu))
    large = torch.zeros(2**31 + 64, dtype=torch.uint8, device=gpu)
    large[-1] = 6
    assert compiled(large)[-2:].tolist() == [1, 7]


def test_reductions_repeat_bit_for_bit(randn):
    x, compiled = randn(3000, 700), firesteel.compile(lambda x: (x.sum(), x.sum(0)), strict=True)
    first = compiled(x)
    for _ in range(5):
        torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_cpu_scalars_mix_in_without_waiting_for_the_gpu(randn):
    def step(x, alpha, beta):
        return x * (alpha / beta) ** 0.5 + F.softplus(x) * beta

    x, compiled = randn(4, 64), firesteel.compile(step, strict=True)
    compiled(x, torch.tensor(1.0), torch.tensor(2.0))
    scalars = torch.tensor(0.3), torch.tensor(0.9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = compiled(x, *scalars)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(result, step(x, *scalars))


def test_an_optimizer_step_is_a_few_launches(randn):
    def train(wrap):
        weights = [start.clone().requires_grad_() for start in starts]
        optimizer = torch.optim.AdamW(weights, lr=0.1, foreach=True)
        step = wrap(lambda: optimizer.step())
        for _ in range(5):
            for weight in weights:
                weight.grad = weight.detach().sin()
            step()
        return weights

    starts = [randn(*shape) for n in range(1, 9) for shape in [(n, 64), (2 * n + 1,), (900, 8)]]
    firesteel.reset()
    actual = train(lambda step: firesteel.compile(step, strict=True))
    torch.testing.assert_close(actual, train(lambda step: step), **CLOSE)
    assert firesteel.report().to_dict()["kernels"] <= 8


def test_a_batch_longer_than_one_launch_and_partly_unaligned(randn):
    tensors = [randn(8 * (n % 7 + 1) + 1)[n % 2 :][: 8 * (n % 7 + 1)] for n in range(150)]
    report = check(lambda xs: torch._foreach_mul(xs, 3.0), tensors, exact=True)
    assert report["kernels"] == 1
