"""Dynamo's guards across processes: what each looks at, and how to build them anew.

A guard is built from the value that it finds. So once those are known to be as they were, the
same list of guards gives the same checks, on this process's own addresses.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager, _get_closure_vars
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import NNModuleSource, is_from_optimizer_source, is_from_skip_guard_source
from torch._dynamo.utils import get_torch_function_mode_stack
from torch._guards import Guard, GuardsSet, Source
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, is_concrete_int
from torch.utils._ordered_set import OrderedSet

from firesteel.cache.uncacheable import Uncacheable
from firesteel.capture.blocks.sources import subject_of

TENSOR, WEIGHT, IDENTITY, EXACT = "tensor", "weight", "identity", "exact"

# For each kind of guard: what it takes from the value at `{0}` as it is built, and how to compare.
_TYPE, _LENGTH, _KEYS = ("type({0})", None), ("len({0})", None), ("[*{0}]", None)
_VALUE, _IDENTITY = ("{0}", EXACT), ("{0}", IDENTITY)
_OBSERVED: dict[str, Sequence[tuple[str, str | None]]] = {
    "TENSOR_MATCH": [("{0}", TENSOR)],
    "WEIGHT_MATCH": [("{0}", WEIGHT)],
    "TYPE_MATCH": [_TYPE],
    "HASATTR": [("hasattr({0}, {attr!r})", None)],
    "SEQUENCE_LENGTH": [_TYPE, _LENGTH],
    "EMPTY_NN_MODULE_HOOKS_DICT": [_LENGTH],
    "DICT_KEYS_MATCH": [("[*dict.keys({0})]", None)],
    "DICT_VERSION": [("sorted(map(str, {0}))", None)],
    "TUPLE_ITERATOR_LEN": [_TYPE, ("___tuple_iterator_len({0})", None)],
    "RANGE_ITERATOR_MATCH": [_TYPE, ("___normalize_range_iter({0})", None)],
    "TENSOR_SUBCLASS_METADATA_MATCH": [("{0}.__tensor_flatten__()[1]", EXACT)],
    "DISPATCH_KEY_SET_MATCH": [("{0}.raw_repr()", None)],
    "COW_TENSOR_MATCH": [("torch._C._is_cow_tensor({0})", None)],
    **dict.fromkeys(
        "MAPPING_KEYS_CHECK ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH".split(), (_KEYS,)
    ),
    **dict.fromkeys(
        "EQUALS_MATCH CONSTANT_MATCH BOOL_MATCH NONE_MATCH DTENSOR_SPEC_MATCH".split(), (_VALUE,)
    ),
    **dict.fromkeys(
        "ID_MATCH FUNCTION_MATCH CLASS_MATCH MODULE_MATCH CLOSURE_MATCH BUILTIN_MATCH "
        "FUNCTION_CODE_MATCH NATIVE_METHOD_MATCH".split(),
        (_IDENTITY,),
    ),
    # These bring all that they compare with, or take it from what the frame's key holds.
    **dict.fromkeys(
        "NOT_PRESENT_IN_GENERIC_DICT DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS "
        "NOT_NONE_MATCH WEAKREF_ALIVE DUPLICATE_INPUT SHAPE_ENV PYTHON_CONDITION NO_TANGENT_MATCH "
        "LIKE_FIRST_INSTANCE SHARES_AS_FIRST_INSTANCE DUAL_LEVEL AUTOGRAD_SAVED_TENSORS_HOOKS "
        "GRAD_MODE DETERMINISTIC_ALGORITHMS GLOBAL_STATE TORCH_FUNCTION_STATE DEFAULT_DEVICE "
        "FSDP_TRAINING_STATE FX_ANNOTATION FUNCTORCH_STACK_MATCH".split(),
        (),
    ),
}
# A guard that Dynamo drops does not check anything itself.
_IF_WAIVED = {
    "NOT_PRESENT_IN_GENERIC_DICT": [("{attr!r} in vars({0})", None)],
    **{
        f"{kind}_{test}": [("{key!r} in {0}", None)]
        for kind in ("DICT", "SET")
        for test in ("CONTAINS", "NOT_CONTAINS")
    },
}


def observations(
    guards: Iterable[Guard], ordered: Collection[Source]
) -> Iterator[tuple[Source, str, str | None]]:
    """Each with its source, its path, and how to compare. In `ordered`, the keys' order counts."""
    for guard in guards:
        source, kind = guard.originating_source, guard.create_fn_name()
        if kind not in _OBSERVED or is_from_optimizer_source(source):
            raise Uncacheable(f"a guard of the kind {kind} on {guard.name} cannot be checked")
        subject, given = subject_of(guard).name, getattr(guard.create_fn, "keywords", {})
        if subject != guard.name:
            attribute = source.base if isinstance(source, NNModuleSource) else source
            given = {"attr": getattr(attribute, "member", "__code__")}
        is_waived = is_from_skip_guard_source(source)
        for path, how in _IF_WAIVED.get(kind, _OBSERVED[kind]) if is_waived else _OBSERVED[kind]:
            yield source, path.format(subject, **given), how
    for source in sorted(ordered, key=lambda each: each.name):
        yield source, f"[*{source.name}]", None


