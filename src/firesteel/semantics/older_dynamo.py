"""Corrections that only releases before 2.10 need. Each is a row of `compat/patches.py`."""

import inspect
from collections import defaultdict
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo.exc import raise_observed_exception
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables import SetVariable, UserMethodVariable
from torch._dynamo.variables.builder import VariableBuilder

from firesteel.capture.nodes import is_in_torch
from firesteel.compat.dynamo import source_name
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE
from firesteel.reporting.journal import Journal
from firesteel.semantics.graph_breaks import break_graph
from firesteel.semantics.outside_objects import guard_order_of, is_guardable
from firesteel.semantics.rules import EagerRule


def guard_found_method(original: Original, instance: Any, tx: Any, name: str) -> Any:
    found = original(instance, tx, name)
    if type(found) is UserMethodVariable:
        _guard_on_class(instance, tx, name)
    return found


def reach_methods_owner(original: Original, instance: Any, tx: Any, name: str) -> Any:
    """As where a LoRA has put its own `forward` in the place of a layer's, and keeps that one."""
    method: Any = getattr(instance.value, "__dict__", {}).get(name)
    is_bound = type(method) is MethodType and type(method.__func__) is FunctionType
    if not is_bound or method.__self__ is instance.value or not is_guardable(instance.source):
        return original(instance, tx, name)
    if tx.output.side_effects.has_pending_mutation_of_attr(instance, name):
        return original(instance, tx, name)
    source = AttrSource(instance.source, name)
    function = AttrSource(source, "__func__")
    install_guard(function.make_guard(GuardBuilder.CLOSURE_MATCH))
    owner = VariableBuilder(tx, AttrSource(source, "__self__"))(method.__self__)
    return UserMethodVariable(method.__func__, owner, source=function)


def guard_forward(original: Original, module: Any, tx: Any, *call: Any) -> Any:
    _guard_on_class(module, tx, "forward")
    return original(module, tx, *call)


def _guard_on_class(instance: Any, tx: Any, name: str) -> None:
    """Each instance's type is guarded, so one guard serves all the layers of a class."""
    kind, done = type(instance.value), vars(tx.output).setdefault("firesteel_methods", set())
    method = inspect.getattr_static(kind, name, None)
    is_users = isinstance(method, FunctionType) and not is_in_torch(method.__code__.co_filename)
    if is_users and (kind, name) not in done and is_guardable(instance.source):
        done.add((kind, name))
        source = AttrSource(TypeSource(instance.source), name)
        install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH))


def guard_tensors_in_dicts(original: Original, builder: Any, source: Any) -> Any:
    """Dynamo skips the guards on what it takes to be immutable, if the dict that holds it has not
    changed. So it is shown another example than the tensor."""
    name, get = source_name(source), builder.get
    if not name or name in builder._cached_guard_managers:
        return original(builder, source)
    if not _holds_tensor(get(name)):
        return original(builder, source)
    builder.get = lambda each: object() if each == name else get(each)
    try:
        return original(builder, source)
    finally:
        builder.get = get


def guard_tensors_of_all_keys(original: Original, builder: Any, mapping: Any, guard: Any) -> Any:
    shown = {key: object() if _holds_tensor(value) else value for key, value in mapping.items()}
    return original(builder, shown, guard)


def _holds_tensor(value: Any) -> bool:
    if issubclass(type(value), tuple):
        return any(map(_holds_tensor, value))
    return issubclass(type(value), torch.Tensor)


def guard_order_of_copy(original: Original, mapping: Any, tx: Any, name: str, *call: Any) -> Any:
    if name == "copy" and not isinstance(mapping, SetVariable):
        guard_order_of(mapping)
    return original(mapping, tx, name, *call)


def raise_for_missing_name(original: Original, module: Any, tx: Any, name: str) -> Any:
    is_set = tx.output.side_effects.has_pending_mutation_of_attr(module, name)
    if not is_set and not hasattr(module.value, name):
        raise_observed_exception(AttributeError, tx)
    return original(module, tx, name)


def import_no_test_tools(original: Original, kind: type) -> bool:
    """Only the context managers of test tools are forbidden."""
    return kind.__module__.startswith(("_pytest.", "torch.testing.")) and original(kind)


def at_lazy_objects(journal: Journal, original: Original, tx: Any, called: Any, *call: Any) -> Any:
    known = vars(called.realize())
    inner_code = getattr(known.get("code"), "value", None)  # of a function that the trace defines
    code: Any = inner_code or getattr(known.get("fn"), "__code__", None)
    is_generator = isinstance(code, CodeType) and code.co_flags & inspect.CO_GENERATOR
    is_run_ahead = RELEASE < (2, 7) and is_generator and code.co_name != "<genexpr>"
    if is_run_ahead and not is_in_torch(code.co_filename):
        break_graph(journal, EagerRule.ESCAPING_GENERATOR, code.co_name)
    if known.get("value") is defaultdict and not is_in_torch(tx.f_code.co_filename):
        break_graph(journal, EagerRule.CONTAINER_METHOD, defaultdict)
    return original(tx, called, *call)


def divide_in_floats(original: Original) -> dict[Any, Any]:
    return {op: rule for op, rule in original().items() if op is not torch.ops.aten.div.Tensor}
