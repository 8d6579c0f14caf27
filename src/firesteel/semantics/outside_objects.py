"""Corrections for objects that exist before a call, which Dynamo copies and later writes back.

That is right only while guards hold all that the copy assumed. Each function that takes an
`original` is a row of `compat/patches.py`. A *source* is Dynamo's path from the frame to an object.
"""

import inspect
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from types import MemberDescriptorType
from typing import Any

from torch._dynamo.exc import raise_observed_exception
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, is_from_optimizer_source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    DeletedVariable,
    SetVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationNew

from firesteel.compat.dynamo import is_exempt_from_guards, source_name, value_at
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE

# A model has thousands of these dicts, and each belongs to one object.
_OWNED_DICT = re.compile(r"(\._(modules|parameters|buffers|\w+_hooks\w*)|\.__dict__)$")


def guard_any_alias(original: Original, source: Any, twin: Any) -> Any:
    guard = original(source, twin)
    if guard is None and twin is not None and twin != source:
        return partial(GuardBuilder.DUPLICATE_INPUT, source_b=twin)
    return guard


def guard_written_objects_apart(original: Original, effects: Any, *args: Any, **more: Any) -> Any:
    by_type: dict[type, list[Any]] = defaultdict(list)
    for value, variable in _guardable_objects(effects):
        by_type[type(value)].append(variable)
    for variables in by_type.values():
        if len(variables) > 1 and any(map(effects.is_modified, variables)):
            guard_apart([variable.source for variable in variables])
    return original(effects, *args, **more)


def guard_reordering(original: Original, effects: Any, *args: Any, **more: Any) -> Any:
    output = effects.output_graph_weakref()
    for value, variable in _guardable_objects(effects):
        is_ordered = _order_key(variable.source) in output.guard_on_key_order
        if isinstance(value, OrderedDict) and len(value) > 1 and is_ordered:
            # Other guards hold the keys in the order of the underlying dict.
            places = {id(key): place for place, key in enumerate(dict.keys(value))}
            order = [places[id(key)] for key in OrderedDict.keys(value)]
            keys = "[*dict.keys({0})]"
            if order != sorted(order):
                keys = f"[*map({keys}.__getitem__, {order})]"
            guard_condition(
                f"[*__import__('collections').OrderedDict.keys({{0}})] == {keys}", [variable.source]
            )
    return original(effects, *args, **more)


def guard_key_order(original: Original, mapping: Any, *args: Any, **more: Any) -> None:
    original(mapping, *args, **more)
    guard_order_of(mapping)


def guard_order_of(mapping: Any) -> None:
    if mapping.source is not None:
        InstructionTranslator.current_tx().output.guard_on_key_order.add(_order_key(mapping.source))


def _order_key(source: Any) -> Any:
    return source if RELEASE >= (2, 8) else source_name(source)


def guard_constant_dict(original: Original, mapping: Any) -> Any:
    constant = original(mapping)
    mapping.install_dict_keys_match_guard()
    return constant


def guard_missing_key(original: Original, mapping: Any, tx: Any, key: Any) -> Any:
    if key not in mapping:
        mapping.install_dict_contains_guard(tx, [key])
    return original(mapping, tx, key)


def write_back_whole(original: Original, effects: Any, variable: Any, *args: Any) -> Any:
    if isinstance(variable, SetVariable):
        variable.should_reconstruct_all = True
    elif isinstance(variable, ConstDictVariable) and variable.source is not None:
        if RELEASE >= (2, 7):
            variable.install_dict_keys_match_guard()
        else:  # All keys of every dict are guarded, though not their order.
            guard_order_of(variable)
        kinds = type(variable.items), getattr(variable, "user_cls", dict)  # by the release
        variable.should_reconstruct_all |= any(issubclass(each, OrderedDict) for each in kinds)
    return original(effects, variable, *args)


def guard_empty_dicts_attributes(original: Original, builder: Any, source: Any) -> bool:
    """The guard on the order of keys returns at once if there are none."""
    if not original(builder, source):
        return False
    value = value_at(builder, source)
    return not isinstance(value, dict) or dict.__len__(value) > 0


def guard_attribute_names(original: Original, attributes: Any) -> Any:
    owner = attributes.item
    if isinstance(owner, UserDefinedObjectVariable) and is_guardable(owner.source):
        guard_condition(f"[*vars({{0}})] == {[*vars(owner.value)]}", [owner.source])
    return original(attributes)


def guard_class_attribute(original: Original, owner: Any, tx: Any, name: str) -> Any:
    is_fixed = issubclass(owner.value, Enum) or owner.value.__module__.partition(".")[0] == "torch"
    if not is_fixed and not name.startswith("__") and is_guardable(owner.source):
        with suppress(AttributeError):
            value = inspect.getattr_static(owner.value, name)
            if ConstantVariable.is_literal(value) or isinstance(value, Enum):
                return VariableTracker.build(tx, value, AttrSource(owner.source, name))
    return original(owner, tx, name)


def guard_deletion(original: Original, *store: Any, **more: Any) -> Any:
    effects, owner, name, value, *_ = store
    is_deletion = type(value) is DeletedVariable and isinstance(owner, UserDefinedObjectVariable)
    if is_deletion and is_guardable(owner.source):
        is_slot = isinstance(getattr(type(owner.value), name, None), MemberDescriptorType)
        is_there = hasattr(owner.value, name) if is_slot else name in vars(owner.value)
        condition = f"hasattr({{0}}, {name!r})" if is_slot else f"({name!r} in vars({{0}}))"
        guard_condition(f"{condition} is {is_there}", [owner.source])
        if effects.has_pending_mutation_of_attr(owner, name):
            is_there = type(effects.load_attr(owner, name, deleted_ok=True)) is not DeletedVariable
        if not is_there:
            raise_observed_exception(AttributeError, InstructionTranslator.current_tx())
    return original(*store, **more)


def _guardable_objects(effects: Any) -> list[tuple[Any, Any]]:
    """The containers and instances that tracing has looked at, each with its variable."""
    tracked = ((value, effects[value]) for value in effects.keepalive if value in effects)
    return [
        (value, variable)
        for value, variable in tracked
        if type(value) in (list, dict, set, deque, OrderedDict, defaultdict)
        or isinstance(variable, UserDefinedObjectVariable)
        if is_guardable(variable.source)
        # Older releases give a new object a source too, for the code that they write.
        if not isinstance(variable.mutation_type, AttributeMutationNew)
    ]


def is_guardable(source: Any) -> bool:
    if source is None:
        return False
    try:
        name = source.make_guard(GuardBuilder.TYPE_MATCH).name
    except NotImplementedError:  # The object is a constant, or was made by the function.
        return False
    is_exempt = is_from_optimizer_source(source) or is_exempt_from_guards(source)
    return not is_exempt and not _OWNED_DICT.search(name)


def guard_apart(sources: Sequence[Any]) -> None:
    ids = ", ".join(f"id({{{place}}})" for place in range(len(sources)))
    guard_condition(f"len({{{{{ids}}}}}) == {len(sources)}", sources)


def guard_condition(condition: str, sources: Sequence[Any]) -> None:
    """`condition` is Python, with a field for each source. It is checked after all other guards."""
    install_guard(sources[0].make_guard(partial(PYTHON_CONDITION, text=condition, sources=sources)))


def PYTHON_CONDITION(builder: Any, _guard: Any, text: str, sources: Sequence[Any]) -> None:
    code = text.format(*(builder.arg_ref(source_name(source)) for source in sources))
    builder.add_python_lambda_leaf_guard_to_root([code], [code])
