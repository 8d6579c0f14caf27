"""Watches Dynamo trace one call of a block, for all that guards do not say.

That is the state which the trace itself has made or changed, and how integers are used. The methods
that take an `original` are rows of `compat/patches.py`.
"""

import dis
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    NestedUserFunctionVariable,
    TupleVariable,
    UnspecializedNNModuleVariable,
    UserFunctionVariable,
)
from torch.fx import Node

from firesteel.capture.blocks.sources import is_under
from firesteel.capture.blocks.variables import (
    Index,
    Integer,
    Variable,
    by_source,
    is_a,
    is_integer,
    parts_of,
    with_parts,
)
from firesteel.capture.nodes import example_of
from firesteel.compat.patching import Original, configured

# These hand a value on without looking into it.
_PASSING = (
    *("STORE_FAST", "STORE_DEREF", "LOAD_FAST", "LOAD_DEREF", "POP_TOP", "RETURN_", "IS_OP"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "SWAP", "ROT_", "DUP_"),
)
# These take a container apart, and hand on its items.
_UNPACKING = ("LIST_", "DICT_", "UNPACK_", "CALL_INTRINSIC_1")
_PEEKING = ("JUMP_IF_", "GET_LEN", "MATCH_")
_INLINED = (UserFunctionVariable, NestedUserFunctionVariable, UnspecializedNNModuleVariable)
_INDEXABLE = (ListVariable, TupleVariable, ConstDictVariable)
_OPERATORS: dict[str, Callable[..., Any]] = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    ">": operator.gt, ">=": operator.ge, "+": operator.add, "-": operator.sub,
    "*": operator.mul, "//": operator.floordiv, "%": operator.mod, "[]": operator.getitem,
    "+=": operator.add, "BINARY_SUBSCR": operator.getitem, "STORE_SUBSCR": operator.setitem,
    "BINARY_ADD": operator.add, "BINARY_SUBTRACT": operator.sub, "BINARY_MODULO": operator.mod,
}  # fmt: skip


@dataclass(frozen=True)
class Touch:
    """An object's attributes were first used. The trace had set those with these names by then."""

    owner: Variable
    names: frozenset[str]


@dataclass(frozen=True)
class Attribute:
    """One that the trace has set was read, or written."""

    owner: Variable
    name: str
    value: Variable
    how: tuple[Any, ...] = ()  # by `setattr`, or straight into its `__dict__`


@dataclass(frozen=True)
class Step:
    """Python's work on an `Index`, which can be done again for another."""

    function: Callable[..., Any]
    operands: tuple[Variable, ...]
    result: Variable


