"""A replay gives eager's results, whatever has moved or changed since the recording."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import firesteel
from firesteel.runtime.launcher import Linker
from firesteel.runtime.replay.recording import Recording
from firesteel.runtime.replay.segment import Segment
from firesteel.settings import Settings
from firesteel.targets.choose import TARGETS
from firesteel.targets.tensors import FreedStorage
from tests.eager import assert_same
from tests.runtime.replay.layers import CLOSE, layers, strictly


def test_a_later_call_leaves_earlier_outputs_alone(randn, replays):
    w, compiled = randn(16, 16), strictly(layers)
    inputs = [randn(8, 16) for _ in range(8)]
    assert_same([compiled(x, w) for x in inputs], [layers(x, w) for x in inputs], **CLOSE)
    assert len(replays) == 6 and len(set(replays)) == 1


def test_one_mode_records_nothing(randn, replays):
    x, w = randn(8, 16), randn(16, 16)
    compiled = strictly(layers, mode="max-autotune-no-cudagraphs")
    assert_same([compiled(x, w) for _ in range(4)], [layers(x, w)] * 4, **CLOSE)
    assert not replays


@pytest.mark.parametrize("with_stack", [False, True])
def test_only_a_profile_of_stacks_stops_replays(with_stack, randn, replays):
    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    for _ in range(4):
        compiled(x, w)
    replays.clear()
    with torch.autograd.profiler.profile(with_stack=with_stack, use_kineto=True) as profile:
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert len(replays) == (0 if with_stack else 1)
    assert any(event.name.startswith("firesteel_") for event in profile.function_events)


@pytest.mark.parametrize("with_stack", [False, True])
def test_a_profile_treats_the_backward_pass_alike(with_stack, randn, replays):
    x, w, compiled = randn(8, 16), randn(16, 16).requires_grad_(), strictly(layers)
    for _ in range(4):
        torch.autograd.grad(compiled(x, w).sum(), w)
    replays.clear()
    with torch.autograd.profiler.profile(with_stack=with_stack, use_kineto=True):
        gradient = torch.autograd.grad(compiled(x, w).sum(), w)
    assert_same(gradient, torch.autograd.grad(layers(x, w).sum(), w), **CLOSE)
    assert len(set(replays)) == (0 if with_stack else 2)


def test_weights_that_are_changed_swapped_or_offloaded(randn, replays):
    x, w, compiled = randn(8, 16), torch.nn.Parameter(randn(16, 16), False), strictly(layers)
    kept = []
    for call in range(16):
        if call % 4 == 3:
            kept.append(w.data)
            w.data = (w.data.cpu() + 1).to(x.device) if call % 8 == 3 else randn(16, 16)
        w.data.mul_(0.9)
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert len(replays) == 14 and len(set(replays)) == 1


def test_a_weight_whose_storage_was_freed_is_an_error(randn, replays):
    def scaled(x, w, gain):
        return layers(x * gain, w)

    x, w, gain, compiled = randn(8, 16), randn(16, 16), randn(16), strictly(scaled)
    for _ in range(4):
        compiled(x, w, gain)
    gain.untyped_storage().resize_(0)
    with pytest.raises(FreedStorage):
        compiled(x, w, gain)
    assert len(replays) == 2


def test_inputs_at_every_alignment(randn, replays):
    rows, w, compiled = randn(8 * 16 + 9), randn(16, 16), strictly(layers)
    for start in [*range(9), *range(9)]:
        x = rows[start:][: 8 * 16].view(8, 16)
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert len(replays) == 16


def test_inputs_are_written_once_a_call_wherever_they_lie(randn, replays):
    def update(state, w):
        state.add_(1)
        return layers(state, w)

    states, w, compiled = [randn(4, 16), randn(4, 16)], randn(16, 16), strictly(update)
    twins = [state.clone() for state in states]
    for call in range(10):
        assert_same(compiled(states[call % 2], w), update(twins[call % 2], w), **CLOSE)
    assert len(replays) == 8
    assert_same(states, twins, exact=True)


def test_outputs_keep_their_strides_and_aliasing(randn, replays):
    def views(x, w):
        y = layers(x, w).relu()
        return y, y.t()[1:], x[2:], (y > 0).sum(), y[:0] + 1

    w, compiled = randn(16, 16), strictly(views)
    for x in [randn(8, 16) for _ in range(5)]:
        results = compiled(x, w)
        assert_same(results, views(x, w), **CLOSE)
        assert results[1].data_ptr() == results[0][0, 1].data_ptr()
        assert results[2].data_ptr() == x[2].data_ptr()
    assert len(replays) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_that_are_reshaped_or_cut_short(randn, replays, dynamic):
    def shapes(x, w):
        y = layers(x, w)
        turned, flat, split = (y + 1).t(), (y @ w).flatten(), (y + 2).unflatten(1, (4, 4))
        short, wide, again = (y + 3)[:-1], (y + 4).expand(2, -1, -1), (y + 5).flatten()
        return turned, flat, split.permute(1, 0, 2), short, wide, again, counted(again)

    w, compiled = randn(16, 16), strictly(shapes, dynamic=dynamic)
    for x in [randn(8, 16) for _ in range(5)]:
        assert_same(compiled(x, w), shapes(x, w), **CLOSE)
    assert len(replays) == 3


def test_numbers_that_change_on_every_call_need_no_new_recording(gpu, randn, replays):
    def scaled(x, w, gain):
        return layers(layers(x, w) * gain.sqrt(), w), gain + 1

    x, w, gain, compiled = randn(8, 16), randn(16, 16), torch.tensor(0.0), strictly(scaled)
    for value in range(9):
        gain.fill_(value)
        assert_same(compiled(x, w, gain), scaled(x, w, gain), **CLOSE)
    assert len(replays) == 7 and len(set(replays)) == 1


def test_inference_mode_and_then_not(randn, replays):
    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            results = [compiled(x, w) for _ in range(4)]
            assert_same(results, [layers(x, w)] * 4, **CLOSE)
            assert results[-1].is_inference() == (mode is torch.inference_mode)
    assert len(replays) >= 4


def test_an_op_over_lists_of_tensors(randn, replays):
    def update(weights, gradients):
        torch._foreach_add_(weights, gradients, alpha=0.5)
        return torch._foreach_mul(gradients, 2), layers(weights[0][None], weights[1].view(16, 16))

    sizes = [16, 256, 3, 5, 64, 7]
    weights, compiled = [randn(size) for size in sizes], strictly(update)
    twins = [weight.clone() for weight in weights]
    for _ in range(5):
        gradients = [randn(size) for size in sizes]
        assert_same(compiled(weights, gradients), update(twins, gradients), **CLOSE)
    assert_same(weights, twins, **CLOSE)
    assert len(replays) == 3


@torch.library.custom_op("firesteel_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counted.calls += 1
    return x + x.abs().max().item()


counted.calls = 0
counted.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "middle",
    [counted, lambda x: torch.linalg.inv(x + 20 * torch.eye(16, device=x.device))],
    ids=["custom", "waiting"],
)
def test_an_op_that_cannot_be_recorded_costs_only_itself(randn, replays, middle):
    def around(x, w):
        return layers(middle(layers(x, w)), w)

    w, compiled = randn(16, 16), strictly(around)
    for x in [randn(16, 16) for _ in range(5)]:
        before, result = counted.calls, compiled(x, w)
        assert counted.calls == before + (middle is counted)
        assert_same(result, around(x, w), rtol=1e-3, atol=1e-3)
    assert len(replays) == 2 * 3


def test_a_call_that_turns_out_unrecordable_costs_only_itself(randn, replays, monkeypatch):
    def around(x, w):
        return layers(layers(x, w).sort().values, w)

    def refuse_sorting(recorder, signatures):
        found = zip(signatures, templates(recorder, signatures), strict=True)
        return [None if "sort" in str(each.function) else template for each, template in found]

    x, w, compiled = randn(8, 16), randn(16, 16), strictly(around)
    kind = type(recorder_for(x.device))
    templates = kind.templates
    monkeypatch.setattr(kind, "templates", refuse_sorting)
    assert_same([compiled(x, w) for _ in range(6)], [around(x, w)] * 6, **CLOSE)
    assert len(replays) == 2 * 3


def recorder_for(device):
    target = TARGETS[device.type]
    return target.on(target.describe(str(device)), Settings(), None).recorder()


@pytest.mark.parametrize("part", [Segment, Recording])
def test_a_fault_in_cutting_or_recording_is_one_warning(randn, replays, monkeypatch, part):
    monkeypatch.setattr(part, "__init__", lambda *_: 1 / 0)
    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    with pytest.warns(RuntimeWarning, match="could not record.*ZeroDivisionError") as warned:
        assert_same([compiled(x, w) for _ in range(6)], [layers(x, w)] * 6, **CLOSE)
    assert len(warned) == 1 and not replays


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
def test_an_error_from_a_signals_handler_while_recording_is_the_programs(
    randn, replays, monkeypatch
):
    def time_is_up(_number, _frame):
        raise TimeoutError

    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    compiled(x, w), compiled(x, w)
    before = signal.signal(signal.SIGUSR1, time_is_up)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Recording, "__init__", lambda *_: signal.raise_signal(signal.SIGUSR1))
        compiled(x, w)
    signal.signal(signal.SIGUSR1, before)
    assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert len(replays) == 1


def test_each_bucket_of_sizes_gets_a_recording(randn, replays):
    w, compiled = randn(16, 16), strictly(layers, dynamic=True)
    inputs = [randn(rows, 16) for rows in (5, 8, 24, 3, 40)]
    for x in inputs * 4:
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert len(set(replays[-5:])) == len(set(replays)) == 5


def test_sizes_that_never_come_again_are_not_recorded(randn, replays):
    w, compiled = randn(16, 16), strictly(layers, dynamic=True)
    for x in [randn(rows, 16) for rows in range(20, 40)]:
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert not replays


def test_a_growing_cache_costs_only_the_steps_that_read_it(randn, replays):
    def decode(x, w, keys):
        x = layers(x, w)
        keys = torch.cat([keys, x])
        return layers((x @ keys.t()).softmax(-1) @ keys, w), keys

    x, w, keys, compiled = randn(1, 16), randn(16, 16), randn(2, 16), strictly(decode)
    torch._dynamo.mark_dynamic(keys, 0)
    for _ in range(12):
        replays.clear()
        expected, (x, keys) = decode(x, w, keys), compiled(x, w, keys)
        assert_same((x, keys), expected, **CLOSE)
    assert len(replays) == 2 and firesteel.report().to_dict()["graphs"] == 1


def test_sizes_that_only_our_own_kernels_depend_on_need_no_new_recording(randn, replays):
    def decode(x, w, keys):
        x = layers(x, w)
        keys = torch.cat([keys, x])
        shares = (keys * x).sum(-1, keepdim=True).softmax(0)
        return layers((shares * keys).sum(0, keepdim=True), w), keys, keys.t().flip(1) * 2

    x, w, keys, compiled = randn(1, 16), randn(16, 16), randn(2, 16), strictly(decode)
    torch._dynamo.mark_dynamic(keys, 0)
    for _ in range(40):
        expected, found = decode(x, w, keys), compiled(x, w, keys)
        assert_same(found, expected, **CLOSE)
        x, keys, _ = found
    assert len(replays) == 38 and len(set(replays)) == 1


def test_caches_of_layers_may_grow_together_and_then_apart(randn, replays):
    def decode(x, w, caches):
        for keys in caches:
            x = layers(x + (keys * x).sum(-1, keepdim=True).tanh().mean(0), w)
        return x, [torch.cat([keys, x]).flatten() for keys in caches]

    x, w, compiled = randn(1, 16), randn(16, 16), strictly(decode)
    for lengths in [(20, 20, 20), (21, 21, 21), (22, 22, 22), (900, 23, 23), (23, 3000, 5)]:
        caches = [randn(length, 16) for length in lengths]
        for keys in caches:
            torch._dynamo.mark_dynamic(keys, 0)
        assert_same(compiled(x, w, caches), decode(x, w, caches), rtol=1e-3, atol=1e-3)
    assert len(replays) == 3 and len(set(replays)) == 1


def test_a_dispatch_mode_sees_the_library_calls_of_a_backward_pass(randn, replays):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    x, w, compiled, seen = randn(8, 16), randn(16, 16, grad=True), strictly(layers), []
    for _ in range(4):
        compiled(x, w).sum().backward()
    loss = compiled(x, w).sum()
    replays.clear()
    with Counter():
        loss.backward()
    assert torch.ops.aten.logcumsumexp.default in seen and not replays


def test_many_threads_replay_one_recording(randn, replays):
    w, compiled = randn(16, 16), strictly(layers)
    inputs = [randn(8, 16) for _ in range(100)]
    for x in inputs[:3]:
        compiled(x, w)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: compiled(x, w), inputs))
    assert_same(results, [layers(x, w) for x in inputs], **CLOSE)
    assert len(replays) >= 90


def test_a_lack_of_memory_drops_recordings_and_goes_on_step_by_step(randn, replays, monkeypatch):
    def allocate_or_fail(allocate):
        def limited(sizes, strides, dtype):
            if dtype is torch.uint8 and is_short:  # as only an arena is
                raise torch.OutOfMemoryError("planted")
            return allocate(sizes, strides, dtype)

        return limited

    def link(linker, kernels, allocators):
        start(linker, kernels, {n: allocate_or_fail(a) for n, a in allocators.items()})

    start, is_short, released = Linker.__init__, False, []
    monkeypatch.setattr(Linker, "__init__", link)
    x, w, compiled = randn(8, 16), randn(16, 16), strictly(layers)
    monkeypatch.setattr(type(recorder_for(x.device)), "release", lambda _: released.append(True))
    for call in range(20):
        is_short = call == 5
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert released == [True] and len(set(replays)) == 2


def test_random_ops_advance_as_in_eager(gpu, randn, replays):
    def noisy(x):
        return F.dropout(x + torch.randn_like(x), 0.5) * torch.rand(16, device=x.device)

    x, runs = randn(8, 16), []
    for function in (noisy, strictly(noisy)):
        torch.manual_seed(3)
        runs.append([(function(x), torch.rand(3, device=gpu)) for _ in range(6)])
        with torch.cuda.stream(torch.cuda.Stream()):
            runs[-1] += [function(x).cpu() for _ in range(4)]
    assert len(replays) == 4 + 3
    assert_same(runs[1], runs[0], **CLOSE)
