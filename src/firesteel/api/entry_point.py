"""What `torch.compile(model, backend="firesteel")` finds. A torch of any age can import this."""

from typing import Any

from firesteel.compat.releases import is_supported


def _uncompiled(module: Any, _inputs: Any, **_options: Any) -> Any:
    return module.forward


backend: Any = _uncompiled
if is_supported():
    from firesteel.api.backend import registered_backend

    backend = registered_backend
