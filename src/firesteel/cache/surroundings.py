"""The part of a graph's key that comes from the process, and not from the graph or its inputs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import MAGIC_NUMBER
from typing import Any

import torch
import torch.distributed as dist
import torch.fx.experimental._config as shape_config
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from firesteel.cache.custom_ops import find_op
from firesteel.cache.deep_fingerprints import DeepFingerprint
from firesteel.cache.store import make_key, source_digest
from firesteel.cache.traced_code import traced_code
from firesteel.cache.uncacheable import Uncacheable
from firesteel.capture.modes import attention_order
from firesteel.compat.private import cuda_library_settings
from firesteel.settings import Settings
from firesteel.targets.choose import TARGETS

# Taken once, soon after the imports: the files may be replaced while the process runs.
_OUR_SOURCE = source_digest()
_NUMPY_KINDS = ("int", "float", "complex")


@dataclass(frozen=True)
class Reach:
    """Where tracing a graph begins. It is pickled by name, so another process can use it."""

    names: frozenset[str] = frozenset()  # of the functions and methods that the graph calls
    packages: frozenset[str] = frozenset()  # that its Python functions are from
    calls_numpy: bool = False
    ops: frozenset[str] = frozenset()  # the custom ones, as in `mylib::scale`
    classes: tuple[Any, ...] = ()  # tensor subclasses, and the classes and functions that they hold

    @staticmethod
    def of_all(parts: Sequence["Reach"]) -> "Reach":
        return Reach(
            frozenset().union(*(each.names for each in parts)),
            frozenset().union(*(each.packages for each in parts)),
            any(each.calls_numpy for each in parts),
            frozenset().union(*(each.ops for each in parts)),
            tuple(dict.fromkeys(kind for each in parts for kind in each.classes)),
        )


def surroundings(reach: Reach, settings: Settings) -> str:
    """A digest of the code that tracing would run now, and of the state in which it would."""
    extensions = DeepFingerprint([[find_op(name) for name in sorted(reach.ops)], reach.classes])
    return make_key(
        code=traced_code(reach.names | extensions.names, reach.calls_numpy),
        extensions=extensions.text,
        groups=process_groups() if reach.ops or reach.classes else None,
        packages={name: str(import_module(name).__version__) for name in reach.packages},
        options=(settings.mode, settings.cuda_arch),
        versions=versions(),
        devices=[target.identity() for target in TARGETS.values()],
        modes=_modes(),
        backends=_backend_settings(),
        compiler=_compiler_settings(),
    )


def versions() -> object:
    """With Python's own mark for its bytecode, which stored frames are made of."""
    build = str(torch.__version__), torch.version.git_version, torch.version.cuda
    return _OUR_SOURCE, sys.version_info[:2], MAGIC_NUMBER, build


def process_groups() -> object:
    """A traced collective has its group's name, and may have this process's place in the group."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    groups = dist.distributed_c10d._world.pg_names.items()
    members = {
        name: (dist.get_backend(each), dist.get_process_group_ranks(each)) for each, name in groups
    }
    return dist.get_rank(), members


def _modes() -> object:
    function_modes = torch.overrides._get_current_function_mode_stack()
    if (
        not all(type(mode) is DeviceContext for mode in function_modes)
        or not all(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
    ):
        raise Uncacheable("a mode or a transform changes what ops do")
    autocast = [
        (device, torch.is_autocast_enabled(device), str(torch.get_autocast_dtype(device)))
        for device in torch._C._autocast_supported_devices()
    ]
    return {
        "default device": [str(mode.device) for mode in function_modes],
        "default dtype": str(torch.get_default_dtype()),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "anomaly": torch.is_anomaly_enabled(),
        "view replay": torch._C._is_view_replay_enabled(),
        "autocast": (autocast, torch.is_autocast_cache_enabled()),
        "deterministic": torch.get_deterministic_debug_mode(),
        "fill empty tensors": torch._C._get_deterministic_fill_uninitialized_memory(),
    }


def _backend_settings() -> object:
    """They choose among kernels for attention and convolution, and so among strides."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    einsum = torch.backends.opt_einsum
    return {
        "attention": [
            *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
            *(cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
            *(cuda.fp16_bf16_reduction_math_sdp_allowed(), attention_order()),
        ],
        "cuda": (cuda_library_settings(), cudnn.benchmark),
        "cudnn": cudnn.version() if torch.cuda.is_initialized() else None,
        "mkldnn": (mkldnn.enabled, mkldnn.deterministic, torch._C._get_nnpack_enabled()),
        "precision": [
            torch._C._get_fp32_precision_getter(backend, op)
            for backend in ("cuda", "mkldnn")
            for op in ("matmul", "conv", "rnn")
        ],
        "einsum": (einsum.is_available(), einsum.enabled, einsum.strategy),
    }


def _compiler_settings() -> object:
    settings = {
        "autograd": torch._functorch.config.get_config_copy(),
        "shapes": shape_config.get_config_copy(),  # type: ignore[attr-defined]
        "numpy": [getattr(torch._dynamo.config, f"numpy_default_{kind}") for kind in _NUMPY_KINDS],
        "tag": torch.compiler.config.cache_key_tag,
    }
    try:
        return make_key(**settings)
    except TypeError as error:  # a function, such as the user's own pass
        raise Uncacheable(f"a setting cannot be spelt out: {error}") from error
