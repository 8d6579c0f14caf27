"""Writes in place that PyTorch's tracing would lose, or give another meaning."""

import pytest
import torch

from tests.programs import TORCH_ALONE, compare, leaf, matches_eager, until


@matches_eager(rules=["overlapping_inputs"], needs=[TORCH_ALONE])
def test_view_of_an_input_that_overlaps_a_written_one(compile):
    def halve(whole, part):
        whole /= 2
        return part.view(2, 3), part.sum(), torch.ones(3).cumsum(0) * 2

    whole = torch.randn(20)
    return compile(halve)(whole, whole[7:13]), whole


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_that_begin_to_overlap_on_a_later_call(mode):
    def bump(target, source):
        target[2:] += 1
        return source * 2

    @mode()
    def program(compile):
        compiled, row = compile(bump), torch.randn(8)
        pairs = (torch.randn(4), torch.randn(4)), (row[:4], row[2:6]), (row[:4], row[4:])
        return [compiled(*pair) for pair in pairs], row

    compare(program, rules=["late_overlap"], needs=[TORCH_ALONE])


def test_an_input_that_moves_into_a_written_one_which_stays():
    def bump(first, second, source):
        first += 1
        second += 2
        return source * 2

    def program(compile):
        compiled, row = compile(bump), torch.randn(16)
        sources = torch.randn(4), row[4:8], row[12:], row[5:9], row[4:8], row[3:7]
        first, second = row[:4].detach(), row[8:12].detach()
        return [compiled(first, second, source) for source in sources], row

    compare(program, rules=["late_overlap"])


def test_write_through_overlapping_windows_which_autograd_refuses():
    def windows(x):
        y = x.exp()
        y.unfold(0, 2, 1)[0].add_(1)
        return y.sin()

    compare(lambda compile: compile(windows)(torch.randn(4)), rules=["spread_write"])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("part", [(slice(None), slice(8, None)), slice(2, None)])
