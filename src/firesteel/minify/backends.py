"""Naming a backend so that another process can find it."""

import importlib.machinery
import os
import sys
from pathlib import Path

from firesteel.installed import is_installed
from firesteel.minify.case import BackendSpec
from firesteel.minify.saved import CannotMinify


def backend_named(name: str) -> BackendSpec:
    module, _, attribute = name.partition(":")
    if not attribute:
        return BackendSpec(name)
    package = module.partition(".")[0]
    for entry in (*sys.path, os.getcwd()):
        folder = Path(entry).resolve()
        if importlib.machinery.PathFinder.find_spec(package, [str(folder)]):
            return BackendSpec(name, None if is_installed(str(folder / package)) else str(folder))
    return BackendSpec(name)


def require_importable(backend: BackendSpec) -> None:
    module, _, attribute = backend.name.partition(":")
    parts = f"{module}.{attribute}".split(".")
    if attribute and (module == "__main__" or not all(map(str.isidentifier, parts))):
        raise CannotMinify(
            f"A new process cannot import the backend {backend.name!r}. Define it at the top level "
            "of a module other than the script, and name it with --backend module:function."
        )
