"""The few calls that we make to NVIDIA's driver, in the context that torch uses."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, NamedTuple

import torch

from firesteel.compat import private
from firesteel.targets.cuda.nvrtc import CudaUnavailable

_OUT_OF_MEMORY = 2
_WRONG_CONTEXT = (201, 400)
_DRIVER_IS_TOO_OLD = (200, 209, 222)
_NON_BLOCKING = 1
_MOST_DYNAMIC_SHARED_BYTES = 8
_UPDATE = "Install the current one from https://www.nvidia.com/drivers, and check with: nvidia-smi"


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as cause:
        raise CudaUnavailable(f"NVIDIA's driver was not found. {_UPDATE}") from cause


def error(status: int) -> Exception:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    message = f"CUDA error: {(text.value or b'unknown').decode()}"
    if status in _DRIVER_IS_TOO_OLD:
        return RuntimeError(f"{message}. The driver may be older than NVRTC. {_UPDATE}")
    return (torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError)(message)


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise error(status)


def succeeds(name: str, *arguments: Any) -> bool:
    return not getattr(library(), name)(*arguments)


def version() -> tuple[int, int]:
    number = c_int()
    call("cuDriverGetVersion", byref(number))
    return number.value // 1000, number.value % 1000 // 10


@functools.cache
def _context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(handle), device)
    call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def is_on(device: int) -> bool:
    current = c_void_p()
    library().cuCtxGetCurrent(byref(current))
    return current.value == _context(device).value


@contextmanager
def on(device: int) -> Iterator[None]:
    """A thread that has not used the GPU yet has no context. It keeps the one that it gets."""
    current = c_void_p()
    context = _context(device)
    call("cuCtxGetCurrent", byref(current))
    call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        if current or torch.cuda.current_device() != device:
            call("cuCtxSetCurrent", current)


def new_stream(device: int) -> int:
    """Unlike torch's, which come from a small pool, this stream is nobody else's."""
    stream = c_void_p()
    with on(device):
        call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream.value or 0


class Function(NamedTuple):
    handle: int
    threads: int
    shared_bytes: int
    start: Callable[[int, bytes], None]  # takes the number of blocks and the kernel's one argument


@functools.cache  # never unloaded, since a user's CUDA graph may refer to it
def load(binary: bytes, name: str, threads: int, shared_bytes: int, device: int) -> Function:
    module, function = c_void_p(), c_void_p()
    with on(device):
        call("cuModuleLoadData", byref(module), binary)
        call("cuModuleGetFunction", byref(function), module, name.encode())
        if shared_bytes:
            call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
    launch_kernel = library().cuLaunchKernel
    current_device, current_stream = private.current_cuda_device, private.current_cuda_stream

    def launch(blocks: int, packed: bytes) -> None:
        stream, argument = c_void_p(current_stream(device)), byref(c_char_p(packed))
        given = (function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, argument, None)
        status = launch_kernel(*given) if current_device() == device else _WRONG_CONTEXT[0]
        if status in _WRONG_CONTEXT:
            with on(device):
                status = launch_kernel(*given)
        if status:
            raise error(status)

    return Function(function.value or 0, threads, shared_bytes, launch)
