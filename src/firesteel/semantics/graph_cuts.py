"""Finds the ops before which a graph must be cut, or compiling would change what it does."""

from collections.abc import Iterator

import torch
from torch.fx import Node
from torch.nn.parallel import DistributedDataParallel

from firesteel.capture.effects import is_custom_op, written_by
from firesteel.capture.nodes import example_of, is_unpacking, needs_gradient, placeholders_of
from firesteel.capture.tensors import storage_of
from firesteel.compat.releases import RELEASE
from firesteel.semantics.mistraced_ops import Inputs, Ops, target_of


def uses_of_results(ops: Ops, _inputs: Inputs) -> Iterator[Node]:
    """Autograd sees a compiled graph as one step, from its inputs to its results.

    If one result is computed from another, the gradient between them would pass inside that step,
    unseen by the first one's hooks, by `retain_grad` and by `autograd.grad`.
    """
    results = ops[0].graph.output_node().all_input_nodes
    exposed = {node for node in results if node.op != "placeholder" and needs_gradient(node)}
    if len(exposed) < 2:
        return
    made_since_cut: set[Node] = set()
    idle: dict[Node, Node] = {}  # ops that return their input, as `float()` may, and the first such
    for node in ops:
        used = made_since_cut.intersection(node.all_input_nodes)
        if carrying := [source for source in used if _carries_gradient(source, node)]:
            yield from {idle.get(source, node) for source in carrying}
            made_since_cut.clear()
        elif used and not target_of(node):
            for source in (each for each in used if example_of(each) is example_of(node)):
                idle[node] = idle.get(source, node)
                made_since_cut.add(node)
        made_since_cut |= exposed.intersection([node, *filter(is_unpacking, node.users)])


def _carries_gradient(source: Node, user: Node) -> bool:
    if example_of(user) is None:  # an assignment to a part of its first argument
        return bool(user.args) and user.args[0] is not source
    return needs_gradient(user) and example_of(user) is not example_of(source)


def custom_writes(ops: Ops, _inputs: Inputs) -> Iterator[Node]:
    """Once an input is written to, its traced value lives in other memory until the graph ends."""
    given = {storage_of(example_of(node)) for node in placeholders_of(ops[0].graph)} - {None}
    moved: dict[int | None, int] = {}  # by the position of the last write
    for position, node in enumerate(ops):
        if is_custom_op(node.target):
            if not moved.keys().isdisjoint(map(storage_of, written_by(node))):
                yield ops[max(moved.values()) + 1]  # before any view of it is taken for the op
                moved.clear()
        elif (target := target_of(node)) and (storage := storage_of(example_of(target))) in given:
            moved[storage] = position


def starts_of_buckets(ops: Ops, _inputs: Inputs) -> Iterator[Node]:
    """DDP sends a bucket of gradients while the next is computed, if they come out one by one."""
    parallel = DistributedDataParallel._get_active_ddp_module()
    # Torch 2.6 has that setting switched off while we compile.
    is_wanted = torch._dynamo.config.optimize_ddp in (True, "ddp_optimizer") or RELEASE < (2, 7)
    if parallel is None or not is_wanted:
        return
    counted, size = set[Node](), 0
    for op in reversed(ops[1:]):
        for node in set(op.all_input_nodes) - counted:
            value = example_of(node)
            if isinstance(value, torch.nn.Parameter) and value.requires_grad:
                counted.add(node)
                size += value.nbytes if isinstance(value.numel(), int) else 0
        if size >= parallel.bucket_bytes_cap:
            yield op
            size = 0
