import re

import pytest
import torch
import torch.nn.functional as F

import firesteel
from tests.eager import check


@pytest.fixture
def dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DUMP", str(tmp_path))
    return lambda pattern: [path.read_text() for path in sorted(tmp_path.glob(f"*/*{pattern}"))]


def test_a_kernel_writes_over_its_dead_input_and_the_rest_is_freed(randn, dumped):
    check(
        lambda x: x.logcumsumexp(0).tanh().logcumsumexp(1).exp(),
        randn(20, 20),
        library=["logcumsumexp"],
        atol=1e-4,
        rtol=1e-4,
    )
    (launcher,) = dumped("launcher.py")
    assert "ALLOCATE" not in launcher
    assert launcher.index("del logcumsumexp\n") < launcher.rindex("KERNEL")


def test_repeated_layers_build_once(randn, dumped):
    def layers(x):
        for _ in range(4):
            x = x.logcumsumexp(0).softmax(1)
        return x

    assert check(layers, randn(9, 20), library=["logcumsumexp"])["kernels"] == 4
    assert len(dumped("KERNEL*")) == 1


def test_the_dump_has_every_stage_with_the_users_lines(randn, dumped):
    check(lambda x: x.sin() + 1, randn(9))
    for stage in ("graph.py", "lower.txt", "inline.txt", "fuse.txt", "launcher.py", "KERNEL0.*"):
        (text,) = dumped(stage)
        assert re.search(r"test_memory_and_layouts\.py:\d+", text), stage


def test_a_value_on_its_way_into_a_slice_is_stored_contiguously(randn, dumped):
    def interleave(angles):
        table = angles.new_zeros(len(angles), 64)
        table[:, 0::2] = angles.sin().exp().tanh()  # too costly for any device to inline
        table[:, 1::2] = angles.cos().exp().tanh()
        return table

    check(interleave, randn(50, 32))
    (launcher,) = dumped("launcher.py")
    assert "(32, 1)" in launcher
    assert "(64, 2)" not in launcher


def residual_block(x, weight):
    y = F.conv2d(x, weight, padding=1).relu()
    z = F.conv2d(y, weight, padding=1).tanh() + y
    return F.conv2d(z, weight, padding=1)


def test_activations_stay_channels_last_between_convolutions(randn):
    inputs = randn(2, 16, 9, 9), randn(16, 16, 3, 3) / 12
    report = check(residual_block, *inputs, library=["convolution"], atol=5e-3, rtol=5e-3)
    assert report["kernels"] <= 5  # into the layout twice, two activations, and out again


def test_backward_takes_saved_tensors_in_any_layout(randn):
    def gradients(function):
        x, weight = (each.clone().requires_grad_() for each in inputs)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            loss = function(x, weight).square().sum()
        return torch.autograd.grad(loss, (x, weight))

    inputs = randn(2, 16, 9, 9), randn(16, 16, 3, 3) / 12
    compiled = firesteel.compile(residual_block, strict=True)
    torch.testing.assert_close(gradients(compiled), gradients(residual_block), atol=5e-2, rtol=5e-3)


def test_a_channels_last_group_norm_runs_along_all_its_channels(randn, dumped):
    x = randn(2, 40, 9, 9).contiguous(memory_format=torch.channels_last).requires_grad_()
    check(
        lambda x: F.group_norm(x, 4).contiguous(memory_format=torch.channels_last),
        x,
        atol=1e-4,
        rtol=1e-4,
    )
    if x.is_cpu:  # a GPU's threads need no long rows
        assert all("< 81, i2 < 40)" in text for text in dumped("memory.txt"))
