"""Hides from the compiler where a layer's weights are, and what is done to them.

ComfyUI moves weights between devices, patches them for LoRAs, and stores them in fp8 or quantised.
A trace would hold all that as it was. So in compiled code a linear layer is an op that calls
ComfyUI's own, which costs nothing where the product is a library call anyway. Any other layer gets
its weights from an op, and is then compiled with what surrounds it.
"""

import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

_LARGEST_BROUGHT = 1 << 20  # elements of a weight that belongs to no layer of ComfyUI's

# By their keys. A key is a tensor, so that equal blocks can share one trace.
_layers: MutableMapping[int, Any] = weakref.WeakValueDictionary()
_library = torch.library.Library("firesteel_comfyui", "DEF")
_library.define("linear(Tensor x, Tensor key, int features) -> Tensor")
_library.define(
    "weights(Tensor key, int[] shape, int biases, ScalarType dtype, ScalarType bias_dtype, "
    "Device device) -> Tensor[]"
)
_ops = torch.ops.firesteel_comfyui


def hide_weights(undo: ExitStack, model: nn.Module, device: torch.device) -> None:
    """For one call. Other clones share the model, and must find it as it was."""
    if torch.is_grad_enabled():  # No gradient would pass the ops.
        return
    if comfy.ops.cast_bias_weight is not _cast_bias_weight:
        _cast_bias_weight.real = comfy.ops.cast_bias_weight  # type: ignore[attr-defined]
        swap(undo, vars(comfy.ops), "cast_bias_weight", _cast_bias_weight)
    swapped: list[tuple[Any, type]] = []
    undo.callback(_restore_classes, swapped)
    for module in modules_of(model):
        if stand_in := _stand_in_for(type(module)):
            if _layers.get(id(module)) is not module:
                _enrol(module)
            swapped.append((module, type(module)))
            object.__setattr__(module, "__class__", stand_in)
        elif not hasattr(type(module), "comfy_cast_weights"):
            _bring_weights(undo, vars(module)["_parameters"], device)


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """In a tenth of the time of `modules()`. One that is shared comes more than once."""
    waiting = [model]
    while waiting:
        yield (module := waiting.pop())
        waiting += (each for each in vars(module)["_modules"].values() if each is not None)


def swap(undo: ExitStack, holder: dict[str, Any], name: str, value: Any) -> None:
    if name in holder:
        undo.callback(holder.__setitem__, name, holder[name])
    else:
        undo.callback(holder.pop, name, None)
    holder[name] = value


def _restore_classes(swapped: Sequence[tuple[Any, type]]) -> None:
    for layer, kind in swapped:
        object.__setattr__(layer, "__class__", kind)


def _bring_weights(undo: ExitStack, weights: dict[str, Any], device: torch.device) -> None:
    """The model would copy them as it ran, but a trace would hold where they had come from."""
    for name, weight in weights.items():
        is_small = type(weight) is nn.Parameter and weight.numel() <= _LARGEST_BROUGHT
        if is_small and weight.device != device and not weight.is_meta:
            swap(undo, weights, name, nn.Parameter(weight.to(device), requires_grad=False))


def _enrol(layer: Any) -> None:
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    _layers[id(layer)] = layer
    vars(layer).update(
        firesteel_key=nn.Parameter(torch.tensor([id(layer)], device="cpu"), requires_grad=False),
        firesteel_shape=None if weight is None else tuple(weight.shape),
        firesteel_biases=0 if bias is None else bias.numel(),
    )


def _stand_in_for(kind: type) -> type | None:
    if "firesteel_stand_in" not in vars(kind):
        if not hasattr(kind, "comfy_cast_weights"):
            return None
        kind.firesteel_stand_in = _make_stand_in(kind)  # type: ignore[attr-defined]
    return vars(kind)["firesteel_stand_in"]


def _make_stand_in(kind: type) -> type | None:
    """A subclass whose `forward` comes just before ComfyUI's, and so after any of a model's own."""
    owners = [each for each in kind.__mro__ if "forward" in vars(each)]
    base = next((each for each in owners if each.__module__ == "comfy.ops"), None)
    if base is None or hasattr(kind, "firesteel_base") or issubclass(kind, nn.Embedding):
        return None
    if base.__name__ != "Linear" and not hasattr(base, "forward_comfy_cast_weights"):
        return None
    forward = _call_linear if base.__name__ == "Linear" else _call_with_cast_weights
    layer = type(base.__name__, (base,), {"forward": forward, "firesteel_base": base})
    return layer if kind is base else type(kind.__name__, (kind, layer), {})


def _call_linear(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The op's result has its input's type, which autocast would change.
    if args or kwargs or torch.is_autocast_enabled(x.device.type):
        return layer.firesteel_base.forward(layer, x, *args, **kwargs)
    return _ops.linear(x, layer.firesteel_key, layer.out_features)


def _call_with_cast_weights(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The way that ComfyUI takes once a layer is offloaded."""
    return layer.forward_comfy_cast_weights(*args, **kwargs)


def _cast_bias_weight(
    layer: Any,
    input: Any = None,
    dtype: Any = None,
    device: Any = None,
    bias_dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    is_hidden = torch.compiler.is_compiling() and hasattr(type(layer), "firesteel_base")
    if not is_hidden or input is None or args or not kwargs.keys() <= {"offloadable"}:
        real = _cast_bias_weight.real  # type: ignore[attr-defined]
        return real(layer, input, dtype, device, bias_dtype, *args, **kwargs)
    dtype, shape = dtype or input.dtype, layer.firesteel_shape
    sizes, kinds = (shape, layer.firesteel_biases), (dtype, bias_dtype or dtype)
    found = _ops.weights(layer.firesteel_key, *sizes, *kinds, device or input.device)
    weight, bias = found[0], found[1] if layer.firesteel_biases else None
    return (weight, bias, None) if kwargs.get("offloadable") else (weight, bias)


@torch.library.impl(_library, "linear", "CompositeExplicitAutograd")
@torch.compiler.disable
def _linear(x: Tensor, key: Tensor, _features: int) -> Tensor:
    layer = _layers[int(key)]
    return layer.firesteel_base.forward(layer, x)


@torch.library.impl(_library, "weights", "CompositeExplicitAutograd")
@torch.compiler.disable
def _weights(
    key: Tensor, _shape: Any, _biases: int, dtype: Any, bias_dtype: Any, device: Any
) -> list[Tensor]:
    """Copies, since compiled code may write over an op's results."""
    layer, cast = _layers[int(key)], _cast_bias_weight.real  # type: ignore[attr-defined]
    release = getattr(comfy.ops, "uncast_bias_weight", None)  # which older releases do not have
    more = {"offloadable": True} if release else {}
    found = cast(layer, dtype=dtype, device=device, bias_dtype=bias_dtype, **more)
    copies = [e.clone(memory_format=torch.contiguous_format) for e in found[:2] if e is not None]
    if release:
        release(layer, *found)
    return copies


@torch.library.register_fake("firesteel_comfyui::linear", lib=_library)
def _fake_linear(x: Tensor, _key: Tensor, features: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], features])


@torch.library.register_fake("firesteel_comfyui::weights", lib=_library)
def _fake_weights(
    _key: Tensor, shape: Any, biases: int, dtype: Any, bias_dtype: Any, device: Any
) -> list[Tensor]:
    bias = [torch.empty(biases, dtype=bias_dtype, device=device)] if biases else []
    return [torch.empty(shape, dtype=dtype, device=device), *bias]
