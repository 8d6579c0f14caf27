"""The order of a run: processes start, make their first calls, then take turns at steady steps."""

import math
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.check import Sample, differences, tolerances
from benchmarks.process import SubjectError, SubjectProcess
from benchmarks.results import EXPORTERS, Figures, Results, Row
from benchmarks.workloads import WORKLOADS

MEASURES = ("cold", "warm", "steady", "memory", "busy")
OURS = ("firesteel", "firesteel-async")
CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "FIRESTEEL_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


@dataclass(frozen=True)
class Plan:
    device: str
    workloads: Sequence[str]
    compilers: Sequence[str]  # eager mode gives the expected results in any case
    measures: Sequence[str] = MEASURES
    jobs: int = 1
    rounds: int = 7
    keeps_headers: bool = False
    gibibytes: float = math.inf  # of the GPU
    patience: float | None = None  # the seconds that a first call may take


@dataclass
class Contestant:
    """One compiler on one workload. Its last process stays for the steady steps."""

    workload: str
    compiler: str
    figures: Figures
    processes: list[SubjectProcess]
    results: dict[str, Sample] = field(default_factory=dict)  # by call
    in_float32: Sample | None = None  # eager mode's


class Runner:
    def __init__(self, plan: Plan, results: Results, on_news: Callable[[str], None]) -> None:
        """`on_news` is called whenever `results` has grown."""
        self.plan, self.results, self.on_news = plan, results, on_news
        self._news_lock = threading.Lock()

    def run(self) -> None:
        for workloads in batches_of(self.plan):
            self._run_together(workloads)

    def _run_together(self, workloads: Sequence[str]) -> None:
        with ExitStack() as stack:
            fields = [self._enter(workload, stack) for workload in workloads]
            everyone = [contestant for contestants in fields for contestant in contestants]
            # Imports and building are not timed, so they all overlap, and end before any timing.
            for prepare in (self._start, self._build):
                with ThreadPoolExecutor(len(everyone)) as pool:
                    list(pool.map(prepare, everyone))
            with ThreadPoolExecutor(self.plan.jobs) as pool:
                list(pool.map(self._make_first_calls, filter(self._is_measured, everyone)))
            # No process ends meanwhile, which would take the host's time and the driver's.
            for contestants in fields:
                self._check(contestants)
                if self.results.rows[contestants[0].workload].group != "depth":
                    self._measure_steps(list(filter(self._is_measured, contestants)))
            for contestant in everyone:
                contestant.processes[-1].dismiss()

    def _is_measured(self, contestant: Contestant) -> bool:
        return contestant.compiler in self.plan.compilers

    def _enter(self, workload: str, stack: ExitStack) -> list[Contestant]:
        row = self.results.rows[workload] = Row(WORKLOADS[workload].group)
        compilers = [compiler for compiler in self.plan.compilers if compiler != "eager"]
        if self.plan.device != "cpu" or not WORKLOADS[workload].is_exported:
            compilers = [compiler for compiler in compilers if compiler not in EXPORTERS]
        if row.group == "depth":  # shows how Firesteel's own compile time grows
            compilers = [compiler for compiler in compilers if compiler == "firesteel"]
        contestants = []
        for compiler in ["eager", *compilers]:
            environment = self._environment(compiler, row.group, stack)
            has_a_cache = compiler in ("inductor", "firesteel", "aot_eager")
            restarts = "warm" in self.plan.measures and has_a_cache
            processes = []
            for _ in range(2 if restarts else 1):
                processes.append(SubjectProcess(workload, compiler, self.plan.device, environment))
                stack.callback(processes[-1].close)
            row.figures[compiler] = Figures()
            contestants.append(Contestant(workload, compiler, row.figures[compiler], processes))
        return contestants

    def _environment(self, compiler: str, group: str, stack: ExitStack) -> dict[str, str]:
        environment = {"HF_HUB_OFFLINE": "1", "KINETO_LOG_LEVEL": "6"}  # a silent profiler
        if "cold" in self.plan.measures:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            environment |= {name: str(Path(folder, name.lower())) for name in CACHE_VARIABLES}
            if not self.plan.keeps_headers:  # Inductor caches those apart, in the temporary folder.
                environment["TMPDIR"] = folder
        if compiler == "inductor-best" and self.plan.device == "cpu":
            environment["TORCHINDUCTOR_FREEZING"] = "1"
        if group == "decoding":
            environment["TORCHINDUCTOR_COORDINATE_DESCENT_TUNING"] = "1"
        if compiler == "firesteel-async":
            environment["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        return environment

    def _tell(self, contestant: Contestant, news: str) -> None:
        with self._news_lock:
            self.on_news(f"{contestant.workload}, {contestant.compiler}: {news}")

    @contextmanager
    def _recording_failure(self, contestant: Contestant) -> Iterator[None]:
        try:
            yield
        except SubjectError as error:
            contestant.figures.failure = str(error)
            self._tell(contestant, f"FAILED: {error}")

    def _start(self, contestant: Contestant) -> None:
        """Eager mode's references come first, while the other models take no memory."""
        with self._recording_failure(contestant):
            for process in contestant.processes:
                self.results.machine |= process.ask("machine")
            if contestant.compiler == "eager":
                contestant.in_float32 = process.ask("in_float32")
        if not self._is_measured(contestant):
            self._make_first_calls(contestant)
            contestant.processes[-1].close()

    def _build(self, contestant: Contestant) -> None:
        row = self.results.rows[contestant.workload]
        if self._is_measured(contestant) and not contestant.figures.failure:
            with self._recording_failure(contestant):
                for process in contestant.processes:
                    vars(row).update(process.ask("describe"))

    def _make_first_calls(self, contestant: Contestant) -> None:
        figures, (first, *restarted) = contestant.figures, contestant.processes
        if figures.failure:
            return
        with self._recording_failure(contestant):
            seconds, contestant.results["first"] = first.ask("first_call", self.plan.patience)
            if "cold" in self.plan.measures and self._is_measured(contestant):
                figures.cold_seconds = seconds
            if contestant.compiler == "firesteel":
                figures.report = first.ask("report")
            self._tell(contestant, f"first call {seconds:.2f} s")
            for process in restarted:
                first.close()  # a cache may be written as late as at exit
                figures.warm_seconds, contestant.results["restarted"] = process.ask("first_call")
                self._tell(contestant, f"first call after a restart {figures.warm_seconds:.2f} s")
            contestant.results["settled"] = contestant.processes[-1].ask("settle")
            if (
                contestant.compiler == "eager"
                and WORKLOADS[contestant.workload].module == "exportable"
            ):
                self.results.rows[contestant.workload].flops = first.ask("flops")

    def _check(self, contestants: Sequence[Contestant]) -> None:
        eager, *others = contestants
        for other in _standing(others):
            if eager.figures.failure:
                other.figures.failure = "not checked, since eager mode failed"
                continue
            worst, allowed = 0.0, tolerances(eager.results["first"], eager.in_float32)
            for call, sample in other.results.items():
                expected = eager.results["settled" if call == "settled" else "first"]
                for name, gap in differences(sample, expected).items():
                    worst = max(worst, gap)
                    if gap > allowed[name]:
                        other.figures.mismatch = f"{call} call: {name} off eager's by {gap:.1e}"
            other.figures.difference = worst if math.isfinite(worst) else None
            if other.compiler in OURS:
                other.figures.failure = other.figures.mismatch
            self._tell(other, other.figures.mismatch or f"matches eager within {worst:.1e}")

    def _measure_steps(self, contestants: Sequence[Contestant]) -> None:
        if "steady" in self.plan.measures:
            self._take_turns(contestants)
        if "memory" in self.plan.measures:
            # An exporter's memory is not torch's.
            for contestant in (c for c in _standing(contestants) if c.compiler not in EXPORTERS):
                with self._recording_failure(contestant):
                    peak = contestant.figures.peak_bytes = contestant.processes[-1].ask(
                        "peak_bytes"
                    )
                    self._tell(contestant, f"peak memory {peak / 2**20:.1f} MiB")
        if "busy" in self.plan.measures and self.plan.device != "cpu":
            for contestant in _standing(contestants):
                with self._recording_failure(contestant):
                    busy = contestant.processes[-1].ask("busy_seconds")
                    contestant.figures.busy_seconds = busy
                    self._tell(contestant, f"the GPU is busy for {busy * 1000:.4g} ms")

    def _take_turns(self, contestants: Sequence[Contestant]) -> None:
        first = contestants[0]
        row, copies, limits = self.results.rows[first.workload], [], []
        for _ in range(self.plan.rounds):
            for contestant in _standing(contestants):
                with self._recording_failure(contestant):
                    contestant.figures.turns.append(contestant.processes[-1].ask("turn"))
                    if contestant is first and row.bytes_moved:
                        copies.append(first.processes[-1].ask("copy_turn"))
                    if contestant is first and row.flops and self.plan.device == "cpu":
                        limits.append(first.processes[-1].ask("limits_turn"))
        if limits:
            row.peak_flops, row.read_bandwidth = map(statistics.median, zip(*limits, strict=True))
        if copies:
            row.copy_seconds = statistics.median(copies)
        for contestant in _standing(contestants):
            step = contestant.figures.step_seconds = statistics.median(contestant.figures.turns)
            self._tell(contestant, f"step {step * 1000:.4g} ms")


def batches_of(plan: Plan) -> Iterator[list[str]]:
    """The workloads that compile side by side: as many as there are jobs and memory for."""
    compiling = max(1, len(set(plan.compilers) - {"eager"}))
    # A float32 reference takes twice the memory, and a warm start a second process.
    copies = max(2, len(plan.compilers) + ("warm" in plan.measures) * compiling)
    batch: list[str] = []
    for workload in plan.workloads:
        needed = copies * sum(WORKLOADS[name].gibibytes for name in [*batch, workload])
        if batch and (needed > plan.gibibytes or compiling * (len(batch) + 1) > plan.jobs):
            yield batch
            batch = []
        batch.append(workload)
    yield batch


def _standing(contestants: Sequence[Contestant]) -> list[Contestant]:
    return [contestant for contestant in contestants if not contestant.figures.failure]
