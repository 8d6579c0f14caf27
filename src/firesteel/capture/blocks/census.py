"""Finds the modules that repeat. This only chooses what to try: guards decide what is alike."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, list, tuple)


@dataclass(frozen=True, eq=False)
class Form:
    """What modules of one class, with weights of the same shapes, have in common."""

    children: tuple["Form", ...]
    size: int  # in modules


class Census:
    def __init__(self) -> None:
        self._forms: dict[Any, Form] = {}
        self._counted: dict[int, tuple[Any, Form]] = {}  # by identity, each kept alive
        self._counts = Counter[Form]()
        self._listed: set[Form] = set()  # those that a container holds

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self._counted

    def count(self, holder: Any, parents: tuple[int, ...] = ()) -> Form:
        """`holder` is a module, or a list that may have some."""
        state = vars(holder) if isinstance(holder, nn.Module) else {}
        parents = (*parents, id(holder))
        held = state.get("_modules", {}).values() if isinstance(holder, nn.Module) else holder
        children = tuple(
            self.count(each, parents)
            for each in held
            if isinstance(each, nn.Module) and id(each) not in parents
        )
        weights = state.get("_parameters", {}).values()
        shapes = [w.shape for w in weights if w is not None and not nn.parameter.is_lazy(w)]
        key = type(holder), children, *shapes
        if key not in self._forms:
            self._forms[key] = Form(children, 1 + sum(c.size for c in children))
        form = self._forms[key]
        self._counted[id(holder)] = holder, form
        self._counts[form] += 1
        if isinstance(holder, _CONTAINERS):
            self._listed.update(children)
        return form

    def block_form(self, module: nn.Module) -> Form | None:
        """None unless the module repeats, and to trace it whole is less work than to trace what
        repeats inside it, and the rest for each instance."""
        _, form = self._counted[id(module)]
        is_own_layer = form in self._listed and not type(module).__module__.startswith("torch.")
        if self._counts[form] < 2 or not (form.children or is_own_layer):
            return None
        return form if form.size <= self._counts[form] * self._rest(form) else None

    def _rest(self, form: Form) -> int:
        """Its size, if a block that stands in a row of equal ones counts as one module."""
        rows = Counter(each for each in form.children if each in self._listed and each.children)
        return 1 + sum(1 if rows[each] > 1 else self._rest(each) for each in form.children)
