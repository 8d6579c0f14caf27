"""Where Dynamo must break the graph. Each function is a row of `compat/patches.py`."""

import inspect
from typing import Any, NoReturn

import torch
from torch import nn
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import NumpyNdarrayVariable, TensorVariable

from firesteel.capture.nodes import example_of
from firesteel.capture.observer import traced_line
from firesteel.compat.patching import Original
from firesteel.ir.origin import Origin
from firesteel.reporting.journal import Journal
from firesteel.semantics.except_clauses import may_be_caught
from firesteel.semantics.rules import EagerRule

# What an op's error on fake tensors becomes, before torch 2.14 and from then on.
_OP_ERRORS = exc.TorchRuntimeError, getattr(exc, "FakeTensorObservedException", ())


def at_failing_calls(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        steers_dynamo = type(error).__module__.startswith("torch._dynamo")
        if steers_dynamo and not isinstance(error, _OP_ERRORS):
            raise
        reason = f"{type(error).__name__}: {error}"
    exc.unimplemented(gb_type="Tracing a call failed", context="", explanation=reason, hints=[])


def at_custom_gradients(journal: Journal, original: Original, function: Any, *args: Any) -> Any:
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        _break_graph(journal, EagerRule.TRANSFORMED_FUNCTION, function.fn_cls)
    if torch.is_grad_enabled() and _asks_to_see_none(function.fn_cls):
        _break_graph(journal, EagerRule.UNUSED_GRADIENTS, function.fn_cls)
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return original(function, *args)


def _asks_to_see_none(function: type[torch.autograd.Function]) -> bool:
    stages = map(inspect.unwrap, (function.forward, function.setup_context))
    codes = [stage.__code__ for stage in stages if hasattr(stage, "__code__")]
    return any("set_materialize_grads" in code.co_names for code in codes)


def at_numpy_scalars(journal: Journal, original: Original, builtin: Any, *call: Any) -> Any:
    _tx, args, _kwargs = call
    arrays = [arg for arg in args if isinstance(arg, NumpyNdarrayVariable)]
    tensors = [arg for arg in args if isinstance(arg, TensorVariable) and arg not in arrays]
    if len(arrays) == len(tensors) == 1:
        scalar, tensor = (example_of(each.as_proxy().node) for each in (*arrays, *tensors))
        if torch.is_tensor(scalar) and scalar.dim() == 0 and not scalar.is_complex():
            number = 1.0 if scalar.is_floating_point() else 1
            if torch.result_type(tensor, scalar) != torch.result_type(tensor, number):
                _break_graph(journal, EagerRule.NUMPY_SCALAR, builtin.fn)
    return original(builtin, *call)


def at_padded_encoders(journal: Journal, original: Original, module: Any, *call: Any) -> Any:
    encoder, (_tx, args, named) = module.value, call
    if isinstance(encoder, nn.TransformerEncoder) and getattr(encoder, "use_nested_tensor", False):
        padding = args[2] if len(args) > 2 else named.get("src_key_padding_mask")
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in encoder.parameters())
        if isinstance(padding, TensorVariable) and not (encoder.training or trains):
            _break_graph(journal, EagerRule.PADDED_ENCODER, type(encoder))
    return original(module, *call)


def at_handled_ops(
    journal: Journal, original: Original, graph: Any, *call: Any, **more: Any
) -> Any:
    kind, target, arguments, *_ = *call, more.get("args", ())
    tx = graph.current_tx if kind in ("call_function", "call_method") else None
    while tx is not None:
        if may_be_caught(target, arguments, tx):
            _break_graph(journal, EagerRule.HANDLED_OP, target)
        tx = tx.parent
    return original(graph, *call, **more)


def _break_graph(journal: Journal, rule: EagerRule, op: Any) -> NoReturn:
    rule.fire(journal, Origin("", getattr(op, "__name__", str(op)), *traced_line() or ()))
    exc.unimplemented(gb_type="Left to eager mode", context="", explanation=rule.reason, hints=[])
