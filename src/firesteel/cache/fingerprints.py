"""Spells out a function as text that differs between two runs wherever its behaviour can.

Stock code, which is that of torch, Python and their kin, is named by its place: a version number
stands for the rest. Any other function is spelt in full, with all that it can read, or refused.
"""

import builtins
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from firesteel.cache.uncacheable import Uncacheable
from firesteel.compat import patching

_STOCK = sys.stdlib_module_names | {
    *("torch", "torchgen", "functorch", "firesteel", "einops"),
    *("numpy", "sympy", "opt_einsum", "optree", "pybind11_builtins", "typing_extensions"),
}
_PURE_MODULES = ("builtins", "math", "operator", "_operator", "functools", "itertools", "typing")
# With these a function can reach what its code does not name, or what differs from run to run.
_IMPURE_BUILTINS = frozenset(
    "__import__ compile dir eval exec getattr globals hasattr hash id input open vars".split()
)
_IMPURE_ATTRIBUTES = frozenset(["__dict__", "__globals__", "__getattribute__", "__closure__"])
CONSTANTS = frozenset(
    [
        *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes),
        *(range, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    ]
)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)
_METHODS = (types.MethodType, staticmethod, classmethod)
_HIGHER_ORDER = ("torch._higher_order_ops", "torch._prims")
_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def is_foreign(value: Any) -> bool:
    """A quick look at whether calling the value runs code that is not stock."""
    if isinstance(value, types.FunctionType):
        wrapped = getattr(value, "__wrapped__", None)
        return not is_stock(home_of(value)) or (wrapped is not None and is_foreign(wrapped))
    if isinstance(value, functools.partial):
        return is_foreign(value.func)
    if isinstance(value, _METHODS):
        return is_foreign(value.__func__)
    home = type(value).__module__
    is_object = callable(value) and not isinstance(value, type)
    return is_object and (home == "unittest.mock" or not is_stock(home))


