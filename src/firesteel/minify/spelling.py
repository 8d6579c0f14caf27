"""One node of an fx graph as Python that needs only torch."""

import builtins
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from firesteel.minify.script import literal

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.matmul: "@",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
# By the prefix that a script uses, the most familiar first.
_HOMES = {
    "torch.": torch,
    "F.": torch.nn.functional,
    "torch.Tensor.": torch.Tensor,
    "operator.": operator,
    "math.": math,
    "": builtins,
}
_FAMILIES = ("linalg", "fft", "special")
_OWN_NAMESPACES = ("aten", "prims", "mkldnn", "onednn", "quantized")


class Unspellable(Exception):
    """The node needs something from the user's program, such as a custom op."""


def spell(node: Node, name_of: Callable[[Node], str]) -> str:
    args = [_value(argument, name_of) for argument in node.args]
    keywords = [f"{key}={_value(value, name_of)}" for key, value in node.kwargs.items()]
    if node.op == "call_method":
        return f"{args[0]}.{node.target}({', '.join([*args[1:], *keywords])})"
    if node.op != "call_function":
        raise Unspellable
    if node.target in _INFIX:
        return f"{args[0]} {_INFIX[node.target]} {args[1]}"
    if node.target is operator.getitem:
        return f"{args[0]}[{_subscript(node.args[1], name_of)}]"
    if node.target is operator.setitem:
        return f"{args[0]}[{_subscript(node.args[1], name_of)}] = {args[2]}"
    if node.target is getattr and str(node.args[1]).isidentifier():
        return f"{args[0]}.{node.args[1]}"
    return f"{_function(node.target)}({', '.join([*args, *keywords])})"


def _function(target: Any) -> str:
    module, name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
    if module.startswith(("torch._ops", "torch.ops")):
        if str(target).partition(".")[0] not in _OWN_NAMESPACES:
            raise Unspellable
        return f"torch.ops.{target}"
    # Dynamo puts `torch._sym_cos` in the place of `math.cos`, and cannot trace it again.
    if name.startswith("_sym_") and hasattr(math, plain := name.removeprefix("_sym_")):
        return f"math.{plain}"
    for prefix, home in _HOMES.items():
        if vars(home).get(name) is target or (home is torch.Tensor and _has(home, name, target)):
            return prefix + name
    for family in _FAMILIES:
        if _has(getattr(torch, family), short := name.removeprefix(f"{family}_"), target):
            return f"torch.{family}.{short}"
    if _has(torch._C._VariableFunctions, name, target):
        return f"torch._C._VariableFunctions.{name}"
    if module.startswith("torch.") and _has(sys.modules.get(module), name, target):
        return f"{module}.{name}"
    raise Unspellable


def _has(home: Any, name: str, target: Any) -> bool:
    return getattr(home, name, None) is target


def _subscript(index: Any, name_of: Callable[[Node], str]) -> str:
    def part(item: Any) -> str:
        if not isinstance(item, slice):
            return _value(item, name_of)
        ends = ["" if end is None else part(end) for end in (item.start, item.stop, item.step)]
        return ":".join(ends).removesuffix(":")

    if isinstance(index, tuple) and index:
        return ", ".join(map(part, index))
    return part(index)


def _value(value: Any, name_of: Callable[[Node], str]) -> str:
    if isinstance(value, Node):
        return name_of(value)
    if isinstance(value, list | tuple):
        items = ", ".join(_value(item, name_of) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, slice):
        return f"slice{_value((value.start, value.stop, value.step), name_of)}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, float):
        return literal(float(value))
    if value is Ellipsis:
        return "..."
    if value is None or type(value) in (bool, int, str, complex):
        return repr(value)
    raise Unspellable
