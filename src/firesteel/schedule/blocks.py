"""Schedules the body of each repeated block once, and puts a copy in the place of each call.

The copies then fuse with their neighbours, so a block's last kernel can join the next one's first.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from firesteel.ir.algebra import Substitution
from firesteel.ir.blocks import Instance, Renaming
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Call, Kernel, Program, Step, Store
from firesteel.ir.scalar import Expr, argument, load
from firesteel.schedule.fusion import fuse
from firesteel.schedule.heuristics import LARGEST_SHARED
from firesteel.schedule.uses import Uses


def fuse_with_blocks(
    program: Program, schedule: Callable[[Program], Program], refusals: list[str] | None
) -> Program:
    """`schedule` takes a body as far as this pass takes the program."""
    if not any(map(_instance_in, program.steps)):
        return fuse(program, refusals)
    copier = _Copier(program)
    for step in program.steps:
        if (instance := _instance_in(step)) and isinstance(step, Call):
            instance.body.scheduled = instance.body.scheduled or schedule(instance.body.program)
            copier.add(instance, instance.body.scheduled, Renaming(instance, step.args))
        else:
            copier.steps.append(step)
    flat = replace(
        program,
        constants=copier.constants,
        steps=tuple(copier.steps),
        uninitialised=frozenset(copier.uninitialised),
    )
    return fuse(flat, refusals, copier.settled)


def _instance_in(step: Step) -> Instance | None:
    return step.function if isinstance(step, Call) and isinstance(step.function, Instance) else None


class _Copier:
    def __init__(self, program: Program) -> None:
        self.steps: list[Step] = []
        self.settled: dict[Step, object] = {}  # each with the call that it is a part of
        self.constants, self.uninitialised = dict(program.constants), set(program.uninitialised)
        self._writers = Uses(program).writers
        self._has_barrier = any(isinstance(s, Call) and s.is_barrier for s in program.steps)
        self._shareable: dict[int, set[Step]] = {}
        self._computed: dict[tuple[Any, ...], list[Buffer]] = {}

    def add(self, instance: Instance, body: Program, renaming: Renaming) -> None:
        self.constants.update(body.constants)
        if id(body) not in self._shareable:
            self._shareable[id(body)] = set() if self._has_barrier else _shareable(body)
        for step in body.steps:
            if isinstance(step, Call):
                self.steps.append(_copy_of_call(step, renaming))
            elif step not in self._shareable[id(body)] or not self._is_repeated(step, renaming):
                self.steps.append(_copy_of_kernel(step, renaming))
                self.settled[self.steps[-1]] = instance
        unwritten = (
            new for own, new in renaming.items.items() if own.storage in body.uninitialised
        )
        self.uninitialised.update(each.storage for each in unwritten)

    def _is_repeated(self, kernel: Kernel, renaming: Renaming) -> bool:
        """CSE between calls, for what each works out of the same tensors, such as its mask."""
        reads = [(renaming.item(each), renaming.offsets.get(each, 0)) for each in kernel.reads]
        if any(self._writers[each.storage] > 1 for each, _ in reads):
            return False
        own = [renaming.item(buffer) for buffer in kernel.writes]
        earlier = self._computed.setdefault((kernel, *reads), own)
        renaming.items.update(zip(kernel.writes, earlier, strict=True))
        return earlier is not own


def _shareable(body: Program) -> set[Step]:
    """The kernels whose results are small, stay inside the block, and never change."""
    uses = Uses(body)
    return {
        kernel
        for kernel in body.kernels
        if all(uses.writers[each.storage] <= 1 for each in kernel.parameters)
        if all(uses.is_private(each) and each not in uses.outputs for each in kernel.writes)
        if sum(each.typical_bytes for each in kernel.writes) <= LARGEST_SHARED
    }


def _copy_of_call(call: Call, renaming: Renaming) -> Call:
    args, kwargs, result, mutates = renaming.tree(
        (call.args, call.kwargs, call.result, call.mutates)
    )
    return replace(call, args=args, kwargs=kwargs, result=result, mutates=mutates)


def _copy_of_kernel(kernel: Kernel, renaming: Renaming) -> Kernel:
    def place(buffer: Buffer, index: Any) -> tuple[Buffer, Any]:
        return renaming.item(buffer), index + renaming.offsets.get(buffer, 0)

    def renamed(node: Expr) -> Expr:
        if node.op == "load":
            return load(*place(node.attr, node.index), *node.args)
        return argument(renaming.item(node.attr), node.dtype) if node.op == "argument" else node

    stores = kernel.rewritten(Substitution({}), renamed).stores
    return replace(kernel, stores=tuple(Store(*place(s.buffer, s.index), s.value) for s in stores))
