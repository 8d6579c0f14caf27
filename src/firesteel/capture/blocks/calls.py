"""A block's calls in a graph, from Dynamo or from AOTAutograd, and how to be rid of them."""

import inspect
import operator
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode, tracing
from torch.fx import GraphModule, Interpreter, Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from firesteel.capture.modes import Modes
from firesteel.capture.nodes import (
    block_calls,
    body_of,
    call_block,
    example_of,
    placeholders_of,
    position_of,
    results_of,
)
from firesteel.reporting.journal import Journal
from firesteel.reporting.records import Retraced, Reused


@dataclass
class Block:
    """In the `meta` of each body in Dynamo's graph."""

    name: str
    file: str | None
    line: int | None
    modes: Modes
    # The ops, inputs and results of the recorded call, until a call has taken their place.
    first: Any = None
    obstacle: str | None = None  # for which AOTAutograd has traced through each call

    @staticmethod
    def of(kind: type[torch.nn.Module]) -> "Block":
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else (None, None)
        return Block(kind.__name__, file, line, Modes.current())

    def note_reuse(self, journal: Journal, calls: int) -> None:
        journal.record(Reused(self.name, self.file, self.line, calls))
        if self.obstacle:
            self.note_retrace(journal, f"after Dynamo, since {self.obstacle}")

    def note_retrace(self, journal: Journal, reason: str) -> None:
        """Reasons that differ only in a number, such as the layer's, count as one."""
        event = Retraced(self.file, self.line, f"{self.name} is traced again: {reason}")
        journal.record(event, key=(self.file, self.line, re.sub(r"\d+", "", event.reason)))


def within_block(node: Any) -> Any:
    """For a result of a block's call, the op in the body that makes it. Any other is itself."""
    call = node.args[0] if isinstance(node, Node) and node.target is operator.getitem else None
    if isinstance(call, Node) and call.target is call_block:
        return results_of(body_of(call).graph)[position_of(node)]
    return node


def inline_blocks(module: GraphModule, calls: Sequence[Node] | None = None) -> None:
    """Put the body's ops in the place of each call, as if nothing had been reused."""
    calls = block_calls(module) if calls is None else calls
    for call in calls:
        _inline(module, call)
    if calls:
        module.recompile()


def _inline(module: GraphModule, call: Node) -> None:
    graph, body, (held, *inputs) = module.graph, body_of(call), call.args
    assert isinstance(held, Node)
    is_aten = "block" not in body.meta
    fakes: Any = map_arg(inputs, example_of)
    with tracing(None):
        fake_mode = detect_fake_mode([*fakes, *example_of(call)])
    values = run_on_fakes(body, fakes, fake_mode, None if is_aten else body.meta["block"].modes)
    copies = dict(zip(placeholders_of(body.graph), inputs, strict=True))
    with graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                copy.meta["in_block"] = node.name
                if node.op == "get_attr":
                    copy.target = f"{held.target}_{node.target}"
                    setattr(module, copy.target, getattr(body, node.target))
                if (key := "val" if is_aten else "example_value") in node.meta:
                    copy.meta[key] = values[node]
    for pick in list(call.users):
        result: Any = copies[results_of(body.graph)[position_of(pick)]]
        pick.replace_all_uses_with(result)
        graph.erase_node(pick)
        if isinstance(result, Node) and result not in inputs:
            if is_aten:  # The backward graph knows what is saved by its name.
                result.name = pick.name
            else:  # The ops that follow were traced with this one.
                result.meta["example_value"] = example_of(pick)
    graph.erase_node(call)
    if not held.users:
        graph.erase_node(held)
        if not graph.find_nodes(op="get_attr", target=held.target):
            delattr(module, str(held.target))


def run_on_fakes(
    module: GraphModule, inputs: Sequence[Any], fake_mode: Any, modes: Modes | None
) -> dict[Node, Any]:
    """The value of each node. An ATen graph needs no `modes`."""
    interpreter = Interpreter(module, garbage_collect_values=False)
    with (
        _disable_current_modes(),
        modes.entered() if modes else torch.no_grad(),
        nullcontext() if modes else torch._C._DisableAutocast(),
        fake_mode,
        enable_python_dispatcher(),
    ):
        interpreter.run(*inputs)
    return interpreter.env
