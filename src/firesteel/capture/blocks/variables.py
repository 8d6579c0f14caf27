"""Dynamo's variables: its stand-ins for the values of the program that it traces."""

from collections import deque
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    LazyVariableTracker,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationNew
from torch._guards import Source

from firesteel.compat.releases import RELEASE

Variable = Any
Integer: Any = type(ConstantVariable.create(0))  # In newer versions, a class of its own.

# Dynamo's own notes on a variable, which say nothing of its value.
_NOTES = frozenset(
    "source source_fn source_location cls_source nn_module_stack_source mutation_type proxy "
    "original_items should_reconstruct_all original_cache_hash base_cls_vt init_args dict_vt "
    "_looked_up_attrs _subobj_from_class attrs_directly_modifed_on_dict".split()
)


class Unlike(Exception):
    """A call would not trace as an earlier one did. The message says why."""


class Index(Integer):
    """An integer whose value has not mattered so far, such as the number of a layer.

    Whatever looks at the value makes an ordinary constant of it.
    """

    @property
    def value(self) -> int:
        self.__class__ = Integer
        return self.value

    @value.setter
    def value(self, value: int) -> None:
        self.__dict__["value"] = value

    def python_type(self) -> type:
        return int

    def is_python_constant(self) -> Any:
        return True

    def is_constant_none(self) -> bool:
        return False

    def clone(self, **changes: Any) -> Variable:
        self.__class__ = Integer
        return self.clone(**changes)


class Parts(NamedTuple):
    """What a variable is made of, at one moment."""

    facts: list[Any]
    children: list[Variable]


def is_a(variable: Variable, kinds: Any) -> bool:
    """Unlike `isinstance`, this does not realise a lazy variable, which would add guards."""
    return issubclass(type(variable), kinds)


def is_unread(variable: Variable) -> bool:
    return is_a(variable, LazyVariableTracker)


def is_integer(variable: Variable) -> bool:
    return is_a(variable, ConstantVariable) and type(vars(variable)["value"]) is int


def is_mutable_container(variable: Variable) -> bool:
    return is_a(variable, (ListVariable, ConstDictVariable))


def by_source(output: Any) -> dict[Source, Variable]:
    """All that the trace has made of values from outside."""
    made = output.variable_tracker_cache
    return dict(made) if RELEASE >= (2, 11) else {k.source: v for k, v in made.cache.items()}


def parts_of(variable: Variable) -> Parts:
    """An object's attributes are no parts: guards and Dynamo's side effects hold those."""
    parts = Parts([type(variable)], [])
    if is_a(variable, (LazyVariableTracker, TensorVariable, SymNodeVariable, ConstantVariable)):
        return parts
    is_new = isinstance(variable.mutation_type, AttributeMutationNew)
    is_instance = is_a(variable, UserDefinedObjectVariable) and (is_new or variable.source)

    def add(part: Any) -> None:
        if is_a(part, VariableTracker):
            parts.children.append(part.unwrap())
        elif type(part) in (list, tuple, deque):
            parts.facts.append(len(part))
            for item in part:
                add(item)
        elif isinstance(part, dict) and all(is_a(v, VariableTracker) for v in part.values()):
            add([(getattr(key, "vt", key), value) for key, value in part.items()])
        elif not isinstance(part, Source):
            parts.facts.append(part)

    for name, part in vars(variable).items():
        if name not in _NOTES and not (is_instance and name == "value"):
            add(part)
    return parts


def with_parts(
    variables: Iterable[Variable], closed: Set[int] = frozenset()
) -> Iterator[tuple[Variable, Parts]]:
    """Each variable and all that it is made of, once, and before its children. One whose id is in
    `closed` is made of nothing, and so is like no other."""
    waiting, seen = deque(variables), set[int]()
    while waiting:
        if id(variable := waiting.popleft().unwrap()) not in seen:
            seen.add(id(variable))
            parts = Parts([None], []) if id(variable) in closed else parts_of(variable)
            waiting += parts.children
            yield variable, parts


def tensor_like(other: Variable, proxy: Any, **fields: Any) -> Variable:
    facts = TensorVariable.specialize(proxy.node.meta["example_value"])
    return TensorVariable(proxy, **facts | {"class_type": other.class_type}, **fields)


def layout_of(fake: Any) -> tuple[Any, ...]:
    """All of a tensor that can change how the ops on it are traced."""
    if fake.layout != torch.strided or type(fake) is not torch._subclasses.FakeTensor:
        raise Unlike("it takes a tensor that is sparse, or of a subclass")
    flags = fake.requires_grad, fake.is_leaf, fake.is_inference(), fake.is_conj(), fake.is_neg()
    return fake.dtype, fake.device, flags, tuple(fake.shape), fake.stride()
