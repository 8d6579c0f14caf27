"""The passes, in order."""

from collections.abc import Callable
from functools import partial

from firesteel.ir.device import Devices
from firesteel.ir.program import Kernel, Program
from firesteel.schedule.batching import gather_batches
from firesteel.schedule.blocks import fuse_with_blocks
from firesteel.schedule.fusion import fuse
from firesteel.schedule.inlining import inline
from firesteel.schedule.loops import cut_at_masks, normalise
from firesteel.schedule.memory_reuse import reuse_memory
from firesteel.schedule.pruning import prune
from firesteel.schedule.split_reductions import split_reductions
from firesteel.schedule.vector_products import finish_products
from firesteel.schedule.widening import widen_short_loops


def order_loops(program: Program) -> Program:
    return program.with_steps(
        [cut_at_masks(normalise(s)) if isinstance(s, Kernel) else s for s in program.steps]
    )


def passes(
    devices: Devices, refusals: list[str] | None = None
) -> dict[str, Callable[[Program], Program]]:
    """Each pair of kernels that stays apart adds its reason to `refusals`."""
    before_fusion: dict[str, Callable[[Program], Program]] = {
        "prune": prune,
        "inline": partial(inline, devices=devices),
        "widen": widen_short_loops,
        "split": partial(split_reductions, devices=devices),
    }

    def schedule_block(body: Program) -> Program:
        for transform in before_fusion.values():
            body = transform(body)
        return fuse(body, refusals)

    return {
        **before_fusion,
        "fuse": partial(fuse_with_blocks, schedule=schedule_block, refusals=refusals),
        "products": finish_products,
        "loops": order_loops,
        "batches": partial(gather_batches, devices=devices),
        "memory": reuse_memory,
    }
