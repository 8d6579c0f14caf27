"""Models at their published sizes, with random weights, in a form that can also be exported."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads.full_language import Int4Linear, Int8Linear
from benchmarks.workloads.setup import Results, Setup, Workload, inference_step, replace_linears

CLASSES = 1000
PROMPT, TOKENS, CAPACITY = 128, 16, 256


class Plain(nn.Module):
    """From one tensor to one."""

    def __init__(self, model: nn.Module, result: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.result = model, result

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.result(self.model(x)),)


def _inference(
    setup: Setup, model: nn.Module, result: Callable[[Any], Tensor], x: Tensor, sizes: str
) -> Workload:
    step = inference_step(setup.compile(Plain(model, result).eval()), x)
    return Workload(step, sizes, weight_bytes=_bytes_of_products(model))


def _bytes_of_products(model: nn.Module) -> int:
    """All weights but embeddings, of which a step reads only a few rows."""
    layers = (each for each in model.modules() if not isinstance(each, nn.Embedding))
    return sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))


def _with_statistics(model: nn.Module, images: Tensor) -> nn.Module:
    """Batch norms that fit the random weights, without which a deep model's values die out."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_parameters()
    with torch.no_grad():
        model.train()(torch.cat([images, torch.randn_like(images)]))
    return model


def _bert(setup: Setup, tokens: int, **sizes: int) -> Workload:
    config = transformers.BertConfig(**sizes)
    model = setup.build(lambda: transformers.BertModel(config, add_pooling_layer=False))
    ids = setup.randint(config.vocab_size, 1, tokens)
    return _inference(setup, model, lambda out: out.last_hidden_state, ids, f"{tokens} tokens")


def bert_base_16(setup: Setup) -> Workload:
    return _bert(setup, 16)


def bert_base_128(setup: Setup) -> Workload:
    return _bert(setup, 128)


def bert_base_512(setup: Setup) -> Workload:
    return _bert(setup, 512)


def minilm_8(setup: Setup) -> Workload:
    return _bert(setup, 8, num_hidden_layers=6, hidden_size=384, intermediate_size=1536)


def _classifier(setup: Setup, make: Callable[[Any], nn.Module], config: Any) -> Workload:
    images = setup.randn(1, 3, 224, 224)
    model = _with_statistics(setup.build(lambda: make(config)), images)
    return _inference(setup, model, lambda out: out.logits, images, "1 image of 224 x 224")


def vit_base(setup: Setup) -> Workload:
    config = transformers.ViTConfig(num_labels=CLASSES)
    return _classifier(setup, transformers.ViTForImageClassification, config)


def resnet50(setup: Setup) -> Workload:
    config = transformers.ResNetConfig(num_labels=CLASSES)
    return _classifier(setup, transformers.ResNetForImageClassification, config)


def mobilenet_v1(setup: Setup) -> Workload:
    config = transformers.MobileNetV1Config(num_labels=CLASSES)
    return _classifier(setup, transformers.MobileNetV1ForImageClassification, config)


def mobilenet_v2(setup: Setup) -> Workload:
    config = transformers.MobileNetV2Config(num_labels=CLASSES)
    return _classifier(setup, transformers.MobileNetV2ForImageClassification, config)


def regnet_y_400mf(setup: Setup) -> Workload:
    config = transformers.RegNetConfig(
        hidden_sizes=[48, 104, 208, 440], depths=[1, 3, 6, 6], groups_width=8, num_labels=CLASSES
    )
    return _classifier(setup, transformers.RegNetForImageClassification, config)


def efficientnet_b0(setup: Setup) -> Workload:
    config = transformers.EfficientNetConfig(
        image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    )
    config.num_labels = CLASSES

    def make(config: Any) -> nn.Module:
        model = transformers.EfficientNetForImageClassification(config)
        # Its own pooling has a window far larger than the image, which OpenVINO refuses.
        model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
        return model

    return _classifier(setup, make, config)


def vae_decoder(setup: Setup) -> Workload:
    """Stable Diffusion's."""
    from diffusers.models.autoencoders.vae import Decoder

    blocks, widths = ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)
    model = setup.build(lambda: Decoder(4, 3, blocks, widths))
    latents = setup.randn(1, 4, 32, 32)
    return _inference(setup, model, lambda image: image, latents, "1 image of 256 x 256")


class WithPast(nn.Module):
    """A step of decoding as exporters want it: the cache comes in, and goes out a token longer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        return self.model(token, None, None, cache).logits, *_tensors_of(cache)


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _exported_decoding(
    setup: Setup, model: nn.Module, prompt: Tensor, ids: list[Tensor]
) -> Callable[[], Results]:
    start = _tensors_of(model(prompt).past_key_values)
    length = torch.export.Dim("length", min=2, max=CAPACITY)
    exported = setup.compile(WithPast(model).eval(), (None, ({2: length},) * len(start)))

    def step() -> Results:
        past, results = start, []
        for token in ids:
            logits, *past = exported(token, *past)
            results.append(logits)
        return {"logits": results}

    return step


def _compiled_decoding(
    setup: Setup, model: nn.Module, prompt: Tensor, ids: list[Tensor]
) -> Callable[[], Results]:
    cache = transformers.StaticCache(config=model.config, max_cache_len=CAPACITY)
    model(prompt, None, None, cache)  # It goes by position, since its keyword varies.
    compiled = setup.compile(model)

    def step() -> Results:
        for layer in cache.layers:
            layer.cumulative_length.fill_(PROMPT)
        return {"logits": [compiled(token, None, None, cache).logits for token in ids]}

    return step


@torch.no_grad()
def _smollm(setup: Setup, change: Callable[[nn.Module], nn.Module]) -> Workload:
    config = transformers.LlamaConfig(
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49_152,
        tie_word_embeddings=True,
    )
    model = change(setup.build(lambda: transformers.LlamaForCausalLM(config))).eval()
    prompt = setup.randint(config.vocab_size, 1, PROMPT)
    # The tokens are given, so that a near tie between two logits cannot send the runs apart.
    ids = [setup.randint(config.vocab_size, 1, 1) for _ in range(TOKENS)]
    step = (_exported_decoding if setup.exports else _compiled_decoding)(setup, model, prompt, ids)
    sizes, weights = f"{TOKENS} tokens after {PROMPT}", TOKENS * _bytes_of_products(model)
    return Workload(torch.no_grad()(step), sizes, weight_bytes=weights)


def smollm_decoding(setup: Setup) -> Workload:
    """SmolLM2-135M."""
    return _smollm(setup, lambda model: model)


def smollm_bfloat16_decoding(setup: Setup) -> Workload:
    return _smollm(setup, lambda model: model.to(setup.dtype))


def smollm_int8_decoding(setup: Setup) -> Workload:
    return _smollm(setup, lambda model: replace_linears(model, Int8Linear))


def smollm_int4_decoding(setup: Setup) -> Workload:
    return _smollm(setup, lambda model: replace_linears(model, lambda each: Int4Linear(each, 64)))
