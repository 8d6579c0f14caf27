"""Reads a captured graph into plain data, through the driver."""

import ctypes
import graphlib
from collections.abc import Iterator
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from firesteel.targets.cuda import driver

_KERNEL, _COPY, _FILL, _EMPTY, _ALLOCATE, _FREE = 0, 1, 2, 5, 10, 11
_DEVICE_MEMORY = (2, 4)
# Cooperation, clusters and their scheduling, and the carve-out of shared memory.
_ATTRIBUTES, ATTRIBUTE_BYTES = (2, 4, 5, 11, 14), 64
BUFFER_POINTER, BUFFER_SIZE = 1, 2  # the keys in a launch's `extra`


class Unrecordable(Exception):
    """This is planned, and no fault: the call is made from Python."""


class Region(NamedTuple):
    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


@dataclass(frozen=True)
class Grid:
    function: int
    dims: tuple[int, ...]  # three for blocks, three for threads, and the bytes of shared memory
    attributes: tuple[tuple[int, bytes], ...] = ()
    awaits_inputs: bool = False  # by itself, so it may start before the kernel ahead of it ends


@dataclass(frozen=True)
class Fill:
    """Its one argument is the address."""

    value: int
    width: int
    length: int


@dataclass(frozen=True)
class Copy:
    """Its arguments are the target and the source."""

    length: int


class Node(NamedTuple):
    work: Grid | Fill | Copy
    arguments: bytes


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("dims", c_uint * 7),
        ("parameters", POINTER(c_void_p)),
        ("extra", POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class _FillNode(ctypes.Structure):
    _fields_ = (
        *(("address", c_uint64), ("pitch", c_size_t), ("value", c_uint)),
        *(("width", c_uint), ("length", c_size_t), ("rows", c_size_t)),
    )


class _CopyEnd(ctypes.Structure):
    _fields_ = (
        *(("corner", c_size_t * 4), ("kind", c_int), ("host", c_void_p), ("address", c_uint64)),
        ("rest", c_size_t * 4),
    )


class _CopyNode(ctypes.Structure):
    _fields_ = (("source", _CopyEnd), ("target", _CopyEnd), ("extent", c_size_t * 3))


class _AllocateNode(ctypes.Structure):
    _fields_ = (("properties", c_uint64 * 13), ("size", c_size_t), ("address", c_uint64))


def read_graph(graph: c_void_p) -> tuple[list[Node], list[Region]]:
    """Its work, in an order in which it can run, and what it allocates."""
    nodes, allocated = [], []
    for handle in map(c_void_p, _in_order(graph)):
        kind = _get("cuGraphNodeGetType", handle, c_int()).value
        if kind == _ALLOCATE:
            found = _get("cuGraphMemAllocNodeGetParams", handle, _AllocateNode())
            allocated.append(Region(found.address, found.size))
        elif kind in _READERS:
            nodes.append(_READERS[kind](handle))
        elif kind not in (_EMPTY, _FREE):
            raise Unrecordable(f"its graph has a node of kind {kind}")
    return nodes, allocated


def _in_order(graph: c_void_p) -> Iterator[int]:
    length = c_size_t()
    driver.call("cuGraphGetNodes", graph, None, byref(length))
    if not length.value:
        return iter(())
    handles = (c_void_p * length.value)()
    driver.call("cuGraphGetNodes", graph, handles, byref(length))
    order = graphlib.TopologicalSorter(dict.fromkeys(handles, ()))
    driver.call("cuGraphGetEdges_v2", graph, None, None, None, byref(length))
    if length.value:
        starts, ends, kinds = ((c_void_p * length.value)() for _ in range(3))
        driver.call("cuGraphGetEdges_v2", graph, starts, ends, kinds, byref(length))
        for start, end in zip(starts, ends, strict=True):
            order.add(end, start)
    return iter(order.static_order())


def _get(name: str, handle: c_void_p, result: Any) -> Any:
    driver.call(name, handle, byref(result))
    return result


def _kernel(handle: c_void_p) -> Node:
    node = _get("cuGraphKernelNodeGetParams_v2", handle, KernelNode())
    attributes = []
    for name in _ATTRIBUTES:
        value = ctypes.create_string_buffer(ATTRIBUTE_BYTES)
        if driver.succeeds("cuGraphKernelNodeGetAttribute", handle, name, value) and any(value.raw):
            attributes.append((name, value.raw))
    if not node.function:
        raise Unrecordable("one of its kernels is bound to no context")
    return Node(Grid(node.function, tuple(node.dims), tuple(attributes)), _arguments(node))


def _arguments(node: KernelNode) -> bytes:
    if node.extra:
        extra = {node.extra[n]: node.extra[n + 1] for n in (0, 2)}
        size = c_size_t.from_address(extra[BUFFER_SIZE])
        return ctypes.string_at(extra[BUFFER_POINTER], size.value)
    packed, offset, size = b"", c_size_t(), c_size_t()
    for n in count():
        where = c_void_p(node.function), c_size_t(n), byref(offset), byref(size)
        if not driver.succeeds("cuFuncGetParamInfo", *where):
            break
        packed = packed.ljust(offset.value, b"\0") + ctypes.string_at(
            node.parameters[n], size.value
        )
    return packed


def _fill(handle: c_void_p) -> Node:
    node = _get("cuGraphMemsetNodeGetParams", handle, _FillNode())
    if node.rows != 1:
        raise Unrecordable("it fills several rows")
    return Node(Fill(node.value, node.width, node.length), bytes(c_uint64(node.address)))


def _copy(handle: c_void_p) -> Node:
    node = _get("cuGraphMemcpyNodeGetParams", handle, _CopyNode())
    ends = node.target, node.source
    is_plain = all(end.kind in _DEVICE_MEMORY and not any(end.corner) for end in ends)
    if not is_plain or node.extent[1:] != [1, 1]:
        raise Unrecordable("it copies several rows, or from the host")
    return Node(Copy(node.extent[0]), b"".join(bytes(c_uint64(end.address)) for end in ends))


_READERS = {_KERNEL: _kernel, _FILL: _fill, _COPY: _copy}
