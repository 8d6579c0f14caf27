"""Dynamo's sources: the paths from a frame to the objects that tracing has read."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import NNModuleSource, TypeSource
from torch._guards import ChainedSource, Guard, Source


def name_of(source: Source | None) -> str | None:
    """The path as Python, which some kinds of source do not have."""
    try:
        return None if source is None else source.name
    except NotImplementedError:
        return None


def subject_of(guard: Guard) -> Source:
    """What a guard looks at. Before torch 2.12, `HASATTR` is on an attribute that may be absent."""
    source: Any = guard.originating_source
    if guard.create_fn_name() != "HASATTR" or hasattr(guard.create_fn, "keywords"):
        return source
    attribute: Any = source.base if isinstance(source, NNModuleSource) else source
    return attribute.base


def lineage(source: Source | None) -> Iterator[Source]:
    """The source and those that lead to it. What lies in a class belongs to no one instance."""
    while source is not None and name_of(source):
        yield source
        is_own = isinstance(source, ChainedSource) and not isinstance(source, TypeSource)
        source = source.base if is_own else None  # type: ignore[attr-defined]


def is_under(source: Source | None, root: str) -> bool:
    return root in (name_of(source) or "") and any(each.name == root for each in lineage(source))


class Rebase:
    """Gives, for a path that leads through one object, the same path through another."""

    def __init__(self, old: Source, new: Source) -> None:
        self._done: dict[str, Source] = {old.name: new}
        self._root = old.name

    def __call__(self, source: Source) -> Source:
        if source.name not in self._done:
            if not is_under(source, self._root):
                return source
            fields = {k: self(v) for k, v in vars(source).items() if isinstance(v, Source)}
            self._done[source.name] = dataclasses.replace(source, **fields)
        return self._done[source.name]


def value_at(source: Source, output: Any) -> Any:
    return eval(source.name, _scope(output))


def reader_of(names: Sequence[str], root: str, output: Any) -> Callable[[Any], tuple[Any, ...]]:
    """A function that follows these paths, from another object in the place of `root`."""
    paths = "".join(f"{name.replace(root, '___root')}, " for name in names)
    return eval(f"lambda ___root: ({paths})", _scope(output))


def _scope(output: Any) -> dict[str, Any]:
    return {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
