"""The two nodes. Each gives a copy that is compiled, and leaves what it was given as it is."""

import copy
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper

from .attention import use_whole_attention
from .layers import hide_weights, swap
from .status import Status

_KEY = "firesteel"


class CompileModel:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Compiles the model at its first step. LoRAs may come before or after this node."
    FUNCTION = "compile"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "hidden": {"unique_id": "UNIQUE_ID"}}

    def compile(self, model: Any, unique_id: str | None = None) -> tuple[Any]:
        status = Status(unique_id)
        if not _can_compile(model.load_device, status):
            return (model,)
        model = model.clone()
        model.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, _KEY)
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, functools.partial(_apply, status))
        set_torch_compile_wrapper(model=model, backend="firesteel")
        return (model,)


def _apply(status: Status, executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    model = executor.class_obj.diffusion_model
    options = args[4] if len(args) > 4 else kwargs.get("transformer_options")
    with status.watching(), ExitStack() as undo:
        hide_weights(undo, model, x.device)
        use_whole_attention(undo, model, options)
        return executor(x, *args, **kwargs)


class CompileVae:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Compiles the VAE's encoder and decoder, each at its first use."
    FUNCTION = "compile"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}, "hidden": {"unique_id": "UNIQUE_ID"}}

    def compile(self, vae: Any, unique_id: str | None = None) -> tuple[Any]:
        status = Status(unique_id)
        vae.throw_exception_if_invalid()
        if not _can_compile(vae.device, status):
            return (vae,)
        vae = copy.copy(vae)
        if not isinstance(vae.first_stage_model, _CompiledVae):
            vae.first_stage_model = _CompiledVae(vae.first_stage_model, vae.device, status)
        return (vae,)


class _CompiledVae:
    """The network itself stays with its patcher, which loads and unloads it."""

    def __init__(self, network: Any, device: torch.device, status: Status) -> None:
        self._network, self._device, self._status = network, device, status
        self.encode = self._compiled(network.encode, "encoder")
        self.decode = self._compiled(network.decode, "decoder")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_network"), name)

    def _compiled(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        """A video's method calls its part in a loop over frames, which a trace would unroll."""
        network, device, status = self._network, self._device, self._status
        children = vars(network)["_modules"]
        compiled = torch.compile(children.get(name, method), backend="firesteel")

        def call(*args: Any, **kwargs: Any) -> Any:
            with status.watching(), ExitStack() as undo:
                hide_weights(undo, network, device)
                use_whole_attention(undo, network, None)
                if name not in children:
                    return compiled(*args, **kwargs)
                swap(undo, children, name, compiled)
                return method(*args, **kwargs)

        return call


def _can_compile(device: torch.device, status: Status) -> bool:
    if find_spec("firesteel") is None:
        raise RuntimeError(
            f'Firesteel is not installed. Run: "{sys.executable}" -s -m pip install FOLDER, with '
            "the folder that you downloaded it to. Then start ComfyUI again."
        )
    if device.type == "cpu" or (device.type == "cuda" and not torch.version.hip):
        return True
    status.warn(f"Firesteel generates nothing for this GPU ({device}), so this runs uncompiled.")
    return False


NODE_CLASS_MAPPINGS = {"FiresteelCompileModel": CompileModel, "FiresteelCompileVAE": CompileVae}
NODE_DISPLAY_NAME_MAPPINGS = {
    "FiresteelCompileModel": "Compile Model (Firesteel)",
    "FiresteelCompileVAE": "Compile VAE (Firesteel)",
}
