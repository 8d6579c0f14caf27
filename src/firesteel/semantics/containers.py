"""Corrections to how Dynamo reads a container. Each function that takes an `original` is a row of
`compat/patches.py`.

Dynamo guards a dict's keys only where it remembers to, and its shortcuts often do not.
"""

import operator
from collections import deque
from typing import Any

from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    FrozensetVariable,
    ListVariable,
    SetVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.lists import BaseListVariable

from firesteel.compat.dynamo import owner_and_name
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE
from firesteel.semantics.outside_objects import guard_condition, guard_order_of, is_guardable

_KEYS_VIEW: Any = type({}.keys())


def guard_keys_at_methods(original: Original, tx: Any, called: Any, args: Any, named: Any) -> Any:
    owner, name = owner_and_name(called)
    if name in ("copy", "__copy__", "extend", "fromkeys"):
        _guard_keys(owner, *args[:1])
    elif name == "get" and RELEASE >= (2, 14) and _is_dict(owner) and args:
        owner.call_method(tx, "__contains__", args[:1], {})  # for its guard
    return original(tx, called, args, named)


def guard_keys_at_builtins(original: Original, builtin: Any, tx: Any, args: Any, named: Any) -> Any:
    if builtin.fn is operator.or_ or builtin.fn is repr:
        _guard_keys(*args)
    return original(builtin, tx, args, named)


def guard_order_on_entry(original: Original, builder: Any, value: Any) -> Any:
    variable = original(builder, value)
    if type(value) is _KEYS_VIEW and is_guardable(builder.source):
        if all(type(key) in (str, int) for key in value):
            keys = repr([*value]).replace("{", "{{").replace("}", "}}")
            guard_condition(f"[*{{0}}] == {keys}", [builder.source])
    elif RELEASE < (2, 7) and _is_dict(variable) and is_guardable(variable.source):
        guard_order_of(variable)  # That release guards all the keys of every dict.
    return variable


def _guard_keys(*variables: Any) -> None:
    for variable in (each.realize() for each in variables if each is not None):
        mapping = vars(variable).get("_base_vt", variable)  # of a subclass
        if _is_dict(mapping):
            mapping.install_dict_keys_match_guard()


def _is_dict(variable: Any) -> bool:
    """In older releases a set is a kind of dict."""
    return isinstance(variable, ConstDictVariable) and not isinstance(variable, SetVariable)


def order_sets_by_hash(original: Original, iterated: Any, tx: Any) -> Any:
    _order_if_set(iterated, tx)
    return original(iterated, tx)


def extend_as_by_iterating(
    original: Original, receiver: Any, tx: Any, *call: Any, **named: Any
) -> Any:
    match call:
        case ("extend", [items], _) | ([items], _):
            _order_if_set(items.realize(), tx)
            _guard_keys(items)
    return original(receiver, tx, *call, **named)


def _order_if_set(variable: Any, tx: Any) -> None:
    """An outside set already has Python's order."""
    if type(variable) in (SetVariable, FrozensetVariable):
        items = variable.items
        is_rebuilt = variable.source is None or tx.output.side_effects.is_modified(variable)
        if is_rebuilt and all(isinstance(key.vt, ConstantVariable) for key in items):
            keys = {key.vt.value: key for key in items}
            variable.items = {keys[value]: items[keys[value]] for value in set(iter(keys))}


def make_starred_target_a_list(original: Original, tx: Any, instruction: Any) -> Any:
    """It runs before each instruction, whose own methods are called through a table."""
    previous = tx.instructions[tx.instruction_pointer - 2]
    if previous.opname == "UNPACK_EX":
        place = -1 - (previous.argval & 0xFF)  # below the targets that come before it
        if type(rest := tx.stack[place]) is TupleVariable:
            tx.stack[place] = ListVariable(rest.items, mutation_type=ValueMutationNew())
    return original(tx, instruction)


def compare_types_of_sequences(original: Original, left: Any, tx: Any, *call: Any) -> Any:
    match call:
        case ("__eq__" | "__ne__" as name, [BaseListVariable() as right], _):
            types = left.python_type(), right.python_type()
            if any(sum(issubclass(e, kind) for e in types) == 1 for kind in (list, tuple, deque)):
                return ConstantVariable.create(name == "__ne__")
    return original(left, tx, *call)
