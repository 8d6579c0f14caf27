"""What libraries do with a method or a module works on torch's compiled wrapper too."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import skip_code

from firesteel.compat.patching import Original
from firesteel.contain.frame import backend_of


def keep_parts(reporter_of: Callable[[Any], Any], wrap: Original) -> Original:
    def wrap_method(context: Any, fn: Any) -> Any:
        wrapper = wrap(context, fn)
        if _is_a_plain_method(fn) and reporter_of(backend_of(context.callback)):
            wrapper.__func__, wrapper.__self__ = wrap(context, fn.__func__), fn.__self__
        return wrapper

    skip_code(wrap_method.__code__)
    return wraps(wrap)(wrap_method)


def _is_a_plain_method(fn: Any) -> bool:
    """torch compiles a module by way of its call, and has its own means for that."""
    if not isinstance(fn, MethodType) or not isinstance(fn.__func__, FunctionType):
        return False
    is_a_call = fn.__name__ in ("__call__", "_call_impl", "_wrapped_call_impl")
    return not (is_a_call and isinstance(fn.__self__, nn.Module))


def truth_of_original(wrapper: Any) -> bool:
    return bool(wrapper._orig_mod)
