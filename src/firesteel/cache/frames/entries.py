"""How frames are kept in the cache, and found there.

A frame's key leads to a list of variants, the newest first. Each has its evidence, and what Dynamo
made: new bytecode with its guards and graphs, or the decision to run the frame as Python.
"""

import dataclasses
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map
from torch._guards import CompileContext, compile_context

from firesteel.cache import pickling
from firesteel.cache.frames import storing
from firesteel.cache.frames.description import Describer, by_name
from firesteel.cache.frames.evidence import Changed, Evidence, Findings, Gatherer, moved_files
from firesteel.cache.frames.guards import StoredGuards
from firesteel.cache.frames.key import frame_key
from firesteel.cache.frames.sizes import Sizes, changing
from firesteel.cache.frames.witness import Fold, Witness
from firesteel.cache.store import Cache, make_key
from firesteel.cache.surroundings import Reach, surroundings
from firesteel.cache.uncacheable import Uncacheable, log
from firesteel.settings import Settings

_MOST_VARIANTS = 16
_RUN = uuid.uuid4().hex  # With the process's id, it tells a restart from `torch.compiler.reset()`.


@dataclass(frozen=True)
class _Variant:
    key: str
    run: str
    is_symbolic: bool


@dataclass
class _Index:
    variants: list[_Variant] = field(default_factory=list)
    sizes: Sizes = field(default_factory=dict)  # those that changed
    run: str = ""  # the one that saw them change


@dataclass(frozen=True)
class _Entry:
    evidence: Evidence
    folds: bytes
    results: Sequence[str]  # of those
    reach: Reach
    surroundings: str
    own_globals: Sequence[str]
    file: str
    product: bytes


@dataclass(frozen=True)
class Product:
    """What tracing gave. A frame that is left to Python has no code."""

    code: CodeType | None
    guards: StoredGuards | None
    graphs: dict[str, Any]  # by the global name under which the code calls each
    resumes: dict[str, tuple[Any, ...]]  # the same, for the code that goes on after a break
    strategy: tuple[int, int]
    sizes: Sizes
    notes: Any  # the caller's own


@dataclass(frozen=True)
class Loaded:
    key: str
    result: ConvertFrameReturn
    product: Product
    files: dict[str, str]  # where each has moved
    withdraw: Callable[[], None]  # makes Dynamo trace the frame at its next call


