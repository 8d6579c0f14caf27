"""Results as Markdown tables."""

import math
import statistics
from collections.abc import Callable, Sequence

from benchmarks.results import EXPORTERS, Figures, Results, Row

MODELS = ("inference", "training", "decoding")
GROUPS = (*MODELS, "block", "attention")
PEER = "the peer"
FRONT_END_STAGES = ("capture", "autograd")


def duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.1f} s"


def _mebibytes(count: float) -> str:
    return f"{count / 2**20:.1f} MiB"


FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_seconds": ("Steady step", duration),
    "cold_seconds": ("First call, empty caches", duration),
    "warm_seconds": ("First call, filled caches", duration),
    "peak_bytes": ("Peak memory", _mebibytes),
}


def peer_of(results: Results, row: Row) -> str:
    """Inductor's default mode, or on a GPU the faster of that and `reduce-overhead`."""
    modes = ["inductor"] if results.device == "cpu" else ["inductor", "inductor-best"]
    return min(modes, key=lambda mode: row.figure(mode, "step_seconds") or math.inf)


def gains(results: Results, figure: str, rival: str = PEER) -> dict[str, float]:
    """The rival's figure over Firesteel's, for each workload that counts and has both."""
    found = {}
    for name, row in results.rows.items():
        ours = row.figure("firesteel", figure)
        theirs = row.figure(peer_of(results, row) if rival == PEER else rival, figure)
        if row.group in GROUPS and ours and theirs:
            found[name] = theirs / ours
    return found


def describe_machine(results: Results) -> str:
    machine = results.machine
    parts = [machine.get("gpu"), machine.get("processor")]
    parts += [f"{machine.get('threads')} threads", f"torch {machine.get('torch')}"]
    if machine.get("jobs", 1) > 1:
        parts.append(f"{machine['jobs']} first calls at a time")
    return ", ".join(part for part in parts if part)


def render_tables(results: Results) -> str:
    mode = "default mode" if results.device == "cpu" else "faster mode"
    sections = {f"Firesteel against Inductor's {mode}": _summary(results)}
    sections["Firesteel against the faster of ONNX Runtime and OpenVINO"] = _exporters(results)
    sections["Share of the CPU's nearer limit"] = _limits(results)
    for figure, (title, _) in FIGURES.items():
        sections[title] = _figure_table(results, figure)
    sections["The GPU's busy time, and a step as a multiple of it"] = _busy(results)
    sections["Share of copy bandwidth"] = _bandwidth(results)
    sections["Host cost of a one-kernel call"] = _host_cost(results)
    sections["Compile time by depth"] = _depth(results)
    sections["Workloads"] = _workloads(results)
    sections["Failures and mismatches"] = _failures(results)
    parts = [f"### {title}\n\n{table}" for title, table in sections.items() if table]
    return "\n\n".join([f"{describe_machine(results)}.", *parts]) + "\n"


def markdown_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _compilers(results: Results) -> list[str]:
    figures = (item for row in results.rows.values() for item in row.figures.items())
    return list(dict.fromkeys(name for name, each in figures if each != Figures()))


def _ratio(figure: str, gain: float | None) -> str:
    """Time as a speed-up, and memory as Firesteel's share of its rival's."""
    if gain is None:
        return ""
    return f"{1 / gain if figure == 'peak_bytes' else gain:.2f}x"


def _cell(row: Row, compiler: str, figure: str) -> str:
    if compiler in row.figures and row.figures[compiler].failure:
        return "failed"
    value = row.figure(compiler, figure)
    return "" if value is None else FIGURES[figure][1](value)


def _summary(results: Results) -> str:
    lines = []
    for figure, (title, _) in FIGURES.items():
        found = gains(results, figure)
        subsets = {f"{title}, {'share' if figure == 'peak_bytes' else 'speed-up'}": found}
        if figure == "step_seconds":
            for label, groups in {"whole models": MODELS, **{g: (g,) for g in GROUPS}}.items():
                members = {
                    name: found[name] for name in found if results.rows[name].group in groups
                }
                subsets[f"{title}, {label} only"] = members
        for label, subset in subsets.items():
            if subset:
                mean, worst = (
                    statistics.geometric_mean(subset.values()),
                    min(subset, key=subset.get),
                )
                worst_cell = f"{_ratio(figure, subset[worst])} ({worst})"
                lines.append([label, _ratio(figure, mean), worst_cell, str(len(subset))])
    return markdown_table(["Figure", "Geometric mean", "Worst", "Workloads"], lines)


def _exporters(results: Results) -> str:
    lines, found = [], []
    for name, row in results.rows.items():
        ours, *theirs = (row.figure(each, "step_seconds") for each in ("firesteel", *EXPORTERS))
        if ours and any(theirs):
            found.append(min(filter(None, theirs)) / ours)
            steps = (_cell(row, each, "step_seconds") for each in (*EXPORTERS, "firesteel"))
            lines.append([name, *steps, f"{found[-1]:.2f}x"])
    if found:
        lines.append(["**Geometric mean**", "", "", "", f"{statistics.geometric_mean(found):.2f}x"])
    return markdown_table(["Workload", *EXPORTERS, "firesteel", "Speed-up"], lines)


