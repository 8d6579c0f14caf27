"""Keeps `cudaMallocAsync` handing out the same addresses at each step.

Its pool sorts free memory by whether the GPU has got as far as the free. After any wait for the
GPU that differs for several steps, and with it every address, so that all nodes must be updated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

from firesteel.targets.cuda import driver

_OPPORTUNISTIC_REUSE = 2


def default_pool(device: int) -> c_void_p:
    pool = c_void_p()
    with driver.on(device):
        driver.call("cuDeviceGetDefaultMemPool", byref(pool), device)
    return pool


def is_opportunistic(pool: c_void_p) -> bool:
    value = c_int()
    driver.succeeds("cuMemPoolGetAttribute", pool, _OPPORTUNISTIC_REUSE, byref(value))
    return bool(value)


@contextmanager
def reusing_in_stream_order(pool: c_void_p) -> Iterator[None]:
    """Only where memory lies depends on this, so another thread's allocations may overlap it."""
    if not is_opportunistic(pool):
        yield
        return
    try:
        driver.succeeds("cuMemPoolSetAttribute", pool, _OPPORTUNISTIC_REUSE, byref(c_int(0)))
        yield
    finally:
        driver.succeeds("cuMemPoolSetAttribute", pool, _OPPORTUNISTIC_REUSE, byref(c_int(1)))
