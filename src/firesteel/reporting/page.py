"""The report as one HTML page, with no scripts and nothing to fetch. `page.html` lays it out."""

import linecache
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from firesteel.reporting.annotations import Note, Place, annotate
from firesteel.reporting.records import Records
from firesteel.reporting.summary import Report, place
from firesteel.version import __version__

CONTEXT_LINES = 3


def render_page(records: Records, command: str) -> str:
    kernels, notes = annotate(records)
    files: dict[str | None, dict[int | None, Counter[Note]]] = {}
    for file, line in sorted(notes, key=lambda at: (at[0] is None, _is_installed(at[0]))):
        files.setdefault(file, {})[line] = notes[file, line]
    loader = PackageLoader("firesteel.reporting", "")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    jinja.globals.update(excerpt=_excerpt, is_installed=_is_installed, short=_short)
    jinja.globals["anchors"] = {where: f"line{n}" for n, where in enumerate(notes)}
    facts = {**Report(records).to_dict(), "version": __version__, "command": command}
    return jinja.get_template("page.html").render(facts, listed=kernels, notes=notes, files=files)


def _excerpt(file: str | None, noted: list[int | None]) -> Iterator[tuple[int | None, str]]:
    """The noted lines of a file, and those around them."""
    source = dict(enumerate(linecache.getlines(file) if file else [], 1))
    known = {line for line in noted if line is not None}
    around = {line + step for line in known for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    if None in noted:
        yield None, "(no line is known)"
    for number in sorted(known | (around & source.keys())):
        yield number, source.get(number, "(source not available)").rstrip()


def _is_installed(file: str | None) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file or "").parts)


def _short(where: Place) -> str:
    return place(where[0] and PurePath(where[0]).name, where[1])
