"""A compiled module is the user's module in everything but speed."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import firesteel
from firesteel.api import module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()))
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.modes_set = []

    def forward(self, x):
        return self.layers(x) * self.gain + torch.compiler.is_compiling()

    def train(self, mode=True):
        self.modes_set.append(mode)
        return super().train(mode)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain(model):
    return model


def by_torch(model):
    return torch.compile(model, backend="eager")


def nested(wrap, outer=plain):
    return outer(nn.ModuleDict({"first": wrap(Net()), "last": nn.Linear(3, 1)}))


def assert_same_weights(left, right):
    for ours, theirs in zip(left.state_dict().values(), right.state_dict().values(), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.no_kernels("the module is never called")
def test_names_gain_no_prefix():
    for compiled, original in [
        (firesteel.compile(Net()), Net()),
        (nested(firesteel.compile), nested(plain)),
    ]:
        assert list(compiled.state_dict()) == list(original.state_dict())
        assert dict(compiled.named_parameters()).keys() == dict(original.named_parameters()).keys()
        assert dict(compiled.named_modules()).keys() == dict(original.named_modules()).keys()


@pytest.mark.no_kernels("the module is never called")
@pytest.mark.parametrize("saver", [plain, by_torch, firesteel.compile])
def test_checkpoints_load_with_or_without_the_prefix(saver):
    for source, target in [
        (saver(Net()), firesteel.compile(Net())),
        (nested(saver), nested(firesteel.compile)),
        (nested(saver, outer=saver), nested(plain, outer=firesteel.compile)),
    ]:
        checkpoint = source.state_dict()
        keys = list(checkpoint)
        target.load_state_dict(checkpoint)
        assert_same_weights(target, source)
        assert list(checkpoint) == keys


@pytest.mark.no_kernels("the module is never called")
def test_wrong_keys_are_still_an_error():
    checkpoint = by_torch(Net()).state_dict()
    checkpoint["_orig_mod.extra"] = checkpoint.pop("_orig_mod.gain")
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"gain".*Unexpected.*"extra"'):
        firesteel.compile(Net()).load_state_dict(checkpoint)


@pytest.mark.no_kernels("the module is never called")
def test_checkpoint_with_a_key_in_both_forms_is_refused():
    checkpoint = {**Net().state_dict(), "_orig_mod.gain": torch.ones(())}
    with pytest.raises(RuntimeError, match=r"Unexpected.*_orig_mod\.gain"):
        firesteel.compile(Net()).load_state_dict(checkpoint)


@pytest.mark.no_kernels("the module is never called")
def test_attributes_and_methods_are_the_originals():
    original = Net()
    compiled = firesteel.compile(original)
    assert compiled.eval() is compiled and compiled.double() is compiled
    nn.Sequential(compiled).train()
    compiled.label = "mine"
    assert original.modes_set == [False, True] and original.label == "mine"
    assert compiled.gain is original.gain and original.gain.dtype == torch.float64
    assert compiled._orig_mod is original and isinstance(compiled, nn.Module)
    layers = firesteel.compile(original.layers)
    assert len(layers) == 2 and layers[0] is next(iter(layers))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copy_is_compiled_and_has_its_own_weights(duplicate):
    compiled, x = firesteel.compile(Net().eval(), strict=True), torch.randn(2, 3)
    expected = compiled(x)
    twin = duplicate(nn.Sequential(compiled))[0]
    nn.init.zeros_(compiled.gain)
    torch.testing.assert_close(twin(x), expected)
    assert compiled(x).tolist() == [[1.0] * 3] * 2
    assert firesteel.report().to_dict()["graphs"] == 1


@pytest.mark.no_kernels("the module is never called")
def test_module_that_holds_its_compiled_self_can_be_copied():
    original = Net()
    original.handles = [firesteel.compile(original)]
    twin = copy.deepcopy(original)
    assert twin.handles[0].gain is twin.gain and twin.gain is not original.gain


@pytest.mark.no_kernels("the module is never called")
def test_pickle_of_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, "PICKLE_FORMAT", module.PICKLE_FORMAT + 1)
        pickled = pickle.dumps(firesteel.compile(Net()))
    with pytest.raises(ValueError, match="Upgrade Firesteel"):
        pickle.loads(pickled)


def test_hooks_on_the_compiled_module_fire_once():
    compiled, calls = firesteel.compile(nn.ReLU(), strict=True), []
    compiled.register_forward_hook(lambda module, inputs, output: calls.append(output))
    compiled(torch.ones(2))
    assert len(calls) == 1


def test_forward_can_be_wrapped_as_accelerate_does():
    compiled = firesteel.compile(nn.ReLU(), strict=True)
    forward = compiled.forward
    compiled.forward = lambda x: forward(x) + 1
    assert compiled(torch.tensor([-1.0, 2.0])).tolist() == [1, 3]


def test_compiled_module_inside_a_compiled_one_joins_its_graph():
    model = nn.Sequential(firesteel.compile(nn.ReLU()), nn.Hardtanh())
    compiled = firesteel.compile(model, strict=True, fullgraph=True)
    assert compiled(torch.tensor([-1.0, 2.0])).tolist() == [0, 1]
    assert firesteel.report().to_dict()["graphs"] == 1
