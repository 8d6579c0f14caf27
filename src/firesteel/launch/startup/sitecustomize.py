"""Python runs this at start-up in every process under `firesteel run` and `firesteel minify`,
which put its folder on the path: by PYTHONPATH, or else by `firesteel.pth`.

It waits for the program to import torch by itself, since programs set variables such as
CUDA_VISIBLE_DEVICES first, and many of their child processes never need torch at all.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AdaptAfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "firesteel"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _AdaptingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(module)


def _adapt(module: ModuleType) -> None:
    try:
        importlib.import_module("firesteel")
    except ImportError as error:
        print(f"firesteel: {sys.executable} keeps torch.compile: {error}", file=sys.stderr)
        return
    importlib.import_module("firesteel.launch.adapt").adapt(module.__name__)


def _run_the_hidden_sitecustomize() -> None:
    """This file takes the place of any that the user or the system has."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.meta_path.insert(0, _AdaptAfterImport())
if __name__ == "sitecustomize":  # `firesteel.enable` imports it by its full name.
    _run_the_hidden_sitecustomize()
