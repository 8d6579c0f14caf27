"""Stack frames, and whose code each is in."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from firesteel.installed import is_installed, without_packages_folder


class Language(Enum):
    PYTHON = "Python"
    NATIVE = "C/C++"
    KERNEL = "kernel"  # one of Firesteel's; its file and line are the user's


class Owner(Enum):
    USER = "user"
    LIBRARY = "library"
    COMPILER = "compiler"  # torch, Triton, Firesteel and the code that they generate
    PYTHON = "python"


@dataclass(slots=True)
class Frame:
    file: str
    line: int | None
    function: str
    source: str = ""
    language: Language = Language.PYTHON

    @property
    def path(self) -> str:
        return _normal(self.file)

    @property
    def owner(self) -> Owner:
        if self.language is Language.NATIVE:
            return Owner.LIBRARY
        return _owner(self.path, self.function in ("<module>", "<unknown>"))

    @property
    def place(self) -> str:
        """File and line, without the folder in which a package is installed."""
        file = self.file if self.owner is Owner.USER else without_packages_folder(self.path)
        return f"{file}:{self.line}" if self.line else file


_GENERATED = re.compile(
    r"/\w\w/c[a-z0-9]{51}\.py$|(^|/)(torchinductor_|torch_compile_cache)[^/]*/"
    r"|<eval_with_key>|fx_generated_|^<firesteel"
)
_COMPILER = re.compile(
    r"(^|-packages/|/pytorch/|\.\.\./)(torch|functorch|torchdynamo|torchinductor|triton)/"
    r"|/torch/(_\w+|fx|nn|autograd|utils|export|optim|amp|cuda|distributed|library)(/|\.py)"
    r"|/triton/(compiler|runtime|language|backends|common)/|/python/triton/"
    r"|(^|/)firesteel/(cli|launch|api|minify|contain|semantics|cache|capture|driver|runtime|targets"
    r"|schedule|lowering|ir|reporting|compat|frontend|recovery|__\w+__)\b"
)
_STANDARD = re.compile(
    r"/lib(64)?/(python|pypy)\d[\d.]*t?/|/Lib/|/python\d+\.zip/|^<frozen |^<decorator-gen"
    r"|/(bin|Scripts)/([\w-]+|[\w-]+\.exe/__main__\.py|[\w-]+-script\.py)$"
    r"|/(debugpy|pydev|pydevd)/"
)


@lru_cache(maxsize=4096)
def _normal(file: str) -> str:
    path = re.sub(r"\\+", "/", file)
    # Markdown takes the backslash in torch\_dynamo for an escape, and drops it.
    return re.sub(r"(^|/)torch(_dynamo|_inductor|_functorch|_subclasses)/", r"\1torch/\2/", path)


@lru_cache(maxsize=4096)
def _owner(path: str, is_top_level: bool) -> Owner:
    if _GENERATED.search(path) or _COMPILER.search(path):
        return Owner.COMPILER
    if is_installed(path):
        return Owner.LIBRARY
    if _STANDARD.search(path) or path.endswith((".pyx", ".pxi")):
        return Owner.PYTHON
    # An embedded Python names its own modules without a folder; dataclasses live in "<string>".
    first_part = path.split("/")[0].removesuffix(".py")
    if not is_top_level and (first_part in sys.stdlib_module_names or path == "<string>"):
        return Owner.PYTHON
    return Owner.USER


def innermost(frames: Iterable[Frame], owner: Owner) -> Frame | None:
    """`frames` run from the outermost call inwards, here and everywhere in this package."""
    found = None
    for frame in frames:
        if frame.owner is owner and frame.language is not Language.NATIVE and frame.line:
            found = frame
    return found
