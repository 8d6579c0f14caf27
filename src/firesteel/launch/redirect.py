"""Sending a program's own calls of `torch.compile` to Firesteel."""

import functools
import sys
from types import FrameType
from typing import Any

import torch

from firesteel.api.process import ADAPTER
from firesteel.compat.patching import Original
from firesteel.compat.releases import is_supported, left_as_it_is

# Their frames lie between a caller and us. `Module.compile` only forwards its caller's wishes.
_GO_BETWEENS = (
    __name__,
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch.compiler",
    "torch.nn.modules.module",
)


def redirected(original: Original) -> Original:
    if not is_supported():
        return functools.wraps(original)(lambda model=None, **_: left_as_it_is(model))

    # Unlike `torch.compiler.disable`, this does not import Dynamo until it is called.
    @torch._disable_dynamo
    @functools.wraps(original)
    def compile(model: Any = None, **asked: Any) -> Any:
        from torch._dynamo.backends import registry

        from firesteel.api.compile import Compiler

        # From torch 2.13 on, a program can change the default.
        default = getattr(registry, "get_default_backend", lambda: "inductor")()
        wanted = asked.get("backend") or default
        caller = _calling_package()
        # torch itself compiles with private backends, for example to run `torch.cond` eagerly.
        is_private = caller == "firesteel" or (caller == "torch" and wanted != "inductor")
        if is_private or ADAPTER.arguments is None:
            return original(model, **asked)
        arguments = ADAPTER.arguments({**asked, "backend": wanted}, "inductor")
        backend, strict, verify = map(arguments.pop, ("backend", "strict", "verify"))
        compiler = Compiler(backend, strict, verify, arguments, was_inductor=wanted == "inductor")
        return compiler.compile_like_torch if model is None else compiler.compile_like_torch(model)

    return compile


def _calling_package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
