"""A custom op that works in place gets the tensor itself. Tracing made it work on a copy."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from firesteel.capture.nodes import calls_of, example_of, op_name
from firesteel.capture.tensors import storage_of
from firesteel.compat.patching import Original

aten = torch.ops.aten


def write_in_place(module: GraphModule) -> None:
    if calls := list(filter(_is_functionalised, calls_of(module.graph))):
        aliases = _Aliases(module.graph)
        for node in calls:
            with module.graph.inserting_before(node):
                _call_directly(node, aliases)
        module.recompile()


def slice_only_from_the_start(original: Original, base: torch.Tensor, view: torch.Tensor) -> Any:
    """Torch counts the slice's bounds from the start of the storage, and not of the base."""
    return original(base, view) if statically_known_true(base.storage_offset() == 0) else None


def _is_functionalised(node: Node) -> bool:
    """Such a node gives the op's results, and then a changed copy of each of its bases."""
    if op_name(node) != "auto_functionalized_v2" or not node.kwargs["_all_bases"]:
        return False
    return isinstance(node.args[0], torch._ops.OpOverload)


class _Aliases:
    """The nodes that share memory. Each group is known by its first node, the owner."""

    def __init__(self, graph: Graph) -> None:
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._groups: dict[Node, list[Node]] = defaultdict(list)
        self.owner: dict[Node, Node] = {}
        for node in graph.nodes:
            shared = (each for each in node.all_input_nodes if _is_view_of(node, each))
            self.add(node, self.owner.get(next(shared, node), node))

    def add(self, node: Node, owner: Node) -> None:
        self.owner[node] = owner
        self._groups[owner].append(node)

    def join(self, result: Node, base: Node) -> None:
        for node in self._groups.pop(result):
            self.add(node, self.owner[base])

    def readers(self, node: Node) -> Iterator[Node]:
        owner = self.owner[node]
        for alias in self._groups[owner]:
            for user in alias.users:
                if user.args[1] is alias if _is_write(user) else self.owner.get(user) is not owner:
                    yield user

    def may_overwrite(self, base: Node, call: Node) -> bool:
        owner = self.owner[base]
        if not owner.op.startswith("call_") and not any(map(_is_write, owner.users)):
            return False  # Tracing ends each change to an input with a copy over it.
        bases: Any = call.kwargs["_all_bases"]
        if sum(self.owner[each] is owner for each in bases) > 1:
            return False
        return all(self._order.get(each, 0) <= self._order[call] for each in self.readers(base))

    def outlives(self, result: Node, base: Node) -> bool:
        """Whether a result is needed after the input that would hold it may have changed again."""
        owner = self.owner[base]
        return owner.op == "placeholder" and any(
            reader.op == "output" or (_is_write(reader) and reader.args[0] is not owner)
            for reader in self.readers(result)
        )


def _is_view_of(node: Node, source: Node) -> bool:
    mine, its = ({*map(storage_of, tree_leaves(example_of(each)))} for each in (node, source))
    return node.op != "output" and not _is_functionalised(source) and bool(mine & its - {None})


def _is_write(node: Node) -> bool:
    return node.target is aten.copy_.default


def _call_directly(node: Node, aliases: _Aliases) -> None:
    op: Any = node.args[0]
    bases, examples = _bases_of(node), example_of(node)
    returns, first_base = op._schema.returns, len(examples) - len(bases)
    for index, base in enumerate(bases):
        if not aliases.may_overwrite(base, node):
            bases[index] = copy = _insert(node, aten.copy.default, base, base)
            aliases.add(copy, copy)

    call = node.graph.call_function(op, *_arguments(node, bases))
    call.meta = node.meta | {"val": examples[:first_base] if len(returns) > 1 else examples[0]}
    for result in list(node.users):
        position: Any = result.args[1]
        if position >= first_base:
            _stand_for(bases[position - first_base], result, aliases)
        elif len(returns) > 1:
            result.update_arg(0, call)
        elif returns and returns[0].is_write:  # It returns what it has changed.
            _stand_for(bases[0], result, aliases)
        else:
            aliases.add(call, result)
            result.replace_all_uses_with(call)
            node.graph.erase_node(result)
    node.graph.erase_node(node)


def _bases_of(node: Node) -> list[Node]:
    return list(node.kwargs["_all_bases"])  # type: ignore[arg-type]


def _stand_for(base: Node, result: Node, aliases: _Aliases) -> None:
    if aliases.outlives(result, base):
        result.replace_all_uses_with(base, lambda user: _continues(user, base))
        result.target, result.args = aten.copy.default, (base, base)
    else:
        aliases.join(result, base)
        result.replace_all_uses_with(base)
        result.graph.erase_node(result)


def _continues(user: Node, base: Node) -> bool:
    return _is_functionalised(user) or (_is_write(user) and user.args[0] is base)


def _arguments(node: Node, bases: list[Node]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given: Any = node.kwargs
    args, kwargs = [], {}
    for parameter in node.args[0]._schema.arguments:  # type: ignore[union-attr]
        name, prefix = parameter.name, f"_{parameter.name}"
        if not parameter.is_write:
            value = given[name]
        elif f"{prefix}_length" not in given:
            value = _view(node, prefix, bases)
        elif (value := given[f"{prefix}_length"]) is not None:
            value = [_view(node, f"{prefix}_{index}", bases) for index in range(value)]
        if parameter.kwarg_only:
            kwargs[name] = value
        else:
            args.append(value)
    return tuple(args), kwargs


def _view(node: Node, prefix: str, bases: list[Node]) -> Node | None:
    def noted(*facts: str) -> list[Any]:
        return [node.kwargs.get(f"{prefix}_{fact}") for fact in facts]

    (index,) = noted("base_index")
    if index is None:
        return None
    base = bases[index]
    if None not in (stretch := noted("slice_dim", "slice_start", "slice_end")):
        return _insert(node, aten.slice.Tensor, base, *stretch)
    sizes, strides, offset = noted("size", "stride", "storage_offset")
    if sizes is None:
        return base
    # The offset counts from the storage's start, and a later call's input may lie elsewhere in it.
    start = example_of(_bases_of(node)[index]).storage_offset()
    if not isinstance(start, int):
        return _insert(node, aten.as_strided.default, base, sizes, strides, offset)
    distance = offset - start if type(offset) is int else _insert(node, operator.sub, offset, start)
    ends = _insert(node, aten.as_strided.default, base, [2, 0], [distance, 1])
    first = _insert(node, aten.select.int, ends, 0, 1)
    return _insert(node, aten.as_strided.default, first, sizes, strides)


def _insert(before: Node, op: Any, *args: Any) -> Node:
    node = before.graph.call_function(op, args)
    with example_of(before)[-1].fake_mode:
        node.meta = before.meta | {"val": op(*map_arg(args, example_of))}
    return node
