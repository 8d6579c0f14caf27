"""The nodes, against a stand-in for ComfyUI. `test_real_server.py` has the real one."""

import gc
import importlib
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import firesteel
from firesteel.lowering.lower import RULES
from tests.integrations.comfyui.stand_in import Patcher, ops, split, texts

NODES = importlib.import_module("integrations.comfyui").NODE_CLASS_MAPPINGS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = ops.LayerNorm(8), ops.Linear(8, 16), ops.Linear(16, 8)

    def forward(self, x, options):
        attend = options.get("optimized_attention_override", lambda usual, x: usual(x))
        return x + self.down(self.up(attend(split, self.norm(x))).erf())


class Padded(ops.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, [1] * 4))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = Padded(2, 8, 3), nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, transformer_options):
        x = self.stem(x).flatten(2).mT.contiguous()
        for block in self.blocks:
            x = block(x, transformer_options)
        return x


@pytest.fixture(autouse=True)
def as_in_comfyui():
    texts.clear()
    with torch.inference_mode():
        yield


def compiled_pair(device="cpu"):
    plain = Patcher(Denoiser().to(device), device)
    return plain, NODES["FiresteelCompileModel"]().compile(plain, unique_id="7")[0]


def assert_alike(plain, compiled, size=(4, 6)):
    x, options = torch.randn(1, 2, *size, device=plain.load_device), {}
    results = [each.apply_model(x, transformer_options=options) for each in (compiled, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert options == {}


def test_loras_offloading_and_fp8_compile_nothing_anew(device, compiles_cleanly):
    plain, compiled = compiled_pair(device)
    network = plain.model.diffusion_model
    kinds = [type(each) for each in network.modules()]
    for layer in [network.stem, *network.blocks[1].children()]:
        assert_alike(plain, compiled)
        layer.weight = nn.Parameter(layer.weight * 2, requires_grad=False)
        assert_alike(plain, compiled)
        layer.comfy_cast_weights, layer.weight_function = True, [lambda weight: weight + 0.1]
        assert_alike(plain, compiled)
        layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    assert_alike(plain, compiled)
    report = firesteel.report().to_dict()
    assert (report["graphs"], report["graph_breaks"]) == (1, [])
    assert [type(each) for each in network.modules()] == kinds and plain.wrappers == {}
    assert texts[0][0] == "7" and texts[0][1].startswith("compiling Denoiser")
    assert texts[-1][1].startswith("compiled in")


def test_an_unloaded_model_is_freed(compiles_cleanly):
    plain, compiled = compiled_pair()
    assert_alike(plain, compiled)
    weight = weakref.ref(plain.model.diffusion_model.blocks[0].up.weight)
    del plain, compiled
    gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore::firesteel.contain.faults.FallbackWarning")
def test_a_fault_is_shown_on_the_node_as_text(caplog, monkeypatch):
    def refuse(*_arguments):
        raise RuntimeError("no <b>erf</b> today")

    monkeypatch.setitem(RULES, "erf", refuse)
    assert_alike(*compiled_pair())
    assert "runs uncompiled, because lowering failed" in texts[-1][1]
    assert "no &lt;b&gt;erf&lt;/b&gt; today" in texts[-1][1] and "<b>erf</b>" in caplog.text


@pytest.mark.no_kernels("there is no target")
def test_a_model_on_another_makers_gpu_is_left_as_it_is():
    plain = Patcher(Denoiser(), "mps")
    assert NODES["FiresteelCompileModel"]().compile(plain, unique_id="7") == (plain,)
    assert "generates nothing for this GPU (mps)" in texts[0][1]


def test_a_vae_is_compiled_and_the_original_is_not(compiles_cleanly):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.optimized_attention = ops.Conv2d(2, 3, 1), split

        def forward(self, x):
            return self.optimized_attention(self.layer(x).sin())

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.scale = Decoder(), 2

        def decode(self, frames):
            return [self.decoder(each) for each in frames]

        def encode(self, image):
            return image.cos() * self.scale

    network, x = Autoencoder(), torch.randn(3, 1, 2, 4, 4)
    vae = SimpleNamespace(
        first_stage_model=network, device=x.device, throw_exception_if_invalid=int
    )
    compiled = NODES["FiresteelCompileVAE"]().compile(vae)[0].first_stage_model
    torch.testing.assert_close(compiled.decode(x), network.decode(x))
    torch.testing.assert_close(compiled.encode(x), network.encode(x))
    report = firesteel.report().to_dict()
    assert (report["graphs"], report["graph_breaks"], compiled.scale) == (2, [], 2)
    assert vae.first_stage_model is network and type(network.decoder) is Decoder
