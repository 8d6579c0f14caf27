"""From an fx graph, Dynamo's or AOTAutograd's, to a case."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from firesteel.capture.nodes import SCALARS, example_of, op_name, placeholders_of
from firesteel.minify.case import BackendSpec, Case, ScalarSpec, Spec, Step, TensorSpec
from firesteel.minify.spelling import Unspellable, spell

# Higher-order ops that only call their body, whose ops can therefore be written out in line.
_WRAPPERS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
_COMMON_NAMES = re.compile(r"(weight|bias|mask|running_mean|running_var|tangents)_*\d*$")


def transcribe(
    module: GraphModule, inputs: Sequence[Any], backend: BackendSpec
) -> tuple[Case, dict[str, torch.Tensor]]:
    """The case, with random inputs, and the real values of those inputs that have any."""
    placeholders = placeholders_of(module.graph)
    # AOTAutograd has already applied autocast, and has made backward a graph of its own.
    is_aten = not any("example_value" in node.meta for node in module.graph.nodes)
    scribe = _Scribe(placeholders, inputs, tracks_gradients=not is_aten)
    results = scribe.write(module, list(map(scribe.add_input, placeholders, inputs)))
    case = Case(
        inputs=tuple(scribe.inputs.items()),
        steps=tuple(scribe.steps),
        results=tuple(name for name in results if name),
        backend=backend,
        settings=_settings(),
        contexts=() if is_aten else _contexts(),
        left_out=tuple(scribe.left_out),
    )
    case = case.keeping(case.steps)
    ends = [step.spec for step in case.outputs if isinstance(step.spec, TensorSpec)]
    case = replace(case, backward=any(end.requires_grad for end in ends))
    return case, {name: value for name, value in scribe.values.items() if name in case.tensors}


def _contexts() -> tuple[str, ...]:
    contexts = []
    if torch.is_inference_mode_enabled():
        contexts.append("torch.inference_mode()")
    elif not torch.is_grad_enabled():
        contexts.append("torch.no_grad()")
    for kind in ("cpu", "cuda"):
        if torch.is_autocast_enabled(kind):
            contexts.append(f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)})")
    return tuple(contexts)


def _settings() -> tuple[str, ...]:
    settings = []
    if torch.are_deterministic_algorithms_enabled():
        settings.append("torch.use_deterministic_algorithms(True, warn_only=True)")
    with suppress(RuntimeError):  # torch refuses to say after a mix of its old and new switches
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            settings.append(f"torch.set_float32_matmul_precision({precision!r})")
    return tuple(settings)


def _is_real(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, tuple | list) and any(map(torch.is_tensor, value)):
        return "tensors"
    return "other"


class _Scribe:
    """A node's name is None where neither a step nor an input can give its value."""

    def __init__(
        self, placeholders: Sequence[Node], inputs: Sequence[Any], tracks_gradients: bool
    ) -> None:
        self.inputs: dict[str, Spec] = {}
        self.values: dict[str, torch.Tensor] = {}
        self.steps: list[Step] = []
        self.left_out: dict[str, None] = {}
        self._tracks_gradients = tracks_gradients
        self._autocasts: dict[Any, str] = {}
        self._taken: Counter[str] = Counter()
        # The failing call may have other sizes than the call that was traced.
        self._symbols = {
            example.node.expr: value
            for node, value in zip(placeholders, inputs, strict=True)
            if _is_symbolic(example := example_of(node)) and isinstance(value, int)
        }

    def add_input(self, node: Node, value: Any) -> str | None:
        example = example_of(node)
        spec = self._spec(value if example is None else example)
        if spec is None:
            return None
        common = _COMMON_NAMES.search(node.name)
        name = self._new_name("n" if isinstance(spec, ScalarSpec) else common[1] if common else "x")
        if isinstance(spec, TensorSpec) and _is_real(value):
            self.values[name] = value
            if "int" in spec.dtype and value.numel():
                spec = replace(spec, bounds=(int(value.min()), min(int(value.max()), 2**62)))
        self.inputs[name] = spec
        return name

    def write(self, module: GraphModule, arguments: Sequence[str | None]) -> list[str | None]:
        """Add the graph's steps, and return the names of its results."""
        names = dict(zip(placeholders_of(module.graph), arguments, strict=True))
        inlined: dict[Node, list[str | None]] = {}
        for node in module.graph.nodes:
            if node.op == "get_attr":
                names[node] = self.add_input(node, operator.attrgetter(node.target)(module))
            elif op_name(node) in _WRAPPERS and all(isinstance(a, Node) for a in node.args):
                body = operator.attrgetter(node.args[0].target)(module)
                inlined[node] = self.write(body, [names.get(source) for source in node.args[1:]])
            elif node.target is operator.getitem and node.args[0] in inlined:
                names[node] = inlined[node.args[0]][node.args[1]]
            elif op_name(node) == "_enter_autocast":
                self._autocasts[node] = f"torch.autocast({', '.join(map(repr, node.args))})"
            elif op_name(node) == "_exit_autocast":
                self._autocasts.pop(node.args[0], None)
            elif node.op.startswith("call_"):
                names[node] = self._add_step(node, names)
        results = tree_leaves(module.graph.output_node().args[0])
        return [names.get(result) if isinstance(result, Node) else None for result in results]

    def _add_step(self, node: Node, names: dict[Node, str | None]) -> str | None:
        value = example_of(node)
        uses: dict[str, None] = {}

        def name_of(source: Node) -> str:
            if (name := names.get(source)) is None:
                raise Unspellable
            uses[name] = None
            return name

        # Dynamo passes a Python float as a tensor, which the graph's first step unwraps.
        if isinstance(value, torch.SymFloat) and node.target == "item" and value.node.has_hint():
            return self.add_input(node, None)
        try:
            code = spell(node, name_of)
        except Unspellable:
            if node.target is not operator.getitem:
                self.left_out[op_name(node)] = None
            return self.add_input(node, None)
        kind = "effect" if value is None and not node.users else _kind(value)
        # Named for its op, a step that has become an input could still trip a backend's patterns.
        name = f"t{len(self.steps)}"
        contexts = tuple(self._autocasts.values())
        self.steps.append(Step(name, code, tuple(uses), kind, self._spec(value), contexts))
        return name

    def _new_name(self, stem: str) -> str:
        count = self._taken[stem]
        self._taken[stem] += 1
        return f"{stem}_{count}" if count else stem

    def _spec(self, value: Any) -> Spec | None:
        try:
            if isinstance(value, (*SCALARS, int, float)):
                return ScalarSpec(self._number(value), _is_symbolic(value))
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                return self._tensor_spec(value)
        except Unspellable:
            pass
        return None

    def _tensor_spec(self, tensor: torch.Tensor) -> TensorSpec:
        if tensor.is_nested or tensor.is_quantized or hasattr(tensor, "__tensor_flatten__"):
            raise Unspellable
        return TensorSpec(
            shape=tuple(map(self._number, tensor.shape)),
            strides=tuple(map(self._number, tensor.stride())),
            dtype=str(tensor.dtype).removeprefix("torch."),
            device=str(tensor.device),
            offset=self._number(tensor.storage_offset()),
            requires_grad=self._tracks_gradients and tensor.requires_grad,
            symbolic=tuple(dim for dim, size in enumerate(tensor.shape) if _is_symbolic(size)),
        )

    def _number(self, value: Any) -> Any:
        """Its value in the failing call. `int(value)` would add a guard to the user's graph."""
        if not isinstance(value, SCALARS):
            return value
        if isinstance(value, torch.SymInt):
            with suppress(TypeError):  # some symbol is not among the inputs
                return int(value.node.expr.xreplace(self._symbols))
        if not value.node.has_hint():
            raise Unspellable
        return {torch.SymInt: int, torch.SymFloat: float}.get(type(value), bool)(value.node.hint)
