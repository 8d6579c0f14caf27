"""Loads CPU kernels, and launches them alone or as a chain."""

import builtins
import ctypes
import functools
import struct
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel.ir.index import hint
from firesteel.ir.memory import Buffer
from firesteel.ir.scalar import CheckError
from firesteel.targets.cpu import threads
from firesteel.targets.cpu.link import Linked, link
from firesteel.targets.cpu.runner import NO_MEMORY, NO_STORAGE, runner_name, table_of
from firesteel.targets.target import ChainedCall, LoadedKernel
from firesteel.targets.tensors import FreedStorage

# ctypes lets go of the GIL for the length of the call.
_Runner = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_Failure = ctypes.c_int64 * 2
_FROM_TORCH = [f"aoti_torch_get_{what}" for what in ("data_ptr", "storage_size", "storage_offset")]


@dataclass(frozen=True, eq=False)
class Loaded:
    """A kernel in memory. Calling it launches it alone."""

    linked: Linked
    runner: int
    argument_format: str
    failures: Sequence[CheckError]

    @functools.cached_property
    def alone(self) -> LoadedKernel:
        return chain([(self, [(n, 0) for n in range(len(self.argument_format))])], {})

    def __call__(self, *arguments: float) -> None:
        self.alone(*arguments)


def load(
    name: str,
    binary: bytes,
    helpers: Mapping[str, bytes],
    argument_format: str,
    failures: Sequence[CheckError],
) -> Loaded:
    shared = {each: _shared(each, code).address for each, code in helpers.items()}
    runner = shared[runner_name(threads.host_pool())]
    return Loaded(link(binary, name, shared), runner, argument_format, failures)


@functools.cache
def _shared(name: str, binary: bytes) -> Linked:
    return link(binary, name, _imports())


def chain(calls: Sequence[ChainedCall], tensors: Mapping[int, Buffer]) -> LoadedKernel:
    kernels: list[Any] = [kernel for kernel, _ in calls]
    kinds = {
        base: kind
        for kernel, (_, arguments) in zip(kernels, calls, strict=True)
        for (base, _), kind in zip(arguments, kernel.argument_format, strict=True)
    }
    pack = struct.Struct("".join(kinds[base] for base in range(len(kinds)))).pack
    whole = {base: (hint(each.whole.end), each.dtype.size) for base, each in tensors.items()}
    entries = [
        (kernel.linked.address, call[1]) for kernel, call in zip(kernels, calls, strict=True)
    ]
    table = table_of([whole.get(base, (0, 0)) for base in range(len(kinds))], entries)
    run, packed = _Runner(kernels[0].runner), struct.pack(f"{len(table)}q", *table)
    failures = [kernel.failures for kernel in kernels]
    run.keeps_loaded = [kernel.linked for kernel in kernels]  # type: ignore[attr-defined]

    def launch(*bases: float) -> None:
        failure = _Failure()
        run(packed, pack(*bases), failure)
        if failure[0]:
            raise error(*failure)

    def error(status: int, source: int) -> Exception:
        """The low byte says which check failed, and the rest is the value that failed it."""
        number, value = status & 0xFF, status >> 8
        if number == NO_STORAGE:
            return FreedStorage.of(tensors[source].sizes, value)
        if number == NO_MEMORY:
            return MemoryError(f"a kernel could not get {value} bytes of scratch memory")
        check = failures[source][number - 1]
        return getattr(builtins, check.exception)(check.message.format(value=value))

    return launch


@functools.cache
def _imports() -> dict[str, int]:
    threads.end_threads_at_a_fork()
    c = libc()
    functions = {name: getattr(threads.libtorch(), name) for name in _FROM_TORCH}
    functions |= {"malloc": c.malloc, "free": c.free, **threads.functions_of(threads.host_pool())}
    functions["sched_yield"] = (
        ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else c.sched_yield
    )
    return {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in functions.items()}


def libc() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
