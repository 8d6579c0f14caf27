"""Which of the errors that an op can raise only on real data an `except` clause is waiting for."""

import builtins
import dis
import inspect
import operator
import re
import sys
from collections import ChainMap
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import chain
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Proxy, map_arg
from torch.utils._pytree import tree_leaves

from firesteel.capture.effects import is_custom_op
from firesteel.capture.nodes import call_block, calls_of, example_of, is_in_torch
from firesteel.semantics.aten_ops import op_behind, ops_named, takes

_MATCHES = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_ENDS_OF_NO_CLAUSE = ("RERAISE", "WITH_EXCEPT_START", "POP_TOP", "POP_EXCEPT", "SETUP_FINALLY")
_OPS_RAISE = (RuntimeError, IndexError, torch.linalg.LinAlgError)
_MEMORY_MESSAGE = re.compile(r"out ?of ?memory|\bOOM", re.IGNORECASE)
# These fail on an integer operand: an index, or a divisor of zero.
_CHECK_INTEGERS = (
    *(operator.getitem, operator.setitem),
    *(operator.floordiv, operator.ifloordiv, operator.mod, operator.imod),
    *ops_named("floor_divide floor_divide_ remainder remainder_ fmod fmod_ div div_"),
)
# Besides these, every op checks the indices or the classes that it takes.
_CHECK_VALUES = (
    *(F.cross_entropy, getattr(F, "linear_cross_entropy", F.cross_entropy), torch._assert),
    *(torch._check, torch._check_index, torch._check_value, torch._check_tensor_all),
    *map(op_behind, filter(callable, vars(torch.linalg).values())),
    *ops_named(
        "one_hot binary_cross_entropy cholesky cholesky_solve _linalg_check_errors "
        "cholesky_inverse inverse pinverse multinomial bincount repeat_interleave masked_scatter "
        "masked_scatter_ _assert_async _assert_scalar normal bernoulli bernoulli_ poisson"
    ),
)


class Catch(IntEnum):
    NOTHING = 0
    ANYTHING = 1  # a lack of memory too, though nothing says that it is meant
    MEMORY = 2
    VALUES = 3  # an error in the op's operands


def what_is_caught(target: Any, arguments: Sequence[Any], tx: Any) -> Catch:
    """`tx` is Dynamo's translator of one frame, at the line that leads to the op."""
    caught = [_classes(name, tx) for name in _caught_by_line(tx.f_code).get(tx.lineno, ())]
    catches_ops = any(issubclass(error, tuple(caught)) for error in _OPS_RAISE)
    if catches_ops and _checks(target, arguments):
        return Catch.VALUES
    if not issubclass(torch.OutOfMemoryError, tuple(caught)):
        return Catch.NOTHING
    # A lack of memory is often told from other errors by its class, or by its message.
    texts = [constant for constant in tx.f_code.co_consts[1:] if isinstance(constant, str)]
    is_meant = torch.OutOfMemoryError in tree_leaves(caught)
    return Catch.MEMORY if is_meant or any(map(_MEMORY_MESSAGE.search, texts)) else Catch.ANYTHING


def _classes(dotted_name: str, tx: Any) -> tuple[type, ...]:
    """What a clause's expression stands for. One that cannot be told may catch anything."""
    first, *attributes = dotted_name.split(".")
    found = ChainMap(tx.f_locals, tx.f_globals, vars(builtins)).get(first)
    for attribute in attributes:
        found = inspect.getattr_static(found, attribute, None)
    classes = found if type(found) is tuple else (found,)
    is_known = all(issubclass(type(each), type) for each in classes)
    return classes if is_known else (Exception, torch.OutOfMemoryError)


def _checks(target: Any, arguments: Sequence[Any]) -> bool:
    """Whether an op can fail on the values of its tensors."""
    if target is call_block:
        graph = arguments[0].tracer.output_graph
        ops = calls_of(graph.nn_modules[arguments[0].node.target].graph)
        as_proxy: Any = Proxy
        return any(_checks(each.target, map_arg(each.args, as_proxy)) for each in ops)
    if (op := op_behind(target)) in _CHECK_INTEGERS:
        operands = [example_of(a.node) for a in tree_leaves(arguments[1:2]) if isinstance(a, Proxy)]
        return any(torch.is_tensor(value) and not value.is_floating_point() for value in operands)
    indexes = takes(op, "index", "indices", of_type="Tensor") or takes(op, "ignore_index")
    return indexes or op in _CHECK_VALUES or is_custom_op(target)


@lru_cache(maxsize=4096)
def _caught_by_line(code: CodeType) -> dict[int, set[str]]:
    """The names in the `except` clauses that guard each line. torch's own only tidy up."""
    if is_in_torch(code.co_filename):
        return {}
    guards = _guarded_ranges(code)
    if not guards:
        return {}
    instructions = list(dis.get_instructions(code))
    names = {handler: _clauses_at(instructions, handler) for _, handler in guards}

    def caught_at(offset: int, seen: frozenset[int]) -> set[str]:
        """What a handler does not catch, it raises again from its own place."""
        handlers = {handler for span, handler in guards if offset in span} - seen
        return set().union(*(names[h] | caught_at(h, seen | handlers) for h in handlers))

    caught: dict[int, set[str]] = {}
    for start, _, line in code.co_lines():
        if line is not None:
            caught.setdefault(line, set()).update(caught_at(start, frozenset()))
    return caught


def _guarded_ranges(code: CodeType) -> list[tuple[range, int]]:
    """Ranges of offsets, each with the offset of its handler."""
    if sys.version_info >= (3, 11):
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        return [(range(entry.start, entry.end), entry.target) for entry in entries]
    setups = (step for step in dis.get_instructions(code) if step.opname == "SETUP_FINALLY")
    return [(range(step.offset, step.argval), step.argval) for step in setups]


def _clauses_at(instructions: Sequence[dis.Instruction], offset: int) -> set[str]:
    """Each clause loads its types, matches them and, failing that, jumps to the next clause."""
    names: set[str] = set()
    loaded: list[str] = []
    steps = iter(step for step in instructions if step.offset >= offset)
    for step in steps:
        if step.opname == "LOAD_ATTR":
            loaded[-1] += f".{step.argval}"
        elif step.opname.startswith("LOAD_"):
            loaded.append(str(step.argval))
        elif step.opname in _MATCHES:
            jump = next(each for each in chain([step], steps) if "JUMP" in each.opname)
            return names.union(loaded, _clauses_at(instructions, jump.argval))
        elif step.opname == "POP_TOP" and not loaded:
            return {"BaseException"}
        elif step.opname in _ENDS_OF_NO_CLAUSE:
            break  # This handler belongs to a `with` or a `finally`.
    return names
