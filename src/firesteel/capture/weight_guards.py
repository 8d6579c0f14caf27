"""Without gradients, it does not matter whether a weight requires one.

Dynamo guards that all the same, so each weight that is swapped for a patched one, as for a LoRA,
would cost a compile. A weight that is first read without gradients gets `WEIGHT_MATCH` in the place
of `TENSOR_MATCH`, and is *pinned* by a second guard if its `requires_grad` comes to matter.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import Guard, TracingContext
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn import Parameter
from torch.utils.weak import TensorWeakRef

from firesteel.capture.nodes import call_block, calls_of, example_of, placeholders_of
from firesteel.capture.tensors import storage_of
from firesteel.compat.dynamo import add_guard, value_at
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE

_MARK = "firesteel_has_loose_weights"  # on the context of a trace
# One guard serves all instances of a block, and a LoRA may patch other weights in each.
_MOST_PATTERNS = 8


def guard_loosely(install: Original, builder: Any, *guards: Any) -> Any:
    """A row of `compat/patches.py`, as is `pin_if_asked`."""
    value = getattr(guards[0], "keywords", {}).get("value") if len(guards) == 1 else None
    weight = value() if isinstance(value, TensorWeakRef) else value
    if type(weight) is not Parameter or torch.is_grad_enabled():
        return install(builder, *guards)
    vars(TracingContext.get())[_MARK] = True
    return install(builder, WEIGHT_MATCH)


def pin_if_asked(original: Original, tensor: Any, *args: Any, **more: Any) -> Any:
    """A view of a weight answers as the weight does."""
    if _has_loose_weights():
        fake, output = example_of(tensor.proxy.node), tensor.proxy.tracer.output_graph
        if tensor.source and isinstance(fake, Parameter):
            _pin_source(tensor.source)
        else:
            inputs = placeholders_of(output.root_tracer.graph)
            _pin(each for each in inputs if storage_of(example_of(each)) == storage_of(fake))
    return original(tensor, *args, **more)


def pin_if_set(
    call_method: Original, tensor: Any, tx: Any, name: str, *args: Any, **more: Any
) -> Any:
    if name == "requires_grad_":
        return pin_if_asked(call_method, tensor, tx, name, *args, **more)
    return call_method(tensor, tx, name, *args, **more)


def pin_if_trained(module: GraphModule) -> None:
    if _has_loose_weights() and _may_record_gradients(module, torch.is_grad_enabled()):
        _pin(placeholders_of(module.graph))


def _has_loose_weights() -> bool:
    return hasattr(TracingContext.try_get(), _MARK)


def _pin(inputs: Iterable[Node]) -> None:
    for node in inputs:
        if isinstance(example_of(node), Parameter) and (argument := node.meta.get("grapharg")):
            _pin_source(argument.source)


def _pin_source(source: Any) -> None:
    install_guard(AttrSource(source, "requires_grad").make_guard(GuardBuilder.CONSTANT_MATCH))


def _may_record_gradients(module: GraphModule, is_enabled: bool) -> bool:
    for node in calls_of(module.graph):
        if node.target is torch._C._set_grad_enabled:
            is_enabled = bool(node.args[0])
        elif node.target in (_enter_inference_mode, _exit_inference_mode):
            is_enabled = node.args != (True,)  # After its end, they may be on again.
        elif is_enabled or _is_opaque(node):
            return True
    parts = (each for each in module.children() if isinstance(each, GraphModule))
    return any(_may_record_gradients(each, False) for each in parts)


def _is_opaque(node: Node) -> bool:
    """A function that Dynamo has not looked into may turn gradients on."""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    is_known = package in ("torch", "_operator", "math", "builtins", "einops")
    return node.op == "call_module" or not (is_known or node.target is call_block)


def has_fixed_layout(builder: Any, source: Any, tensor: torch.Tensor) -> bool:
    layout = builder.check_fn_manager.output_graph.input_source_to_sizes_strides[source]
    is_fixed = all(n is not None and is_concrete_int(n) for each in layout.values() for n in each)
    if not is_fixed or tensor.layout is not torch.strided:
        return False
    return (tuple(layout["size"]), tuple(layout["stride"])) == (tensor.shape, tensor.stride())


def WEIGHT_MATCH(builder: Any, guard: Guard) -> None:
    """Named as Dynamo's kinds of guard are, beside which `guard_filter_fn` shows it."""
    weight = value_at(builder, guard.originating_source)
    if not has_fixed_layout(builder, guard.originating_source, weight):
        return builder.TENSOR_MATCH(guard)
    weights = Weights([weight], [True], [guard.name])
    add = builder.get_guard_manager(guard).add_lambda_guard
    add_guard(add, weights.check, f"{guard.name} is as it was", guard.user_stack)


class Weights:
    """A test of whether tensors are like those that were traced. It holds none of them."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], are_loose: Sequence[bool], names: list[str]
    ) -> None:
        self._are_loose, self._names = are_loose, names
        self._exact = [_exact_test(tensors)]  # for each pattern of `requires_grad` that has passed
        self._facts = self._facts_of(tensors) if any(are_loose) else None

    def check(self, *tensors: Any) -> bool:
        """At a failure it raises the reason, which Dynamo reports."""
        for exact in self._exact:
            if exact.check(*tensors):
                return True
        is_alike = self._facts is not None and self._facts == self._facts_of(tensors)
        if not (is_alike and (exact := _exact_test(tensors)).check(*tensors)):
            raise ValueError(self._difference(tensors))
        self._exact = [exact, *self._exact][:_MOST_PATTERNS]
        return True

    def _facts_of(self, tensors: Sequence[Any]) -> list[Any]:
        modes = torch.is_inference_mode_enabled(), torch._C._len_torch_dispatch_stack()
        return [*map(_facts_of, tensors, self._are_loose), modes]

    def _difference(self, tensors: Sequence[Any]) -> str:
        if self._facts is not None:
            found = zip(self._names, self._facts, self._facts_of(tensors), strict=False)
            for name, old, new in (each for each in found if each[1] != each[2]):
                what = next(key for key in old if old[key] != new.get(key))
                return f"{name} {what} mismatch. expected {old[what]}, actual {new.get(what)}"
        return self._exact[0].check_verbose(*tensors, tensor_check_names=self._names)


def _exact_test(tensors: Sequence[Any]) -> Any:
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _facts_of(tensor: Any, is_loose: bool) -> dict[str, Any]:
    if type(tensor) not in (Parameter, torch.Tensor) or tensor.layout is not torch.strided:
        return {"type": type(tensor)}
    keys = torch._C._dispatch_keys(tensor)
    # A weight that is patched in inference mode is of that mode. Older traces can tell.
    if is_loose and torch.is_inference_mode_enabled() and RELEASE >= (2, 8):
        for name in ("ADInplaceOrView", "AutogradFunctionality"):
            keys = keys.remove(getattr(torch._C.DispatchKey, name))
    return {
        "type": type(tensor),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "size": tuple(tensor.shape),
        "stride": tensor.stride(),
        "requires_grad": not is_loose and tensor.requires_grad,
        "dispatch key set": str(keys),
    }