def test_view_of_a_written_slice_is_the_memory_that_was_meant(part, trains):
    def accumulate(rows):
        rows[:, -2] += rows.sum(1)
        return rows.reshape(rows.shape), rows.chunk(2)[1][: rows.shape[0] // 3]

    def program(compile):
        start = torch.randn(6, 12, requires_grad=trains)
        table = start * 1
        whole, some = compile(accumulate, dynamic=True)(table[part])
        gradients = torch.autograd.grad(whole.sum() + some.sum(), start) if trains else ()
        return whole, some, table, whole.stride(), some.storage_offset(), gradients

    compare(program, rules=["returned_view"])


@matches_eager(rules=["returned_view"], needs=until((2, 13), "contain.graph.repeat_views_last"))
def test_one_graph_returns_a_prefix_of_each_layers_part_of_a_pool(compile):
    def append(cache, token, length):
        cache[length] = token
        return cache[: length + 1]

    pool, step = torch.randn(3, 8, 4), compile(append)
    calls = [(layer, length) for length in (2, 3, 4) for layer in pool]
    return [step(layer, torch.randn(4), length).clone() for layer, length in calls]


@matches_eager(rules=["two_histories"], needs=["two_histories"])
def test_gradient_flows_through_a_write_to_a_detached_input(compile):
    def blend(x):
        detached = x.detach()
        detached.add_(x.clone() * 2)
        return x[1] * 3, detached[0]

    x = leaf(3, 4)
    first, second = compile(blend)(x)
    return torch.autograd.grad(first.sum() + second.sum(), x)


@pytest.mark.parametrize("write", ["tril_()", "cumsum_(0)", "masked_fill_(y > 0, 1)"])
def test_write_in_place_keeps_a_transposed_layout(write):
    change = eval(f"lambda y: y.{write}")

    def program(compile):
        x = leaf(5, 7)
        result = compile(lambda x: change(x.t() * 2) + 1)(x)
        return result, result.stride(), torch.autograd.grad(result.square().sum(), x)

    compare(program, needs=["contain.graph.keep_eager_strides"])


@matches_eager(rules=until((2, 13), "two_histories"), needs=until((2, 13), "two_histories"))
def test_a_weight_whose_data_is_replaced_keeps_its_gradient(compile):
    def rescale(weight):
        weight.data = weight.data * 2
        return weight.square()

    weight = leaf(3)
    return torch.autograd.grad(compile(rescale)(weight).sum(), weight)


@matches_eager(rules=["spread_write"], needs=["spread_write"])
def test_a_write_through_windows_leaves_what_lies_between_them(compile):
    def mark(x):
        doubled = x * 2
        doubled.unfold(1, 2, 3)[1] = 5
        x.unfold(1, 2, 3).add_(1)
        return (doubled + x).sin()

    return compile(mark)(torch.randn(7, 7))


@matches_eager(rules=["random_fill"], needs=["random_fill"])
def test_random_fills_of_a_slice_or_a_transpose_give_eagers_numbers(compile):
    def noise(x):
        x[:, ::2].normal_()
        return x.t().clone().bernoulli_(0.3) + x.t()

    return compile(noise)(torch.randn(5, 40))


@matches_eager(rules=["spread_write"], needs=["spread_write"])
def test_a_write_through_an_expansion_is_exact(compile):
    def reset(x):
        x.expand_as(x)[1:] = 0.1
        return (x * 2).neg()

    return compile(reset)(torch.tensor([1.0, torch.inf, 1e9]))


@matches_eager(rules=["spread_write"], needs=["spread_write"])
def test_a_write_through_a_piece_of_windows_leaves_what_lies_between_them(compile):
    def mark(x):
        x.unfold(0, 1, 2).split(3, 1)[0].add_(2)
        return x, x.sum() * 2

    return compile(mark)(torch.randn(8, 8))


@matches_eager(rules=["two_histories", "result_in_use"], needs=["two_histories"])
def test_a_result_and_its_written_detach_each_have_their_gradient(compile):
    def blend(x):
        lower = x.tril(1)
        detached = lower.detach()
        detached.add_(x)
        return detached.unsqueeze(1), lower

    x = leaf(3, 3)
    first, second = compile(blend)(x)
    return torch.autograd.grad(first.sum() + 2 * second.sum(), x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize(
    "step",
    [
        lambda total, x: (total.add_(1), x + 1)[1],
        lambda total, x: total.copy_(x[1]) * 2,
        lambda total, x: x * total.add_(1).item(),
        lambda total, x: x * total.item() + total.mul_(2).item(),
        lambda total, x: x + 1 if total.add_(1).item() > 2 else x - 1,
    ],
)
def test_a_write_to_a_scalar_tensor_is_kept_and_seen(step, dtype):
    def program(compile):
        total, x, compiled = torch.tensor(2, dtype=dtype), torch.arange(4.0), compile(step)
        return [(compiled(total, x), total.item()) for _ in range(3)]

    compare(program)


@matches_eager(needs=["forget_overwritten_value"])
def test_a_running_total_in_float64_goes_on_growing(compile):
    total = torch.tensor(2.0, dtype=torch.float64)
    step = compile(lambda total, x: (total.add_(1), x + 1)[1])
    return [(step(total, torch.arange(4.0)), total.item()) for _ in range(3)]


BORROWERS = {
    "numpy": lambda memory: torch.from_numpy(memory.numpy()),
    "dlpack": torch.from_dlpack,
    "buffer": lambda memory: torch.frombuffer(memory.numpy(), dtype=memory.dtype),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("borrow", BORROWERS.values(), ids=BORROWERS)
def test_two_storages_over_one_memory(borrow, late):
    def bump(target, source, other):
        target += 1
        return source * 2, other.sin()

    def program(compile):
        compiled, memory, other = compile(bump), torch.randn(12), torch.randn(3)
        starts = [6] * late + [2]
        return [compiled(borrow(memory[:5]), borrow(memory[n : n + 5]), other) for n in starts]

    compare(program, rules=["late_overlap" if late else "overlapping_inputs"])


@pytest.mark.parametrize("given", [False, True])
def test_write_to_one_of_some_overlapping_windows(given):
    def windows(signal):
        return signal.as_strided((4, 3), (1, 1))

    def bump(signal, other):
        frames = signal if given else windows(signal)
        frames[0] += 1
        return frames * 2, other.sin()

    def program(compile):
        signal = torch.randn(6)
        return compile(bump)(windows(signal) if given else signal, torch.randn(3)), signal

    compare(program, rules=["spread_write"])


@matches_eager(rules=["spread_write"])
def test_shape_that_is_worked_out_between_ops_that_run_eagerly(compile):
    def clear(x):
        windows = x.unfold(0, 1, 2)
        windows.reshape(windows.shape[::-1])[0].zero_()
        windows.view(windows.shape).neg_()
        return x.sin()

    return compile(clear, dynamic=True)(torch.randn(8, 5))


@matches_eager(needs=until((2, 16), "capture.aot._keep_views_on_their_base"))
def test_write_to_a_product_shows_in_the_gradient_of_its_returned_view(compile):
    def project(x, weight):
        product = x.sin() @ weight
        return product.mT, product.flatten()

    x, weight = leaf(2, 3, 4), leaf(4, 5)
    product, flat = compile(project)(x, weight)
    product.mul_(3)
    return torch.autograd.grad(flat.sum(), (x, weight))