class FrameSlot:
    """One frame's place in the cache."""

    def __init__(self, frame: Any, fullgraph: bool, settings: Settings) -> None:
        if settings.verify or settings.dump or torch.compiler.config.force_disable_caches:
            raise Uncacheable("the settings ask for a fresh compile")
        self._frame, self._settings, self._cache = frame, settings, Cache(settings.cache)
        self._key, self._run = frame_key(frame, fullgraph), f"{_RUN} {os.getpid()}"

    def changing_sizes(self) -> Sizes:
        """As earlier runs have found them."""
        index = self._index()
        return index.sizes if index.run != self._run else {}

    def keys(self, is_first: bool) -> list[str]:
        """The newest is the most general. But a reset forgets which sizes changed, so this run's
        own come as they came before."""
        variants = self._index().variants
        own = [each for each in reversed(variants) if each.run == self._run]
        earlier = [each.key for each in variants if each.run != self._run]
        return earlier + [each.key for each in own if not (is_first and each.is_symbolic)]

    def load(
        self, key: str, restore: Callable[[Findings, Any, Any], Any], hooks: Any, state: Any
    ) -> Loaded | None:
        if (data := self._cache.get(key)) is None:
            return None
        try:
            return self._load(key, pickling.loads(data, {}), restore, hooks, state)
        except (Changed, Uncacheable) as difference:
            log.debug("did not load a frame of %s: %s", self._frame.f_code.co_name, difference)
            return None

    def save(
        self,
        result: ConvertFrameReturn,
        witness: Witness,
        sizes: Sizes,
        notes: Any,
        stand_in: Callable[[list[Reach], Any], Any],
    ) -> str:
        """`stand_in` adds the reach of each graph that it meets to the list. Gives the key."""
        frame, reaches = self._frame, list[Reach]()
        gatherer = Gatherer(witness, frame)
        evidence, describer = gatherer.evidence, gatherer.findings.describer
        dumps = partial(
            storing.dumps, describer, frame.f_code, partial(stand_in, reaches), witness.addresses
        )
        product = _product_of(result, witness, gatherer.findings, frame, sizes, notes)
        own = [*gatherer.findings.installed, *product.graphs, *product.resumes]
        stored = dumps(product)
        folds = [(fold, fold.result()) for fold in _distinct(witness.folds)] + witness.user_folds
        reach = Reach.of_all(reaches)
        entry = _Entry(
            evidence,
            dumps([fold for fold, _ in folds]),
            [_describe(result) for _, result in folds],
            *(reach, surroundings(reach, self._settings)),
            own_globals=own,
            file=frame.f_code.co_filename,
            product=stored,
        )
        shapes = [g.code_list for g in witness.guards if g.create_fn_name() == "SHAPE_ENV"]
        digests = [each.digests for each in evidence.rounds]
        key = make_key(frame=self._key, facts=(digests, entry.results, entry.surroundings, shapes))
        self._cache.put(key, pickling.dumps(entry))
        index = self._index()
        others = [each for each in index.variants if each.key != key]
        index.variants = [_Variant(key, self._run, bool(changing(sizes))), *others][:_MOST_VARIANTS]
        self._cache.put(self._key, pickling.dumps(index))
        log.debug("saved a frame of %s", frame.f_code.co_name)
        return key

    def remember(self, sizes: Sizes) -> None:
        index = self._index()
        if (changed := index.sizes | changing(sizes)) != index.sizes:
            index.sizes, index.run = changed, self._run
            self._cache.put(self._key, pickling.dumps(index))

    def _index(self) -> _Index:
        data = self._cache.get(self._key)
        return pickling.loads(data, {}) if data else _Index()

    def _load(self, key: str, entry: _Entry, restore: Any, hooks: Any, state: Any) -> Loaded:
        frame = self._frame
        findings = entry.evidence.check(frame)
        files = moved_files(entry.evidence, findings) | {entry.file: frame.f_code.co_filename}
        known = findings.describer, frame.f_code, partial(restore, findings, files)
        folds = storing.Loader(entry.folds, *known, (), files).load()
        for fold, result in zip(folds, entry.results, strict=True):
            if _describe(fold.result()) != result:
                raise Changed(f"{fold.function.__name__} gives another result")
        if surroundings(entry.reach, self._settings) != entry.surroundings:
            raise Changed("torch's settings, or the code behind an op, have changed")
        loader = storing.Loader(entry.product, *known, entry.own_globals, files)
        product: Product = loader.load()
        convert_frame.input_codes.add(frame.f_code)  # by which a reset finds it
        if product.code is None or product.guards is None:
            strategy = FrameExecStrategy(
                *map(type(FrameExecStrategy().cur_action), product.strategy)
            )
            return Loaded(key, ConvertFrameReturn(strategy), product, files, lambda: None)
        own = findings.installed | {n: torch.compiler.disable(g) for n, g in product.graphs.items()}
        own |= {n: _resume(n, place, frame.f_globals) for n, place in product.resumes.items()}
        frame.f_globals.update(findings.imports)
        cleanups = [CleanupHook.create(frame.f_globals, loader.names[n], v) for n, v in own.items()]
        CleanupManager.instance[product.code] = cleanups
        number = convert_frame.get_compile_id(state)
        with compile_context(CompileContext(number)):
            checker = product.guards.build(frame, hooks, loader.names[entry.evidence.builtins_name])
        if not (verdict := checker.guard_manager.check_verbose(frame.f_locals)).result:
            raise Changed(f"it fails the guard {verdict.verbose_code_parts[:1]}")
        orig_code_map[product.code] = frame.f_code
        convert_frame.output_codes.add(product.code)
        guarded = GuardedCode(
            product.code, checker.guard_manager, number, f"Torch-Compiled Region: {number}"
        )
        log.debug("loaded a frame of %s", frame.f_code.co_name)

        withdraw = partial(_withdraw, self._cache, key, checker)
        return Loaded(key, wrap_guarded_code(guarded), product, files, withdraw)


def _withdraw(cache: Cache, key: str, checker: Any) -> None:
    cache.remove(key)
    checker.invalidate("its stored code")


def _product_of(
    result: ConvertFrameReturn,
    witness: Witness,
    found: Findings,
    frame: Any,
    sizes: Sizes,
    notes: Any,
) -> Product:
    actions = result.frame_exec_strategy.cur_action, result.frame_exec_strategy.recursive_action
    product = Product(None, None, {}, {}, (int(actions[0]), int(actions[1])), sizes, notes)
    if result.guarded_code is None:
        return product
    for name in witness.output.installed_globals - found.installed.keys():
        value = frame.f_globals[name]
        if name.startswith("__compiled_fn"):
            product.graphs[name] = _without_wrappers(value)
        elif name.startswith("__resume_at"):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            codes = (each for each in (value.__code__, *held) if id(each) in witness.resumes)
            product.resumes[name] = witness.resumes[id(next(codes))]
        else:
            raise Uncacheable(f"no path leads to what Dynamo calls {name}")
    guards = StoredGuards.of(witness.guards, witness.output)
    return dataclasses.replace(product, code=result.guarded_code.code, guards=guards)


def _without_wrappers(graph: Any) -> Any:
    """Dynamo may switch subclasses off around a graph, as the graph does itself where needed."""
    graph = innermost_fn(graph)
    is_wrapped = getattr(graph, "__name__", "") == "_tf_disabled_wrapper"
    return graph.__closure__[0].cell_contents if is_wrapped else graph


def _resume(name: str, place: tuple[Any, ...], scope: dict[str, Any]) -> Any:
    """Dynamo generates the code again, and so knows it if it has to trace it after all."""
    code = ContinueExecutionCache.lookup(*place)
    make = partial(FunctionType, code, scope, name, None)
    return make if code.co_freevars else make()


def _distinct(folds: Sequence[Fold]) -> list[Fold]:
    return list({(id(e.function), by_name((e.args, e.kwargs))): e for e in folds}.values())


def _describe(result: Any) -> str:
    return Describer(lambda *_: 0, ()).describe(result, is_exact=True)  # type: ignore[arg-type,return-value]
