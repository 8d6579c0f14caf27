"""An activation checkpoint's second run must find the code that its first run found.

Dynamo tries a function's code most recently used first, so a graph with symbolic sizes would take
over from the static one between the two runs. torch's switch for that holds for every backend.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.compat.dynamo import add_guard


def prefer_older_code(guards: Any, older: Sequence[weakref.ref[Any]]) -> None:
    """Make a function's new guards fail wherever some of its older ones pass."""

    def is_first_to_fit(variables: dict[str, Any]) -> bool:
        with torch._C._EnableTorchFunction():  # Guards are checked with it off, and check for that.
            alive = (each for reference in older if (each := reference()) and each.cache_entry)
            return not any(each.check(variables) for each in alive)

    add_guard(guards.root.add_epilogue_lambda_guard, is_first_to_fit, "no older code fits")
