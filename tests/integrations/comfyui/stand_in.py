"""As little of ComfyUI as the nodes touch, so that their tests need no checkout."""

import copy
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


def module(name, **contents):
    sys.modules[name] = made = ModuleType(name)
    vars(made).update(contents)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or module(parent), child, made)
    return made


def cast_bias_weight(layer, input=None, dtype=None, device=None, bias_dtype=None):
    dtype = dtype or input.dtype
    weight = layer.weight.to(dtype)
    for patch in layer.weight_function:
        weight = patch(weight)
    return weight, layer.bias.to(bias_dtype or dtype)


def castable(kind, compute):
    def forward(self, x):
        is_cast = self.comfy_cast_weights or self.weight_function
        return self.forward_comfy_cast_weights(x) if is_cast else kind.forward(self, x)

    def with_cast_weights(self, x):
        return compute(self, x, *ops.cast_bias_weight(self, x))

    contents = {"__module__": "comfy.ops", "comfy_cast_weights": False, "weight_function": ()}
    methods = {"forward": forward, "forward_comfy_cast_weights": with_cast_weights}
    return type(kind.__name__, (kind,), contents | methods)


ops = module(
    "comfy.ops",
    cast_bias_weight=cast_bias_weight,
    Linear=castable(nn.Linear, lambda _, *operands: F.linear(*operands)),
    Conv2d=castable(nn.Conv2d, lambda layer, *operands: layer._conv_forward(*operands)),
    LayerNorm=castable(nn.LayerNorm, lambda _, x, *rest: F.layer_norm(x, x.shape[-1:], *rest)),
)


def whole(x):
    return F.scaled_dot_product_attention(x, x, x)


def split(x):
    torch._dynamo.graph_break()  # where it asks how much memory is free
    return whole(x)


module(
    "comfy.ldm.modules.attention",
    optimized_attention=split,
    attention_sub_quad=split,
    attention_split=None,
    attention_pytorch=whole,
)
module("comfy.ldm.modules.diffusionmodules.model", normal_attention=split, pytorch_attention=whole)
module("comfy.patcher_extension", WrappersMP=SimpleNamespace(APPLY_MODEL="apply_model"))
texts = []
_server = SimpleNamespace(send_progress_text=lambda text, node: texts.append((node, text)))
module("server", PromptServer=SimpleNamespace(instance=_server))


class Patcher:
    """Clones share the network, and each has wrappers of its own."""

    def __init__(self, network, device="cpu"):
        self.model, self.wrappers = SimpleNamespace(diffusion_model=network), {}
        self.load_device = torch.device(device)

    def clone(self):
        clone = copy.copy(self)
        clone.wrappers = dict(self.wrappers)
        return clone

    def remove_wrappers_with_key(self, _kind, key):
        self.wrappers.pop(key, None)

    def add_wrapper_with_key(self, _kind, key, wrapper):
        self.wrappers[key] = wrapper

    def apply_model(self, x, wrappers=None, **named):
        wrappers = list(self.wrappers.values()) if wrappers is None else wrappers
        if not wrappers:
            return self.model.diffusion_model(x, **named)

        def executor(x, **named):
            return self.apply_model(x, wrappers[1:], **named)

        executor.class_obj = self.model
        return wrappers[0](executor, x, **named)


def set_torch_compile_wrapper(model, backend):
    def wrapper(executor, x, **named):
        return compiled(x, **named)

    compiled = torch.compile(model.model.diffusion_model, backend=backend)
    model.add_wrapper_with_key("apply_model", "torch.compile", wrapper)


module("comfy_api.torch_helpers", set_torch_compile_wrapper=set_torch_compile_wrapper)
