"""A generated program, and its Python source."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sweeps.python_programs.templates import HOMES, IMPORTS, KINDS, SURROUNDINGS


@dataclass(frozen=True)
class Variable:
    number: int
    kind: str
    home: str
    value: str

    @property
    def path(self) -> str:
        return HOMES[self.home].format(self.number)


@dataclass(frozen=True)
class Statement:
    text: str
    bodies: tuple["Block", ...] = ()  # one for each `$body` in the text


Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Call:
    before: Block  # what the caller changes first
    arguments: tuple[int, float, str]


@dataclass(frozen=True)
class Program:
    variables: tuple[Variable, ...]
    body: Block
    calls: tuple[Call, ...]

    @property
    def source(self) -> str:
        """`build(compile)` gives a function for each call, and one that gives all the state."""
        kinds = dict.fromkeys(variable.kind for variable in self.variables)
        definitions = [KINDS[kind].definitions for kind in kinds]
        return "\n".join([IMPORTS, SURROUNDINGS, *definitions, str(self)])

    def __str__(self) -> str:
        inside = [each for each in self.variables if each.home == "local"]
        outside = [each for each in self.variables if each.home != "local"]
        passed = "".join(f", {each.path}" for each in outside if each.home == "argument")
        step = [
            *self._scope(("global", "closure")),
            "out = []",
            *(f"{each.path} = {each.value}" for each in inside),
            self._text(self.body),
            f"return x + 1, out, {', '.join(each.path for each in inside)}",
        ]
        build = [
            *self._scope(("global",)),
            *(f"{each.path} = {each.value}" for each in outside),
            "@compile",
            _function(f"step(x, n, f, s{passed})", step),
        ]
        for number, call in enumerate(self.calls):
            lines = [
                *self._scope(("global", "closure", "argument")),
                f"n, f, s, out = {', '.join(map(repr, call.arguments))}, []",
                *(f"with contextlib.suppress(Exception): {each.text}" for each in call.before),
                f"return step(x, n, f, s{passed})",
            ]
            build.append(_function(f"call{number}(x)", lines))
        calls = ", ".join(f"call{number}" for number in range(len(self.calls)))
        state = ", ".join(["trail", *(each.path for each in outside)])
        return _function("build(compile)", [*build, f"return [{calls}], lambda: [{state}]"])

    def _scope(self, homes: tuple[str, ...]) -> list[str]:
        return [
            f"{'global' if each.home == 'global' else 'nonlocal'} {each.path}"
            for each in self.variables
            if each.home in homes
        ]

    def _text(self, block: Block) -> str:
        return "\n".join(map(self._statement, block)) or "pass"

    def _statement(self, statement: Statement) -> str:
        bodies = map(self._text, statement.bodies)
        scope = "\n".join(["nonlocal x", *self._scope(("global", "closure", "argument", "local"))])

        def fill(hole: re.Match[str]) -> str:
            return textwrap.indent(next(bodies) if hole[2] == "body" else scope, hole[1])

        return re.sub(r"^( *)\$(body|scope)", fill, statement.text, flags=re.MULTILINE)

    def smaller(self) -> Iterator["Program"]:
        for place in reversed(range(len(self.calls))):
            yield replace(self, calls=_spliced(self.calls, place))
        for body in _smaller(self.body):
            yield replace(self, body=body)
        for place, call in enumerate(self.calls):
            for before in _smaller(call.before):
                yield replace(self, calls=_spliced(self.calls, place, Call(before, call.arguments)))
        for place, variable in enumerate(self.variables):
            rest = replace(self, variables=_spliced(self.variables, place))
            if variable.path not in str(rest):
                yield rest


def _function(heading: str, lines: list[str]) -> str:
    return f"def {heading}:\n" + textwrap.indent("\n".join(lines), "    ")


def _smaller(block: Block) -> Iterator[Block]:
    for place, statement in enumerate(block):
        yield _spliced(block, place)
        if statement.bodies:
            yield _spliced(block, place, *(each for body in statement.bodies for each in body))
        for index, body in enumerate(statement.bodies):
            for less in _smaller(body):
                bodies = _spliced(statement.bodies, index, less)
                yield _spliced(block, place, replace(statement, bodies=bodies))


def _spliced(items: tuple, place: int, *new: object) -> tuple:
    return (*items[:place], *new, *items[place + 1 :])
