"""Draws the program of a seed."""

import random
import re

from sweeps.python_programs.program import Block, Call, Program, Statement, Variable
from sweeps.python_programs.templates import BLOCKS, HOLES, HOMES, KINDS, alternatives
from sweeps.python_programs.watching import watch

_ARGUMENTS = (0, 1, 2, 3), (0.5, -1.5, 0.1, 2.0), ("a", "b", "d")
_DEEPEST = 2


def generate(seed: int) -> Program:
    """One whose first call returns: Dynamo compiles little of a function that raises."""
    draw = random.Random(seed)
    kinds = draw.choices(list(KINDS), k=draw.randint(1, 2))
    while True:
        program = _Writer(draw, kinds).program()
        if watch(program, lambda step: step)[0].error is None:
            return program


class _Writer:
    def __init__(self, draw: random.Random, kinds: list[str]) -> None:
        self._draw = draw
        self._variables: list[Variable] = []
        for number, kind in enumerate(kinds + draw.choices(kinds, k=draw.randint(0, 2))):
            twins = [each.path for each in self._outside() if each.kind == kind]
            values = twins if twins and draw.random() < 0.4 else alternatives(KINDS[kind].values)
            home = draw.choice(list(HOMES))
            self._variables.append(Variable(number, kind, home, draw.choice(values)))

    def program(self) -> Program:
        draw, calls = self._draw, []
        arguments = tuple(map(draw.choice, _ARGUMENTS))
        for _ in range(draw.randint(3, 4)):
            changes = draw.choice((0, 0, 1, 2)) if calls and self._outside() else 0
            before = tuple(Statement(self._write(self._outside())) for _ in range(changes))
            calls.append(Call(before, arguments))
            # Mostly they stay, since only code that is used again can be stale.
            arguments = tuple(
                draw.choice(choices) if draw.random() < 0.15 else old
                for old, choices in zip(arguments, _ARGUMENTS, strict=True)
            )
        return Program(tuple(self._variables), self._block(draw.randint(1, 4), 0), tuple(calls))

    def _outside(self) -> list[Variable]:
        return [each for each in self._variables if each.home != "local"]

    def _block(self, length: int, depth: int) -> Block:
        return tuple(self._statement(depth) for _ in range(length))

    def _statement(self, depth: int) -> Statement:
        draw, chance = self._draw, self._draw.random()
        if chance < 0.25 and depth < _DEEPEST:
            text = draw.choice(BLOCKS)
            count = text.count("$body")
            return Statement(
                text, tuple(self._block(draw.randint(1, 2), depth + 1) for _ in range(count))
            )
        if chance < 0.6:
            return Statement(self._write(self._variables))
        variable = draw.choice(self._variables)
        read = draw.choice(alternatives(KINDS[variable.kind].reads))
        return Statement(self._filled(f"out.append({read})", variable, self._variables))

    def _write(self, variables: list[Variable]) -> str:
        draw = self._draw
        variable = draw.choice(variables)
        kind = KINDS[variable.kind]
        rebindings = ["$v = $w", f"$v = {draw.choice(alternatives(kind.values))}"]
        writes = rebindings if draw.random() < 0.12 else alternatives(kind.writes)
        return self._filled(draw.choice(writes), variable, variables)

    def _filled(self, template: str, variable: Variable, variables: list[Variable]) -> str:
        draw = self._draw
        other = draw.choice([each for each in variables if each.kind == variable.kind])
        holes = {**HOLES, "v": [variable.path], "w": [other.path]}
        holes["e"] = [*holes["e"], *(each.path for each in variables if each.kind != variable.kind)]
        if template.startswith("out.append(f'"):  # Before Python 3.12, quotes cannot nest.
            holes["v"] = [variable.path.replace("'", '"')]
        return re.sub(r"\$(\w)", lambda hole: draw.choice(holes[hole[1]]), template)
