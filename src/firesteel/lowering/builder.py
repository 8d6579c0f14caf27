"""Collects the steps of a program while its graph is lowered."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firesteel.ir.index import Atom, Index
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.origin import Caution, Origin
from firesteel.ir.program import Call, Kernel, Source, Step, Store
from firesteel.lowering.graph import Foreign, Layout, Meta


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.unwritten: set[Buffer] = set()
        self.uninitialised: set[str] = set()  # storages, which stay here once written in part
        self.constants: dict[Buffer | Handle, Any] = {}
        self.cautions: list[Caution] = []
        # What was padded with zeros since the last write to any tensor, and by how much in front.
        self.unpadded: dict[View, tuple[View, Sequence[Index]]] = {}
        self._names: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._storages: dict[int, str] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._repeats[wanted] += 1
            name = f"{wanted}__{self._repeats[wanted]}"
        self._names.add(name)
        return name

    def allocate(self, name: str, layout: Layout) -> Buffer:
        """New memory for a kernel to fill."""
        name = self._storages[layout.storage] = self.fresh(name)
        return Buffer(name, name, layout.dtype, layout.device, layout.sizes, layout.strides)

    def share(self, layout: Layout, buffer: Buffer) -> None:
        """Note that a traced tensor lives in a buffer that was there before it."""
        self._storages[layout.storage] = buffer.storage

    def receive(self, name: str, meta: Meta) -> Buffer | Handle:
        """A place for a value that the host supplies, which may share memory with earlier ones."""
        name = storage = self.fresh(name)
        if isinstance(meta, Layout | Foreign) and meta.storage is not None:
            storage = self._storages.setdefault(meta.storage, name)
        if isinstance(meta, Layout):
            return Buffer(name, storage, meta.dtype, meta.device, meta.sizes, meta.strides)
        return Handle(name, storage)

    def write(
        self,
        stores: Store | Sequence[Store],
        outer: Sequence[Atom],
        inner: Sequence[Atom],
        origin: Origin | None,
        kind: type[Kernel] = Kernel,
    ) -> None:
        stores = (stores,) if isinstance(stores, Store) else tuple(stores)
        self.unwritten.difference_update(store.buffer for store in stores)
        if all(axis.extent != 0 for axis in outer):
            origins = () if origin is None else (origin,)
            self.steps.append(kind(tuple(outer), tuple(inner), stores, origins))

    def make_last_call_a_barrier(self) -> None:
        call = self.steps.pop()
        assert isinstance(call, Call)
        self.steps.append(replace(call, has_effects=True, is_barrier=True))

    def host(self, name: str, source: str, *args: Any, has_effects: bool = False) -> Handle:
        result = self.fresh(name)
        handle = Handle(result, result)
        self.steps.append(Call(Source(source), args, {}, handle, has_effects=has_effects))
        return handle


class Unsupported(Exception):
    """Raised by a rule for a case that it leaves to ATen. This is planned, and no fault.
    It may say why, as the end of a sentence about the op."""
