"""A custom op that works in place gets the memory that eager mode gives it, and no copy."""

from typing import Sequence  # noqa: UP035 (Torch 2.6 takes no other.)

import pytest
import torch

from tests.programs import compare

ADDRESSES = []


@torch.library.custom_op("firesteel_tests::count_up", mutates_args={"x"})
def count_up(x: torch.Tensor, step: int = 1) -> None:
    ADDRESSES.extend([x.data_ptr()] if x.numel() else [])
    x += step


@torch.library.custom_op("firesteel_tests::spill", mutates_args={"parts", "spare"})
def spill(
    source: torch.Tensor, parts: Sequence[torch.Tensor], spare: torch.Tensor | None, *, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    for part in parts:
        ADDRESSES.append(part.data_ptr())
        part += source.sum() * scale
    return source + 1, source * 2


@torch.library.custom_op("firesteel_tests::drain", mutates_args={"x"})
def drain(x: torch.Tensor) -> torch.Tensor:
    ADDRESSES.append(x.data_ptr())
    before = x.clone()
    x.zero_()
    return before


spill.register_fake(lambda source, *_, **__: (torch.empty_like(source), torch.empty_like(source)))
drain.register_fake(torch.empty_like)


def whole(x, y):
    before = x * 2
    count_up(x)
    return before, x + y


def views(x, y):
    count_up(x[1])
    count_up(x[4, 6:])
    count_up(x[2:4], 2)
    between = x.clone()
    count_up(x.t()[1:], step=3)
    count_up(x[:, : x.shape[1] // 2])
    return between + y, x[1]


def written_afterwards(x, y):
    count_up(x)
    y.copy_(x)
    x *= 2
    count_up(y[0])
    return x.sum()


def written_before(x, y):
    x.copy_(y * 2)
    count_up(x[1:])
    return x + 1


def lists_and_results(x, y):
    first, second = spill(x[0], [x[1], x[2:]], None, scale=0.5)
    return first + second + drain(x[3]), x + y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", [whole, views, written_before, lists_and_results])
def test_an_input_wherever_it_lies(step, dynamic, device):
    def program(compile):
        compiled, results = compile(step, dynamic=dynamic), []
        for start in (2, 0, 1):
            memory, y = torch.randn(8, 6, device=device), torch.randn(5, 6, device=device)
            ADDRESSES.clear()
            results.append((compiled(memory[start : start + 5], y), memory))
            results.append([address - memory.data_ptr() for address in ADDRESSES])
        return results

    rules = ["custom_write"] * (step is written_before) + ["returned_view"] * (
        dynamic and step is views
    )
    compare(program, rules=rules, needs=["slice_only_from_the_start"] * (step is views))


def test_inputs_that_change_again_afterwards(device):
    def program(compile):
        x, y = (torch.randn(5, 6, device=device) for _ in range(2))
        return compile(written_afterwards)(x, y), x, y

    compare(program, rules=["custom_write"])


def test_value_that_backward_needs_outlasts_the_next_write(device):
    def scale(x, weight):
        count_up(x)
        result = x.clone() * weight
        count_up(x)
        return result

    def program(compile):
        x, weight = torch.randn(6, device=device), torch.randn(6, device=device).requires_grad_()
        compiled = compile(scale)
        ADDRESSES.clear()
        loss = (compiled(x, weight) + compiled(x, weight)).sum()
        return torch.autograd.grad(loss, weight), x, [each - x.data_ptr() for each in ADDRESSES]

    compare(program)


def test_equal_intermediates_stay_apart(device):
    def tally(weight):
        first, second = torch.zeros_like(weight), torch.zeros_like(weight)
        kept = first + 5
        count_up(first)
        count_up(second[1:], 2)
        return (first + 3 * second + kept) * weight

    def program(compile):
        weight = torch.randn(6, device=device, requires_grad=True)
        result = compile(tally)(weight)
        return result, torch.autograd.grad(result.sum(), weight)

    compare(program)


def test_heads_that_were_repeated_before_the_write(device):
    def attend(query, key):
        keys = key[:, :, None].expand(1, 2, 2, 5, 8).reshape(1, 4, 5, 8)
        count_up(key)
        return torch.nn.functional.scaled_dot_product_attention(query, keys, keys) + 1

    shapes = (1, 4, 5, 8), (1, 2, 5, 8)
    compare(lambda compile: compile(attend)(*(torch.randn(s, device=device) for s in shapes)))
