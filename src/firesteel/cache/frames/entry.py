"""One variant of a frame: its evidence, and what Dynamo made of it.

That is new bytecode with its guards and graphs, or else the decision to run the frame as Python.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map
from torch._guards import CompileContext, compile_context

from firesteel.cache.entries import Ticket
from firesteel.cache.frames import storing
from firesteel.cache.frames.description import by_name
from firesteel.cache.frames.evidence import Changed, Findings, Gatherer
from firesteel.cache.frames.guards import StoredGuards, conditions_in
from firesteel.cache.frames.witness import Fold, Witness
from firesteel.cache.store import Cache, make_key
from firesteel.cache.surroundings import Reach, surroundings
from firesteel.cache.uncacheable import Uncacheable
from firesteel.compat.dynamo import graph_behind
from firesteel.settings import Settings


@dataclass
class Graphs:
    """What a frame's graphs need of another process. `stand_in` fills it as they are pickled."""

    tickets: list[Ticket] = field(default_factory=list)
    reaches: list[Reach] = field(default_factory=list)


class Loaded(NamedTuple):
    result: ConvertFrameReturn
    notes: Any
    files: dict[str, str]  # where each has moved


class Entry:
    def __init__(
        self,
        frame: Any,
        result: ConvertFrameReturn,
        witness: Witness,
        notes: Any,
        stand_in: Callable[[Graphs, Any], Any],
        settings: Settings,
    ) -> None:
        """`notes` are the caller's own."""
        gatherer, graphs = Gatherer(witness, frame), Graphs()
        self._evidence, found = gatherer.evidence, gatherer.findings
        actions = result.frame_exec_strategy.cur_action, result.frame_exec_strategy.recursive_action
        self._actions, self._file = tuple(map(int, actions)), frame.f_code.co_filename
        distinct = {(id(each.function), by_name(each[1:])): each for each in witness.folds}
        folds = [(fold, fold.result()) for fold in distinct.values()] + witness.user_folds
        self._results = [by_name(value, is_exact=True) for _, value in folds]
        code = result.guarded_code and result.guarded_code.code
        called = _called_by_name(witness, found, frame) if code else {}
        self._own_globals = [*found.installed, *called]
        guards = code and StoredGuards.of(witness.guards, witness.output)
        parts = [fold for fold, _ in folds], (code, guards, notes), called
        known = found.describer, frame.f_code, partial(stand_in, graphs), witness.addresses
        self._stored = storing.dumps(parts, *known)
        self._tickets, self._reach = graphs.tickets, Reach.of_all(graphs.reaches)
        self._surroundings = surroundings(self._reach, settings)
        self.identity = make_key(
            values=[each.digests for each in self._evidence.rounds],
            conditions=conditions_in(witness.guards),
            state=(self._results, self._surroundings),
        )

    def load(
        self, frame: Any, hooks: Any, state: Any, restore: Callable[..., Any], settings: Settings
    ) -> Loaded:
        """Raises `Changed` unless tracing the frame now would give the same. `restore` gets what
        `stand_in` gave, where files have moved, and all the tensors that the frame is given."""
        found = self._evidence.check(frame)
        files = dict(zip(self._evidence.files, found.describer.files, strict=True))
        files[self._file] = frame.f_code.co_filename
        known = found.describer, frame.f_code, lambda data: restore(data, files, found.tensors)
        parts = storing.Loader(self._stored, *known, self._own_globals, files)
        self._check_process(parts.load(), settings)
        code, guards, notes = parts.load()
        convert_frame.input_codes.add(frame.f_code)  # by which a reset finds it
        if code is None:
            strategy = FrameExecStrategy(*map(FrameAction, self._actions))
            return Loaded(ConvertFrameReturn(strategy), notes, files)
        cleanups = CleanupManager.instance[code] = []

        def install(values: dict[str, Any]) -> None:
            for name, value in values.items():
                cleanups.append(CleanupHook.create(frame.f_globals, parts.names[name], value))

        frame.f_globals.update(found.imports)
        install(found.installed)
        number = convert_frame.get_compile_id(state)
        with compile_context(CompileContext(number)):
            manager = guards.build(frame, hooks, parts.names[self._evidence.builtins_name])
        if not (verdict := manager.check_verbose(frame.f_locals)).result:
            raise Changed(f"it fails the guard {verdict.verbose_code_parts[:1]}")
        install({name: _callable(name, each, frame) for name, each in parts.load().items()})
        orig_code_map[code] = frame.f_code
        convert_frame.output_codes.add(code)
        guarded = GuardedCode(code, manager, number, f"Torch-Compiled Region: {number}")
        return Loaded(wrap_guarded_code(guarded), notes, files)

    def _check_process(self, folds: Sequence[Fold], settings: Settings) -> None:
        for fold, known in zip(folds, self._results, strict=True):
            if by_name(fold.result(), is_exact=True) != known:
                raise Changed(f"{fold.function.__name__} gives another result")
        if surroundings(self._reach, settings) != self._surroundings:
            raise Changed("torch's settings, or the code behind an op, have changed")
        if not all(ticket.is_valid(Cache(settings.cache)) for ticket in self._tickets):
            raise Changed("one of its graphs is not in the cache")


class _Resume(NamedTuple):
    """The code that goes on after a break, as what Dynamo generates it from. Generated again, it
    is known to Dynamo, which may have to trace it after all."""

    place: tuple[Any, ...]
    is_bare: bool = False  # The frame's own bytecode makes the function.


def _called_by_name(witness: Witness, found: Findings, frame: Any) -> dict[str, Any]:
    called: dict[str, Any] = {}
    for name in sorted(witness.output.installed_globals - found.installed.keys()):
        value = frame.f_globals[name]
        if name.startswith("__compiled_fn"):
            called[name] = graph_behind(value)
        elif isinstance(value, CodeType) and id(value) in witness.resumes:  # before torch 2.12
            called[name] = _Resume(witness.resumes[id(value)], is_bare=True)
        elif name.startswith("__resume_at"):
            held = [value.__code__, *(cell.cell_contents for cell in value.__closure__ or ())]
            (code,) = (each for each in held if id(each) in witness.resumes)
            called[name] = _Resume(witness.resumes[id(code)])
        else:
            raise Uncacheable(f"no path leads to what Dynamo calls {name}")
    return called


def _callable(name: str, stored: Any, frame: Any) -> Any:
    if not isinstance(stored, _Resume):
        return torch.compiler.disable(stored)
    code: CodeType = ContinueExecutionCache.lookup(*stored.place)
    if stored.is_bare:
        return code
    with_closure = partial(FunctionType, code, frame.f_globals, name, None)
    return with_closure if code.co_freevars else with_closure()
