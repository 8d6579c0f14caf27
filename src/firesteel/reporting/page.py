"""The report as one HTML page, with no scripts and nothing to fetch. `page.html` lays it out."""

import linecache
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from firesteel.installed import is_installed
from firesteel.reporting.advice import advice_for, duration
from firesteel.reporting.annotations import Note, annotate
from firesteel.reporting.measured import Measured, Spent, Work
from firesteel.reporting.records import Place, Records
from firesteel.reporting.summary import Report, place
from firesteel.version import __version__

CONTEXT_LINES = 3
CHART_LINES = 20


def render_page(records: Records, command: str, measured: Measured | None = None) -> str:
    kernels, notes = annotate(records)
    advice = measured.advice if measured else advice_for(records)
    chart = _chart(measured.spent) if measured else []
    for where in [*(row.place for row in chart), *(at for each in advice for at in each.places)]:
        notes.setdefault(where, Counter())
    files: dict[str | None, dict[int | None, Counter[Note]]] = {}
    for file, line in sorted(notes, key=lambda at: (at[0] is None, is_installed(at[0]))):
        files.setdefault(file, {})[line] = notes[file, line]
    loader = PackageLoader("firesteel.reporting", "")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    jinja.globals.update(excerpt=_excerpt, is_installed=is_installed, short=_short)
    jinja.filters.update(with_code=_with_code, duration=duration)
    jinja.globals["anchors"] = {where: f"line{n}" for n, where in enumerate(notes)}
    facts = {**Report(records).to_dict(), "version": __version__, "command": command}
    facts |= {"advice": advice, "measured": measured, "chart": chart, "works": list(Work)}
    return jinja.get_template("page.html").render(facts, listed=kernels, notes=notes, files=files)


class _Bar(NamedTuple):
    place: Place
    source: str
    seconds: float
    parts: dict[Work, float]


def _chart(spent: Mapping[Spent, float]) -> list[_Bar]:
    """The lines that take the most time."""
    by_place: dict[Place, dict[Work, float]] = {}
    for (where, work), seconds in spent.items():
        by_place.setdefault(where, {})[work] = seconds
    bars = [
        _Bar(at, linecache.getline(at[0] or "", at[1] or 0).strip(), sum(parts.values()), parts)
        for at, parts in by_place.items()
    ]
    return sorted((bar for bar in bars if bar.seconds), key=lambda bar: -bar.seconds)[:CHART_LINES]


def _with_code(text: str) -> Markup:
    """What stands between backticks is set as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in parts)


def _excerpt(file: str | None, noted: list[int | None]) -> Iterator[tuple[int | None, str]]:
    """The noted lines of a file, and those around them."""
    source = dict(enumerate(linecache.getlines(file) if file else [], 1))
    known = {line for line in noted if line is not None}
    around = {line + step for line in known for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    if None in noted:
        yield None, "(no line is known)"
    for number in sorted(known | (around & source.keys())):
        yield number, source.get(number, "(source not available)").rstrip()


def _short(where: Place) -> str:
    return place(where[0] and PurePath(where[0]).name, where[1])
