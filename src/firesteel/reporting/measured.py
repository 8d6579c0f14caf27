"""Where a running program's time goes, as `firesteel compare` tells a report."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from firesteel.reporting.records import Place


class Work(Enum):
    KERNEL = "generated kernels"
    LIBRARY = "library calls"
    HEAVY = "uncompiled products"  # and their like, which compiling would leave as library calls
    EAGER = "other uncompiled ops"
    PYTHON = "Python"
    LAUNCHING = "entering graphs"


class Spent(NamedTuple):
    place: Place
    work: Work


class Measured(NamedTuple):
    summary: Sequence[str]
    advice: Sequence[Any]
    spent: Mapping[Spent, float]  # the seconds of one step
    fields: Mapping[str, Any]
