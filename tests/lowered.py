"""The programs that a function is lowered to for any device, which this machine may lack."""

from dataclasses import replace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.capture import reader
from firesteel.capture.aot import compile_with_autograd
from firesteel.contain.snapshot import copies_of
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.verifier import verify
from firesteel.lowering.graph import Layout
from firesteel.lowering.lower import lower
from firesteel.schedule import heuristics
from firesteel.schedule.passes import passes

CPU = Device("cpu", "cpu", 8, 2, frozenset(), heuristics.CPU)
GPU = Device(
    "cuda:0", "cuda", 32, 1 << 18, frozenset([DType.bfloat16, DType.float16]), heuristics.CUDA
)


def plain_graphs(function, *inputs, device=CPU, dynamic=False, runs=True):
    """Each graph with the inputs and results of its call, a loss's backward graph included.

    This traces and runs on the CPU, and says that every tensor is on `device`. Unless it
    `runs`, as a GPU's own ops cannot, the results are zeros.
    """
    calls, tensor_meta = [], reader._Reader._tensor_meta

    def on_device(*args):
        meta = tensor_meta(*args)
        return replace(meta, device=device.name) if isinstance(meta, Layout) else meta

    def read_and_run_in_aten(module, role):
        with mock.patch.object(reader._Reader, "_tensor_meta", on_device):
            graph = reader.read_graph(module, role)

        def run(arguments):
            before = copies_of(arguments)
            ends = (end.meta["val"] for end in module.graph.output_node().args[0])
            results = module(*arguments) if runs else [torch.zeros(end.shape) for end in ends]
            calls.append((graph, before, copies_of(results)))
            return results

        return run

    def backend(module, examples):
        return compile_with_autograd(module, examples, read_and_run_in_aten)

    firesteel.reset()
    results = torch.compile(function, backend=backend, dynamic=dynamic)(*inputs)
    ends = [end.sum() for end in tree_leaves(results) if torch.is_tensor(end) and end.requires_grad]
    if ends:
        sum(ends).backward()
    return calls


def scheduled(graph, device):
    program = lower(graph, {device.name: device})
    for transform in passes({device.name: device}).values():
        program = transform(program)
    verify(program, "all passes", is_final=True)
    return program


def gpu_programs(function, *inputs, **options):
    calls = plain_graphs(function, *inputs, device=GPU, **options)
    return [scheduled(graph, GPU) for graph, _inputs, _results in calls]
