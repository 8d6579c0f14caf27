"""Failures on disk: a JSON file each, with the inputs' values beside it where they were kept."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from firesteel.minify.case import BackendSpec, Case, ScalarSpec, Spec, Step, TensorSpec
from firesteel.minify.script import VALUES_SUFFIX
from firesteel.minify.symptom import Symptom

FORMAT_VERSION = 1
FOLDER = "failures"  # in the cache folder
KEPT = 10


class CannotMinify(Exception):
    """Its text is for the user."""


@dataclass(frozen=True)
class Saved:
    case: Case
    symptom: Symptom | None = None  # None for a graph that has yet to be tried
    # Where `case` is an ATen graph, the graph that it came from. Alone, a forward or backward
    # graph is compiled with other layouts than in training, and its fault may not show.
    captured: Case | None = None


def values_path(path: Path) -> Path:
    return path.with_suffix(VALUES_SUFFIX)


def save(saved: Saved, folder: Path, write_values: Callable[[Path], None]) -> Path:
    # The default mode would let others read the user's weights, or plant code for `minify` to run.
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{time.time_ns()}-{os.getpid()}.json"
    unfinished = path.with_suffix(".unfinished")
    try:
        if saved.case.stored:
            write_values(values_path(path))
        unfinished.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(saved)}))
        unfinished.replace(path)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        remove(path)
        raise
    return path


def listed(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("*.json"))


def remove(path: Path) -> None:
    values_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def remove_old(folder: Path) -> None:
    for path in listed(folder)[:-KEPT]:
        remove(path)


def load(path: Path) -> Saved:
    try:
        stored = json.loads(path.read_text())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise CannotMinify(
                f"{path} was saved by a newer Firesteel, in format {version}. "
                f"This one reads up to format {FORMAT_VERSION}: upgrade it."
            )
        case, symptom, captured = (_tuples(stored[key]) for key in ("case", "symptom", "captured"))
        return Saved(_case(case), symptom and Symptom(**symptom), captured and _case(captured))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CannotMinify(f"The saved failure {path} cannot be read: {error!r}") from error


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _spec(fields: dict[str, Any]) -> Spec:
    return TensorSpec(**fields) if "shape" in fields else ScalarSpec(**fields)


def _case(fields: dict[str, Any]) -> Case:
    fields["backend"] = BackendSpec(**fields["backend"])
    fields["inputs"] = tuple((name, _spec(spec)) for name, spec in fields["inputs"])
    fields["steps"] = tuple(
        Step(**{**step, "spec": step["spec"] and _spec(step["spec"])}) for step in fields["steps"]
    )
    return Case(**fields)
