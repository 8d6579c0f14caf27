"""Pairs the variables of a recorded call with those of a new one, or finds that they differ."""

from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Guard, Source
from torch.fx import Node

from firesteel.capture.blocks.likeness import Sharing
from firesteel.capture.blocks.roots import Root
from firesteel.capture.blocks.sources import Rebase, lineage, name_of, value_at
from firesteel.capture.blocks.variables import (
    Parts,
    Unlike,
    Variable,
    is_a,
    is_integer,
    is_mutable_container,
    layout_of,
    parts_of,
)
from firesteel.capture.nodes import example_of
from firesteel.capture.tensors import spelt


class Match:
    """Each old variable has one new one, whichever way it was reached. So a value that a block
    got both as an argument and from elsewhere cannot be taken for only one of the two."""

    def __init__(self, tx: Any, parts: Mapping[int, Parts], free: Set[int]) -> None:
        self._tx, self._parts, self._free = tx, parts, free
        self.variables: dict[int, Variable] = {}
        self.nodes: dict[Node, Node] = {}
        self.guards: list[Guard] = []  # to install if all matches
        self.sharers: list[tuple[Sharing, Source]] = []
        self.weights: list[tuple[Variable, Source, torch.Tensor]] = []  # still to be made inputs
        self._partners: dict[int, int] = {}  # the old object or fake tensor for each new one
        self._moved: dict[str, tuple[Variable, Variable]] = {}  # by the old one's source
        self._sourced: list[Variable] = []

    def bind(self, old: Variable, new: Variable) -> None:
        old, new = old.unwrap(), new.unwrap()
        if id(old) in self.variables:
            if not _is_same(self.variables[id(old)].unwrap(), new):
                raise Unlike(f"{_describe(old)} was reached in two ways, which now differ")
            return
        if id(old) not in self._parts:
            self.variables[id(old)] = new  # It was only handed on.
            return
        self.variables[id(old)] = new = new.realize()
        if is_a(old, ConstantVariable):
            if not (is_integer(new) if id(old) in self._free else _is_same(old, new)):
                raise Unlike(f"{_describe(old)} has another value")
        elif is_a(old, SymNodeVariable):
            if not is_a(new, SymNodeVariable) or not _are_equal([old.sym_num], [new.sym_num], True):
                raise Unlike(f"{_describe(old)} is another symbolic number")
        else:
            if is_a(old, TensorVariable):
                self._bind_tensor(old, new)
            elif old is not new or not is_mutable_container(old):
                self.bind_parts(old, new)
            self._note_object(old, new)

    def bind_parts(self, old: Variable, new: Variable) -> None:
        then, now = self._parts[id(old)], parts_of(new)
        pairs = zip(then.facts, now.facts, strict=False)
        lengths = [(len(parts.facts), len(parts.children)) for parts in (then, now)]
        if lengths[0] != lengths[1] or not all(a is b or _is_equal(a, b) for a, b in pairs):
            raise Unlike(f"{_describe(old)} is of another kind or length")
        if new is not old and hasattr(type(new), "install_dict_keys_match_guard"):
            new.install_dict_keys_match_guard()
        for pair in zip(then.children, now.children, strict=True):
            self.bind(*pair)

    def resolve(self, old: Variable) -> Variable:
        """What stands in the new call where `old` stood."""
        if id(old := old.unwrap()) not in self.variables:
            if not self.has_moved(old.source):
                return old
            self.bind(old, self._counterpart(old.source))
        return self.variables[id(old)]

    def has_moved(self, source: Source | None) -> bool:
        return any(each.name in self._moved for each in lineage(source))

    def pair_nodes(self, old: Node, new: Node) -> None:
        then, now = id(example_of(old)), id(example_of(new))
        if self._partners.setdefault(now, then) != then:
            raise Unlike("two of its tensors are now one")
        if example_of(self.nodes.setdefault(old, new)) is not example_of(new):
            raise Unlike("one of its tensors is now two")

    def check_roots(self, root_at: Callable[[Source], Root]) -> None:
        """Once all that the call was given is bound: compare what it read through those."""
        for old in list(self._sourced):
            if self._outermost(old.source) not in (None, old.source.name):
                self.bind(old, self._counterpart(old.source))
        for name, (old, new) in list(self._moved.items()):
            if self._outermost(old.source) == name:
                self._check_root(root_at(old.source), old.source, new.source)

    def _check_root(self, root: Root, old: Source, new: Source | None) -> None:
        if root.is_bare:
            return
        if new is None or not name_of(new):
            raise Unlike(f"{old.name} came from outside, and what takes its place does not")
        output, rebase = self._tx.output, Rebase(old, new)
        values = root.values_through(value_at(new, output), new.name)
        effects, compared = output.side_effects, set(map(id, self.variables.values()))
        for name, value in values.items():
            known = effects.id_to_variable.get(id(value))
            if known is not None and id(known) not in compared and effects.is_modified(known):
                raise Unlike(f"{name.replace(old.name, new.name)} has been changed")
        for pair in root.aliases:
            first, second = (
                values[e.name] if e.name in values else value_at(e, output) for e in pair
            )
            if first is not second:
                raise Unlike(f"{rebase(pair[0]).name} is not {rebase(pair[1]).name}")
        if root.aliases:
            self.sharers.append((root.sharing, new))
        leaves = list(root.leaves)
        for source, weight in root.weights:
            value = values[source.name]
            is_known = value in effects or id(weight) in self.variables
            if is_known or self._partners.setdefault(id(value), id(weight)) != id(weight):
                leaves.append((source, weight))
                if any(value is other for *_, other in self.weights):
                    raise Unlike("two of its weights are now one")
            else:
                self.weights.append((weight, rebase(source), value))
        for source, leaf in leaves:
            self.bind(leaf, VariableBuilder(self._tx, rebase(source))(values[source.name]))
        if root.likeness:
            self.guards.append(root.likeness.guard_on(new))

    def _bind_tensor(self, old: Variable, new: Variable) -> None:
        if type(old) is not TensorVariable or type(new) is not TensorVariable:
            raise Unlike(f"{_describe(old)} is no plain tensor in both")
        nodes = old.proxy.node, new.proxy.node
        if old is not new or old.source is None:
            *then, old_sizes, old_strides = self._parts[id(old)].facts[1:]
            *now, sizes, strides = layout_of(example_of(nodes[1]))
            are_given = all(node.op == "placeholder" for node in nodes)
            is_alike = then == now and old.class_type is new.class_type
            if not (is_alike and _are_equal(old_sizes + old_strides, sizes + strides, are_given)):
                raise Unlike(f"{_describe(old)} has another type, shape, layout or requires_grad")
        self.pair_nodes(*nodes)

    def _note_object(self, old: Variable, new: Variable) -> None:
        if old.mutation_type and self._partners.setdefault(id(new), id(old)) != id(old):
            raise Unlike(f"{_describe(old)} is now the same object as another")
        if name := name_of(old.source):
            if is_a(old, (TensorVariable, UserDefinedObjectVariable)) or is_mutable_container(old):
                self._sourced.append(old)
            if old is not new:
                self._moved[name] = old, new
        elif name_of(new.source) and is_a(old, UserDefinedObjectVariable):
            raise Unlike(f"{new.source.name} comes from outside, and what it replaces did not")

    def _outermost(self, source: Source) -> str | None:
        names = [each.name for each in lineage(source) if each.name in self._moved]
        return names[-1] if names else None

    def _counterpart(self, source: Source) -> Variable:
        old, new = self._moved[self._outermost(source) or ""]
        if not name_of(new.source):
            raise Unlike(f"{old.source.name} came from outside, and what takes its place does not")
        moved = Rebase(old.source, new.source)(source)
        try:
            value = value_at(moved, self._tx.output)
        except (AttributeError, LookupError, TypeError) as error:
            raise Unlike(f"there is no {moved.name}") from error
        known = self._tx.output.side_effects.id_to_variable.get(id(value))
        if known is not None and name_of(known.source) == moved.name:
            return known  # Dynamo would guard that the object is itself.
        return VariableBuilder(self._tx, moved)(value)


