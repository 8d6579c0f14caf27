"""A graph from Dynamo, and all that guarding its calls has to know of it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses import FakeTensor
from torch.fx import GraphModule

from firesteel.cache import pickling
from firesteel.cache.fakes import StoredFakes
from firesteel.capture.eager import function_of
from firesteel.capture.effects import effects_of
from firesteel.capture.modes import Modes
from firesteel.capture.nodes import (
    GraphFunction,
    call_block,
    example_of,
    placeholders_of,
    results_of,
    whole_graph,
)
from firesteel.capture.tensors import storage_of
from firesteel.ir.origin import Origin


class Captured:
    """A stored one makes its fakes again only at a fault, and keeps what calls need of them."""

    def __init__(self, module: GraphModule) -> None:
        self.modes, self.effects = Modes.current(), effects_of(module)
        vars(self).update(module=module, bare=module)

    @cached_property
    def bare(self) -> GraphModule:
        """The graph, with or without fakes."""
        return pickling.loads(vars(self).pop("stored"), {})

    @cached_property
    def module(self) -> GraphModule:
        with compile_lock:
            vars(self)["fakes"].attach(self.bare, self.modes)
        return self.bare

    @cached_property
    def eager(self) -> GraphFunction:
        return function_of(self.bare)

    def run_eagerly(self, *inputs: Any) -> Sequence[Any]:
        return self.eager(*inputs)

    @cached_property
    def beginning(self) -> list[Origin]:
        return whole_graph(self.module)

    @cached_property
    def kinds(self) -> list[tuple[Any, ...] | None]:
        """Of each input."""
        return [kind_of(example_of(node)) for node in placeholders_of(self.module.graph)]

    @cached_property
    def have_memory(self) -> list[bool]:
        inputs = placeholders_of(self.module.graph)
        return [storage_of(example_of(node)) is not None for node in inputs]

    @cached_property
    def is_fixed(self) -> bool:
        """Whether all inputs are plain tensors on one device, of fixed sizes and not empty."""
        fakes = list(map(example_of, placeholders_of(self.module.graph)))
        is_plain = all(type(each) is FakeTensor for each in fakes) and all(self.have_memory)
        return (
            is_plain
            and len({each.device for each in fakes}) == 1
            and all(not each._has_symbolic_sizes_strides and each.numel() for each in fakes)
        )

    @cached_property
    def history(self) -> "History":
        return History(self.module)

    def __getstate__(self) -> dict[str, Any]:
        names = "modes", "effects", "beginning", "kinds", "have_memory", "is_fixed", "history"
        stored = {"stored": pickling.dumps(self.module), "fakes": StoredFakes(self.module)}
        return {**stored, **{n: getattr(self, n) for n in names}}


def kind_of(value: Any) -> tuple[Any, ...] | None:
    return (value.dtype, value.dim(), value.device.type) if torch.is_tensor(value) else None


class History:
    """Autograd's steps from a graph's results back to its inputs, read off Dynamo's fakes."""

    def __init__(self, module: GraphModule) -> None:
        graph = module.graph
        users = (user for node in graph.find_nodes(op="get_attr") for user in node.users)
        self._is_hidden = any(user.target is not call_block for user in users)  # in a subgraph
        results = [example_of(node) for node in results_of(graph)]
        ends: dict[tuple[int, bool], tuple[Any, int]] = {
            (index, is_base): (end.grad_fn, end.output_nr)
            for index, result in enumerate(results)
            for is_base, end in ((False, result), (True, getattr(result, "_base", None)))
            if isinstance(end, torch.Tensor) and end.grad_fn is not None
        }
        given = dict(enumerate(map(example_of, placeholders_of(graph))))
        inputs = {_place(fake): n for n, fake in given.items() if getattr(fake, "requires_grad", 0)}
        numbers: dict[Any, int] = {}
        waiting: list[Any] = []

        def number(step: Any, output: int) -> int:
            """Inputs count down from -1."""
            place = id(step.variable) if hasattr(step, "variable") else (step, output)
            if place in inputs:
                return ~inputs[place]
            if step not in numbers:
                numbers[step] = len(waiting)
                waiting.append(step)
            return numbers[step]

        self._ends = {result: number(*edge) for result, edge in ends.items()}
        self._earlier = [[number(*e) for e in step.next_functions if e[0]] for step in waiting]
        self._inputs = set(inputs.values())

    def behind(self, results: Iterable[tuple[int, bool]]) -> tuple[set[int], set[int]]:
        """The steps and the inputs behind some results, or behind the tensors that those view."""
        if self._is_hidden:
            return {0}, self._inputs
        reached, waiting = set[int](), [self._ends[each] for each in results if each in self._ends]
        while waiting:
            if (step := waiting.pop()) not in reached:
                reached.add(step)
                waiting += self._earlier[step] if step >= 0 else ()
        return {step for step in reached if step >= 0}, {~step for step in reached if step < 0}


def _place(fake: torch.Tensor) -> Any:
    return id(fake) if fake.is_leaf else (fake.grad_fn, fake.output_nr)
