"""The catalogue's data, one entry a kind. Where several kinds match, the earliest wins."""

from firesteel.diagnose.kinds import (
    autograd,
    capture,
    codegen,
    resources,
    runtime,
    toolchain,
    usage,
)

_FAMILIES = (toolchain, resources, capture, autograd, codegen, runtime, usage)
KINDS = tuple(kind for family in _FAMILIES for kind in family.KINDS)
