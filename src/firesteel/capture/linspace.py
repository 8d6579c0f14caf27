"""`torch.linspace` fixes its number of steps, so FLUX would be compiled for each image size."""

from typing import Any

import torch
from torch.fx import Proxy

from firesteel.capture.nodes import example_of
from firesteel.compat.patching import Original

_library = torch.library.Library("firesteel", "FRAGMENT")
_library.define(
    "linspace(Scalar start, Scalar end, SymInt steps, *, ScalarType? dtype=None, "
    "Device? device=None) -> Tensor"
)
_library.impl("linspace", torch.linspace, "CompositeExplicitAutograd")


@torch.library.register_fake("firesteel::linspace", lib=_library)
def _fake(_start: Any, _end: Any, steps: int, **kind: Any) -> torch.Tensor:
    return torch.empty(steps, **kind)


def keep_steps_symbolic(
    original: Original, graph: Any, kind: str, target: Any, *rest: Any, **more: Any
) -> Any:
    """A row of `compat/patches.py`. Eager mode's own kernel still computes the values."""
    if target is torch.linspace and len(rest) == 2:
        given = dict(zip(("start", "end", "steps"), rest[0], strict=False)) | rest[1]
        numbers = [given.pop(name, None) for name in ("start", "end", "steps")]
        *ends, steps = (example_of(n.node) if isinstance(n, Proxy) else n for n in numbers)
        is_plain = all(isinstance(n, int | float | torch.SymInt | torch.SymFloat) for n in ends)
        if isinstance(steps, torch.SymInt) and is_plain and given.keys() <= {"dtype", "device"}:
            return original(graph, kind, torch.ops.firesteel.linspace.default, (*numbers,), given)
    return original(graph, kind, target, *rest, **more)
