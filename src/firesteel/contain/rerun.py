"""A frame is run again as Python if it turns out to share other cells than it was compiled for, or
if its graph has run out of memory, for its handlers to see that.

Dynamo's code calls the graph before it changes anything else. So once the graph's own writes and
draws are undone, it is as if the frame had not begun.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo.convert_frame import output_codes
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import orig_code_map
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from firesteel.capture.effects import effects_of, is_custom_op, written_by
from firesteel.capture.modes import Modes
from firesteel.capture.nodes import GraphFunction, calls_of, example_of, placeholders_of
from firesteel.compat.dynamo import graph_behind
from firesteel.contain.errors import OUT_OF_MEMORY
from firesteel.contain.snapshot import Snapshot
from firesteel.ir.origin import Origin
from firesteel.reporting.journal import Journal
from firesteel.semantics.closures import OtherSharing, expect_sharing
from firesteel.semantics.handlers import Handlers
from firesteel.semantics.rules import EagerRule

_MOST_COPIED = 64 << 20  # bytes of the inputs that a graph writes to. They are copied at each call.
# The CPU's allocator, and a GPU's libraries, raise a plain `RuntimeError`.
_NO_MEMORY = re.compile(r"out of memory|n.t allocate|not enough memory|ALLOC(ATION)?_FAILED")
_UNDONE = "firesteel_is_undone"  # on an error


def undoing(module: GraphModule) -> Callable[[GraphFunction], GraphFunction]:
    """What to put around a graph that is about to be compiled."""
    if not (handlers := Handlers.around_this_graph()):
        return lambda graph: graph
    effects, fakes = effects_of(module), list(map(example_of, placeholders_of(module.graph)))
    written = [fakes[position] for position in effects.written]
    if not effects.is_repeatable or _has_effects_alone(module) or not _are_small(written):
        handlers.cannot_rerun()
        return lambda graph: graph
    # One input from each device says whose generators to save.
    devices = {each.device: n for n, each in enumerate(fakes) if isinstance(each, torch.Tensor)}
    watched, modes = (*effects.written, *devices.values()), Modes.current()
    return lambda graph: _Undoing(graph, watched, len(written), modes).run


def _has_effects_alone(module: GraphModule) -> bool:
    custom = (node for node in calls_of(module.graph) if is_custom_op(node.target))
    return any(example_of(node) is None and not written_by(node) for node in custom)


def _are_small(fakes: Sequence[Any]) -> bool:
    if free_unbacked_symbols(list(fakes)):
        return False
    counts = (getattr(getattr(e.numel(), "node", None), "hint", e.numel()) for e in fakes)
    return sum(n * each.itemsize for n, each in zip(counts, fakes, strict=True)) <= _MOST_COPIED


@dataclass
class _Undoing:
    graph: GraphFunction
    watched: tuple[int, ...]  # positions of inputs, those that are written to first
    written_count: int
    modes: Modes

    def run(self, *inputs: Any) -> Sequence[Any]:
        watched, before = [inputs[position] for position in self.watched], None
        try:
            before = Snapshot(watched, range(self.written_count))
            return self.graph(*inputs)
        except Exception as error:
            if isinstance(error, OUT_OF_MEMORY) or _NO_MEMORY.search(str(error)):
                if before is not None:
                    before.restore(watched)
                self.modes.restore()
                setattr(error, _UNDONE, True)
            raise


def with_rerun(compiled: CodeType, frame: Any, journal: Journal) -> CodeType:
    """Code to take the place of what Dynamo has made of a frame."""
    names = (name for name in compiled.co_names if name.startswith("__compiled_fn"))
    graphs = (graph_behind(frame.f_globals[name]) for name in names)
    can_undo = any(isinstance(getattr(each, "__self__", None), _Undoing) for each in graphs)
    if not can_undo and expect_sharing.__name__ not in compiled.co_names:
        return compiled
    original: CodeType = frame.f_code
    place = Origin("", original.co_name, original.co_filename, original.co_firstlineno)

    @torch.compiler.disable
    def rerun(rule: EagerRule, home: Any, args: Any, named: Any) -> Any:
        rule.fire(journal, place)
        return FunctionType(original, home.__globals__, closure=home.__closure__)(*args, **named)

    def run(home: Any, args: Any, named: Any) -> Any:
        function = FunctionType(compiled, home.__globals__, closure=home.__closure__)
        try:
            return function(*args, **named)
        except OtherSharing:
            rule = EagerRule.OTHER_SHARING
        except Exception as error:
            if not vars(error).pop(_UNDONE, False):
                raise
            rule = EagerRule.NO_MEMORY
        return rerun(rule, home, args, named)  # Only now has the error let go of its tensors.

    skip_code(run.__code__)
    skip_code(compiled)
    code = _forwarding(original, run)
    orig_code_map[code] = original
    output_codes.add(code)
    return code


def _forwarding(code: CodeType, target: Callable[..., Any]) -> CodeType:
    """Code that gives `target` its arguments, after a function that has its globals and closure.

    Dynamo copies a frame's variables into the new code's by position, so it has as many of each
    kind. Their own names need not be Python's, and these sort as those stand.
    """
    cells = {name: f"cell{n:05}" for n, name in enumerate(code.co_cellvars)}
    frees = "".join(f"free{n:05}, " for n in range(len(code.co_freevars)))
    names = iter(cells.get(name, f"local{n}") for n, name in enumerate(code.co_varnames))
    given = [next(names) for _ in range(code.co_argcount)]
    keys = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    by_key = {key: next(names) for key in keys}
    more = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    more_named = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    star = more or ["*"] * bool(keys)
    parameters = [*given, *star, *by_key.values(), *more_named]
    others = [*names, *(each for each in cells.values() if each not in ", ".join(parameters))]
    named = [*(f"{key!r}: {name}" for key, name in by_key.items()), *more_named]
    source = f"""
def outer({frees}):
    def forward({", ".join(parameters)}):
        {" = ".join([*others, "call"])} = "target"
        lambda: [{", ".join(cells.values())}]
        return call(lambda: [{frees}], [{", ".join([*given, *more])}], {{{", ".join(named)}}})
    return forward.__code__
"""
    scope: dict[str, Any] = {}
    exec(compile(source, "<firesteel>", "exec"), scope)
    made: CodeType = scope["outer"](*code.co_freevars)
    constants = tuple(target if each == "target" else each for each in made.co_consts)
    return made.replace(co_consts=constants, co_name=code.co_name)
