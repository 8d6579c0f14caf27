"""Whatever the memory budget, backward sees the numbers that forward had."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.programs import compare, until

BUDGETS = [
    {"activation_memory_budget": 0.0},
    {"activation_memory_budget": 0.05},
    {"aggressive_recomputation": True},
]


@torch.library.custom_op("firesteel_tests::untagged_noise", mutates_args=())
def untagged_noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


untagged_noise.register_fake(torch.empty_like)


def noisy(x):
    x = F.dropout(x.square(), 0.5) * torch.rand(x.shape, device=x.device)
    x = x.sin() * torch.bernoulli(x.detach().sigmoid()) * torch.randint_like(x, 5)
    return x.cos() * untagged_noise(x.detach())


def trained(function, device):
    def program(compile):
        x = torch.randn(8, 32, device=device, requires_grad=True)
        result = compile(function)(x)
        return result, torch.autograd.grad(result.sum(), x), torch.rand(2, device=device)

    return program


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_random_numbers_are_not_drawn_again(budget, device):
    with torch._functorch.config.patch(budget):
        needs = ["save_unrepeatable_results"] * (budget is BUDGETS[0])
        compare(trained(noisy, device), needs=needs)


def test_a_checkpoint_still_draws_its_own_again(device):
    def checkpointed(x):
        return checkpoint(lambda x: F.dropout(x.sin(), 0.5).cos(), x, use_reentrant=False)

    with torch._functorch.config.patch(BUDGETS[0]):
        compare(trained(checkpointed, device))


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_a_buffer_is_not_read_again_after_its_update(budget, device):
    def program(compile):
        queue = torch.randn(8, 32, device=device)

        def step(x):
            result = (x * queue.exp()).sin()
            queue.copy_(x.detach())
            return result

        return trained(step, device)(compile)

    with torch._functorch.config.patch(budget):
        compare(program)


def test_an_input_with_a_gradient_is_not_read_again_after_its_update(device):
    def square(hidden, other):
        hidden.mul_(hidden.clone())
        return other.sin()

    def program(compile):
        x = torch.randn(8, 32, device=device, requires_grad=True)
        result = compile(square)(hidden := x * 2, x)
        return hidden, torch.autograd.grad((hidden + result).sum(), x)

    compare(program, needs=["capture.partition._overwritten_inputs", "note_copied_over"])


def test_an_overwritten_input_is_not_saved_for_its_size(device):
    def shift(x):
        picked = x[torch.arange(x.shape[0] // 3, device=x.device)]
        picked[1:] = picked[:-1].clone()
        return picked, x.sin()

    def program(compile):
        x = torch.randn(12, device=device, requires_grad=True)
        return torch.autograd.grad(sum(map(torch.sum, compile(shift)(x))), x)

    with torch._functorch.config.patch(BUDGETS[0]):
        needs = until((2, 15), "save_unrepeatable_results")
        compare(program, dynamic=True, rules=["result_in_use"], needs=needs)
