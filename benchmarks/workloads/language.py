"""Language models from transformers, with random weights."""

import torch
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks.workloads.setup import Results, Setup, Workload, inference_step, training_step

HEAD_WIDTH = 64


def bert(setup: Setup) -> Workload:
    layers, width, batch, tokens = setup.pick(cpu=(4, 512, 4, 128), gpu=(12, 768, 1, 128))
    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // HEAD_WIDTH,
    )
    model = setup.compile(setup.build(lambda: BertModel(config)).eval())
    ids = setup.randint(config.vocab_size, batch, tokens)
    step = inference_step(lambda: model(ids).last_hidden_state)
    return Workload(step, f"{layers} layers of {width}, {batch} x {tokens} tokens")


def _llama(setup: Setup, layers: int, width: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // HEAD_WIDTH,
        num_key_value_heads=width // HEAD_WIDTH // 2,
        vocab_size=setup.pick(cpu=8000, gpu=32000),
    )
    return setup.build(lambda: LlamaForCausalLM(config))


def llama(setup: Setup) -> Workload:
    layers, width, tokens = setup.pick(cpu=(4, 512, 128), gpu=(12, 1024, 128))
    model = _llama(setup, layers, width).eval()
    ids, compiled = setup.randint(model.vocab_size, 1, tokens), setup.compile(model)
    step = inference_step(lambda: compiled(ids, use_cache=False).logits)
    return Workload(step, f"{layers} layers of {width}, 1 x {tokens} tokens")


def llama_training(setup: Setup) -> Workload:
    return _training(setup, *setup.pick(cpu=(2, 512, 4, 128), gpu=(12, 1024, 8, 1024)))


def llama_decoding(setup: Setup) -> Workload:
    return _decoding(setup, *setup.pick(cpu=(4, 512, 256), gpu=(12, 1024, 1024)), tokens=16)


def llama_4_layers(setup: Setup) -> Workload:
    return _decoding(setup, layers=4, width=256, capacity=64, tokens=1)


def llama_40_layers(setup: Setup) -> Workload:
    return _decoding(setup, layers=40, width=256, capacity=64, tokens=1)


def llama_4_layers_training(setup: Setup) -> Workload:
    return _training(setup, layers=4, width=256, batch=2, tokens=32)


def llama_40_layers_training(setup: Setup) -> Workload:
    return _training(setup, layers=40, width=256, batch=2, tokens=32)


def _training(setup: Setup, layers: int, width: int, batch: int, tokens: int) -> Workload:
    model = _llama(setup, layers, width)
    ids, compiled = setup.randint(model.vocab_size, batch, tokens), setup.compile(model)
    weights = list(model.parameters())
    step = training_step(lambda: compiled(ids, labels=ids, use_cache=False).loss, weights)
    return Workload(step, f"{layers} layers of {width}, {batch} x {tokens} tokens")


def _decoding(setup: Setup, layers: int, width: int, capacity: int, tokens: int) -> Workload:
    model = _llama(setup, layers, width).eval()
    # The tokens are given, so that a near tie between two logits cannot send the runs apart.
    ids = [setup.randint(model.vocab_size, 1, 1) for _ in range(tokens)]
    cache = StaticCache(config=model.config, max_cache_len=capacity)
    with torch.no_grad():
        # Allocates the cache. It goes by position, since its keyword varies with transformers.
        model(ids[0], None, None, cache)
    compiled = setup.compile(model)

    @torch.no_grad()
    def step() -> Results:
        cache.reset()
        # Inductor's CUDA graphs overwrite an output at the next call, hence the copy.
        return {"logits": [compiled(token, None, None, cache).logits.clone() for token in ids]}

    return Workload(step, f"{layers} layers of {width}, {tokens} tokens, cache of {capacity}")
