"""Remembers which of a frame's sizes have changed, for a restart to make symbolic at once."""

import copy
from typing import Any

from torch._dynamo.pgo import auto_dynamic

from firesteel.compat.patching import Original

Sizes = dict[str, Any]  # Dynamo's record of what it has seen, by the name of the source


class SizeMemory:
    def __init__(self, known: Sizes) -> None:
        self._known = known
        self.seen: Sizes = {}

    def update(self, original: Original, tx: Any, name: str, entry: Any, **more: Any) -> Any:
        """A row of `compat/patches.py`."""
        if name in self._known:
            original(tx, name, copy.copy(self._known[name]), **more)
        merged = original(tx, name, entry, **more)
        if "._parameters[" not in name:
            self.seen[name] = copy.copy(merged)
        return merged


def changing(sizes: Sizes) -> Sizes:
    """A scalar's sizes count as dynamic, and so does a tensor's value."""

    def has_changed(entry: Any) -> bool:
        if isinstance(entry.size, tuple):
            return auto_dynamic in entry.size
        return entry.scalar is auto_dynamic

    return {name: entry for name, entry in sizes.items() if has_changed(entry)}
