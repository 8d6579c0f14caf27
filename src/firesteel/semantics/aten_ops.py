"""The ATen op behind a call in Dynamo's graph, whose identity, schema and tags rules ask."""

import inspect
import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket


def op_behind(target: Any) -> Any:
    """A method of `Tensor` or a function of torch binds the op that it is named for. A target that
    binds none, such as `F.interpolate` or `operator.setitem`, stands for itself."""
    if isinstance(target, OpOverload):
        return target.overloadpacket
    if isinstance(target, str):
        return getattr(operator, target, target) if target.startswith("__") else _named(target)
    module = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
    if module.partition(".")[0] == "torch" and inspect.isroutine(target):
        return _named(target.__name__) or target
    return target


def ops_named(names: str) -> frozenset[OpOverloadPacket]:
    """Those of them that this version of torch has."""
    return frozenset(op for op in map(_named, names.split()) if op is not None)


def has_tag(op: Any, tag: torch.Tag) -> bool:
    return any(tag in overload.tags for overload in _overloads(op))


def writes_first_argument(op: Any) -> bool:
    firsts = (first for overload in _overloads(op) for first in overload._schema.arguments[:1])
    return any(first.is_write and not first.is_out for first in firsts)


def takes(op: Any, *names: str, of_type: str = "") -> bool:
    """Whether the op has an argument with one of these names, other than as an `out=`."""
    arguments = (each for overload in _overloads(op) for each in overload._schema.arguments)
    return any(a.name in names and of_type in str(a.type) and not a.is_out for a in arguments)


@cache
def _named(name: str) -> OpOverloadPacket | None:
    found = getattr(torch.ops.aten, name, None)
    return found if isinstance(found, OpOverloadPacket) else None


def _overloads(op: Any) -> Iterator[OpOverload]:
    """Without TorchScript's own, which work on lists and numbers."""
    for name in op.overloads() if isinstance(op, OpOverloadPacket) else ():
        if torch._C._dispatch_has_kernel(getattr(op, name).name()):
            yield getattr(op, name)
