"""How a trial failed, and whether two trials failed the same way."""

import re
import traceback
from dataclasses import dataclass

from firesteel.ir.origin import CompilerError

EXCEPTION, WRONG_RESULT, CRASH, HANG = "exception", "wrong result", "crash", "hang"
_DIAGNOSTIC = re.compile(r"\berror\b ?\w*: (.*)")  # a C++ or CUDA compiler's
# What changes as a graph shrinks, in the order in which it is blanked out.
_INCIDENTAL = [
    re.compile(r"\S*[/\\]\S+"),  # paths
    re.compile(r"\b0x[0-9a-f]+|\b[a-z0-9]*\d[a-z0-9]{15,}"),  # addresses and hashes
    re.compile(r"\b(?:cpp|triton)_\w*fused\w*"),  # kernels, which are named for their ops
    re.compile(r"_\d+\b"),  # a repeated name's suffix
    # numbers, also in names, though not in the names of types
    re.compile(r"(?<!float)(?<!int)(?<!complex)(?<!\d)\d+(?:\.\d+)?(?:e[-+]?\d+)?"),
]


@dataclass(frozen=True)
class Symptom:
    kind: str
    text: str
    place: str = ""  # the function that raised, crashed or hung

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"

    def is_like(self, other: "Symptom") -> bool:
        if (self.kind, self.place) != (other.kind, other.place):
            return False
        if self.kind == EXCEPTION:
            return _essence(self.text) == _essence(other.text)
        return self.kind != CRASH or self.text == other.text


@dataclass(frozen=True)
class Unfit:
    """A script that went wrong before any backend could: in eager mode, for example."""

    reason: str


def symptom_of(error: BaseException) -> Symptom:
    """That of the root cause, since each compiler and each stage wraps errors in its own."""
    seen = {error}
    while (cause := getattr(error, "inner_exception", None) or error.__cause__) is not None:
        if cause in seen or not isinstance(cause, BaseException):
            break
        seen.add(error := cause)
    if isinstance(error, CompilerError):
        # Its full text lists the ops to blame, and it is raised again from wherever it is met.
        return Symptom(EXCEPTION, f"{error.stage} failed: {_headline(error.error)}")
    frames = list(traceback.walk_tb(error.__traceback__))
    place = frames[-1][0].f_code.co_name if frames else ""
    text = f"{type(error).__name__}: {_headline(str(error))}"
    return Symptom(EXCEPTION, text.removesuffix(": "), place)


def _headline(message: str) -> str:
    # torch appends the node that it was running.
    first, _, rest = message.partition("While executing %")[0].strip().partition("\n")
    diagnostic = _DIAGNOSTIC.search(rest)
    return f"{first}: {diagnostic[1]}" if diagnostic else first


def _essence(text: str) -> str:
    for pattern in _INCIDENTAL:
        text = pattern.sub("", text)
    return " ".join(re.findall(r"\w+", text))
