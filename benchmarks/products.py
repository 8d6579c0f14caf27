"""Time each kernel of a workload on the CPU, and give each product's share of the chip's limits.

Kernels are launched one by one here, which adds a few microseconds to each. A product's share is of
the peak of multiply-adds, or of the read bandwidth if that is the nearer limit.
"""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import click
import torch

from benchmarks import limits
from benchmarks.subject import Subject
from benchmarks.table import duration, markdown_table
from benchmarks.workloads import WORKLOADS
from firesteel.ir.access import accesses_in, footprint
from firesteel.ir.index import hint
from firesteel.ir.kinds.attention import Attention, features_of
from firesteel.ir.kinds.contraction import Contraction
from firesteel.ir.program import Kernel
from firesteel.targets.cpu.target import CpuTarget

_emit, _load = CpuTarget.emit, CpuTarget.load


@dataclass(frozen=True)
class Described:
    name: str
    loops: str
    flops: int
    bytes_read: int


def _describe(kernel: Kernel, name: str) -> Described:
    outer, inner = (
        " x ".join(str(a.extent) for a in each) for each in (kernel.outer, kernel.inner)
    )
    flops = bytes_read = 0
    if isinstance(kernel, Contraction):
        flops = 2 * kernel.typical_points
        bytes_read = sum(footprint(*each) for each in accesses_in(kernel.dots[0]))
    elif isinstance(kernel, Attention):
        pairs = [hint(each.extent) for each in (*kernel.outer, kernel.repeat, kernel.position)]
        features = sum(hint(features_of(each).extent) for each in kernel.find("dot", "mix"))
        flops = 2 * features * math.prod(pairs)
    kind = type(kernel).__name__ if flops else name.removeprefix("firesteel_")
    return Described(kind, f"{outer} over {inner}" if inner else outer, flops, bytes_read)


def profile(step: Callable[[], object], steps: int) -> dict[Described, tuple[int, float]]:
    """Each kernel's launches in a step, and their seconds in all. `step` must not have compiled."""
    described: dict[str, Described] = {}
    times: dict[Described, list[float]] = defaultdict(list)

    def emit(target: CpuTarget, kernel: Kernel, name: str, is_batch: bool) -> Any:
        code = _emit(target, kernel, name)
        described[code.source] = _describe(kernel, name)
        return code

    def load(target: CpuTarget, code: Any, *rest: Any) -> Callable[..., None]:
        launch, seconds = _load(target, code, *rest), times[described[code.source]]

        def timed(*arguments: float) -> None:
            start = time.perf_counter()
            launch(*arguments)
            seconds.append(time.perf_counter() - start)

        return timed

    with (
        mock.patch.multiple(CpuTarget, emit=emit, load=load),
        torch.compiler.config.patch(cache_key_tag=str(time.time())),  # or nothing is emitted
    ):
        step()
        totals: dict[Described, list[float]] = defaultdict(list)
        for _ in range(steps):
            for seconds in times.values():
                seconds.clear()
            step()
            for kernel, seconds in times.items():
                totals[kernel].append(sum(seconds))
    return {k: (len(times[k]), statistics.median(totals[k])) for k in times if times[k]}


@click.command(help=__doc__)
@click.argument("workload", type=click.Choice(list(WORKLOADS)), metavar="WORKLOAD")
@click.option("--steps", type=click.IntRange(min=1), default=15, show_default=True)
def main(workload: str, steps: int) -> None:
    found = profile(Subject(workload, "firesteel", "cpu").workload.step, steps)
    measures = limits.peak_flops, limits.read_bandwidth
    peak, bandwidth = (statistics.median(each() for _ in range(5)) for each in measures)
    total, lines = sum(seconds for _, seconds in found.values()), []
    for kernel, (count, seconds) in sorted(found.items(), key=lambda item: -item[1][1]):
        each = seconds / count
        shares = {"peak": kernel.flops / peak, "bandwidth": kernel.bytes_read / bandwidth}
        limit = max(shares, key=shares.__getitem__)
        share = f"{shares[limit] / each:.0%} of {limit}" if kernel.flops else ""
        lines.append(
            [kernel.name, kernel.loops, str(count), duration(each), f"{seconds / total:.1%}", share]
        )
    click.echo(
        f"{peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s, {duration(total)} in kernels.\n"
    )
    click.echo(
        markdown_table(["Kernel", "Loops", "Launches", "Each", "Of the step", "Share"], lines)
    )


if __name__ == "__main__":
    main()
