"""The guards on one object that a block has read, as a test for others in its place.

They are built once, by Dynamo's own builder, and run on every instance: while tracing, to find
whether it is alike, and before each call, to find whether it still is.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch._dynamo.guards import GuardBuilder, GuardManagerWrapper, _get_closure_vars, install_guard
from torch._guards import Guard, Source

from firesteel.capture.blocks.sources import is_under
from firesteel.capture.flat_guards import create_guards
from firesteel.compat.dynamo import add_guard


@dataclass(eq=False)
class Likeness:
    """The frame's own guards include all of these, and keep what they know by identity alive."""

    root: Source
    guards: Sequence[Guard]
    _manager: Any = field(default=None, init=False)  # It checks a tuple of the one object.

    def __reduce__(self) -> tuple[Any, ...]:
        return Likeness, (self.root, self.guards)

    def build(self, code: Any, output: Any) -> None:
        tree, scopes = GuardManagerWrapper(), (output.local_scope, output.global_scope)
        owner: Any = SimpleNamespace(output_graph=output)
        builder = GuardBuilder(code, _identity, str, lambda _: None, *scopes, tree, owner)
        name, value = self.root.name, builder.get(self.root)
        kind = builder.get_guard_manager_type(self.root, value)
        builder._cached_guard_managers[name] = tree.root.tuple_getitem_manager(0, name, value, kind)
        guards = sorted(self.guards, key=Guard.sort_key)
        create_guards(builder, (Guard(g.originating_source, g.create_fn) for g in guards), name)
        tree.finalize()
        self._manager = tree.root

    def difference(self, value: Any, name: str) -> str | None:
        """The guard that an object fails, if any."""
        return _difference(self._manager, self.root.name, name, value)

    def guard_on(self, source: Source) -> Guard:
        return source.make_guard(partial(LIKE_FIRST_INSTANCE, likeness=self))

    def test_for(self, name: str) -> Callable[[Any], bool]:
        """It holds nothing of the trace, which would keep the model alive."""
        manager, check, root = self._manager, self._manager.check, self.root.name

        def is_alike(value: Any) -> bool:
            if check((value,)):
                return True
            raise ValueError(_difference(manager, root, name, value))  # for the report

        return is_alike


@dataclass(eq=False)
class Sharing:
    """Paths that lead to one object, as from each layer to the model's configuration.

    One guard checks them for all instances, as Dynamo takes milliseconds to build each of its own.
    """

    root: Source
    pairs: Sequence[tuple[Source, Source]]
    instances: list[Source] = field(default_factory=list)

    def extend_to(self, instance: Source) -> None:
        if not self.instances:
            install_guard(self.root.make_guard(partial(SHARES_AS_FIRST_INSTANCE, sharing=self)))
        self.instances.append(instance)

    def text(self) -> str:
        """A function of the frame's locals."""
        root = self.root.name
        ends = (end for pair in self.pairs for end in pair)
        shared = list(dict.fromkeys(end.name for end in ends if not is_under(end, root)))

        def path(end: Source) -> str:
            if end.name in shared:
                return f"___{shared.index(end.name)}"
            return end.name.replace(root, "___root")

        tests = " and ".join(f"{path(first)} is {path(second)}" for first, second in self.pairs)
        given = ", ".join(f"___{number}" for number in range(len(shared)))
        instances = "".join(f"{each.name}, " for each in self.instances)
        test = f"all([{tests} for ___root in ({instances})])"
        return f"lambda L: (lambda {given}: {test})({', '.join(shared)})"


def SHARES_AS_FIRST_INSTANCE(builder: Any, guard: Guard, sharing: Sharing) -> None:
    test = eval(sharing.text(), {**_get_closure_vars(), "G": builder.scope["G"]})
    text = f"each block shares the objects that {guard.name} shares"
    add_guard(builder.guard_manager.root.add_epilogue_lambda_guard, test, text, guard.user_stack)


def LIKE_FIRST_INSTANCE(builder: Any, guard: Guard, likeness: Likeness) -> None:
    """Named as Dynamo's kinds of guard are, beside which `guard_filter_fn` shows it."""
    # A guard on a tensor holds the modes under which it is built, and the frame's are now back.
    built = vars(builder).setdefault("firesteel_likenesses", set())
    if likeness not in built:
        built.add(likeness)
        likeness.build(builder.f_code, builder.check_fn_manager.output_graph)
    text = f"{guard.name} is like {likeness.root.name}"
    manager = builder.get_guard_manager(guard)
    add_guard(manager.add_lambda_guard, likeness.test_for(guard.name), text, guard.user_stack)


def _identity(value: Any, _name: str) -> int:
    return id(value)


def _difference(manager: Any, root: str, name: str, value: Any) -> str | None:
    if manager.check((value,)):
        return None
    failed = next(iter(manager.check_verbose((value,)).verbose_code_parts), root)
    return re.split(r"\s+#| \(HINT|\n", failed)[0].replace(root, name)
