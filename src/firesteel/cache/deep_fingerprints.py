"""Spells out classes and custom ops too, with all that they can reach.

A user's code is spelt in full or refused, as ever. An installed library is trusted as torch is: a
digest of its files stands for what it does. But it is searched for what a program can change, which
is its functions, its settings and its tables.
"""

import collections
import dis
import enum
import inspect
import os
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._subclasses import FakeTensor

from firesteel.cache.custom_ops import custom_name, dispatch_rules, find_op, traced_parts
from firesteel.cache.fingerprints import (
    CONSTANTS,
    Fingerprint,
    bytecode,
    codes_in,
    held_by,
    home_of,
    is_stock,
    items_of,
    listed,
)
from firesteel.cache.libraries import package_digest
from firesteel.cache.traced_code import KNOWN
from firesteel.cache.uncacheable import Uncacheable
from firesteel.installed import is_installed

# What subclasses and kernels are written with. These read no state that a key lacks.
_TOOLS = (
    *("torch._C", "torch._compile", "torch._dynamo.eval_frame", "torch.autograd.function"),
    *("torch.library", "torch.utils", "torch.utils._python_dispatch", "torch.utils._pytree"),
    *("torch.amp", "torch.nn.parameter", "collections", "dataclasses", "enum"),
)
# The objects of torch that hold what a program has registered, or has told a decorator.
_HOLDERS = (
    *("torch._library.autograd", "torch.distributed.tensor"),
    *("torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch.utils._contextlib"),
)
_BOOKKEEPING = frozenset(
    "__annotations__ __annotate_func__ __annotations_cache__ __dataclass_fields__ __doc__ __hash__ "
    "__dataclass_params__ __firstlineno__ __orig_bases__ __parameters__ __repr__ __slotnames__ "
    "__str__ _abc_impl _backward_cls".split()
)
_IMPORT = dis.opmap["IMPORT_NAME"]


