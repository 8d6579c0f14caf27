"""What every target offers: source for a kernel, and a way to launch what was built from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from firesteel.ir.device import Device
from firesteel.ir.memory import Buffer
from firesteel.ir.origin import Origin
from firesteel.ir.program import Kernel
from firesteel.settings import Settings
from firesteel.targets.commands import Recorder

# Takes a kernel's parameters (addresses for buffers) and then the values of its symbols.
LoadedKernel = Callable[..., None]
# A kernel of a chain. Each argument is the position of one of the chain's, and an offset to add.
ChainedCall = tuple[LoadedKernel, Sequence[tuple[int, int]]]
Allocate = Callable[[Sequence[int], Sequence[int], Any], Any]  # sizes, strides and torch's type
# Takes a program's inputs in a list, which it empties so that each can be freed at its last use.
Run = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Code:
    """A kernel's source, and all that building and launching it takes. It can be pickled."""

    name: str
    source: str
    builder: str  # "module:function", called in a worker as `function(source, chip)`
    chip: Any
    toolchain: str
    argument_format: str  # for `struct.pack`
    details: Any  # the target's own
    helpers: tuple[str, ...] = ()  # sources that it calls, built apart so that kernels share them


Build = Callable[[Code], bytes]  # for code that a target finds a need for only when it launches


class Target(Protocol):
    builder: ClassVar[str]
    source_suffix: ClassVar[str]
    comment: ClassVar[str]  # what begins one in its source

    @staticmethod
    def describe(name: str) -> Device:
        """The one place that asks the machine what lowering and scheduling must know."""

    @staticmethod
    def identity() -> object:
        """For cache keys: this machine's devices of the kind, and what builds for them."""

    @staticmethod
    def on(device: Device, settings: Settings, build: Build) -> "Target": ...

    def emit(self, kernel: Kernel, name: str, is_batch: bool = False) -> Code:
        """A batch's launch takes any number of tuples, each with the arguments of one kernel."""

    def load(self, code: Code, binaries: Sequence[bytes], origin: Origin | None) -> LoadedKernel:
        """The kernel's binary comes first, then its helpers'. `origin` is for native stacks."""

    def allocator(self) -> Allocate: ...

    def can_chain(self, kernel: LoadedKernel) -> bool:
        return False

    def chain(self, calls: Sequence[ChainedCall], tensors: Mapping[int, Buffer]) -> LoadedKernel:
        """One launch that runs several kernels in turn, without the host. The arguments at the
        positions in `tensors` are handles, whose storages it checks."""
        raise TypeError("this target chains no kernels")

    def recorder(self) -> Recorder | None:
        """For a device whose launches cost more from Python than from a recording."""
        return None


def argument_format(kernel: Kernel) -> str:
    """Every argument takes eight bytes: an address, an integer or a double."""
    floats = {node.attr for node in kernel.nodes if node.op == "argument" and node.dtype.is_float}
    kinds = [
        "Q" if isinstance(item, Buffer) else "d" if item in floats else "q"
        for item in kernel.parameters
    ]
    return "".join(kinds) + "q" * len(kernel.symbols)
