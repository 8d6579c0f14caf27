"""Under `firesteel minify SCRIPT`, each graph is handed over to be tried, and then runs eagerly.

The backend that is suspected never runs in the script's own process, which it might take down.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch._dynamo.backends.registry import lookup_backend
from torch.fx import GraphModule

from firesteel.minify.backends import backend_named
from firesteel.minify.case import BackendSpec
from firesteel.minify.keeping import save_with_values
from firesteel.minify.saved import Saved
from firesteel.minify.transcribe import transcribe

_POLL_SECONDS = 0.02
_PLAIN = (bool, int, float, str, type(None))


def submitting_arguments(arguments: dict[str, Any], inbox: Path) -> dict[str, Any]:
    """Those for `firesteel.compile` that submit the graphs which `arguments` would compile."""
    arguments, passed_on = dict(arguments), []
    if mode := arguments.pop("mode", None):
        passed_on.append(f"mode={mode!r}")
    options = arguments.pop("options", None) or {}
    if options := {key: value for key, value in options.items() if type(value) in _PLAIN}:
        passed_on.append(f"options={options!r}")
    backend = _importable(arguments["backend"])
    submitter = _Submitter(inbox, backend, tuple(passed_on), arguments["verify"])
    return {**arguments, "backend": submitter, "strict": False, "verify": False}


def _importable(backend: str | Callable[..., Any]) -> BackendSpec:
    if isinstance(backend, str):
        if backend == "firesteel" or ":" in backend:
            return backend_named(backend)
        # Only the names that torch registers are known in a new process.
        name, backend = backend, lookup_backend(backend)
        if getattr(backend, "__module__", "").startswith("torch."):
            return BackendSpec(name)
    return backend_named(f"{backend.__module__}:{_global_name(backend)}")


def _global_name(backend: Callable[..., Any]) -> str:
    names = vars(sys.modules[backend.__module__])
    return next((name for name in names if names[name] is backend), "<local>")


def _inductor_settings() -> tuple[str, ...]:
    config = sys.modules.get("torch._inductor.config")
    changes = config.codegen_config() if config else ""
    return (f"import torch._inductor.config\n{changes}",) if changes else ()


@dataclass(frozen=True)
class _Submitter:
    inbox: Path
    backend: BackendSpec
    arguments: tuple[str, ...]
    verify: bool

    def __call__(self, module: GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        is_first_call = True

        def run(*inputs: Any) -> Any:
            nonlocal is_first_call
            if is_first_call:
                is_first_call = False
                self._submit(module, inputs)
            return module(*inputs)

        return run

    def _submit(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        case, values = transcribe(module, inputs, self.backend)
        case = replace(case, arguments=self.arguments, compare=self.verify)
        if self.backend.name == "inductor":
            case = replace(case, settings=case.settings + _inductor_settings())
        if self.inbox.exists():
            path = save_with_values(Saved(case), values, self.inbox)
            # `minify` removes a graph that passes, and moves the whole inbox away when one fails.
            while path.exists():
                time.sleep(_POLL_SECONDS)
        if not self.inbox.exists():
            os._exit(0)
