"""Tensor subclasses that AOTAutograd takes apart, and the context in which they are rebuilt."""

import enum
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._library.fake_class_registry import FakeScriptObject
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from firesteel.cache.fingerprints import CONSTANTS, is_stock, items_of
from firesteel.cache.uncacheable import Uncacheable

_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__")


def flattened(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Its inner values by name, and its context as tuples of constants, sizes, code and meshes."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, _unfolded(context)


def held_in(values: Iterable[Any]) -> list[Any]:
    """The classes, functions and device meshes of the subclasses among `values`."""
    return list({id(each): each for each in _leaves(tuple(values))}.values())


def is_code(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)


def mesh_of(value: Any) -> Any:
    """None if it is no device mesh. Tracing puts a stand-in around one."""
    value = value.real_obj if type(value) is FakeScriptObject else value
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    return value if type(value) is kind else None


def mesh_facts(mesh: Any) -> tuple[Any, ...]:
    ranks = (mesh._flatten_rank_map, repr(mesh._layout), list(map(str, mesh._dim_group_names)))
    return mesh.device_type, mesh.mesh_dim_names, *ranks


def keeps_its_hash(value: Any) -> bool:
    return type(value).__name__ == "DTensorSpec"


def reduced(value: Any) -> Any:
    """As for pickle, but without a hash that it keeps, since each process has its own."""
    if not keeps_its_hash(value):
        return value.__reduce_ex__(4)
    make, arguments, state, *_ = value.__reduce_ex__(4)
    return make, arguments, {**state, "_hash": None}


def _leaves(value: Any) -> Iterator[Any]:
    if is_traceable_wrapper_subclass(value):
        inner, context = flattened(value)
        yield from _leaves((type(value), *inner.values(), context))
    elif type(value) is tuple:
        yield from (leaf for item in value for leaf in _leaves(item))
    elif (mesh := mesh_of(value)) is not None:
        yield mesh
    elif is_code(value):
        yield value


def _unfolded(value: Any) -> Any:
    """An object is what pickle makes of it, since that is how an entry keeps it."""
    kind = type(value)
    if kind in (tuple, list, dict, torch.Size):
        return kind.__name__, *map(_unfolded, items_of(value))
    if kind in (*CONSTANTS, torch.SymInt) or is_code(value) or mesh_of(value) is not None:
        return value
    if isinstance(value, enum.Enum):
        return kind, value.name, _unfolded(value.value)
    own = (each for each in kind.__mro__ if not is_stock(each.__module__))
    if torch.is_tensor(value) or any(name in vars(each) for each in own for name in _OWN_PICKLING):
        raise Uncacheable(f"the context of a tensor subclass holds a {kind.__name__}")
    try:
        make, *parts = reduced(value)
    except TypeError as error:
        raise Uncacheable(f"a {kind.__name__} cannot be spelt out") from error
    # What a list or a dict of another class holds comes as an iterator.
    return kind, *(_unfolded(list(p) if isinstance(p, Iterator) else p) for p in (make, *parts))
