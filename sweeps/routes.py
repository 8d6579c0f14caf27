"""The ways to compile a function that takes tensors and returns a tuple of them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import _disable_current_modes

import firesteel
from firesteel.cache.store import Cache
from firesteel.capture.aot import compile_with_autograd
from firesteel.capture.reader import read_graph
from firesteel.driver.pipeline import Pipeline
from firesteel.settings import Settings
from firesteel.targets.target import Run
from firesteel.targets.tensors import with_strides

Function = Callable[..., Sequence[torch.Tensor]]
BACKWARD = "backward "  # before the name of a library call that only a gradient needs


@dataclass
class Work:
    """What a function was compiled to."""

    kernels: int = 0
    library_calls: set[str] = field(default_factory=set)


def direct(function: Function, results: int, work: Work) -> Function:
    """Strict, and below Dynamo, which takes longer than all the rest. Sizes are static."""

    settings = Settings(strict=True)
    saved_layouts: dict[str, Sequence[int]] = {}

    def compile_graph(module: fx.GraphModule, role: str) -> Run:
        pipeline = Pipeline(settings, Cache(settings.cache))
        with _disable_current_modes():
            artifact = pipeline.compile(read_graph(module, role), saved_layouts=saved_layouts)
            compiled, record = pipeline.load(artifact)
        saved_layouts.update(artifact.saved_layouts if role == "forward" else {})
        work.kernels += len(record.kernels)
        prefix = BACKWARD if role == "backward" else ""
        work.library_calls.update(prefix + origin.op for origin in record.library_calls)
        return compiled

    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        saved_layouts.clear()
        module = _as_graph(function, len(inputs), results)
        return compile_with_autograd(module, inputs, compile_graph)(*inputs)

    return run


def front_end_alone(function: Function, results: int) -> Function:
    """Traced by torch and run by ATen. What goes wrong here is not the doing of our compiler."""

    def interpret(module: fx.GraphModule, _inputs: object) -> Run:
        traced = [node and node.meta.get("val") for node in module.graph.output_node().args[0]]
        return make_boxed_func(lambda *inputs: list(map(_as_traced, module(*inputs), traced)))

    backend = aot_autograd(
        fw_compiler=interpret,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    return lambda *inputs: backend(_as_graph(function, len(inputs), results), inputs)(*inputs)


def public(function: Function, strict: bool, dynamic: bool | None) -> Function:
    firesteel.reset()
    return firesteel.compile(function, strict=strict, dynamic=dynamic)


def public_front_end_alone(function: Function, dynamic: bool | None) -> Function:
    firesteel.reset()
    return torch.compile(function, backend="aot_eager", dynamic=dynamic)


def reported_work() -> Work:
    """What the public route has done."""
    report = firesteel.report().to_dict()
    return Work(report["kernels"], set(report["library_calls"]))


def _as_graph(function: Function, arguments: int, results: int) -> fx.GraphModule:
    graph = fx.Graph()
    call = graph.call_function(
        function, tuple(graph.placeholder(f"x{n}") for n in range(arguments))
    )
    graph.output(tuple(graph.call_function(operator.getitem, (call, n)) for n in range(results)))
    return fx.GraphModule({}, graph)


def _as_traced(value: object, traced: object) -> object:
    """Kernels give a result the strides that tracing found, which are not always ATen's."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return with_strides(value, traced.stride())
    return value