def conditions_in(guards: Iterable[Guard]) -> set[str]:
    """What tells two lists of guards apart, where all that they look at is the same."""
    found = set[str]()
    for guard in guards:
        given = getattr(guard.create_fn, "keywords", {}).values()
        if (kind := guard.create_fn_name()) == "SHAPE_ENV":
            found.update(guard.code_list or ())
        elif not _OBSERVED[kind]:
            plain = (each for each in given if isinstance(each, str | int | Source))
            texts = [getattr(each, "name", each) for each in plain]
            found.add(f"{kind} {guard.name.partition('__builtins_dict')[0]} {texts}")
    return found


@dataclass(frozen=True)
class StoredGuards:
    guards: Sequence[Guard]
    ordered: Sequence[Source]
    layouts: dict[Source, dict[str, list[int | None]]]  # None where a size is symbolic

    @staticmethod
    def of(guards: Sequence[Guard], output: Any) -> "StoredGuards":
        if output.aotautograd_guards:
            raise Uncacheable("tracing assumed something about how inputs overlap")
        kinds = "TENSOR_MATCH", "WEIGHT_MATCH"
        tensors = {each.originating_source for each in guards if each.create_fn_name() in kinds}
        layouts = {
            source: {
                part: [int(n) if is_concrete_int(n) else None for n in numbers]
                for part, numbers in output.input_source_to_sizes_strides[source].items()
            }
            for source in tensors
        }
        return StoredGuards(guards, list(output.guard_on_key_order), layouts)

    def build(self, frame: Any, hooks: Any, builtins_name: str) -> Any:
        state: dict[str, Any] = {
            "local_scope": frame.f_locals,
            "global_scope": frame.f_globals,
            "torch_function_mode_stack": get_torch_function_mode_stack(),
            "guard_on_key_order": set(self.ordered),
            "input_source_to_sizes_strides": self.layouts,
            "dual_level": torch.autograd.forward_ad._current_level,
            "functorch_layers": [],
            "current_device": torch.utils._device.CURRENT_DEVICE,
            "global_state_guard": torch._C._dynamo.guards.GlobalStateGuard(),
            "_guards": GuardsSet(OrderedSet(self.guards)),
            "_aotautograd_guards": [],
            "skip_guards_check": True,
            "name_of_builtins_dict_key_in_fglobals": builtins_name,
        }
        any_shapes: Any = True  # `SHAPE_ENV` has its conditions with it
        output = OutputGraphCommon(OutputGraphGuardsState(**state), shape_env=any_shapes)
        listeners = hooks.guard_fail_fn, hooks.guard_filter_fn
        return CheckFunctionManager(frame.f_code, output, None, *listeners).guard_manager


def reduced(guard: Guard) -> tuple[Any, ...]:
    """For pickle: only what a guard is built from."""
    create: Any = guard.create_fn
    if guard.create_fn_name() == "SHAPE_ENV":
        conditions = tuple(map(Expression, dict.fromkeys(guard.code_list or ())))
        create = partial(SHAPE_ENV, conditions=conditions)
    elif isinstance(create, partial) and "value" in create.keywords:
        create = create.func  # That is a tensor, which it has only to save time.
    return Guard, (guard.originating_source, create)


class Expression(str):
    """Python that may name Dynamo's own globals, which get other names when they are loaded."""


def SHAPE_ENV(builder: Any, _guard: Guard, conditions: Sequence[str]) -> None:
    if conditions:
        known = {**SYMPY_INTERP, **_get_closure_vars()}
        builder.add_python_lambda_leaf_guard_to_root([*conditions], [*conditions], known)
