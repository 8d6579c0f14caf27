"""An object from outside the trace in which calls of a block differ: the block, or its cache."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._guards import Guard, Source

from firesteel.capture.blocks.likeness import Likeness, Sharing
from firesteel.capture.blocks.sources import is_under, lineage, reader_of, subject_of
from firesteel.capture.blocks.variables import Unlike, Variable, is_a, is_integer
from firesteel.capture.nodes import example_of

Leaf = tuple[Source, Variable]
_OWN_GUARDS = "TENSOR_MATCH WEIGHT_MATCH ID_MATCH TYPE_MATCH EQUALS_MATCH CONSTANT_MATCH".split()


@dataclass(frozen=True)
class Knowledge:
    """What Dynamo had read from outside by the end of a call, inside it or earlier."""

    guards: Sequence[Guard]
    variables: Mapping[Source, Variable]
    free: Set[str]  # the sources of the integers whose values did not matter


class Root:
    """All that was read through one object.

    Dynamo makes the `leaves` anew for each instance, with guards of their own: they can differ, or
    turn symbolic. The `weights` and all else are in `likeness`.
    """

    def __init__(self, source: Source, known: Knowledge, output: Any) -> None:
        self.leaves: list[Leaf] = []
        self.weights: list[Leaf] = []
        for path, variable in known.variables.items():
            if is_under(path, source.name) and _is_leaf(path, variable := variable.unwrap(), known):
                is_weight = _is_weight(variable) and path.name != source.name
                (self.weights if is_weight else self.leaves).append((path, variable))
        self.aliases = list(_aliases(known.guards, source.name))
        self.sharing = Sharing(source, self.aliases)
        own = {path.name for path, _ in self.leaves}
        guards = [
            guard
            for guard in known.guards
            if is_under(guard.originating_source, source.name)
            if guard.inner_create_fn() is not GuardBuilder.DUPLICATE_INPUT
            if not (guard.name in own and guard.create_fn_name() in _OWN_GUARDS)
        ]
        kinds = {guard.create_fn_name() for guard in guards} - {"WEIGHT_MATCH"}
        if not all(hasattr(GuardBuilder, kind) for kind in kinds):
            raise Unlike("it needs a guard that cannot be moved to another instance")
        self.likeness = Likeness(source, guards) if guards else None
        if self.likeness:
            self.likeness.build(output.root_tx.f_code, output)
        paths = list(map(subject_of, guards))
        paths += [path for path, _ in self.leaves] + [end for pair in self.aliases for end in pair]
        steps = (each for path in paths for each in lineage(path))
        self._names = list({each.name: 0 for each in steps if is_under(each, source.name)})
        self._read = reader_of(self._names, source.name, output)

    @property
    def is_bare(self) -> bool:
        return len(self._names) <= 1 and not (self.likeness or self.aliases)

    def values_through(self, instance: Any, name: str) -> dict[str, Any]:
        """What each path that was read leads to in another instance, if that is alike."""
        if self.likeness and (difference := self.likeness.difference(instance, name)):
            raise Unlike(f"it fails the guard {difference}")
        try:
            return dict(zip(self._names, self._read(instance), strict=True))
        except (AttributeError, LookupError, TypeError) as error:
            raise Unlike(f"{name} lacks a part: {error}") from error


def _is_leaf(source: Source, variable: Variable, known: Knowledge) -> bool:
    if is_integer(variable):
        return source.name in known.free or not source.guard_source.is_unspecialized_nn_module()
    return is_a(variable, (TensorVariable, SymNodeVariable))


def _is_weight(variable: Variable) -> bool:
    if type(variable) is not TensorVariable or variable.class_type is not torch.nn.Parameter:
        return False
    node, is_static = variable.proxy.node, variable._size is not None
    return node.op == "placeholder" and is_static and not example_of(node)._is_view()


def _aliases(guards: Sequence[Guard], root: str) -> Iterator[tuple[Source, Source]]:
    for guard in guards:
        if guard.inner_create_fn() is GuardBuilder.DUPLICATE_INPUT:
            pair = guard.originating_source, guard.create_fn.keywords["source_b"]  # type: ignore[attr-defined]
            if any(is_under(each, root) for each in pair):
                yield pair
