"""Sending a program's own calls of `torch.compile` to Firesteel."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from firesteel.compat.patching import Original

Arguments = dict[str, Any]
# Their frames lie between a caller and us. `Module.compile` only forwards its caller's wishes.
_GO_BETWEENS = (
    __name__,
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch.compiler",
    "torch.nn.modules.module",
)


def redirected(adapt: Callable[[Arguments], Arguments], original: Original) -> Original:
    """`adapt` turns the arguments of `torch.compile` into those of `firesteel.compile`."""

    # Unlike `torch.compiler.disable`, this does not import Dynamo until it is called.
    @torch._disable_dynamo
    @functools.wraps(original)
    def compile(model: Any = None, **asked: Any) -> Any:
        from torch._dynamo.backends import registry

        from firesteel.api.compile import Compiler

        # From torch 2.13 on, a program can change the default.
        default = getattr(registry, "get_default_backend", lambda: "inductor")()
        backend = asked.get("backend") or default
        caller = _calling_package()
        # torch itself compiles with private backends, for example to run `torch.cond` eagerly.
        if caller == "firesteel" or (caller == "torch" and backend != "inductor"):
            return original(model, **asked)
        arguments = adapt({**asked, "backend": backend})
        backend, strict, verify = map(arguments.pop, ("backend", "strict", "verify"))
        compile_model = Compiler(backend, strict, verify, arguments).compile_like_torch
        return compile_model if model is None else compile_model(model)

    return compile


def _calling_package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
