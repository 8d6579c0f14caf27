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

from torch._dynamo.guards import GuardBuilder, GuardManagerWrapper
from torch._guards import Guard, Source

from firesteel.compat.patches import RELEASE


@dataclass(eq=False)
class Likeness:
    """The frame's own guards include all of these, and keep what they know by identity alive."""

    root: Source
    guards: Sequence[Guard]
    _manager: Any = field(default=None, init=False)  # It checks a tuple of the one object.

    def build(self, code: Any, output: Any) -> None:
        tree, scopes = GuardManagerWrapper(), (output.local_scope, output.global_scope)
        owner: Any = SimpleNamespace(output_graph=output)
        builder = GuardBuilder(code, _identity, str, lambda _: None, *scopes, tree, owner)
        name, value = self.root.name, builder.get(self.root)
        kind = builder.get_guard_manager_type(self.root, value)
        builder._cached_guard_managers[name] = tree.root.tuple_getitem_manager(0, name, value, kind)
        for guard in sorted(self.guards, key=Guard.sort_key):
            Guard(guard.originating_source, guard.create_fn).create(builder)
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


def LIKE_FIRST_INSTANCE(builder: Any, guard: Guard, likeness: Likeness) -> None:
    """Named as Dynamo's kinds of guard are, beside which `guard_filter_fn` shows it."""
    if likeness._manager is None:
        likeness.build(builder.f_code, builder.check_fn_manager.output_graph)
    text = f"{guard.name} is like {likeness.root.name}"
    stack = [guard.user_stack] if RELEASE >= (2, 11) else []
    builder.get_guard_manager(guard).add_lambda_guard(likeness.test_for(guard.name), [text], *stack)


def _identity(value: Any, _name: str) -> int:
    return id(value)


def _difference(manager: Any, root: str, name: str, value: Any) -> str | None:
    if manager.check((value,)):
        return None
    failed, *_ = *manager.check_verbose((value,)).verbose_code_parts, root
    return re.split(r"\s+#| \(HINT|\n", failed)[0].replace(root, name)
