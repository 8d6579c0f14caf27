"""Pickles what Dynamo made of a frame: bytecode, guards, and the globals that it calls."""

import dataclasses
import io
import marshal
import re
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from types import CodeType, ModuleType
from typing import Any

from torch._dynamo.source import DefaultsSource, GlobalSource
from torch._guards import Guard

from firesteel.cache import pickling
from firesteel.cache.frames import guards
from firesteel.cache.frames.description import Describer
from firesteel.cache.uncacheable import Uncacheable

_GUARDED_WHEN_MADE = ("ImportSource", "TorchSource")  # which takes a trace that is under way

# These two give, for a value that only a higher layer knows, plain data; and the value back.
StandIn = Callable[[Any], Any]
Restore = Callable[[Any], Any]


def dumps(
    parts: Iterable[Any],
    describer: Describer,
    code: CodeType,
    stand_in: StandIn,
    addresses: Set[int],
) -> bytes:
    """Each part is loaded by itself. What has been described is stored as its number."""
    file = io.BytesIO()
    pickler = _Pickler(file, describer, code, stand_in, addresses)
    with pickling.refusing():
        for part in parts:
            pickler.dump(part)
    return file.getvalue()


class Loader(pickling.Unpickler):
    """Dynamo's globals get new names, since a process may have its own of the same names."""

    def __init__(
        self,
        data: bytes,
        describer: Describer,
        code: CodeType,
        restore: Restore,
        own_globals: Collection[str],
        files: Mapping[str, str],
    ) -> None:
        super().__init__(data, pickling.MovedFiles(files))
        self._describer, self._code, self._restore, self._files = describer, code, restore, files
        self.names = {name: f"{name}_{uuid.uuid4().hex[:12]}" for name in own_globals}
        self._restored: dict[int, Any] = {}

    def persistent_load(self, place: Any) -> Any:
        kind, *fields = place
        return getattr(self, f"_load_{kind}")(*fields)

    def _load_value(self, number: int) -> Any:
        return self._describer.values[number]

    def _load_frame(self) -> CodeType:
        return self._code

    def _load_module(self, name: str) -> ModuleType:
        return sys.modules[name]

    def _load_global(self, name: str) -> GlobalSource:
        return GlobalSource(self.names.get(name, name))

    def _load_expression(self, text: str) -> str:
        return re.sub(r"(?<=G\[')\w+", lambda name: self.names.get(name[0], name[0]), text)

    def _load_code(self, bare: bytes, constants: tuple[Any, ...]) -> CodeType:
        code = marshal.loads(bare)
        return code.replace(
            co_consts=constants,
            co_names=tuple(self.names.get(name, name) for name in code.co_names),
            co_filename=self._files.get(code.co_filename, code.co_filename),
        )

    def _load_other(self, number: int, data: Any) -> Any:
        if number not in self._restored:
            self._restored[number] = self._restore(data)
        return self._restored[number]


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _Pickler(pickling.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        describer: Describer,
        code: CodeType,
        stand_in: StandIn,
        addresses: Set[int],
    ) -> None:
        super().__init__(file)
        self._numbers, self._code, self._stand_in = describer.numbers, code, stand_in
        self._addresses = addresses

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is int and value in self._addresses:
            raise Uncacheable("it keeps a result of id() or hash()")
        if kind in (str, int, tuple, bool, type(None)):
            return None
        if value is self._code:
            return ("frame",)
        if id(value) in self._numbers:
            return "value", self._numbers[id(value)]
        if kind is GlobalSource:
            return "global", value.global_name
        if kind is guards.Expression:
            return "expression", str(value)
        if kind is CodeType:
            return "code", marshal.dumps(value.replace(co_consts=())), value.co_consts
        if kind is ModuleType and sys.modules.get(name := value.__name__) is value:
            return "module", name
        data = self._stand_in(value)
        return None if data is None else ("other", id(value), data)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is DefaultsSource:  # Torch 2.11 cannot load its own pickle of one.
            return DefaultsSource, (value.base, value.idx_key, value.is_kw)
        if type(value).__name__ in _GUARDED_WHEN_MADE:  # That guard is stored with the others.
            state = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return _blank, (type(value),), state
        return guards.reduced(value) if type(value) is Guard else super().reducer_override(value)