def _is_same(first: Variable, second: Variable) -> bool:
    if first is second:
        return True
    first, second = first.realize(), second.realize()
    if is_a(first, ConstantVariable) and is_a(second, ConstantVariable):
        return first.value is second.value or _is_equal(first.value, second.value)
    if is_a(first, TensorVariable) and is_a(second, TensorVariable):
        return example_of(first.proxy.node) is example_of(second.proxy.node)
    if is_a(first, SymNodeVariable) and is_a(second, SymNodeVariable):
        return _are_equal([first.sym_num], [second.sym_num], False)
    (facts, children), (others, more) = parts_of(first), parts_of(second)
    if first.mutation_type or len(facts) != len(others) or len(children) != len(more):
        return first is second
    is_alike = all(a is b or _is_equal(a, b) for a, b in zip(facts, others, strict=True))
    return is_alike and all(map(_is_same, children, more))


def _is_equal(first: Any, second: Any) -> bool:
    """By their text, since 0.0 equals -0.0."""
    is_plain = isinstance(first, str | bytes | int | float | complex | torch.device | range)
    return is_plain and type(first) is type(second) and repr(first) == repr(second)


def _are_equal(old: Any, new: Any, may_assume: bool) -> bool:
    """Each layer's cache has a symbol of its own for its length. A guard makes those one."""
    if len(old) != len(new):
        return False
    for first, second in zip(old, new, strict=True):
        if spelt([first]) != spelt([second]):
            are_symbols = _is_a_symbol(first) and _is_a_symbol(second)
            if not (may_assume and are_symbols and first.node.hint == second.node.hint is not None):
                return False
            torch._check(second == first)
    return True


def _is_a_symbol(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and number.node.expr.is_Symbol


def _describe(variable: Variable) -> str:
    return name_of(variable.source) or "a value that it takes"
