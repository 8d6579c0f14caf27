"""All that a function can read or change: its arguments, module, closure and globals."""

import inspect
import re
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from firesteel.capture.nodes import is_in_python, is_in_torch, is_ours
from firesteel.installed import is_installed

_PLAIN = bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size
_CACHED = type(cache(len))
_OPEN = SimpleNamespace, Namespace, torch.optim.Optimizer, torch.nn.Module, partial, _CACHED
_MOST_ITEMS = 256  # from each end of a container
_LONGEST_TEXT = 200
_ADDRESSES = range(1 << 36, 1 << 48)
_AN_HOUR = 3600
_COMPILERS_OWN = re.compile("dynamo|compile|firesteel")
_MODULES_OWN = frozenset(vars(torch.nn.Module()))

Reached = tuple[str, Any]  # a path, and a tensor, a plain value or the outline of a container


def reach(roots: Mapping[str, Any]) -> Iterator[Reached]:
    """Breadth first, so that a short walk has what is nearest. Each object comes once."""
    waiting = deque([iter(roots.items())])
    seen: dict[int, Any] = {}  # It keeps each alive, or its address might come again.
    while waiting:
        for path, value in waiting.popleft():
            if type(value) in _PLAIN or isinstance(value, np.generic):
                yield path, _comparable(value)
            elif id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, torch.Tensor | np.ndarray):
                    yield path, value
                    if type(value) is torch.Tensor:
                        tags = _without_compilers(vars(value))
                        yield f"{path}.__dict__", str(sorted(tags))
                        waiting.append(iter([(f"{path}.{n}", tag) for n, tag in tags.items()]))
                else:
                    outline, inside = _open(path, value)
                    waiting.append(inside)
                    yield path, outline


def _comparable(value: Any) -> Any:
    """A time or an address differs between any two runs."""
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int and value in _ADDRESSES:
        return "an address"
    is_large = type(value) is float and value > 1000 and not value.is_integer()
    if is_large and any(0 <= now() - value < _AN_HOUR for now in (time.time, time.perf_counter)):
        return "a time"
    if type(value) in (bool, int, float, type(None)):
        return value
    text = repr(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... ({hash(text):x})"


def _open(path: str, value: Any) -> tuple[str, Iterator[tuple[str, Any]]]:
    """It calls no method of the user's."""
    kind = type(value)
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            size = base.__len__(value)
            ends = {*range(min(size, _MOST_ITEMS)), *range(max(0, size - _MOST_ITEMS), size)}
            items = [(f"{path}[{n}]", base.__getitem__(value, n)) for n in sorted(ends)]
            return f"a {kind.__name__} of {size}", iter(items)
    if issubclass(kind, dict):
        pairs = list(islice(dict.items(value), 2 * _MOST_ITEMS))
        names = [_name_of(key, position) for position, (key, _) in enumerate(pairs)]
        items = [(f"{path}[{name}]", item) for name, (_, item) in zip(names, pairs, strict=True)]
        keys = _comparable(", ".join(names))
        return f"a {kind.__name__} of {dict.__len__(value)}, with the keys {keys}", iter(items)
    if kind in (set, frozenset):
        plain = sorted(
            str(_comparable(each)) for each in islice(value, 1000) if type(each) in _PLAIN
        )
        return f"a set of {len(value)}: {_comparable(plain)}", iter(())
    if kind is MethodType:
        return "a function", iter([(f"{path}.__self__", value.__self__), (path, value.__func__)])
    if kind is FunctionType:
        return "a function", _in_function(path, value)
    if issubclass(kind, type):
        return "a class", _in_class(value)
    return _outline(value), _in_object(path, value)


def _name_of(key: Any, position: int) -> str:
    is_plain = type(key) in _PLAIN and not (type(key) is int and key in _ADDRESSES)
    return repr(key)[:_LONGEST_TEXT] if is_plain else f"<key {position}>"


def _outline(value: Any) -> str:
    """A library may keep other attributes when it is compiled."""
    kind: Any = type(value)
    names = [n for n in _attributes(value) if n not in _MODULES_OWN] if _is_users(kind) else []
    return f"a {kind.__name__}" + (f" with {', '.join(sorted(names))}" if names else "")


def _attributes(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    if not (issubclass(kind, _OPEN) or _may_hold_state(kind)):
        return {}
    held = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name in getattr(kind, "__slots__", ()) if _is_users(kind) else ():
        held[name] = getattr(value, name, None)
    return _without_compilers(held)


def _without_compilers(held: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in held.items() if not _COMPILERS_OWN.search(str(name))}


def _in_object(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(value)
    held = _attributes(value)
    if issubclass(kind, partial):
        held |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    if torch.nn.Module in kind.__mro__:
        own = {name: held.pop(name) for name in _MODULES_OWN if name in held}
        if is_in_torch(_file_of(kind)):  # Its plain values are only its settings.
            held = {name: each for name, each in held.items() if type(each) not in _PLAIN}
        for table in ("_buffers", "_parameters", "_modules"):
            held |= own.get(table, {})
        hooks = [
            *own.get("_forward_pre_hooks", {}).values(),
            *own.get("_forward_hooks", {}).values(),
        ]
        held |= {f"<hook {number}>": hook for number, hook in enumerate(hooks)}
    yield from ((f"{path}.{name}", each) for name, each in held.items())
    yield from ((base.__name__, base) for base in kind.__mro__ if _is_users(base))


def _in_class(kind: type) -> Iterator[tuple[str, Any]]:
    for name, each in _without_compilers(vars(kind) if _is_users(kind) else {}).items():
        if name == "__call__" or not name.startswith("__"):
            yield f"{kind.__name__}.{name}", getattr(each, "__func__", each)


def _in_function(path: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
    """A library's wrapper only leads on to what it wraps."""
    code = function.__code__
    if not _is_users_file(code.co_filename):
        if (inner := vars(function).get("__wrapped__")) is not None:
            yield f"{path}.__wrapped__", inner
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            yield f"{name} (in {code.co_name})", cell.cell_contents
    held = {**vars(function), "__defaults__": function.__defaults__}
    yield from ((f"{path}.{name}", each) for name, each in _without_compilers(held).items())
    home, names = function.__globals__, _names_in(code)
    prefix = "" if home.get("__name__") == "__main__" else f"{home.get('__name__')}."
    for name in names:
        if type(value := home.get(name)) is not ModuleType:
            yield from [(prefix + name, value)] if name in home else ()
        elif _is_users_file(vars(value).get("__file__") or ""):
            inner = vars(value)
            yield from ((f"{value.__name__}.{n}", inner[n]) for n in names if n in inner)


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if inspect.iscode(each) for name in _names_in(each))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@cache
def _file_of(kind: type) -> str:
    return vars(sys.modules.get(kind.__module__, sys)).get("__file__") or ""


@cache
def _is_users(kind: type) -> bool:
    return _is_users_file(_file_of(kind))


@cache
def _may_hold_state(kind: type) -> bool:
    """Not a logger, a lock, a progress bar or the like, which live a life of their own."""
    file = _file_of(kind)
    is_busy = kind.__module__.partition(".")[0] in ("tqdm", "rich", "wandb", "firesteel")
    return bool(file) and not (is_in_python(file) or is_in_torch(file) or is_busy)


def _is_users_file(file: str) -> bool:
    return bool(file) and not (is_installed(file) or is_in_python(file) or is_ours(file))
