"""The plain guards on a model's modules and weights, as one straight function.

Dynamo keeps guards as a tree, with about ten nodes for each module. A step empties the caches, and
the next call then waits for memory at every node: milliseconds, for a model that takes ten.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, Source
from torch.nn import Parameter

from firesteel.capture.guard_code import Reached, checker_of, is_plain_module
from firesteel.capture.weight_checks import has_fixed_layout
from firesteel.capture.weight_guards import WEIGHT_MATCH
from firesteel.compat.dynamo import add_guard
from firesteel.compat.patching import Original

_DICTS = dict, OrderedDict
_BUILT_IN = bool, int, float, str, tuple, list, dict, type(None)
_ATTRIBUTES = sources.AttrSource, sources.UnspecializedParamBufferSource
_ITEMS = sources.DictGetItemSource, sources.GetItemSource
_SAME_OBJECT = sources.UnspecializedNNModuleSource, sources.UnspecializedBuiltinNNModuleSource


def flatten_guards(original: Original, manager: Any, guards: Any, *rest: Any, **more: Any) -> Any:
    builder, tree = original(manager, [], *rest, **more)
    if builder.save_guards:  # Torch's own store of frames needs the whole tree.
        return original(manager, guards, *rest, **more)
    create_guards(builder, guards)
    return builder, tree


def create_guards(builder: Any, guards: Iterable[Guard], top: str | None = None) -> None:
    """Those that are not plain go into the tree. No path starts above the source named `top`."""
    paths = _Paths(builder, top)
    for guard in guards:
        if not (_is_needless(guard) or paths.take(guard)):
            guard.create(builder)
    for source, root in paths.roots:
        text = f"the modules and weights of {source.name} are as they were"
        manager = builder.get_guard_manager_from_source(source)
        add_guard(manager.add_lambda_guard, checker_of(root), text)


def _is_needless(guard: Guard) -> bool:
    """A hook is entered in these only as it is added, which the guard on its own dict notices."""
    is_on_hooks = guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    return is_on_hooks and guard.name.endswith("_with_kwargs")


class _Paths:
    def __init__(self, builder: Any, top: str | None) -> None:
        self._builder, self._top = builder, top
        self._places: dict[str, Reached | None] = {}
        self._weights: set[int] = set()
        self.roots: list[tuple[Source, Reached]] = []

    def take(self, guard: Guard) -> bool:
        """Whether the guard is plain, and has been added to the tests of its place."""
        kind, given = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
        if kind not in _KINDS or guard.is_specialized_nn_module():
            return False
        place = self._place_of(guard.originating_source)
        return place is not None and _KINDS[kind](self, place, guard, given)

    def _place_of(self, source: Any) -> Reached | None:
        while type(source) in _SAME_OBJECT:
            source = source.base
        if source.name not in self._places:
            place = self._places[source.name] = self._step_to(source) or self._root_at(source)
            if place and self._builder.requires_key_order_guarding(source):
                if type(place.value) in _DICTS and all(map(_is_literal, place.value)):
                    self._type(place)
                    place.require("list(dict.keys(", f")) == {[*dict.keys(place.value)]!r}")
                else:
                    self._places[source.name] = None
        return self._places[source.name]

    def _step_to(self, source: Any) -> Reached | None:
        if type(source) not in _ATTRIBUTES + _ITEMS or source.name == self._top:
            return None
        if not (base := self._place_of(source.base)):
            return None
        if type(source) in _ITEMS:
            holder, key = base, source.index
        elif not is_plain_module(base.value):
            return None
        elif source.member == "__dict__":
            return base.attributes
        else:
            holder, key = base.attributes, source.member
        if type(holder.value) in _DICTS and type(key) in (str, int) and key in holder.value:
            return holder.step(f"[{key!r}]", source.name, holder.value[key])
        return None

    def _root_at(self, source: Source) -> Reached | None:
        if not is_plain_module(value := self._builder.get(source)):
            return None
        self.roots.append((source, root := Reached(source.name, value, source.name)))
        return root

    # Each of the rest stands for some kinds of guard, and says whether it has taken this one.

    def _type(self, place: Reached, *_: Any) -> bool:
        if (kind := type(place.value)) in _BUILT_IN:
            name = "type(None)" if place.value is None else kind.__name__
            place.require("type(", f") is {name}")
        elif issubclass(kind, torch.Tensor):
            return False  # A fake one stands for another type.
        else:  # A class may hold a model, so it is known by its address, until it is freed.
            address = self._builder.id_ref(kind, f"type({place.name})")
            place.require("id(type(", f")) == {address}")
        return True

    def _constant(self, place: Reached, *_: Any) -> bool:
        if place.value is None or type(place.value) is bool:
            place.require("", f" is {place.value}")
            return True
        if is_literal := _is_literal(place.value):
            self._type(place)
            place.require("", f" == {place.value!r}")
        return is_literal

    def _length(self, place: Reached, *_: Any) -> bool:
        if is_plain := type(place.value) in (tuple, list, *_DICTS):
            self._type(place)
            place.require("len(", f") == {len(place.value)}")
        return is_plain

    def _no_hooks(self, place: Reached, *_: Any) -> bool:
        is_wanted = not torch._dynamo.config.skip_nnmodule_hook_guards
        if is_plain := is_wanted and type(place.value) in _DICTS and not place.value:
            place.require("not ")
        return is_plain

    def _no_attribute(self, place: Reached, _: Guard, given: dict[str, Any]) -> bool:
        if is_plain := is_plain_module(place.value) and type(given.get("attr")) is str:
            place.attributes.require(f"{given['attr']!r} not in ")
        return is_plain

    def _key(self, place: Reached, guard: Guard, given: dict[str, Any]) -> bool:
        if is_plain := type(place.value) in _DICTS and type(given.get("key")) is str:
            is_absent = given.get("invert", guard.create_fn_name() == "DICT_NOT_CONTAINS")
            self._type(place)
            place.require(f"{given['key']!r} {'not in' if is_absent else 'in'} ")
        return is_plain

    def _shared(self, place: Reached, _: Guard, given: dict[str, Any]) -> bool:
        first = self._place_of(given["source_b"])
        if not first or first.root != place.root or place.shares_with:
            return False
        place.shares_with = first.shares_with = first.shares_with or first.name
        return True

    def _weight(self, place: Reached, guard: Guard, _: Any) -> bool:
        """One of fixed sizes, which Dynamo would not compare with the other tensors."""
        source, tensor = guard.originating_source, place.value
        is_buffer = sources.is_from_unspecialized_builtin_nn_module_source(source)
        if type(tensor) is not Parameter and not (is_buffer and type(tensor) is torch.Tensor):
            return False
        if id(tensor) in self._weights or not has_fixed_layout(self._builder, source, tensor):
            return False
        self._weights.add(id(tensor))  # `TensorGuards` refuses one that it meets twice.
        place.is_weight, place.is_loose = True, guard.create_fn is WEIGHT_MATCH
        return True


_KINDS: dict[str, Callable[..., bool]] = {
    "TYPE_MATCH": _Paths._type,
    **dict.fromkeys("CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH".split(), _Paths._constant),
    "SEQUENCE_LENGTH": _Paths._length,
    "EMPTY_NN_MODULE_HOOKS_DICT": _Paths._no_hooks,
    "NOT_PRESENT_IN_GENERIC_DICT": _Paths._no_attribute,
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), _Paths._key),
    "DUPLICATE_INPUT": _Paths._shared,
    **dict.fromkeys(("TENSOR_MATCH", "WEIGHT_MATCH"), _Paths._weight),
}


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in (int, str) or (type(value) is float and math.isfinite(value))
