"""Measure Firesteel beside eager mode and Inductor, and check every result against eager's.

Each compiler runs each workload in processes of its own. A first call is timed with empty caches
(cold), and again in a new process (warm). Then the compilers take turns at steady steps. The files
are rewritten after every measurement.
"""

import platform
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from benchmarks.publish import write_files
from benchmarks.results import Results
from benchmarks.runner import MEASURES, Plan, Runner
from benchmarks.table import render_tables
from benchmarks.workloads import WORKLOADS

COMPILERS = ("inductor", "inductor-best", "firesteel", "aot_eager", "eager")


def names_from(known: Collection[str]) -> Callable[[Any, Any, str], list[str]]:
    def parse(_context: Any, _parameter: Any, text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in names:
            if name not in known:
                raise click.BadParameter(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--only", default=", ".join(WORKLOADS), callback=names_from(WORKLOADS))
@click.option(
    "--compilers",
    default="inductor,firesteel",
    callback=names_from(COMPILERS),
    help="Eager mode always runs. inductor-best is freezing with max-autotune on the CPU, and "
    "reduce-overhead on a GPU. aot_eager is PyTorch's front end alone.",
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
    default=1,
    help="First calls to make at once, given spare cores. Steady steps always run alone.",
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
    jobs: int,
    rounds: int,
    keep_headers: bool,
    output: Path,
) -> None:
    results = Results(device, {"processor": _processor(), "jobs": jobs})

    def on_news(news: str) -> None:
        click.echo(news, err=True)
        write_files(results, output)

    compilers = [compiler for compiler in compilers if compiler != "eager"]
    plan = Plan(device, only, compilers, measure, jobs, rounds, keep_headers)
    Runner(plan, results, on_news).run()
    write_files(results, output)
    click.echo(render_tables(results))
    # A rival's failure is a result. Ours, or eager mode's, is a fault.
    for name, row in results.rows.items():
        for compiler in ("eager", "firesteel"):
            if compiler in row.figures and row.figures[compiler].failure:
                raise click.ClickException(f"{compiler} failed on {name}")


if __name__ == "__main__":
    main()
