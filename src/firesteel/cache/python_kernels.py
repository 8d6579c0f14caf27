"""Finds the Python function that `Library.impl` registered, which torch does not give back.

The dispatcher is asked to call it, and the call is stopped before its first line.
"""

import sys
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from firesteel.cache.fingerprints import is_stock
from firesteel.cache.uncacheable import Uncacheable

# The modules of torch that make or wrap the kernels of custom ops.
_MAKERS = (
    *("torch._library.autograd", "torch._library.custom_ops", "torch.library", "torch._ops"),
    *("torch.distributed", "torch.utils._contextlib", "torch._meta_registrations"),
)
_ARGUMENTS = {
    **dict.fromkeys(["IntType", "SymIntType", "NumberType", "AnyType"], 0),
    **{"FloatType": 0.0, "BoolType": False, "StringType": "", "DeviceObjType": "meta"},
    **{"OptionalType": None, "ListType": ()},
}


class _Stopped(BaseException):
    pass


class _StandIn(torch.Tensor):
    """It has no memory, and its first op stops a kernel that is written in C."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


def python_kernel(op: OpOverload, key: str) -> types.FunctionType:
    """A copy of it. Its defaults are what it was called with, such as a partial's arguments."""
    # Another thread has none of this one's modes, and its profiler is ours to set.
    with ThreadPoolExecutor(1) as thread:
        code, scope, held = thread.submit(_first_frame, op, key).result()
    closure = tuple(types.CellType(held.pop(name, None)) for name in code.co_freevars)
    given = tree_map_only((_StandIn, torch._C.DispatchKeySet), lambda _: None, tuple(held.values()))
    return types.FunctionType(code, scope, None, given, closure)


def _first_frame(op: OpOverload, key: str) -> tuple[types.CodeType, dict[str, Any], dict[str, Any]]:
    def stop(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call":
            raise _Stopped(frame.f_code, frame.f_globals, dict(frame.f_locals), _is_kernel(frame))

    needed = [each for each in op._schema.arguments if not each.has_default_value()]
    args = [_stand_in(each.type) for each in needed if not each.kwarg_only]
    kwargs = {each.name: _stand_in(each.type) for each in needed if each.kwarg_only}
    call, dispatch_key = op._op_dk, torch._C._dispatch_key_parse(key)
    sys.setprofile(stop)
    try:
        call(dispatch_key, *args, **kwargs)
    except _Stopped as stopped:
        code, scope, held, is_kernel = stopped.args
        if is_kernel and _stand_ins(held) == _stand_ins([args, kwargs]):
            return code, scope, held
    except Exception:
        pass
    finally:
        sys.setprofile(None)
    raise Uncacheable(f"the {key} kernel of {op} is not a Python function")


def _is_kernel(frame: types.FrameType) -> bool:
    """A kernel in C has no frame, so the first may be of some function that it calls.

    A newer torch's `Function.apply` is one: it calls helpers, and then `forward` without gradients.
    """
    home = frame.f_globals.get("__name__", "")
    is_apply = home == "torch.autograd.function" and frame.f_code.co_name == "apply"
    return torch.is_grad_enabled() and (is_apply or home.startswith(_MAKERS) or not is_stock(home))


def _stand_in(kind: Any) -> Any:
    if kind.kind() == "TensorType":
        return torch.Tensor._make_wrapper_subclass(_StandIn, (1,))
    if str(kind) in ("List[Tensor]", "Optional[Tensor]"):
        tensor = _stand_in(kind.getElementType())
        return [tensor] if kind.kind() == "ListType" else tensor
    if kind.kind() not in _ARGUMENTS:
        raise Uncacheable(f"a custom op takes a {kind}")
    return _ARGUMENTS[kind.kind()]


def _stand_ins(values: Any) -> set[int]:
    return {id(each) for each in tree_leaves(values) if type(each) is _StandIn}
