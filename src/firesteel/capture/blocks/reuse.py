"""Where Dynamo calls a module: the first of its kind is recorded, and the others replayed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.variables import UnspecializedNNModuleVariable

from firesteel.capture.blocks.calls import Block
from firesteel.capture.blocks.census import Census, Form
from firesteel.capture.blocks.recording import Recording
from firesteel.capture.blocks.sources import lineage, name_of, value_at
from firesteel.capture.blocks.template import Template
from firesteel.capture.blocks.variables import Unlike, Variable, is_a, with_parts
from firesteel.capture.modes import Modes, attention_order
from firesteel.compat.patches import Scope
from firesteel.compat.patching import Original, applied
from firesteel.reporting.journal import Journal

# A call costs about as much as tracing this many ops.
_FEWEST_OPS = 6
# After this many recordings in a row that served no other call, the blocks are taken to differ.
_MOST_MISSES = 6


@dataclass
class _Kind:
    templates: list[tuple[object, Template]] = field(default_factory=list)  # each with its context
    misses: int = 0


class Reuse:
    """For one attempt at a frame. The `call_` methods are rows of `compat/patches.py`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.has_recorded = self._is_recording = False
        self._output: Any = None
        self._census = Census()
        self._kinds: dict[Form, _Kind] = defaultdict(_Kind)

    def call_module(self, original: Original, module: Variable, tx: Any, *call: Any) -> Variable:
        return self._call(original, module, tx, call, module)

    def call_method(self, original: Original, method: Variable, tx: Any, *call: Any) -> Variable:
        is_forward = method.get_function().__name__ == "forward"
        owner = method.self_args()[0].unwrap() if is_forward else None
        return self._call(original, method, tx, call, owner)

    def call_checkpoint(self, original: Original, op: Variable, tx: Any, *call: Any) -> Variable:
        """What is checkpointed is the module, its method, or a function that holds it."""
        held = [each.realize() for each in call[0][:1]]
        cells = tx.output.side_effects.store_attr_mutations
        held += [v for each, _ in with_parts(held) for v in cells.get(each, {}).values()]
        modules = (e for e, _ in with_parts(held) if is_a(e, UnspecializedNNModuleVariable))
        return self._call(original, op, tx, call, next(modules, None))

    def _call(self, trace: Original, callee: Variable, tx: Any, call: Any, module: Any) -> Variable:
        args, named = call
        kind = self._kind_of(tx, module)
        if kind is None:
            return trace(callee, tx, args, named)
        given = [module, callee, *args, *named.values()]
        context = _context(tx), len(args), tuple(named)
        block = Block.of(type(module.value))
        reason = "it runs under other modes, or takes other arguments"
        for template in [each for known, each in reversed(kind.templates) if known == context]:
            try:
                result = template.replay(tx, given)
            except Unlike as difference:
                reason = str(difference)
            else:
                kind.misses = 0
                return result
        if kind.templates:
            block.note_retrace(self._journal, reason)
        kind.misses += 1
        return self._record(lambda: trace(callee, tx, args, named), tx, given, kind, block, context)

    def _record(
        self,
        trace: Callable[[], Variable],
        tx: Any,
        given: Sequence[Variable],
        kind: _Kind,
        block: Block,
        context: tuple[object, ...],
    ) -> Variable:
        recording, effects = Recording(tx, given[0], given), _other_effects(tx)
        self.has_recorded = self._is_recording = True
        try:
            with applied(Scope.RECORDING, recording):
                result = trace()
            if sum(_op_count(node, tx.output) for node in recording.nodes) < _FEWEST_OPS:
                kind.misses = _MOST_MISSES
            elif recording.has_own_float:
                kind.misses = _MOST_MISSES  # Dynamo must see each block's, to find that it changes.
                raise Unlike("a float of its own changes from call to call")
            elif (_context(tx), _other_effects(tx)) != (context[0], effects):
                raise Unlike("it changes a mode or a global, or adds a hook for gradients")
            else:
                kind.templates.append((context, Template(recording, result, block)))
        except Unlike as refusal:
            block.note_retrace(self._journal, str(refusal))
        except exc.Unsupported:
            block.note_retrace(self._journal, "it has a graph break")
            raise
        finally:
            self._is_recording = False
            recording.finish()
        return result

    def _kind_of(self, tx: Any, module: Variable) -> _Kind | None:
        output = tx.output
        if self._is_recording or not output.is_root_tracer() or output.export:
            return None
        if not is_a(module, UnspecializedNNModuleVariable) or not name_of(module.source):
            return None
        if torch._C._are_functorch_transforms_active() or torch._dynamo.config.nested_graph_breaks:
            return None
        if output is not self._output:  # Dynamo has started again.
            self._output = output
            self._kinds.clear()
        if not self._census.knows(module.value):
            holders = [value_at(each, output) for each in lineage(module.source)]
            for holder in reversed([module.value, *holders]):
                if isinstance(holder, torch.nn.Module | list | tuple):
                    self._census.count(holder)
                    if self._census.knows(module.value):
                        break
        form = self._census.block_form(module.value)
        return self._kinds[form] if form and self._kinds[form].misses < _MOST_MISSES else None


def _context(tx: Any) -> object:
    """The state, outside any object, that tracing an op can depend on."""
    functions, effects = tx.symbolic_torch_function_state, tx.output.side_effects
    attention = torch.backends.cuda
    return (
        Modes.current(),
        (torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()),
        (torch.autograd.forward_ad._current_level, torch.get_deterministic_debug_mode()),
        (attention.flash_sdp_enabled(), attention.mem_efficient_sdp_enabled()),
        (attention.math_sdp_enabled(), attention.cudnn_sdp_enabled()),
        attention_order(),
        (functions.torch_function_subclass_enabled, functions.torch_function_mode_enabled),
        list(functions.mode_stack),
        list(tx.symbolic_stream_state.cur_stream_stack),
        [effects.id_to_variable.get(id(each)) for each in tx.symbolic_globals.values()],
        dict(torch.fx.traceback.get_current_meta().get("custom", {})),
    )


def _other_effects(tx: Any) -> object:
    output = tx.output
    return (
        len(output.side_effects.tensor_hooks),
        len(output.backward_state),
        len(output.random_calls),
    )


def _op_count(node: Any, output: Any) -> int:
    held = output.nn_modules.get(node.target) if node.op == "get_attr" else None
    return len(held.graph.nodes) if isinstance(held, torch.fx.GraphModule) else 1
