"""What `run` and `minify` change in the user's processes, and how those processes are told."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import firesteel
from firesteel.api.process import JOURNAL
from firesteel.reporting.spool import spool

_VARIABLE = "_FIRESTEEL_RUN"


@dataclass(frozen=True)
class Adaptation:
    backend: str | None = None  # takes the place of Inductor and Firesteel
    strict: bool = False
    verify: bool = False
    spool: str | None = None  # a folder for each process's journal
    inbox: str | None = None  # a folder in which `minify` waits for graphs to try

    def environment(self) -> dict[str, str]:
        """The environment in which a Python process, and each of its children, is adapted."""
        startup = str(Path(__file__).with_name("startup"))
        path = [entry for entry in (startup, os.environ.get("PYTHONPATH")) if entry]
        ours = {"PYTHONPATH": os.pathsep.join(path), _VARIABLE: json.dumps(asdict(self))}
        return {**os.environ, **ours}

    def arguments(self, asked: dict[str, Any], default: str) -> dict[str, Any]:
        """Those for `firesteel.compile`, where the program asked a compiler for `asked`."""
        arguments = dict(asked)
        backend = arguments.get("backend") or default
        if backend in (default, "firesteel"):
            backend = self.backend or "firesteel"
            if backend not in ("firesteel", "inductor"):
                # These were meant for Inductor, and another backend may refuse them.
                arguments.pop("mode", None)
                arguments.pop("options", None)
        arguments["backend"] = backend
        arguments["strict"] = self.strict or arguments.get("strict", False)
        arguments["verify"] = self.verify or arguments.get("verify", False)
        if self.inbox:
            from firesteel.launch.submitting import submitting_arguments

            return submitting_arguments(arguments, Path(self.inbox))
        return arguments


def adapt(module: ModuleType) -> None:
    """Called once `torch` or `firesteel` has been imported."""
    if _VARIABLE not in os.environ:
        return
    adaptation = Adaptation(**json.loads(os.environ[_VARIABLE]))
    if module is firesteel:
        if adaptation.spool:
            JOURNAL.sinks.append(functools.partial(spool, Path(adaptation.spool)))
        firesteel.compile = _adapted(firesteel.compile, adaptation)
    else:
        from firesteel.compat.patches import Scope
        from firesteel.compat.patching import install

        install(Scope.RUN, functools.partial(adaptation.arguments, default="inductor"))


def _adapted(compile: Callable[..., Any], adaptation: Adaptation) -> Callable[..., Any]:
    @functools.wraps(compile)
    def adapted(model: Any = None, **asked: Any) -> Any:
        return compile(model, **adaptation.arguments(asked, default="firesteel"))

    return adapted
