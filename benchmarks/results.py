"""The figures of a run, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

# 2 had no limits. 1 had no busy time either, and a GPU's peak was of allocated memory.
FORMAT_VERSION = 3
EXPORTERS = ("onnxruntime", "openvino")


@dataclass
class Figures:
    """One compiler on one workload. What was not measured is None."""

    cold_seconds: float | None = None
    warm_seconds: float | None = None
    step_seconds: float | None = None  # the median of the turns
    turns: list[float] = field(default_factory=list)
    busy_seconds: float | None = None  # the sum of a step's kernels, on a GPU
    peak_bytes: int | None = None
    difference: float | None = None  # from eager's results, relative
    failure: str | None = None
    mismatch: str | None = None  # A rival's may be rounding, so its figures count even so.
    report: dict[str, Any] | None = None  # Firesteel's, after the first process's first call


@dataclass
class Row:
    group: str
    sizes: str = ""
    bytes_moved: int | None = None
    copy_seconds: float | None = None
    figures: dict[str, Figures] = field(default_factory=dict)  # by compiler
    # What a step's products need, and what the CPU could do between its turns.
    flops: int | None = None
    weight_bytes: int | None = None
    peak_flops: float | None = None
    read_bandwidth: float | None = None

    def figure(self, compiler: str, name: str) -> float | None:
        """A figure that counts: a compiler that failed has none."""
        figures = self.figures.get(compiler)
        return None if figures is None or figures.failure else getattr(figures, name)


@dataclass
class Results:
    device: str
    machine: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)  # by workload

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1))
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Raises `ValueError` for any other file."""
        try:
            stored = json.loads(path.read_text())
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise ValueError(f"its format, {version}, is newer than this benchmark's")
            for name, row in stored["rows"].items():
                figures = {key: Figures(**value) for key, value in row.pop("figures").items()}
                stored["rows"][name] = Row(**row, figures=figures)
            return cls(**stored)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read results from {path}: {error}") from error
