"""Drops the steps, stores and subgraphs whose results nothing uses."""

from dataclasses import replace

from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Program, Step, named_in, symbols_in


def prune(program: Program) -> Program:
    tensors = [item for item in program.constants if isinstance(item, Buffer)]
    live = {item.storage for item in (*program.inputs, *tensors)}
    live.update(name for item in named_in(program.outputs) for name in (item.name, item.storage))
    live.update(map(repr, symbols_in(program.outputs)))
    kept: list[Step] = []
    for step in reversed(program.steps):
        if isinstance(step, Kernel):
            stores = tuple(store for store in step.stores if store.buffer.storage in live)
            if not stores:
                continue
            if len(stores) < len(step.stores):
                step = replace(step, stores=stores)
        else:
            mutates_live = any(item.storage in live for item in step.mutates)
            if not (step.has_effects or mutates_live or step.result.name in live):
                continue
        live.update(step.needs)
        kept.append(step)
    constants = {item: value for item, value in program.constants.items() if item.storage in live}
    return replace(program, constants=constants, steps=tuple(kept[::-1]))