class Recording:
    def __init__(self, tx: Any, module: Variable, call: Sequence[Variable]) -> None:
        self.output, self.module, self.call = tx.output, module, call
        self.reads: list[Touch | Attribute | Step] = []
        self.writes: list[Attribute | Step] = []
        self.looked_into: dict[int, Variable] = {}
        self.fetched: list[tuple[Sequence[Variable], Variable]] = []  # each with its holders
        self.mutated: list[Variable] = []
        self.has_own_float = False  # that is symbolic
        self.integers: list[Variable] = []
        self.older = {id(each) for each in tx.output.side_effects.id_to_variable.values()}
        self.versions = {id(fake): fake._version for fake in _fakes_in(tx.output.graph.nodes)}
        self._last = next(iter(reversed(tx.output.graph.nodes)), None)
        self._touched: set[int] = set()
        self._written: set[tuple[int, str]] = set()
        self._step_count, self._explained = 0, None
        cached = by_source(tx.output).items()
        own = (each for source, each in cached if self._is_own(source))
        for variable, _ in with_parts([*call, *own]):
            self._follow(variable)

    @property
    def nodes(self) -> list[Node]:
        made = []
        for node in reversed(self.output.graph.nodes):
            if node is self._last or node.op == "placeholder":
                break
            made.append(node)
        return made[::-1]

    def finish(self) -> list[Variable]:
        """Gives the integers whose values never mattered."""
        free: list[Variable] = [each for each in self.integers if type(each) is Index]
        for each in free:
            each.__class__ = Integer
        return free

    def inline(self, original: Original, tx: Any) -> Variable:
        tx.step = partial(self._step, type(tx).step, tx)
        try:
            return original(tx)
        finally:
            del tx.step

    def _step(self, original: Original, tx: Any) -> Any:
        if tx.instruction_pointer is None:
            return original(tx)
        instruction, before = tx.instructions[tx.instruction_pointer], [*tx.stack]
        self._step_count += 1
        if function := _function_of(instruction, before):
            return self._explain(original, tx, *function)
        count, name = self._step_count, instruction.opname
        goes_on = original(tx)
        if name.startswith(_PASSING) or name.endswith("_NONE"):
            return goes_on
        kept = 0
        for old, new in zip(before, tx.stack, strict=False):
            if old is not new:
                break
            kept += 1
        taken = before[-1:] if name.startswith(_PEEKING) else before[kept:]
        is_call = name.startswith("CALL") and any(is_a(f.unwrap(), _INLINED) for f in taken[:2])
        is_inlined = is_call and self._step_count > count
        if name.startswith(_UNPACKING) or (is_inlined and name == "CALL_FUNCTION_EX"):
            self._look_into(each.unwrap() for each in taken)
        elif not is_inlined:
            self._look_into(each for each, _ in with_parts(taken))
        if self._step_count == count and (taken or name == "LOAD_GLOBAL"):
            self.fetched += [(taken, each) for each in tx.stack[kept:] if each.source]
        return goes_on

    def has_pending(
        self, original: Original, effects: Any, owner: Any, *rest: Any, **more: Any
    ) -> Any:
        self._touch(owner)
        return original(effects, owner, *rest, **more)

    def load_attr(self, original: Original, effects: Any, *load: Any, **more: Any) -> Any:
        owner, name, *_ = load
        self._touch(owner)
        value = original(effects, *load, **more)
        if (id(owner.unwrap()), name) not in self._written:
            self.reads.append(Attribute(owner.unwrap(), name, value))
            self._follow(value.unwrap())
        return value

    def store_attr(self, original: Original, effects: Any, *store: Any, **more: Any) -> None:
        owner, name, value, *how = *store, *more.values()
        self._touch(owner)
        original(effects, *store, **more)
        self._written.add((id(owner.unwrap()), name))
        self.writes.append(Attribute(owner.unwrap(), name, value, tuple(how[:1])))

    def mutation(self, original: Original, effects: Any, variable: Any, *rest: Any) -> Any:
        if variable is not self._explained:
            self.mutated.append(variable)
        return original(effects, variable, *rest)

    def wrap(self, original: Original, builder: Any, value: Any) -> Variable:
        variable = original(builder, value)
        self._follow(variable)
        return variable

    def wrap_symfloat(self, original: Original, builder: Any, value: float) -> Variable:
        """Under `dynamic=True`, a layer's own floats are constants until one changes."""
        is_own = self._is_own(builder.source)
        with configured({"dynamo.assume_static_by_default": True} if is_own else {}):
            variable = original(builder, value)
        self.has_own_float |= is_own and not is_a(variable, ConstantVariable)
        return variable

    def _is_own(self, source: Any) -> bool:
        return is_under(source, self.module.source.name)

    def _follow(self, variable: Variable) -> None:
        is_plain = type(variable) is Integer and is_integer(variable)
        if is_plain and not any(variable is each for each in self.integers):
            variable.__class__ = Index
            self.integers.append(variable)

    def _touch(self, owner: Variable) -> None:
        if id(owner := owner.unwrap()) not in self._touched:
            self._touched.add(id(owner))
            names = self.output.side_effects.store_attr_mutations.get(owner, ())
            self.reads.append(Touch(owner, frozenset(names)))

    def _look_into(self, variables: Any) -> None:
        for variable in variables:
            if id(variable) not in self.looked_into and len(parts_of(variable).facts) > 1:
                self.looked_into[id(variable)] = variable

    def _explain(
        self, step: Original, tx: Any, function: Callable[..., Any], operands: Sequence[Variable]
    ) -> Any:
        """Let an instruction see its indices as constants, and note what it made of them."""
        indices: list[Variable] = [each for each in operands if type(each) is Index]
        for each in indices:
            each.__class__ = Integer
        following, self._explained = tx.instruction_pointer + 1, operands[0]
        try:
            goes_on = step(tx)
        finally:
            self._explained = None
        if not goes_on or tx.instruction_pointer != following:  # It has raised an error.
            self._look_into(operands)
            return goes_on
        for each in indices:
            each.__class__ = Index
        if function is operator.setitem:
            self.writes.append(Step(function, tuple(operands[:2]), operands[2]))
            return goes_on
        if function is not operator.getitem and is_integer(tx.stack[-1].unwrap()):
            tx.stack[-1] = Integer(vars(tx.stack[-1].unwrap())["value"])
            self._follow(tx.stack[-1])
        stores = [w for w in self.writes if type(w) is Step and w.operands[0] is operands[0]]
        if not stores:
            self.reads.append(Step(function, tuple(operands), tx.stack[-1]))
        elif function is len or any(each.operands[1] is not operands[1] for each in stores):
            self.mutated.append(operands[0])
        return goes_on


def _function_of(instruction: Any, stack: Sequence[Variable]) -> tuple[Any, list[Variable]] | None:
    """What the instruction does, and to what, if it is one that a `Step` can stand for."""
    name = instruction.opname
    if name in ("CALL", "CALL_FUNCTION") and instruction.arg == 1:
        callees = (each.realize() for each in stack[-3 if name == "CALL" else -2 : -1])
        if any(is_a(each, BuiltinVariable) and each.fn is len for each in callees):
            return (len, [held]) if is_a(held := stack[-1].realize(), _INDEXABLE) else None
        return None
    if name == "BINARY_OP":
        name = dis._nb_ops[instruction.arg][1]  # type: ignore[attr-defined]
    function = _OPERATORS.get(instruction.argval if name == "COMPARE_OP" else name)
    if function is None:
        return None
    first, second = (each.realize() for each in stack[-2:])
    if function in (operator.getitem, operator.setitem):
        if type(second) is not Index or type(first) not in _INDEXABLE:
            return None
        return function, [first, second, *(stack[-3:-2] if function is operator.setitem else ())]
    if Index in (type(first), type(second)) and is_integer(first) and is_integer(second):
        return function, [first, second]
    return None


def _fakes_in(nodes: Any) -> list[torch.Tensor]:
    values = map(example_of, nodes)
    return [each for each in values if isinstance(each, torch.Tensor) and not each.is_inference()]
