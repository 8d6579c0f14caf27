"""The report as one HTML page, with no scripts and nothing to fetch."""

import linecache
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from html import escape
from importlib.resources import files
from pathlib import PurePath

from firesteel.reporting.annotations import Annotations, ListedKernel, Note, Place, annotate
from firesteel.reporting.records import Records
from firesteel.reporting.summary import FORMAT_VERSION, Report, place
from firesteel.version import __version__

CONTEXT_LINES = 3
TROUBLE = ("fallback", "break", "recompile", "eager")
LABELS = {
    "fallback": "fell back",
    "break": "graph break",
    "recompile": "recompiled",
    "eager": "left to eager",
    "fused": "fused",
    "called": "library call",
}


def render_page(records: Records, command: str) -> str:
    facts, page = Report(records).to_dict(), _Page(annotate(records))
    totals = [
        ("graphs", facts["graphs"], ""),
        ("kernels", facts["kernels"], "fused"),
        ("library calls", sum(facts["library_calls"].values()), "called"),
        ("cache hits", facts["cache_hits"], ""),
        ("graph breaks", len(records.graph_breaks), "break"),
        ("recompiles", len(records.recompiles), "recompile"),
        ("left to eager", len(records.eager_by_design), "eager"),
        ("fallbacks", len(records.fallbacks), "fallback"),
    ]
    tiles = "".join(
        f'<div><b class="{kind if count else ""}">{count}</b>{label}</div>'
        for label, count, kind in totals
    )
    sections = {
        "Worth a look": page.trouble(),
        "Compile time": _bars(facts["seconds"], "{:.2f} s".format),
        "Source": page.sources(),
        "Library calls": _bars(facts["library_calls"], str),
        "Kernels": "".join(map(page.kernel, page.annotations.kernels)),
    }
    body = "\n".join(f"<h2>{title}</h2>\n{html}" for title, html in sections.items() if html)
    style = files("firesteel.reporting").joinpath("page.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="Firesteel {__version__}, report format {FORMAT_VERSION}">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Firesteel report: {escape(command)}</title>
<style>{style}</style>
<h1>Firesteel report</h1>
<p class="faint"><code>{escape(command)}</code></p>
<div class="totals">{tiles}</div>
{body or "<p>The program compiled nothing. Does it reach a call of torch.compile?</p>"}
</html>
"""


def _bars(amounts: Mapping[str, float], show: Callable[[float], str]) -> str:
    largest = max(amounts.values(), default=0)
    if largest <= 0:
        return ""
    rows = "".join(
        f'<code>{escape(name)}</code><span class="amount">{show(amount)}</span>'
        f'<span class="bar" style="width:{amount / largest:.1%}"></span>'
        for name, amount in sorted(amounts.items(), key=lambda item: -item[1])
    )
    return f'<div class="bars">{rows}</div>'


def _badges(notes: Iterable[Counter[Note]]) -> str:
    counts: Counter[str] = Counter()
    for counter in notes:
        for note, count in counter.items():
            counts[note.kind] += count
    return " ".join(
        f'<span class="badge {kind}">{label}{_times(counts[kind])}</span>'
        for kind, label in LABELS.items()
        if counts[kind]
    )


def _times(count: int) -> str:
    return f" &times;{count}" if count > 1 else ""


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


class _Page:
    def __init__(self, annotations: Annotations) -> None:
        self.annotations = annotations
        self._anchors = {where: f"line{n}" for n, where in enumerate(annotations.notes)}

    def trouble(self) -> str:
        items = [
            f'<li><span class="badge {note.kind}">{LABELS[note.kind]}{_times(count)}</span> '
            f"{self._link(where)} {escape(note.text.strip().partition(chr(10))[0][:300])}</li>"
            for where, notes in self.annotations.notes.items()
            for note, count in notes.items()
            if note.kind in TROUBLE
        ]
        return f"<ul>{''.join(items)}</ul>" if items else ""

    def sources(self) -> str:
        by_file: dict[str | None, list[Place]] = {}
        for where in self.annotations.notes:
            by_file.setdefault(where[0], []).append(where)
        own_first = sorted(by_file, key=lambda file: (file is None, _is_installed(file or "")))
        boxes = "".join(self._source(file, by_file[file]) for file in own_first)
        return boxes and f'<p class="faint">Click a shaded line for its ops.</p>{boxes}'

    def _source(self, file: str | None, places: list[Place]) -> str:
        source = linecache.getlines(file) if file else []
        noted = {line: (file, line) for _, line in places}
        shown = {line for line in noted if line is not None}
        for line in list(shown):
            around = range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1)
            shown.update(number for number in around if 1 <= number <= len(source))

        rows = [self._line(None, "(no line is known)", noted[None])] if None in noted else []
        for number in sorted(shown):
            if rows and number - 1 not in shown:
                rows.append('<hr class="gap">')
            text = source[number - 1] if 1 <= number <= len(source) else "(source not available)"
            rows.append(self._line(number, text.rstrip(), noted.get(number)))

        notes = [self.annotations.notes[where] for where in places]
        has_trouble = any(note.kind in TROUBLE for counter in notes for note in counter)
        is_open = has_trouble or (file is not None and not _is_installed(file))
        return (
            f'<details class="box"{" open" if is_open else ""}><summary>'
            f"<code>{escape(file or 'No known file')}</code> {_badges(notes)}</summary>"
            f"{''.join(rows)}</details>\n"
        )

    def _line(self, number: int | None, text: str, where: Place | None) -> str:
        code = f'<code class="number">{number or ""}</code><code>{escape(text)}</code>'
        if where is None:
            return f'<div class="line">{code}</div>'
        notes = self.annotations.notes[where]
        items = "".join(self._note(note, count) for note, count in notes.items())
        return (
            f'<details><summary class="line" id="{self._anchors[where]}">{code}{_badges([notes])}'
            f'</summary><ul class="notes">{items}</ul></details>\n'
        )

    def _note(self, note: Note, count: int) -> str:
        label = f'<span class="{note.kind}">{LABELS[note.kind]}{_times(count)}</span>'
        if note.kind in TROUBLE:
            return f'<li>{label}<pre class="prose">{escape(note.text)}</pre></li>'
        into = ""
        if note.kernel is not None:
            name = self.annotations.kernels[note.kernel].record.name
            into = f' into <a href="#kernel{note.kernel}">{escape(name)}</a>'
        return f"<li>{label} <code>{escape(note.text)}</code>{into}</li>"

    def kernel(self, kernel: ListedKernel) -> str:
        record = kernel.record
        launches = ", ".join(f"{count} in {role}" for role, count in kernel.launches.items())
        ops = ", ".join(dict.fromkeys(origin.op for origin in record.origins))
        # A link to something inside a closed <details> opens it.
        return (
            f'<details class="box"><summary><code>{escape(record.name)}</code> '
            f'<span class="faint">{escape(record.device)}, launches: {launches}</span></summary>'
            f'<div class="inside" id="kernel{kernel.number}"><p><code>{escape(ops)}</code><br>'
            f"from {', '.join(map(self._link, kernel.places)) or 'no known line'}</p>"
            f"<pre>{escape(record.ir)}</pre>"
            f"<details><summary>Generated code</summary><pre>{escape(record.code)}</pre></details>"
            "</div></details>\n"
        )

    def _link(self, where: Place) -> str:
        file, line = where
        short = place(PurePath(file).name if file else None, line)
        return f'<a href="#{self._anchors[where]}">{escape(short)}</a>'
