"""Loads object code into this process."""

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import llvmlite.binding as llvm

# What LLVM calls of its own accord: to copy, fill or probe memory, or for want of an instruction.
_MEMORY_CALLS = ("memcpy", "memmove", "memset", "bzero", "__bzero", "memset_pattern16", "__chkstk")
_FLOAT_CALLS = ("floor", "ceil", "trunc", "round", "roundeven", "rint", "nearbyint", "fma", "fmod")

_library_numbers = itertools.count()  # a library's name cannot be used twice
_first_use = threading.Lock()


@dataclass(frozen=True, eq=False)
class Linked:
    """A function in memory, which stays there for as long as this object lives."""

    address: int
    size: int
    _library: llvm.ResourceTracker = field(repr=False)


def link(code: bytes, name: str, imports: Mapping[str, int]) -> Linked:
    """Load `code` and find its function `name`. `imports` has the addresses of what it calls."""
    with _first_use:
        linker = _linker()
    builder = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(name)
    for symbol, address in {**_c_library(), **imports}.items():
        if symbol.encode() in code:
            builder.import_symbol(symbol, address)
    # llvmlite holds a lock of its own around each call into LLVM.
    library = builder.link(linker, f"firesteel{next(_library_numbers)}")
    return Linked(library[name], len(code), library)


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


@functools.cache
def _c_library() -> dict[str, int]:
    files = ["ucrtbase", "ntdll"] if sys.platform == "win32" else [None]
    names = [*_MEMORY_CALLS, *_FLOAT_CALLS, *(f"{name}f" for name in _FLOAT_CALLS)]
    addresses: dict[str, int] = {}
    for library, name in itertools.product(map(ctypes.CDLL, files), names):
        # Few C libraries have `roundeven`, which is `nearbyint` in the default rounding mode.
        if function := getattr(library, name.replace("roundeven", "nearbyint"), None):
            addresses.setdefault(name, ctypes.cast(function, ctypes.c_void_p).value or 0)
    return addresses
