"""Launches commands in order: as a CUDA graph whose changed nodes are updated, or one by one."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import addressof, byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cached_property
from itertools import starmap
from typing import Any

import torch

from firesteel.compat import private
from firesteel.targets.commands import Arguments, Command
from firesteel.targets.cuda import driver
from firesteel.targets.cuda.graphs.nodes import (
    ATTRIBUTE_BYTES,
    BUFFER_POINTER,
    BUFFER_SIZE,
    Grid,
    KernelNode,
)

# The driver keeps up to this for each node of a graph, and all graphs may take this share.
_NODE_BYTES, _SHARE_OF_MEMORY = 5000, 0.01
_LAUNCHES_BETWEEN_TRIES = 256
# An edge of the type for programmatic dependent launch, from the port of that name.
_EARLY_START = bytes([1, 0, 1]).ljust(8, b"\0")

# Like that memory, these belong to the process.
_with_graphs: "weakref.WeakSet[LaunchSequence]" = weakref.WeakSet()
_changing_that = threading.Lock()


def drop_graphs() -> None:
    with _changing_that:
        sequences = list(_with_graphs)
        _with_graphs.clear()
    for sequence in sequences:
        sequence.drop_graph()


class _Attribute(ctypes.Structure):
    _fields_ = (("name", c_uint64), ("value", ctypes.c_ubyte * ATTRIBUTE_BYTES))


class _Configuration(ctypes.Structure):
    _fields_ = (
        *(("dims", c_uint * 7), ("stream", c_void_p)),
        *(("attributes", ctypes.POINTER(_Attribute)), ("attribute_count", c_uint)),
    )


class LaunchSequence:
    def __init__(self, commands: Sequence[Command], device: int, wants_graph: bool = True) -> None:
        self._grids, self.device = [command.kernel for command in commands], device
        self._arguments = Arguments(commands)
        self._sizes = (c_size_t * len(commands))(*(len(each.arguments) for each in commands))
        words = self._arguments.words.ctypes.data
        self._nodes = []
        for n, (grid, start) in enumerate(zip(self._grids, self._arguments.starts, strict=True)):
            where, size = words + 8 * int(start), addressof(self._sizes) + 8 * n
            extra = (c_void_p * 5)(BUFFER_POINTER, where, BUFFER_SIZE, size)
            self._nodes.append(KernelNode(grid.function, grid.dims, None, extra))
        self._graph: _Graph | None = None
        self._launches_to_a_graph = 0 if wants_graph and commands else float("inf")
        self._lock = threading.RLock()

    def __call__(self, slots: list[int], kernels: Sequence[tuple[Sequence[int], Any]] = ()) -> None:
        if not driver.is_on(self.device):
            with driver.on(self.device):
                return self(slots, kernels)
        stream = c_void_p(private.current_cuda_stream(self.device))
        with self._lock:
            # If this is interrupted, the graph and the arguments would differ.
            graph, self._graph = self._graph, None
            changed = self._arguments.fill(slots)
            for numbers, grid in kernels:
                if grid != self._grids[numbers[0]]:
                    self._regrid(numbers, grid)
                    changed = list({*changed, *numbers})
            if graph:
                graph.update(changed)
            self._graph = graph = graph or self._new_graph()
            return graph.launch(stream) if graph else self._launch_each(stream)

    def _regrid(self, numbers: Sequence[int], grid: Grid) -> None:
        dims = (c_uint * 7)(*grid.dims)
        for number in numbers:
            node = self._nodes[number]
            self._grids[number], node.function, node.dims = grid, grid.function, dims

    def drop_graph(self) -> None:
        with self._lock:
            self._graph, self._launches_to_a_graph = None, _LAUNCHES_BETWEEN_TRIES

    def _new_graph(self) -> "_Graph | None":
        if self._launches_to_a_graph > 0:
            self._launches_to_a_graph -= 1
            return None
        self._launches_to_a_graph = _LAUNCHES_BETWEEN_TRIES
        room = _SHARE_OF_MEMORY * torch.cuda.get_device_properties(self.device).total_memory
        with _changing_that:
            sharers = {self, *(each for each in _with_graphs if each.device == self.device)}
            if _NODE_BYTES * sum(map(len, sharers)) > room:
                return None
            _with_graphs.add(self)
        try:
            return _Graph(self._grids, self._nodes)
        except torch.OutOfMemoryError:
            return None

    def __len__(self) -> int:
        return len(self._grids)

    def _launch_each(self, stream: c_void_p) -> None:
        launch = driver.library().cuLaunchKernelEx
        for node, configuration in zip(self._nodes, self._configurations, strict=True):
            configuration.dims, configuration.stream = node.dims, stream
            if status := launch(byref(configuration), c_void_p(node.function), None, node.extra):
                raise driver.error(status)

    @cached_property
    def _configurations(self) -> list[_Configuration]:
        lists = [[_Attribute(n, tuple(v)) for n, v in grid.attributes] for grid in self._grids]
        return [
            _Configuration(attributes=(_Attribute * len(each))(*each), attribute_count=len(each))
            for each in lists
        ]


class _Graph:
    def __init__(self, grids: Sequence[Grid], nodes: Sequence[KernelNode]) -> None:
        graph, self._executable = c_void_p(), c_void_p()
        driver.call("cuGraphCreate", byref(graph), 0)
        weakref.finalize(self, _destroy, graph, self._executable).atexit = False
        added: list[tuple[c_void_p, Any]] = []
        for n, (grid, parameters) in enumerate(zip(grids, map(byref, nodes), strict=True)):
            node = c_void_p()
            driver.call("cuGraphAddKernelNode_v2", byref(node), graph, None, c_size_t(), parameters)
            if added:
                edge = _EARLY_START if grid.awaits_inputs and grids[n - 1].awaits_inputs else None
                ends = byref(added[-1][0]), byref(node)
                driver.call("cuGraphAddDependencies_v2", graph, *ends, edge, c_size_t(1))
            for name, value in grid.attributes:
                driver.call("cuGraphKernelNodeSetAttribute", node, name, value)
            added.append((node, parameters))
        driver.call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64())
        ready = c_void_p.from_param  # so that an update converts no argument
        self._updates = [(ready(self._executable.value), ready(n.value), p) for n, p in added]

    def update(self, numbers: Sequence[int]) -> None:
        """Launches that are under way keep their arguments."""
        set_parameters = driver.library().cuGraphExecKernelNodeSetParams_v2
        statuses = starmap(set_parameters, map(self._updates.__getitem__, numbers))
        if status := next(filter(None, statuses), 0):
            raise driver.error(status)

    def launch(self, stream: c_void_p) -> None:
        driver.call("cuGraphLaunch", self._executable, stream)


def _destroy(graph: c_void_p, executable: c_void_p) -> None:
    """The driver waits for any launch that is under way."""
    driver.succeeds("cuGraphExecDestroy", executable)
    driver.succeeds("cuGraphDestroy", graph)
