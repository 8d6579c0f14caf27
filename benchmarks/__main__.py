"""Measure Firesteel beside eager mode and its peers, and check every result against eager's.

Each compiler runs each workload in processes of its own. A first call is timed with empty caches
(cold), and again in a new process (warm). Then the compilers take turns at steady steps. The files
are rewritten after every measurement.
"""

import math
import os
import platform
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from benchmarks.publish import write_files
from benchmarks.results import EXPORTERS, Results
from benchmarks.runner import MEASURES, OURS, Plan, Runner
from benchmarks.table import render_tables
from benchmarks.workloads import WORKLOADS

COMPILERS = ("inductor", "inductor-best", *EXPORTERS, *OURS, "aot_eager", "eager")
USUAL_COMPILERS = {
    "cpu": ["eager", "inductor", *EXPORTERS, "firesteel"],
    "cuda": ["inductor", "inductor-best", "firesteel"],
}


def names_from(known: Collection[str]) -> Callable[[Any, Any, str | None], list[str]]:
    def parse(_context: Any, _parameter: Any, text: str | None) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(","))) if text else []
        for name in names:
            if name not in known:
                raise click.BadParameter(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _gibibytes(device: str) -> float:
    if device == "cpu":
        return math.inf
    import torch

    if not torch.cuda.is_available():
        raise click.ClickException("this torch finds no NVIDIA GPU")
    return torch.cuda.get_device_properties(0).total_memory / 2**30


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option(
    "--only",
    callback=names_from(WORKLOADS),
    help=f"In place of the device's usual workloads, some of: {', '.join(WORKLOADS)}.",
)
@click.option(
    "--compilers",
    callback=names_from(COMPILERS),
    help=f"In place of the usual ones, some of: {', '.join(COMPILERS)}. inductor-best is freezing "
    "with max-autotune on the CPU, and reduce-overhead on a GPU. firesteel-async has the allocator "
    "cudaMallocAsync. aot_eager is PyTorch's front end alone. onnxruntime and openvino take the "
    "workloads that can be exported, and need the extra `peers`.",
)
@click.option(
    "--measure",
    default=",".join(MEASURES),
    callback=names_from(MEASURES),
    help="Without cold, the compilers use their usual caches, so a second run is quick.",
)
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    help="First calls to make at once: one on the CPU, and one for each core with a GPU, as far as "
    "its memory goes. Steady steps always run alone.",
)
@click.option(
    "--patience", type=click.FloatRange(min=1), help="Seconds that a first call may take."
)
@click.option("--rounds", type=click.IntRange(min=1), default=7, help="Turns at steady steps.")
@click.option(
    "--keep-headers",
    is_flag=True,
    help="Empty all of Inductor's caches but its precompiled C++ headers, which all models share.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/benchmark",
    help="The folder for DEVICE.json, DEVICE.md and DEVICE.svg.",
)
def main(
    device: str,
    only: list[str],
    compilers: list[str],
    measure: list[str],
    jobs: int | None,
    patience: float | None,
    rounds: int,
    keep_headers: bool,
    output: Path,
) -> None:
    only = only or [name for name, entry in WORKLOADS.items() if device in entry.devices]
    jobs = jobs or (1 if device == "cpu" else os.cpu_count() or 1)
    results = Results(device, {"processor": _processor(), "jobs": jobs})

    def on_news(news: str) -> None:
        click.echo(news, err=True)
        write_files(results, output)

    compilers, memory = compilers or USUAL_COMPILERS[device], _gibibytes(device)
    plan = Plan(device, only, compilers, measure, jobs, rounds, keep_headers, memory, patience)
    Runner(plan, results, on_news).run()
    write_files(results, output)
    click.echo(render_tables(results))
    # A rival's failure is a result. Ours, or eager mode's, is a fault.
    for name, row in results.rows.items():
        for compiler in ("eager", *OURS):
            if compiler in row.figures and row.figures[compiler].failure:
                raise click.ClickException(f"{compiler} failed on {name}")


if __name__ == "__main__":
    main()
