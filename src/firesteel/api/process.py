"""What a process has one of. The entry points hand these down; nothing below reaches for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel.reporting.journal import Journal


@dataclass
class Adapter:
    """Set by `run`, `minify` and `enable`. `arguments(asked, default backend)` gives those that
    `firesteel.compile` is to use."""

    arguments: Callable[[dict[str, Any], str], dict[str, Any]] | None = None


JOURNAL = Journal()
ADAPTER = Adapter()
