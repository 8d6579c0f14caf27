"""The report as a file: JSON for programs, or a page for people."""

import json
from dataclasses import asdict
from pathlib import Path

from firesteel.reporting.measured import Measured
from firesteel.reporting.page import render_page
from firesteel.reporting.records import Records
from firesteel.reporting.summary import Report

PAGE_SUFFIXES = (".htm", ".html")
SUFFIXES = (*PAGE_SUFFIXES, ".json")


def write_report(
    records: Records, path: Path, command: str, measured: Measured | None = None
) -> None:
    if path.suffix.lower() in PAGE_SUFFIXES:
        text = render_page(records, command, measured)
    else:
        details = [asdict(graph) for graph in records.graphs]
        compared = {"comparison": measured.fields} if measured else {}
        facts = {**Report(records).to_dict(), **compared, "graph_details": details}
        text = json.dumps(facts, indent=1)
    # A file name that is not valid Unicode must not cost the report of a long run.
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
