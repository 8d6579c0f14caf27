"""ComfyUI's split and sub-quadratic attention ask how much memory is free, which no graph can hold.

In compiled code they give way to its `pytorch` attention, which holds no matrix of scores either.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as vae
from torch import nn

from .layers import modules_of, swap

_OVERRIDE = "optimized_attention_override"


def use_whole_attention(undo: ExitStack, model: nn.Module, options: dict[str, Any] | None) -> None:
    """For one call. `options` are a diffusion model's, and a VAE has none."""
    if options is None:
        for module in modules_of(model):
            if vars(module).get("optimized_attention") is vae.normal_attention:
                swap(undo, vars(module), "optimized_attention", vae.pytorch_attention)
    elif _OVERRIDE not in options and _is_split(attention.optimized_attention):
        swap(undo, options, _OVERRIDE, _whole)


def _is_split(function: Callable[..., Any]) -> bool:
    return function is attention.attention_sub_quad or function is attention.attention_split


def _whole(_split: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return attention.attention_pytorch(*args, **kwargs)