def _limits(results: Results) -> str:
    compilers, lines = _compilers(results), []
    for name, row in results.rows.items():
        if row.flops and row.weight_bytes and row.peak_flops and row.read_bandwidth:
            least, limit = max(
                (row.flops / row.peak_flops, f"{row.peak_flops / 1e9:.0f} GFLOP/s"),
                (row.weight_bytes / row.read_bandwidth, f"{row.read_bandwidth / 1e9:.1f} GB/s"),
            )
            steps = [row.figure(compiler, "step_seconds") for compiler in compilers]
            lines.append([name, limit, *(f"{least / step:.0%}" if step else "" for step in steps)])
    return markdown_table(["Workload", "Limit", *compilers], lines)


def _figure_table(results: Results, figure: str) -> str:
    rows = {name: row for name, row in results.rows.items() if row.group in GROUPS}
    compilers = [c for c in _compilers(results) if any(r.figure(c, figure) for r in rows.values())]
    if not compilers:
        return ""
    against = {c: gains(results, figure, c) for c in compilers if not c.startswith("firesteel")}
    if results.device != "cpu" and {"inductor", "inductor-best"} <= against.keys():
        against = {PEER: gains(results, figure)}
    if figure == "cold_seconds":
        against.pop("eager", None)  # it compiles nothing
    against = {rival: found for rival, found in against.items() if found}
    lines = []
    for name, row in rows.items():
        ratios = [_ratio(figure, found.get(name)) for found in against.values()]
        lines.append([name, *(_cell(row, compiler, figure) for compiler in compilers), *ratios])
    if against:
        means = [_ratio(figure, statistics.geometric_mean(f.values())) for f in against.values()]
        lines.append(["**Geometric mean**", *[""] * len(compilers), *means])
    relation = "Share of" if figure == "peak_bytes" else "Speed-up over"
    return markdown_table(
        ["Workload", *compilers, *(f"{relation} {rival}" for rival in against)], lines
    )


def _busy(results: Results) -> str:
    rows = results.rows.items()
    compilers = [
        c for c in _compilers(results) if any(r.figure(c, "busy_seconds") for _, r in rows)
    ]

    def cell(row: Row, compiler: str) -> str:
        busy, step = (row.figure(compiler, each) for each in ("busy_seconds", "step_seconds"))
        return "" if not busy else duration(busy) + (f", {step / busy:.2f}x" if step else "")

    lines = [[name, *(cell(row, c) for c in compilers)] for name, row in rows if compilers]
    return markdown_table(["Workload", *compilers], lines)


def _bandwidth(results: Results) -> str:
    compilers, lines = _compilers(results), []
    for name, row in results.rows.items():
        if row.bytes_moved and row.copy_seconds:
            steps = [row.figure(compiler, "step_seconds") for compiler in compilers]
            shares = [f"{row.copy_seconds / step:.0%}" if step else "" for step in steps]
            lines.append([name, f"{row.bytes_moved / row.copy_seconds / 1e9:.0f} GB/s", *shares])
    return markdown_table(["Block", "A copy of as many bytes", *compilers], lines)


def _host_cost(results: Results) -> str:
    compilers, lines = _compilers(results), []
    for row in results.rows.values():
        ours, theirs = (row.figure(name, "step_seconds") for name in ("firesteel", "inductor"))
        if row.group == "host" and (ours or theirs):
            share = f"{ours / theirs:.2f}x" if ours and theirs else ""
            lines.append([*(_cell(row, compiler, "step_seconds") for compiler in compilers), share])
    return markdown_table([*compilers, "Share of inductor"], lines)


def _depth(results: Results) -> str:
    lines = []
    for name, row in results.rows.items():
        first_call = row.figure("firesteel", "cold_seconds")
        if row.group == "depth" and first_call and (report := row.figures["firesteel"].report):
            front_end = sum(report["seconds"].get(stage, 0.0) for stage in FRONT_END_STAGES)
            own = sum(report["seconds"].values()) - front_end
            warm = row.figure("firesteel", "warm_seconds")
            cold = map(duration, (first_call, front_end, own))
            lines.append([name, *cold, duration(warm) if warm else ""])
    heading = ["Workload", "First call", "PyTorch's tracing", "Firesteel's stages", "Filled caches"]
    return markdown_table(heading, lines)


def _workloads(results: Results) -> str:
    lines = []
    for name, row in results.rows.items():
        facts = ["", "", ""]
        if (ours := row.figures.get("firesteel")) and ours.report and ours.difference is not None:
            calls = sum(ours.report["library_calls"].values())
            facts = [str(ours.report["kernels"]), str(calls), f"{ours.difference:.0e}"]
        lines.append([name, row.sizes, *facts])
    return markdown_table(
        ["Workload", "Sizes", "Kernels", "Library calls", "Difference from eager"], lines
    )


def _failures(results: Results) -> str:
    lines = [
        [name, compiler, problem.splitlines()[0].replace("|", r"\|")]
        for name, row in results.rows.items()
        for compiler, figures in row.figures.items()
        if (problem := figures.failure or figures.mismatch)
    ]
    return markdown_table(["Workload", "Compiler", "Problem"], lines)
