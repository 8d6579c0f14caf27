"""Lowers a call of a repeated block, whose body is lowered once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firesteel.ir.blocks import Body, Instance, Renaming
from firesteel.ir.memory import Buffer, View
from firesteel.ir.program import Call, Program, named_in, symbols_in
from firesteel.lowering.builder import Builder
from firesteel.lowering.graph import Layout, Node


def call(builder: Builder, node: Node, body: Body, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """To the passes before fusion, it is a library call that fills the buffers of its results."""
    program, done = body.program, builder.receive(f"{node.name}_done", None)
    instance = Instance(body, done.name)
    renaming = Renaming(instance, arguments)
    results, given = renaming.tree(program.outputs), {*program.inputs, *program.constants}
    made = {own: renaming.item(own) for own in named_in(program.outputs) if own not in given}
    for result, layout in zip(results, node.meta, strict=True):
        if isinstance(result, View) and isinstance(layout, Layout):
            builder.share(layout, result.buffer)
    written = [
        renaming.item(program.inputs[position]) for position in node.function.effects.written
    ]
    calls = [step for step in program.steps if isinstance(step, Call)]
    step = Call(
        replace(instance, made=made),
        (*arguments, *(each.index for each in _symbols_of(program))),
        {},
        done,
        mutates=(*written, *made.values()),
        has_effects=any(each.has_effects for each in calls),
        may_alias=any(each.may_alias for each in calls),
        is_barrier=any(each.is_barrier for each in calls),
    )
    builder.steps.append(step)
    builder.cautions += program.cautions
    return results


def _symbols_of(program: Program) -> list[Any]:
    buffers = [b for step in program.steps for b in step.writes if isinstance(b, Buffer)]
    used = [each.index for step in program.steps for each in step.symbols]
    return symbols_in([used, buffers, program.inputs, program.outputs])