@functools.cache
def is_stock(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _STOCK or package.startswith("namedtuple_")


class Fingerprint:
    """`known` names the modules whose contents the key covers, given the `names` that code uses."""

    def __init__(self, value: Any, known: Collection[str]) -> None:
        self.names: set[str] = set()
        self.has_foreign_code = False
        self._known, self._seen = known, dict[int, int]()
        self.text = self._of_stock(value)

    def _of_stock(self, value: Any) -> str:
        """What stock code holds. Its data is its own affair, but for constants."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is tuple:
            return listed(map(self._of_stock, value))
        if kind in CONSTANTS:
            return repr(value)
        if not callable(value) and not hasattr(kind, "__get__"):
            return kind.__name__
        if text := self._callable(value, self._of_stock):
            return text
        is_typing = kind.__module__ in ("typing", "typing_extensions", "types")
        if is_typing or kind.__module__ in self._known or kind.__module__.startswith(_HIGHER_ORDER):
            return kind.__qualname__
        raise Uncacheable(f"a {kind.__name__} object stands where tracing calls a function")

    def _exact(self, value: Any, names: Collection[str] = ()) -> str:
        """What foreign code reads. Of a module, that is the attributes among `names`."""
        kind, exact = type(value), functools.partial(self._exact, names=names)
        if kind in CONSTANTS or (isinstance(value, enum.Enum) and is_stock(kind.__module__)):
            return repr(value)
        if kind in (tuple, list, dict):
            return self._once(value, lambda: kind.__name__ + listed(map(exact, items_of(value))))
        if kind in (set, frozenset):
            return "set" + listed(sorted(map(exact, value)))
        if isinstance(value, types.ModuleType) and value.__name__ in (*self._known, *_PURE_MODULES):
            used = {name: vars(value)[name] for name in sorted(names) if name in vars(value)}
            return self._once(value, lambda: value.__name__ + exact(used))
        if kind is types.FunctionType and not is_stock(home_of(value)):
            return self._function(value)
        if self._is_pure(value) and (text := self._callable(value, exact)):
            return text
        raise Uncacheable(f"traced code uses a {kind.__name__} that may change")

    def _is_pure(self, value: Any) -> bool:
        if isinstance(value, types.FunctionType):
            return (
                getattr(value, "__module__", None) in self._known or home_of(value) in self._known
            )
        if isinstance(value, type | types.BuiltinFunctionType):
            module = value.__module__ or ""
            if module == "builtins" and value.__name__ in _IMPURE_BUILTINS:
                return False
            return module in (*self._known, *_PURE_MODULES) or module.startswith("torch._C")
        return True

    def _callable(self, value: Any, part: Callable[[Any], str]) -> str | None:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, _OPS) and str(value).startswith(("aten.", "prims.")):
            self.names.add(value.__name__)
            return str(value)
        if isinstance(value, type) and is_stock(value.__module__):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, _DESCRIPTORS):
            return value.__qualname__
        if isinstance(value, types.BuiltinFunctionType):
            return self._builtin(value)
        if type(value) is functools.partial:
            given = self._bound(value.func, (value.args, value.keywords))
            return f"partial({part(value.func)},{given})"
        if isinstance(value, functools.partialmethod):
            return f"method({part(value.func)},{self._exact((value.args, value.keywords))})"
        if isinstance(value, types.MethodType):
            return f"bound({part(value.__func__)},{self._bound(value.__func__, value.__self__)})"
        if type(value) is property:
            return f"property({part((value.fget, value.fset))})"
        if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            return f"{type(value).__name__}({part(value.__wrapped__)})"
        return None

    def _bound(self, function: Any, arguments: Any) -> str:
        return self._exact(arguments)

    def _builtin(self, function: Any) -> str | None:
        owner, module = function.__self__, function.__module__
        if module is not None:
            return f"{module}.{function.__name__}" if is_stock(module) else None
        name = function.__qualname__
        return name if owner is None or isinstance(owner, type) else name + self._exact(owner)

    def _function(self, function: types.FunctionType) -> str:
        if home_of(function) == patching.__name__:  # there from our first trace on
            return self._of_stock(function.__wrapped__)  # type: ignore[attr-defined]
        codes = list(codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.names |= names
        held, code = held_by(function), function.__code__
        if is_stock(home_of(function)) and not _has_new_code(function):
            place = f"{home_of(function)}:{code.co_name}:{code.co_firstlineno}"
            return self._defined(function, lambda: place + self._of_stock(held))
        self.has_foreign_code = True
        if reaching := names & _IMPURE_ATTRIBUTES:
            raise Uncacheable(f"the function {code.co_name} uses {min(reaching)}")

        def spelt() -> str:
            read = (held, _globals(function, codes), vars(function))
            return listed(map(bytecode, codes)) + self._exact(read, names)

        return self._defined(function, spelt)

    def _once(self, value: Any, spell: Callable[[], str]) -> str:
        """A value that leads back to itself is spelt as how far back that is."""
        if id(value) in self._seen:
            return f"#{self._seen[id(value)]}"
        self._seen[id(value)] = len(self._seen)
        try:
            return spell()
        finally:
            del self._seen[id(value)]

    def _defined(self, value: Any, spell: Callable[[], str]) -> str:
        return self._once(value, spell)


def listed(texts: Iterable[str]) -> str:
    return f"({','.join(texts)})"


def items_of(container: Any) -> Iterable[Any]:
    return container.items() if isinstance(container, dict) else container


def home_of(function: types.FunctionType) -> str:
    """`functools.wraps` gives a replacement the original's names, but not its globals."""
    return function.__globals__.get("__name__", "")


def _has_new_code(function: types.FunctionType) -> bool:
    """Whether `__code__` is from another file than the function. Generated code has no file."""
    file = function.__code__.co_filename
    return file != function.__globals__.get("__file__", file) and not file.startswith("<")


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def bytecode(code: types.CodeType) -> str:
    """Without the file and the lines, so that a moved or edited script still hits."""
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else each
        for each in code.co_consts
        if not isinstance(each, types.CodeType)
    ]
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars)
    return repr((code.co_code, getattr(code, "co_exceptiontable", b""), constants, counts, names))


def held_by(function: types.FunctionType) -> tuple[Any, ...]:
    defaults = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    return *defaults, *_closure(function)


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _globals(function: types.FunctionType, codes: Iterable[types.CodeType]) -> dict[str, Any]:
    found = {}
    for instruction in (each for code in codes for each in dis.get_instructions(code)):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            raise Uncacheable(f"the function {function.__name__} imports {name}")
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            scopes = (function.__globals__, vars(builtins))
            found[name] = [scope[name] for scope in scopes if name in scope][:1]
    return found
