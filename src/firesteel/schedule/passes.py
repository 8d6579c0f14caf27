"""The passes, in order."""

from collections.abc import Callable
from functools import partial

from firesteel.ir.device import Devices
from firesteel.ir.program import Kernel, Program
from firesteel.schedule.batching import gather_batches
from firesteel.schedule.fusion import fuse
from firesteel.schedule.inlining import inline
from firesteel.schedule.loops import cut_at_masks, normalise
from firesteel.schedule.memory_reuse import reuse_memory
from firesteel.schedule.pruning import prune
from firesteel.schedule.split_reductions import split_reductions
from firesteel.schedule.widening import widen_short_loops


def order_loops(program: Program) -> Program:
    return program.with_steps(
        [cut_at_masks(normalise(s)) if isinstance(s, Kernel) else s for s in program.steps]
    )


def passes(
    devices: Devices, refusals: list[str] | None = None
) -> dict[str, Callable[[Program], Program]]:
    """Each pair of kernels that stays apart adds its reason to `refusals`."""
    return {
        "prune": prune,
        "inline": partial(inline, devices=devices),
        "widen": widen_short_loops,
        "split": partial(split_reductions, devices=devices),
        "fuse": partial(fuse, refusals=refusals),
        "loops": order_loops,
        "batches": partial(gather_batches, devices=devices),
        "memory": reuse_memory,
    }
