"""Language models at their published sizes, with random weights. A CPU gets them shrunken."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.workloads.setup import (
    Results,
    Setup,
    Workload,
    training_step,
)

TOKENS, CAPACITY, GROUP = 16, 1024, 128
# Layers, width, the width inside the MLP, heads, the heads that keys have, and words.
LLAMA_1B = (16, 2048, 8192, 32, 8, 128_256)
LLAMA_8B = (32, 4096, 14_336, 32, 8, 128_256)
QWEN_500M = (24, 896, 4864, 14, 2, 151_936)
SHRUNKEN = (2, 128, 256, 4, 2, 1000)


class Int8Linear(nn.Module):
    """Weight-only quantisation with a scale for each row, in plain PyTorch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.scale = nn.Parameter(weight.abs().amax(1) / 127, requires_grad=False)
        rounded = (weight / self.scale[:, None]).round_().clamp_(-127, 127).to(torch.int8)
        self.weight = nn.Parameter(rounded, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Two weights to a byte, with a scale for each group of them."""

    def __init__(self, linear: nn.Linear, group: int = GROUP) -> None:
        super().__init__()
        groups = linear.weight.detach().unflatten(1, (-1, group))
        self.scale = nn.Parameter(groups.abs().amax(2, keepdim=True) / 7, requires_grad=False)
        rounded = (groups / self.scale).round_().clamp_(-7, 7).add_(8).to(torch.uint8)
        packed = rounded[..., ::2] | rounded[..., 1::2] << 4
        self.weight = nn.Parameter(packed, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        unpacked = torch.stack([self.weight & 15, self.weight >> 4], -1).flatten(2)
        return F.linear(x, ((unpacked.to(x.dtype) - 8) * self.scale).flatten(1))


def _config(kind: Any, setup: Setup, sizes: tuple[int, ...]) -> Any:
    layers, width, inner, heads, key_heads, words = setup.pick(cpu=SHRUNKEN, gpu=sizes)
    return kind(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=words,
        tie_word_embeddings=sizes != LLAMA_8B,
    )


def _decoding(
    setup: Setup, sizes: tuple[int, ...], linear: type | None = None, grows: bool = False
) -> Workload:
    config = _config(transformers.LlamaConfig, setup, sizes)
    config.tie_word_embeddings &= not linear

    def quantised(_parent: nn.Module, _name: str, child: nn.Module) -> nn.Module | None:
        """Each layer as it is made, so that the whole model is never there in 16 bits."""
        return linear(child) if linear and isinstance(child, nn.Linear) else None

    with nn.modules.module.register_module_module_registration_hook(quantised):
        model = setup.build(lambda: transformers.LlamaForCausalLM(config)).eval()
    torch.cuda.empty_cache()  # or cuBLAS's workspace would pin the block of a head that was tied
    # The tokens are given, so that a near tie between two logits cannot send the runs apart.
    ids = [setup.randint(config.vocab_size, 1, 1) for _ in range(TOKENS)]
    if grows:
        cache = transformers.DynamicCache(config=config)
    else:
        cache = transformers.StaticCache(config=config, max_cache_len=CAPACITY)
    with torch.no_grad():
        # The cache goes by position, since its keyword varies with transformers.
        model(torch.cat(ids, 1), None, None, cache)
    compiled = setup.compile(model)

    @torch.no_grad()
    def step() -> Results:
        if not grows:
            cache.reset()
        # Inductor's CUDA graphs overwrite an output at the next call, hence the copy.
        return {"logits": [compiled(token, None, None, cache).logits.clone() for token in ids]}

    kind = "a growing cache" if grows else f"a cache of {CAPACITY}"
    return Workload(step, f"{_described(config)}, {TOKENS} tokens with {kind}")


def _described(config: Any) -> str:
    return f"{config.num_hidden_layers} layers of {config.hidden_size}, {config.vocab_size} words"


def llama_1b_decoding(setup: Setup) -> Workload:
    return _decoding(setup, LLAMA_1B)


def llama_1b_int8_decoding(setup: Setup) -> Workload:
    return _decoding(setup, LLAMA_1B, Int8Linear)


def llama_8b_decoding(setup: Setup) -> Workload:
    return _decoding(setup, LLAMA_8B)


def llama_8b_int8_decoding(setup: Setup) -> Workload:
    return _decoding(setup, LLAMA_8B, Int8Linear)


def llama_1b_int4_decoding(setup: Setup) -> Workload:
    return _decoding(setup, LLAMA_1B, Int4Linear)


def llama_8b_int4_decoding(setup: Setup) -> Workload:
    return _decoding(setup, LLAMA_8B, Int4Linear)


def llama_1b_growing_cache(setup: Setup) -> Workload:
    """No length ever comes twice."""
    return _decoding(setup, LLAMA_1B, grows=True)


def qwen_training(setup: Setup) -> Workload:
    config = _config(transformers.Qwen2Config, setup, QWEN_500M)
    batch, tokens = setup.pick(cpu=(2, 16), gpu=(2, 1024))
    model = setup.build(lambda: transformers.Qwen2ForCausalLM(config))
    ids, compiled = setup.randint(config.vocab_size, batch, tokens), setup.compile(model)
    weights = list(model.parameters())
    step = training_step(lambda: compiled(ids, labels=ids, use_cache=False).loss, weights)
    return Workload(step, f"{_described(config)}, {batch} x {tokens} tokens")


def bert_training(setup: Setup) -> Workload:
    shrunken = {"num_hidden_layers": 2, "hidden_size": 96, "vocab_size": 1000}
    config = transformers.BertConfig(**setup.pick(cpu=shrunken, gpu={}))
    batch, tokens = setup.pick(cpu=(2, 16), gpu=(32, 128))
    model = setup.build(lambda: transformers.BertForMaskedLM(config))
    ids, compiled = setup.randint(config.vocab_size, batch, tokens), setup.compile(model)
    step = training_step(lambda: compiled(ids, labels=ids).loss, list(model.parameters()))
    return Workload(step, f"{_described(config)}, {batch} x {tokens} tokens, dropout of 0.1")