class DeepFingerprint(Fingerprint):
    """Each function, class and op is spelt once, after the text that first refers to it."""

    def __init__(self, value: Any) -> None:
        self._numbers: dict[int, int] = {}
        self._waiting: list[tuple[Any, Callable[[], str]]] = []
        self._packages: set[str] = set()
        self._modules: dict[types.ModuleType, set[str]] = {}  # each with the names that are spelt
        super().__init__(value, {*KNOWN, *_TOOLS})
        definitions = list(self._definitions())
        packages = [f"{name} {package_digest(name)}" for name in sorted(self._packages)]
        self.text = "\n".join([self.text, *definitions, *packages])

    def _definitions(self) -> Iterator[str]:
        """A user's module can be handed to any function, so each name that is used counts."""
        spelt = 0
        while spelt < len(self._waiting) or any(self.names - n for n in self._modules.values()):
            while spelt < len(self._waiting):
                yield self._waiting[spelt][1]()
                spelt += 1
            for module, done in list(self._modules.items()):
                names = self.names - done
                done |= names
                yield module.__name__ + self._exact(_attributes(module, names), set(self.names))

    def _defined(self, value: Any, spell: Callable[[], str]) -> str:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._waiting)
            self._waiting.append((value, spell))
        return f"@{self._numbers[id(value)]}"

    def _of_stock(self, value: Any, names: Collection[str] = ()) -> str:
        """What torch or a library holds."""
        kind, part = type(value), partial(self._of_stock, names=names)
        if kind in CONSTANTS or kind is types.FunctionType:
            return super()._of_stock(value)
        if issubclass(kind, torch.Tensor) or kind.__name__ == "ndarray":
            raise Uncacheable("a library holds an array that tracing may read")
        if issubclass(kind, tuple | list | dict):
            return self._once(value, lambda: kind.__name__ + listed(map(part, items_of(value))))
        if issubclass(kind, set | frozenset):
            return "set" + listed(sorted(map(part, value)))
        if text := self._shared(value, names, part):
            return text
        if issubclass(kind, types.ModuleType):
            return value.__name__
        if not (is_stock(kind.__module__) or _is_of_a_package(kind.__module__)):
            return self._exact(value, names)
        is_plain = is_stock(kind.__module__) and not kind.__module__.startswith(_HOLDERS)
        if is_plain and kind is not types.SimpleNamespace:
            return super()._of_stock(value)
        return self._defined(value, lambda: self._of_stock((kind, getattr(value, "__dict__", 0))))

    def _exact(self, value: Any, names: Collection[str] = ()) -> str:
        kind, part = type(value), partial(self._exact, names=names)
        if kind in (collections.defaultdict, collections.OrderedDict):
            return part((dict(value), getattr(value, "default_factory", None)))
        if text := self._shared(value, names, part):
            return text
        if _is_record(kind):
            return self._defined(value, lambda: self._exact((kind, vars(value))))
        return super()._exact(value, names)

    def _shared(self, value: Any, names: Collection[str], part: Callable[[Any], str]) -> str | None:
        """What is spelt the same way whoever holds it."""
        kind = type(value)
        if issubclass(kind, type) and _is_opened(value):
            return self._defined(value, lambda: self._class(value))
        if issubclass(kind, enum.Enum):
            return part((kind if _is_opened(kind) else kind.__name__, value.name, value.value))
        owner = value.__self__ if kind is types.BuiltinFunctionType else None
        if isinstance(owner, type) and _is_opened(owner):
            return value.__name__ + part(owner)
        if kind is CustomOpDef:
            return part(value._opoverload)
        if issubclass(kind, types.ModuleType):
            return self._module(value, names, part)
        if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            if not custom_name(value):
                return self._callable(value, part)
            packet = getattr(value, "overloadpacket", value)
            return str(value) + self._defined(packet, lambda: self._of_stock(traced_parts(packet)))
        return None

    def _module(
        self, module: Any, names: Collection[str], part: Callable[[Any], str]
    ) -> str | None:
        name = module.__name__
        if module is torch.ops:
            spaces = sorted(self._namespaces.intersection(names))
            return name + part([getattr(module, each) for each in spaces])
        if module in (torch.ops.aten, torch.ops.prims):
            return name
        if not isinstance(module, torch._ops._OpNamespace):
            if is_stock(name):
                return None
            if self._note_if_installed(name):
                return self._once(module, lambda: name + part(_attributes(module, names)))
        self._modules.setdefault(module, set())
        return name

    @cached_property
    def _namespaces(self) -> set[str]:
        return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}

    def _class(self, kind: type) -> str:
        home = kind.__module__
        spell = self._of_stock if is_stock(home) or self._note_if_installed(home) else self._exact
        held = {name: each for name, each in vars(kind).items() if _counts(kind, name, each)}
        relatives = self._of_stock((type(kind), kind.__bases__, dispatch_rules(kind)))
        # In order of name, since a class may gain attributes in any.
        return f"class {home}.{kind.__qualname__}{relatives}{spell(sorted(held.items()))}"

    def _bound(self, function: Any, arguments: Any) -> str:
        home = home_of(function) if isinstance(function, types.FunctionType) else ""
        is_trusted = home.startswith(_HOLDERS) or (_is_of_a_package(home) and not is_stock(home))
        return self._of_stock(arguments) if is_trusted else self._exact(arguments)

    def _builtin(self, function: Any) -> str | None:
        home = function.__module__ or ""
        if not is_stock(home) and self._note_if_installed(home):
            return f"{home}.{function.__name__}"
        return super()._builtin(function)

    def _function(self, function: types.FunctionType) -> str:
        home = home_of(function)
        if not is_stock(home) and self._note_if_installed(home):
            return self._defined(function, lambda: self._library_function(function))
        return super()._function(function)

    def _library_function(self, function: types.FunctionType) -> str:
        codes = list(codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.names |= names
        scope = function.__globals__
        read = {name: scope[name] for name in sorted(names & scope.keys())}
        if not names.isdisjoint(["environ", "getenv"]):
            texts = [each for code in codes for each in code.co_consts] + list(read.values())
            read["environ"] = [os.getenv(each) for each in texts if _is_variable(each)]
        held = (held_by(function), read, _imports(codes))
        return listed(map(bytecode, codes)) + self._of_stock(held, names)

    def _note_if_installed(self, module: str) -> bool:
        if found := _is_of_a_package(module):
            self._packages.add(module.partition(".")[0])
        return found


def _is_opened(kind: type) -> bool:
    """Whether a class is spelt with its attributes. Torch makes some for the user's functions."""
    if not is_stock(kind.__module__):
        return True
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor, torch.autograd.Function)
    return issubclass(kind, torch.Tensor | torch.autograd.Function) and kind not in plain


def _is_record(kind: type) -> bool:
    """Whether an object's attributes are all there is to it."""
    own = kind.__mro__[:-1]
    return bool(own) and all(
        each.__dictoffset__ and not is_stock(each.__module__) and "__slots__" not in vars(each)
        for each in own
    )


def _counts(kind: type, name: str, value: Any) -> bool:
    """Whether an attribute of a class is spelt with it."""
    is_built_in = type(value).__module__ in ("builtins", "collections")
    is_field = is_built_in and inspect.isdatadescriptor(value)
    is_enums_own = issubclass(kind, enum.Enum) and name.endswith("_") and not name.endswith("__")
    return type(value) is property or not (name in _BOOKKEEPING or is_field or is_enums_own)


def _attributes(module: types.ModuleType, names: Collection[str]) -> dict[str, Any]:
    """Those among `names`."""
    if isinstance(module, torch._ops._OpNamespace):
        ops = {name: find_op(f"{module.name}::{name}") for name in sorted(names)}
        return {name: op for name, op in ops.items() if op is not None}
    held = vars(module)
    return {name: held[name] for name in sorted({*names, "__getattr__"} & held.keys())}


def _imports(codes: Iterable[types.CodeType]) -> list[types.ModuleType]:
    """The modules that a function imports, as far as they are loaded and so can be changed."""
    importing = (code for code in codes if _IMPORT in code.co_code[::2])
    return [
        sys.modules[name] for code in importing for name in code.co_names if name in sys.modules
    ]


def _is_variable(value: Any) -> bool:
    return type(value) is str and value.isidentifier()


def _is_of_a_package(module: str) -> bool:
    return is_installed(getattr(sys.modules.get(module), "__file__", None))
