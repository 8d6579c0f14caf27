"""Corrections to Dynamo's tracing, for programs that it would silently give another meaning.

Each is a row of `compat/patches.py`, which says why. `tx` is Dynamo's translator of bytecode.
"""

import inspect
import operator
from collections import deque
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import specialize_symnode
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.lists import BaseListVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from firesteel.capture.nodes import specialised
from firesteel.compat.dynamo import unimplemented
from firesteel.compat.patching import Original

_ORDERED_WITH_NUMBERS = int, float, torch.Tensor


def round_to_digits(
    _original: Original, size: torch.SymInt, ndigits: int | None = None
) -> torch.SymInt:
    if ndigits is None or ndigits >= 0:
        return size
    step = 10 ** -int(ndigits)  # A tie goes to the even multiple.
    return (size + step // 2 - 1 + size // step % 2) // step * step


def floor_exact_quotient(original: Original, left: Any, right: Any) -> Any:
    # A divisor of a few bits, such as 1.5, cannot round a quotient up to an integer.
    is_long = isinstance(right, float) and (right * 1024) % 1 != 0
    if (is_long or isinstance(right, torch.SymFloat)) and not free_unbacked_symbols((left, right)):
        return guard_scalar(left) // guard_scalar(right)
    return original(left, right)


def forget_overwritten_value(original: Original, memo: Any, tensor: Any, *args: Any) -> Any:
    value = original(memo, tensor, *args)
    if isinstance(value, torch.SymFloat) and not tensor.is_inference():
        return value if getattr(tensor, memo._memo_vc(tensor)) == tensor._version else None
    return value


def skip_ddp_splitter(original: Original) -> str:
    mode = original()
    return "no_optimization" if mode == "ddp_optimizer" else mode


def guard_method(original: Original, instance: Any, *args: Any) -> Any:
    source = original(instance, *args)
    found = inspect.getattr_static(type(instance.value), args[-1], None)
    if isinstance(found, FunctionType):
        # Each instance's type is guarded, so one guard serves all the layers of a class.
        first = vars(InstructionTranslator.current_tx().output).setdefault("firesteel_methods", {})
        source = first.setdefault((type(instance.value), args[-1]), source)
        install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH))
    return source


def keep_maxlen(original: Original, builder: Any, value: Any) -> Any:
    """Not on `wrap_listlike`, which an earlier compile may have put in Dynamo's table of types."""
    variable = original(builder, value)
    if type(value) is deque:
        install_guard(AttrSource(builder.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def guard_global_hooks(original: Original, module: Any, tx: Any, *args: Any, **more: Any) -> Any:
    home = tx.import_source("torch.nn.modules.module")
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        hooks = AttrSource(home, f"_global_{kind}_hooks")
        install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return original(module, tx, *args, **more)


def respell_format(original: Original, builtin: Any, tx: Any, args: Any, named: Any) -> Any:
    if builtin.fn is format and len(args) in (1, 2) and not named:
        template = ConstantVariable.create("{:{}}" if len(args) == 2 else "{}")
        builtin, args = BuiltinVariable(str.format), [template, *args]
    return original(builtin, tx, args, named)


def format_symbolic_field(original: Original, tx: Any, spec: Any, flags: int) -> None:
    if not isinstance(tx.stack[-1], SymNodeVariable):
        return original(tx, spec, flags)
    number = tx.pop().realize()
    if not spec.as_python_constant():
        tx.push(SymNodeVariable(number.proxy, number.sym_num))
        return original(tx, spec, flags)
    conversion = ("", "!s", "!r", "!a")[flags & 3]
    template = ConstantVariable.create(f"{{{conversion}:{spec.as_python_constant()}}}")
    tx.call_function(BuiltinVariable(str.format), [template, number], {})


def choose_among_mixed_numbers(original: Original, builtin: Any, tx: Any, *pair: Any) -> Any:
    is_symbolic = any(isinstance(each, SymNodeVariable) for each in pair) and None not in pair
    if is_symbolic and not all(issubclass(x.python_type(), _ORDERED_WITH_NUMBERS) for x in pair):
        return None  # The graph breaks, and Python compares them or raises its own error.
    if all(isinstance(each, SymNodeVariable | ConstantVariable) for each in pair):
        first, second = (e.sym_num if isinstance(e, SymNodeVariable) else e.value for e in pair)
        types = {each.python_type() for each in pair}
        if types == {int, float} and not free_unbacked_symbols((first, second)):
            return pair[bool(second > first if builtin.fn is max else second < first)]
    return original(builtin, tx, *pair)


def compare_every_item(
    original: Original, items: Any, wanted: Any, tx: Any, *args: Any, **more: Any
) -> Any:
    items = list(items)
    for item in items if wanted.is_python_constant() else ():
        if _may_equal(item, wanted) and _equals(tx, item, wanted):
            return ConstantVariable.create(True)
    return original(items, wanted, tx, *args, **more)


def _may_equal(item: Any, constant: Any) -> bool:
    """Although the item is no constant itself."""
    if item.is_python_constant():
        return False
    if isinstance(item, UserDefinedObjectVariable):
        return item.python_type().__eq__ is not object.__eq__
    if isinstance(item, SymNodeVariable | TensorVariable):
        return isinstance(constant.as_python_constant(), int | float)
    return isinstance(item, BaseListVariable) and isinstance(constant, BaseListVariable)


def _equals(tx: Any, item: Any, constant: Any) -> bool:
    if item.python_type() is bool:  # Sympy cannot compare a condition with a number.
        item = specialize_symnode(item)
    answer = specialize_symnode(
        BuiltinVariable(operator.eq).call_function(tx, [item, constant], {})
    )
    if not answer.is_python_constant():
        reason = "`in` compares a constant with an item whose value is known only at run time."
        unimplemented("Data-dependent search", reason)
    return bool(answer.as_python_constant())


def infer_fill_type(original: Original, function: Any, tx: Any, args: Any, named: Any) -> Any:
    if function.value is torch.full and "out" not in named:
        value, dtype = args[1] if len(args) > 1 else named.get("fill_value"), named.get("dtype")
        is_inferred = dtype is None or dtype.as_python_constant() is None
        if is_inferred and isinstance(value, TensorVariable):
            number = torch.zeros((), dtype=value.dtype, device="cpu").item()
            inferred = torch.tensor(number, device="cpu").dtype
            named = {**named, "dtype": ConstantVariable.create(inferred)}
    return original(function, tx, args, named)


def respell_trivial_dropout(
    original: Original, graph: Any, kind: str, target: Any, *rest: Any, **more: Any
) -> Any:
    if target is F.dropout or target is torch.dropout:
        positional, named = rest[:2] or (more["args"], more["kwargs"])
        given = dict(zip(("input", "p", "training", "inplace"), positional, strict=False)) | named
        x, rate = given.get("input"), given.get("p", 0.5)
        trains = given.get("training", given.get("train", True))
        rate = specialised(rate, torch.SymFloat)  # Dropout would fix it in any case.
        is_known = isinstance(rate, int | float) and 0 <= rate <= 1
        if is_known and given.get("inplace", False) is False:
            if rate == 0 or trains is False:
                return original(graph, "call_method", "type_as", (x, x), {})
            if rate == 1 and trains is True:
                return original(graph, kind, torch.mul, (x, 0), {})
    return original(graph, kind, target, *rest, **more)
