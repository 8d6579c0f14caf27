"""Describes the values that tracing has read, as text that is equal in two processes only if
Dynamo would make the same of them."""

import builtins
import enum
import functools
import hashlib
import re
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from firesteel.cache.fingerprints import CONSTANTS, bytecode, codes_in, held_by, home_of, listed
from firesteel.cache.subclasses import mesh_facts, mesh_of
from firesteel.cache.uncacheable import Uncacheable
from firesteel.compat import patching

_BOOKKEEPING = frozenset(
    "__annotations__ __annotate_func__ __annotations_cache__ __dict__ __doc__ __firstlineno__ "
    "__slotnames__ __static_attributes__ __weakref__ _abc_impl _backward_cls".split()
)
_CONTAINERS = (tuple, list, dict, set, frozenset, deque, types.MappingProxyType)
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools._lru_cache_wrapper: ("__wrapped__",),
    slice: ("start", "stop", "step"),
}
_HEAP_TYPE = 1 << 9
_UNIQUE_NUMBER = re.compile(r"(___context_manager_\d+)_\d+")


class Depth(enum.IntEnum):
    """How much of a function, a class or an object is described."""

    NAME = 0  # It was not read: only what it is counts.
    CODE = 1  # It was read by a path, and so was all that it holds.
    WHOLE = 2  # With its closure, or its attributes.


class Describer:
    """Functions, classes and objects are numbered as they are met, so that it shows which are one.

    Given the same depths, another process gives the same numbers to its own.
    """

    def __init__(self, depth_of: Callable[[int, Any], Depth], names: Collection[str]) -> None:
        self._depth_of, self._names = depth_of, names  # those that the traced code uses
        self.values: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.depths: dict[int, Depth] = {}
        self.files: list[str] = []  # of the functions that were read
        self._open: set[int] = set()

    def describe(self, value: Any, is_exact: bool = False) -> str:
        """`is_exact` is for a value that a guard compares with `==`."""
        kind = type(value)
        if kind in CONSTANTS:
            return repr(value)
        if issubclass(kind, _CONTAINERS):
            return self._container(value, is_exact)
        if kind in _WRAPPERS:
            return kind.__name__ + self.describe([getattr(value, each) for each in _WRAPPERS[kind]])
        if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            owner = value.__self__
            place = self.describe(owner) if not isinstance(owner, types.ModuleType) else ""
            return f"{getattr(value, '__module__', '')}.{value.__qualname__} {place}"
        if kind is types.FunctionType and home_of(value) == patching.__name__:
            return self.describe(value.__wrapped__)  # It is there from our first trace on.
        if id(value) in self.numbers and not is_exact:
            return f"#{self.numbers[id(value)]}"
        number = self.numbers.setdefault(id(value), len(self.values))
        if number < len(self.values):
            return self._object(value, is_exact) if _is_an_object(value) else f"#{number}"
        self.values.append(value)
        if depth := self._depth_of(number, value):
            self.depths[number] = depth
        if kind is types.FunctionType:
            return self._function(value, depth)
        if issubclass(kind, type):
            return self._class(value, depth)
        if issubclass(kind, types.ModuleType):
            return f"module {value.__name__} {sys.modules.get(value.__name__) is value}"
        if kind is types.CodeType:
            return code_digest(value)
        return self._object(value, is_exact) if depth or is_exact else self.describe(kind)

    def _container(self, value: Any, is_exact: bool) -> str:
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        describe = functools.partial(self.describe, is_exact=is_exact)
        if isinstance(value, set | frozenset):  # Each process has its own order.
            items = sorted(by_name(each, is_exact) for each in value)
        elif isinstance(value, dict | types.MappingProxyType):
            items = [f"{describe(key)}:{describe(item)}" for key, item in list(value.items())]
        else:
            items = list(map(describe, value))
        self._open.remove(id(value))
        kind = type(value)
        return (kind.__name__ if kind in _CONTAINERS else self.describe(kind)) + listed(items)

    def _function(self, function: types.FunctionType, depth: Depth) -> str:
        code, home = function.__code__, home_of(function)
        if not depth:
            return f"{home}.{code.co_name} {zlib.crc32(code.co_code)}"
        self.files.append(code.co_filename)
        is_at_home = function.__globals__ is getattr(sys.modules.get(home), "__dict__", None)
        marks = {name: each for name, each in vars(function).items() if "dynamo" in name}
        held = held_by(function) if depth is Depth.WHOLE else held_by(function)[:2]
        names = home, is_at_home, function.__module__, function.__qualname__
        hidden = hidden_builtins(code, function.__globals__)
        return f"{names} {hidden} {code_digest(code)} {self.describe((held, sorted(marks)))}"

    def _class(self, kind: type, depth: Depth) -> str:
        name = f"class {kind.__module__}.{kind.__qualname__}"
        if not depth or not kind.__flags__ & _HEAP_TYPE:
            return name
        rows = [self.describe((type(kind), kind.__bases__))]
        for key, held in sorted(vars(kind).items(), key=lambda item: str(item[0])):
            if key not in _BOOKKEEPING:
                # A table that no traced code names may be a cache, which fills as a program runs.
                is_idle = isinstance(held, _CONTAINERS) and key not in self._names
                rows.append(f"{key}={'' if is_idle else self.describe(held)}")
        return name + listed(rows)

    def _object(self, value: Any, is_exact: bool) -> str:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return self.describe((kind, value._name_, value._value_))
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return str(value)
        if (mesh := mesh_of(value)) is not None:
            return repr(mesh_facts(mesh))
        if isinstance(value, torch.Tensor):
            if is_exact:
                raise Uncacheable("a guard compares a tensor's values")
            return self.describe(kind)
        slots = (each for base in kind.__mro__ for each in vars(base).values())
        fields = [each for each in slots if type(each) is types.MemberDescriptorType]
        state = {each.__name__: getattr(value, each.__name__, None) for each in fields}
        state |= getattr(value, "__dict__", {})
        text = "" if kind.__flags__ & _HEAP_TYPE and state else repr(value)
        if " at 0x" in text and is_exact:
            raise Uncacheable(f"a guard compares a {kind.__name__}, which cannot be described")
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        state = {name: each for name, each in state.items() if name not in ("_hash", *_BOOKKEEPING)}
        text = self.describe(kind) + text.partition(" at 0x")[0] + self.describe(state, is_exact)
        self._open.remove(id(value))
        return text


def code_digest(code: types.CodeType) -> str:
    """With its lines, which stored code repeats, but not its file, which may have moved."""
    parts = [(bytecode(each), each.co_firstlineno, each.co_linetable) for each in codes_in(code)]
    return digest(_UNIQUE_NUMBER.sub(r"\1", repr(parts)))


def hidden_builtins(code: types.CodeType, scope: Mapping[str, Any]) -> list[str]:
    """No guard says that a name which meant a builtin has not become a global."""
    names = {name for each in codes_in(code) for name in each.co_names}
    return sorted(name for name in names & vars(builtins).keys() if name in scope)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def by_name(value: Any, is_exact: bool = False) -> str:
    return Describer(lambda _number, _value: Depth.NAME, ()).describe(value, is_exact)


def _is_an_object(value: Any) -> bool:
    return not isinstance(value, type | types.FunctionType | types.ModuleType | types.CodeType)
