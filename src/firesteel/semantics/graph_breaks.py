"""Where Dynamo must break the graph. Each `at_` function is a row of `compat/patches.py`."""

import inspect
import operator
import re
from collections import OrderedDict, deque
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import nn
from torch._dynamo import exc
from torch._dynamo._trace_wrapped_higher_order_op import ModIndex
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import (
    NestedUserFunctionVariable,
    NumpyNdarrayVariable,
    SetVariable,
    TensorVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.lists import DequeVariable

from firesteel.capture.nodes import example_of, is_in_torch
from firesteel.capture.observer import traced_line
from firesteel.compat.dynamo import owner_and_name, unimplemented
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE
from firesteel.ir.origin import Origin
from firesteel.reporting.journal import Journal
from firesteel.semantics.rules import EagerRule

# What an op's error on fake tensors becomes, before torch 2.14 and from then on.
_OP_ERRORS = exc.TorchRuntimeError, getattr(exc, "FakeTensorObservedException", ())

_BY_A_RULE = "Left to eager mode"
_IN_PLACE = [getattr(operator, f"i{name}") for name in "add sub mul or and xor".split()]
_SETTER = re.compile(r"_?(set|use|enable|allow)_\w+|\w*seed(_all)?|flags|fork_rng")
# Dynamo follows these, and torch's own context managers and transforms are made of them.
_FOLLOWED_SETTER = re.compile(r"autocast|grad")
# Every function has these, but not Dynamo's stand-in for one that the traced code defines.
_UNKNOWN_ATTRIBUTES = (
    "__builtins__ __call__ __class__ __closure__ __get__ __globals__ __kwdefaults__"
).split()
_OWN_STATE = {"__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__slots__"}


def at_failing_calls(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        steers_dynamo = type(error).__module__.startswith("torch._dynamo")
        if steers_dynamo and not isinstance(error, _OP_ERRORS):
            raise
        reason = f"{type(error).__name__}: {error}"
    unimplemented("Tracing a call failed", reason)


def at_custom_gradients(journal: Journal, original: Original, function: Any, *args: Any) -> Any:
    is_in_a_transform = torch._C._are_functorch_transforms_active()
    is_transformed = is_in_a_transform and not _only_looks_up(function, *args)
    if is_transformed or torch.autograd.forward_ad._current_level >= 0:
        break_graph(journal, EagerRule.TRANSFORMED_FUNCTION, function.fn_cls)
    if torch.is_grad_enabled() and _asks_to_see_none(function.fn_cls):
        break_graph(journal, EagerRule.UNUSED_GRADIENTS, function.fn_cls)
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return original(function, *args)


def _only_looks_up(function: Any, _tx: Any, args: Any, _named: Any) -> bool:
    """It is how a mask of `flex_attention` indexes a table, under `vmap`."""
    if function.fn_cls is not ModIndex or not isinstance(args[0], TensorVariable):
        return False
    return not example_of(args[0].as_proxy().node).requires_grad


def _asks_to_see_none(function: type[torch.autograd.Function]) -> bool:
    stages = map(inspect.unwrap, (function.forward, function.setup_context))
    codes = [stage.__code__ for stage in stages if hasattr(stage, "__code__")]
    return any("set_materialize_grads" in code.co_names for code in codes)


def at_numpy_scalars(journal: Journal, original: Original, builtin: Any, *call: Any) -> Any:
    _tx, args, _kwargs = call
    arrays = [arg for arg in args if isinstance(arg, NumpyNdarrayVariable)]
    tensors = [arg for arg in args if isinstance(arg, TensorVariable) and arg not in arrays]
    if len(arrays) == len(tensors) == 1:
        scalar, tensor = (example_of(each.as_proxy().node) for each in (*arrays, *tensors))
        if torch.is_tensor(scalar) and scalar.dim() == 0 and not scalar.is_complex():
            number = 1.0 if scalar.is_floating_point() else 1
            if torch.result_type(tensor, scalar) != torch.result_type(tensor, number):
                break_graph(journal, EagerRule.NUMPY_SCALAR, builtin.fn)
    return original(builtin, *call)


def at_padded_encoders(journal: Journal, original: Original, module: Any, *call: Any) -> Any:
    encoder, (_tx, args, named) = module.value, call
    if isinstance(encoder, nn.TransformerEncoder) and getattr(encoder, "use_nested_tensor", False):
        padding = args[2] if len(args) > 2 else named.get("src_key_padding_mask")
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in encoder.parameters())
        if isinstance(padding, TensorVariable) and not (encoder.training or trains):
            break_graph(journal, EagerRule.PADDED_ENCODER, type(encoder))
    return original(module, *call)


def at_setters(journal: Journal, original: Original, function: Any, tx: Any, *call: Any) -> Any:
    name, (args, named) = getattr(function.value, "__name__", ""), call
    if _SETTER.fullmatch(name) and not re.search("stream|device", name):
        is_followed = _FOLLOWED_SETTER.search(name) and is_in_torch(tx.f_code.co_filename)
        is_an_op = any(isinstance(each, TensorVariable) for each in (*args, *named.values()))
        if not (is_followed or is_an_op):
            break_graph(journal, EagerRule.GLOBAL_SETTING, function.value)
    return original(function, tx, *call)


def at_empty_with_out(
    journal: Journal, original: Original, function: Any, tx: Any, *call: Any
) -> Any:
    _, named = call
    is_empty = getattr(function.value, "__name__", "").partition(".")[0] == "empty"
    if is_empty and isinstance(named.get("out"), TensorVariable):
        break_graph(journal, EagerRule.RESIZED_OUT, function.value)
    return original(function, tx, *call)


def at_backend_flags(journal: Journal, original: Original, *store: Any, **more: Any) -> Any:
    _effects, owner, name, *_ = store
    module: Any = getattr(owner, "value", None)
    if issubclass(type(module), ModuleType) and module.__name__.startswith("torch.backends"):
        break_graph(journal, EagerRule.GLOBAL_SETTING, f"{module.__name__}.{name}")
    return original(*store, **more)


def at_class_attributes(journal: Journal, original: Original, *store: Any, **more: Any) -> Any:
    _effects, owner, name, *_ = store
    if isinstance(owner, UserDefinedClassVariable):
        break_graph(journal, EagerRule.CLASS_ATTRIBUTE, name)
    return original(*store, **more)


def at_function_attributes(journal: Journal, original: Original, tx: Any, name: Any) -> Any:
    """Before torch 2.10, it is given the instruction for the name."""
    _break_if_unknown(journal, tx.stack[-1], getattr(name, "argval", name))
    return original(tx, name)


def at_function_lookups(journal: Journal, original: Original, tx: Any, *call: Any) -> Any:
    called, args, _named = call
    # Other values are not looked at, since that would add guards.
    if len(args) > 1 and type(args[0]) is NestedUserFunctionVariable and _is_lookup(called):
        _break_if_unknown(journal, args[0], getattr(args[1], "value", ""))
    return original(tx, *call)


def _is_lookup(called: Any) -> bool:
    return called.is_python_constant() and called.as_python_constant() in (getattr, hasattr)


def _break_if_unknown(journal: Journal, owner: Any, name: str) -> None:
    if name in _UNKNOWN_ATTRIBUTES and type(owner) is NestedUserFunctionVariable:
        break_graph(journal, EagerRule.FUNCTION_ATTRIBUTE, name)


def at_container_methods(journal: Journal, original: Original, tx: Any, *call: Any) -> Any:
    called, args, _named = call
    owner, name = owner_and_name(called)
    if name in ("copy", "__copy__"):
        is_mistraced = isinstance(owner, DequeVariable) or _is_of_a_subclass(owner, OrderedDict)
    elif isinstance(called, UserDefinedClassVariable):
        name, is_mistraced = called.value.__name__, bool(args) and issubclass(called.value, set)
    else:
        is_mistraced = isinstance(owner, SetVariable) and name == "pop"
    if is_mistraced:
        break_graph(journal, EagerRule.CONTAINER_METHOD, name)
    return original(tx, *call)


def at_container_operators(journal: Journal, original: Original, builtin: Any, *call: Any) -> Any:
    _tx, args, _named = call
    if builtin.fn in (operator.add, operator.mul, operator.or_, *_IN_PLACE):
        first = args[0].realize()
        is_instance = isinstance(first, UserDefinedObjectVariable)
        is_subclass = is_instance and issubclass(first.python_type(), dict | list | set)
        is_in_place = builtin.fn in _IN_PLACE
        rebinds_set = is_in_place and RELEASE < (2, 9) and isinstance(first, SetVariable)
        if is_subclass or rebinds_set or any(isinstance(each, DequeVariable) for each in args):
            break_graph(journal, EagerRule.CONTAINER_METHOD, builtin.fn)
    return original(builtin, *call)


def _is_of_a_subclass(variable: Any, base: type) -> bool:
    is_instance = isinstance(variable, UserDefinedObjectVariable)
    return is_instance and base in variable.python_type().__mro__[1:]


def at_copies(journal: Journal, original: Original, function: Any, tx: Any, *call: Any) -> Any:
    """At Dynamo's stand-in for `object.__reduce_ex__`, which `copy` and `deepcopy` come to."""
    if function.get_code().co_name == "reduce_ex_user_defined_object":
        kind = call[0][0].python_type()
        has_own_state = any(vars(each).get(n) for each in kind.__mro__[:-1] for n in _OWN_STATE)
        if has_own_state or issubclass(kind, dict | list | set | tuple | deque):
            break_graph(journal, EagerRule.COPIED_OBJECT, kind)
    return original(function, tx, *call)


def at_escaping_generators(
    journal: Journal, original: Original, generator: Any, codegen: Any
) -> Any:
    """At a break, a generator expression is nearly always an argument of the call that broke."""
    code, end = generator.get_code(), getattr(codegen.tx.output, "compile_subgraph_reason", None)
    is_argument = code.co_name == "<genexpr>" and (end is None or end.graph_break)
    if not (is_argument or is_in_torch(code.co_filename)):
        break_graph(journal, EagerRule.ESCAPING_GENERATOR, code.co_name)
    return original(generator, codegen)


def at_returned_generators(_journal: Journal, _original: Original, _tx: Any) -> None:
    """Left as it is, the result is met by `at_escaping_generators`."""


def break_graph(journal: Journal, rule: EagerRule, op: Any) -> NoReturn:
    rule.fire(journal, Origin("", getattr(op, "__name__", str(op)), *traced_line() or ()))
    unimplemented(_BY_A_RULE, rule.reason)


def is_a_rules_break(error: Exception) -> bool:
    return isinstance(error, exc.Unsupported) and str(error).startswith(_BY_A_RULE)
