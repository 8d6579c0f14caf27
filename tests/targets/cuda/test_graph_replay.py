import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.targets.cuda.graphs.recording import Recording
from tests.eager import assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def replays(gpu, monkeypatch):
    seen, replay = [], Recording.replay

    def counted(recording, inputs):
        seen.append(recording)
        return replay(recording, inputs)

    monkeypatch.setattr(Recording, "replay", counted)
    firesteel.reset()
    return seen


def recorded(function, **options):
    return firesteel.compile(function, strict=True, mode="reduce-overhead", **options)


def layers(x, w):
    for _ in range(8):
        x = (x @ w / 4).tanh()
    return x


def test_a_launch_bound_program_is_replayed_unasked(randn, replays):
    x, w, compiled = randn(8, 16), randn(16, 16), firesteel.compile(layers, strict=True)
    for _ in range(1000):  # a GPU that other tests are using can look busy at first
        result = compiled(x, w)
    assert replays
    assert_same(result, layers(x, w), **CLOSE)


def test_a_later_call_leaves_earlier_outputs_alone(randn, replays):
    w, compiled = randn(16, 16), recorded(layers)
    inputs = [randn(8, 16) for _ in range(8)]
    assert_same([compiled(x, w) for x in inputs], [layers(x, w) for x in inputs], **CLOSE)
    assert len(replays) == 6


def test_weights_that_are_changed_swapped_or_offloaded(randn, replays):
    x, w, compiled = randn(8, 16), torch.nn.Parameter(randn(16, 16), False), recorded(layers)
    kept = []
    for call in range(16):
        if call % 4 == 3:
            kept.append(w.data)
            w.data = (w.data.cpu() + 1).to(x.device) if call % 8 == 3 else randn(16, 16)
        w.data.mul_(0.9)
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert len(replays) == 14


def test_random_ops_advance_as_in_eager(randn, replays):
    def noisy(x):
        return F.dropout(x + torch.randn_like(x), 0.5) * torch.rand(16, device=x.device)

    x, runs = randn(8, 16), []
    for function in (noisy, recorded(noisy)):
        torch.manual_seed(3)
        runs.append([function(x) for _ in range(6)])
    assert replays
    assert_same(runs[1], runs[0], **CLOSE)


def test_inputs_are_written_once_a_call_wherever_they_lie(randn, replays):
    def update(state, w):
        state.add_(1)
        return state @ w + 1

    states, w, compiled = [randn(4, 16), randn(4, 16)], randn(16, 16), recorded(update)
    twins = [state.clone() for state in states]
    for call in range(10):
        assert_same(compiled(states[call % 2], w), update(twins[call % 2], w), **CLOSE)
    assert replays
    assert_same(states, twins, exact=True)


def test_outputs_keep_their_strides_and_aliasing(randn, replays):
    def views(x, w):
        y = (x @ w).relu()
        return y, y.t()[1:], x[2:], (y > 0).sum(), y[:0] + 1

    w, compiled = randn(16, 16), recorded(views)
    for x in [randn(8, 16) for _ in range(5)]:
        results = compiled(x, w)
        assert_same(results, views(x, w), **CLOSE)
        assert results[1].data_ptr() == results[0][0, 1].data_ptr()
        assert results[2].data_ptr() == x[2].data_ptr()
    assert replays


def test_numbers_on_the_host_are_never_stale(randn, replays):
    def scaled(x, w, gain):
        return layers(x, w) * gain.sqrt(), gain + 1

    x, w, gain, compiled = randn(8, 16), randn(16, 16), torch.tensor(0.0), recorded(scaled)
    for value in [2, 2, 2, 2, 5, 2, 5, 5, 5]:
        gain.fill_(value)
        results = compiled(x, w, gain)
        assert_same(results, scaled(x, w, gain), **CLOSE)
        results[1].zero_()
    assert replays


def test_training_with_two_forward_calls_before_each_backward(randn, replays):
    def gradient(function, w):
        return torch.autograd.grad(sum(function(x, w).sum() for x in batches), w)

    w, compiled = randn(16, 16, grad=True), recorded(layers)
    for _ in range(5):
        batches = [randn(8, 16), randn(8, 16)]
        assert_same(gradient(compiled, w), gradient(layers, w), **CLOSE)
    assert len(set(replays)) >= 2


def test_inference_mode_and_then_not(randn, replays):
    x, w, compiled = randn(8, 16), randn(16, 16), recorded(lambda x, w: layers(x, w))
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            for _ in range(4):
                assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert replays


def test_memory_stays_bounded_as_shapes_vary(randn, replays):
    w, compiled, reserved = randn(16, 16), recorded(layers, dynamic=True), []
    for rows in range(20, 220):
        x = randn(rows, 16)
        results = [compiled(x, w) for _ in range(4)]
        assert_same(results[-1], layers(x, w), **CLOSE)
        reserved.append(torch.cuda.memory_reserved())
    assert 1 < len(set(replays)) <= 32
    assert reserved[-1] <= reserved[10] + (4 << 20)


def test_a_program_that_waits_for_the_gpu_is_not_recorded(randn, replays):
    def waits(x, w):
        return torch.linalg.inv(layers(x, w) + 20 * torch.eye(16, device=x.device)).cpu()

    x, w, compiled = randn(16, 16), randn(16, 16), recorded(waits)
    for _ in range(5):
        assert_same(compiled(x, w), waits(x, w), **CLOSE)
    assert not replays


def test_a_recording_that_fails_costs_nothing(randn, replays, monkeypatch):
    def fails_if_recorded(*matrices):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("planted")
        return multiply(*matrices)

    x, w, compiled, multiply = randn(8, 16), randn(16, 16), recorded(layers), torch.mm
    compiled(x, w)
    monkeypatch.setattr(torch, "mm", fails_if_recorded)
    for _ in range(5):
        assert_same(compiled(x, w), layers(x, w), **CLOSE)
    assert not replays
    assert torch.randn(3, device=x.device).isfinite().all()
