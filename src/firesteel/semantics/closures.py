"""Corrections for the cells of closures that exist before a call.

Dynamo has one variable for each cell, however many functions hold it, and guards only the first way
that led to it. Each function that takes an `original` is a row of `compat/patches.py`.
"""

import copy
from collections import defaultdict
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import (
    AttrSource,
    GetItemSource,
    GlobalSource,
    LocalCellSource,
    LocalSource,
)
from torch._dynamo.variables import ConstantVariable

from firesteel.capture.nodes import is_in_torch
from firesteel.compat.dynamo import source_name, uncompiled
from firesteel.compat.patching import Original
from firesteel.semantics.outside_objects import guard_apart, is_guardable


class OtherSharing(Exception):
    """Compiled code does not fit its function's cells. It has done nothing yet."""


def reach_closure(original: Original, function: Any, tx: Any, *call: Any) -> Any:
    source = function.get_source() if hasattr(function, "get_source") else function.source
    if source is None and _has_state(function.fn):
        source = GlobalSource(tx.output.install_global_by_id("__function", function.fn))
        function = copy.copy(function)
        function.source = function.source_fn = source
    if getattr(function.fn, "__closure__", None) and is_guardable(source):
        _guard_sharing(function.fn, source, tx.output)
    return original(function, tx, *call)


def guard_written_cells(original: Original, output: Any, *args: Any) -> Any:
    """`original` is called once tracing has ended, for the instructions that precede the graph."""
    effects, tx, checks = output.side_effects, output.root_tx, []
    for name, paths in _paths_to_cells(output).items():
        own, variables = LocalCellSource(name), [*map(effects.id_to_variable.get, paths)]
        if not any(e in variables or e.source == own for e in effects.store_attr_mutations):
            continue
        if len(paths) > 1:
            guard_apart([*paths.values()])
        if name in tx.f_code.co_freevars:
            for cell_id, path in paths.items():
                checks += _check_of_sharing(tx, own, path, _is_own(cell_id, output))
    instructions, sources = original(output, *args)
    return [*checks, *instructions], sources


@uncompiled
def expect_sharing(own: CellType, other: CellType, is_shared: bool) -> None:
    if (own is other) is not is_shared:
        raise OtherSharing


def _guard_sharing(function: Any, source: Any, output: Any) -> None:
    for place, name in enumerate(function.__code__.co_freevars):
        if name == "__class__":  # for `super()`. The guard on the type of `self` settles it.
            continue
        cell = function.__closure__[place]
        path = GetItemSource(AttrSource(source, "__closure__"), place)
        first = _paths_to_cells(output)[name].setdefault(id(cell), path)
        if source_name(first) != source_name(path):
            _guard_same(path, first)
        elif _is_own(id(cell), output) and _contents(cell):
            contents = LocalSource(name, is_derefed_cell_contents=True)
            _guard_same(AttrSource(path, "cell_contents"), contents)


def _check_of_sharing(tx: Any, own: Any, other: Any, is_shared: bool) -> list[Any]:
    """No guard can do this: it is given what the frame's own cells hold, and not the cells."""
    code = PyCodegen(tx)
    code.add_push_null(lambda: code.load_import_from(__name__, "expect_sharing"))
    code.foreach([own, other, ConstantVariable.create(is_shared)])
    code.call_function(3, False)
    code.pop_top()
    return code.get_instructions()


def _paths_to_cells(output: Any) -> dict[str, dict[int, Any]]:
    """The first path to each cell, by its name and its id. Functions share only under one name."""
    return vars(output).setdefault("firesteel_cells", defaultdict(dict))


def _is_own(cell_id: int, output: Any) -> bool:
    variable = output.side_effects.id_to_variable.get(cell_id)
    return variable is not None and isinstance(variable.source, LocalCellSource)


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # It is empty.
        return [cell.cell_contents]
    return []


def _has_state(function: Any) -> bool:
    """Whether its cells or its defaults hold anything but code."""
    if not isinstance(function, FunctionType) or is_in_torch(function.__code__.co_filename):
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held = [each for each in defaults if not ConstantVariable.is_base_literal(each)]
    held += [each for cell in function.__closure__ or () for each in _contents(cell)]
    return not all(isinstance(each, type | FunctionType | ModuleType) for each in held)


def _guard_same(source: Any, twin: Any) -> None:
    install_guard(source.make_guard(partial(GuardBuilder.DUPLICATE_INPUT, source_b=twin)))
