"""Makes the library call that a signature describes."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from firesteel.ir.algebra import dense_strides
from firesteel.ir.memory import same_strides
from firesteel.ir.program import map_leaves
from firesteel.lowering.dropout import host_seeds_of
from firesteel.targets.commands import Operand, Signature, layout_of
from firesteel.targets.cuda.graphs.nodes import Unrecordable
from firesteel.targets.tensors import conform

aten = torch.ops.aten
# These give the largest results, which need no memory during a capture if they are operands.
_OUT_VARIANTS = {op.default: op.out for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)}


def writes_out(signature: Signature) -> bool:
    result = signature.results.get(()) if signature.function in _OUT_VARIANTS else None
    return result is not None and same_strides(
        result.sizes, result.strides, dense_strides(result.sizes)
    )


def viewed(memory: Tensor, operand: Operand) -> Tensor:
    sizes, strides, dtype = layout_of(operand)
    return memory.view(dtype).as_strided(sizes, strides)


def call(signature: Signature, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Its results as they were traced. A tensor beyond the operands is for the one result."""
    rest = iter(tensors)
    args, kwargs = map_leaves(
        (signature.args, signature.kwargs), lambda x: next(rest) if isinstance(x, Operand) else x
    )
    if (out := next(rest, None)) is not None:
        return [_OUT_VARIANTS[signature.function](*args, **kwargs, out=out)]
    seeds, _ = host_seeds_of(signature.function)
    if seeds and not torch.cuda.is_current_stream_capturing():
        args = [each.cpu() if position in seeds else each for position, each in enumerate(args)]
    found = signature.function(*args, **kwargs)
    results = [reduce(operator.getitem, path, found) for path in signature.results]
    if not all(map(torch.is_tensor, results)):
        raise Unrecordable("a result is missing")
    traced = map(layout_of, signature.results.values())
    return [conform(real, *each, device) for real, each in zip(results, traced, strict=True)]
