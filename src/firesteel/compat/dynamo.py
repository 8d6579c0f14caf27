"""The parts of Dynamo that its releases spell in different ways."""

from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, decorators, exc, types
from torch._dynamo import source as sources
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode
from torch._dynamo.utils import orig_code_map
from torch._guards import CompileId

from firesteel.compat.releases import RELEASE

# What each of Dynamo's wrappers calls the next.
INNER = "_torchdynamo_orig_backend" if RELEASE >= (2, 9) else "_torchdynamo_orig_callable"
# The caller of a function that is disabled, though not what it calls.
DISABLING_CALLER = decorators._nonrecursive_disable_wrapper_code if RELEASE >= (2, 8) else None

Verdict = Any  # what Dynamo's callback makes of a frame


def unimplemented(kind: str, reason: str) -> NoReturn:
    """Break the graph."""
    if RELEASE < (2, 10):
        exc.unimplemented(f"{kind}\n  Explanation: {reason}")  # type: ignore[call-arg]
    exc.unimplemented(gb_type=kind, context="", explanation=reason, hints=[])


def source_name(source: Any) -> str:
    return source.name if RELEASE >= (2, 10) else source.name()


def value_at(builder: Any, source: Any) -> Any:
    """`builder` builds guards."""
    return builder.get(source if RELEASE >= (2, 10) else source.name())


def is_exempt_from_guards(source: Any) -> bool:
    return RELEASE >= (2, 9) and sources.is_from_skip_guard_source(source)


def owner_and_name(called: Any) -> tuple[Any, str | None]:
    """Of the variable for a built-in method."""
    known = vars(called.realize())
    name = known.get("name") or known.get("method_name")
    return known.get("obj"), name or getattr(known.get("descriptor"), "__name__", None)


def add_guard(
    add: Callable[..., None], test: Callable[[Any], bool], text: str, stack: Any = None
) -> None:
    """`add` is a guard manager's `add_lambda_guard`, or one of its kin."""
    add(test, [text], *([stack] if RELEASE >= (2, 11) else []))


def graph_behind(called: Any) -> Any:
    """What a backend gave, from what Dynamo's code calls for it."""
    graph: Any = innermost_fn(called)
    # Dynamo may switch subclasses off around a graph, as the graph does itself.
    if getattr(graph, "__name__", "") == "_tf_disabled_wrapper":
        return graph.__closure__[0].cell_contents
    return graph


def guarded_code_of(verdict: Verdict) -> Any:
    if RELEASE >= (2, 7):
        return verdict.guarded_code
    return verdict if isinstance(verdict, GuardedCode) else None


def no_more_compiles() -> Verdict:
    """The code runs as Python, and what it calls is compiled. From torch 2.7 on, what was compiled
    for it earlier stays in use."""
    if RELEASE < (2, 7):
        return None
    strategy = types.FrameExecStrategy(types.FrameAction.RUN_ONLY, types.FrameAction.DEFAULT)
    return types.ConvertFrameReturn(frame_exec_strategy=strategy)


def python_this_once(code: CodeType) -> Verdict:
    if RELEASE >= (2, 7):
        return types.ConvertFrameReturn(frame_exec_strategy=_skip_all(), apply_to_code=False)
    # Every other verdict is for good. New code is run before its guards are first asked.
    guards: Any = GuardManagerWrapper()
    add_guard(guards.root.add_lambda_guard, lambda _: False, "the last call raised an error")
    guards.id_matched_objs, guards.closure_vars, guards.global_scope = {}, {}, {"G": {}}
    convert_frame.output_codes.add(copy := code.replace())
    orig_code_map[copy] = code
    return GuardedCode(copy, guards, CompileId(0, 0))  # type: ignore[call-arg]


def uncompiled(function: Any) -> Any:
    """With all that it calls. Unlike `disable`, this costs a call nothing from torch 2.7 on."""
    if RELEASE < (2, 7):
        return decorators.disable(function)
    eval_frame.set_code_exec_strategy(function.__code__, _skip_all())
    return function


def _skip_all() -> Any:
    return types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
