"""One plain graph through every stage to an artifact, and an artifact to a function."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from firesteel.driver.artifact import Artifact, Branch, SavedLayouts, interface_of
from firesteel.driver.autotune import autotune
from firesteel.driver.dump import Dump
from firesteel.ir.device import Devices
from firesteel.ir.memory import View, same_strides
from firesteel.ir.origin import CompilerError
from firesteel.ir.printer import program_text
from firesteel.ir.program import Program, leaves
from firesteel.ir.verifier import verify
from firesteel.lowering.graph import Graph, Layout, Region
from firesteel.lowering.lower import lower
from firesteel.reporting.records import GraphRecord, KernelRecord
from firesteel.runtime.builds import Built, Job, KeyValueStore, start_all
from firesteel.runtime.plan import Targets, build_now, jobs_of, load, make_plan, start_building
from firesteel.schedule.layouts import dimension_order
from firesteel.schedule.passes import passes
from firesteel.settings import Settings
from firesteel.targets.choose import TARGETS
from firesteel.targets.target import Code, Run


@dataclass(frozen=True)
class Pipeline:
    """Made for one graph, whose time it counts by stage. Every stage raises `CompilerError`."""

    settings: Settings
    store: KeyValueStore
    dump: Dump | None = None
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _started: dict[Job, object] = field(default_factory=dict)  # builds, kept for loading

    def compile(
        self,
        graph: Graph,
        excluded: Set[str] = frozenset(),
        saved_layouts: SavedLayouts | None = None,
        choices: Mapping[str, bool] | None = None,
    ) -> Artifact:
        """`excluded` names the nodes to leave to ATen. `choices` takes the place of autotuning."""
        with self.stage("lowering"):
            devices = devices_in(graph)
            if self.settings.mode.startswith("max-autotune") and not (excluded or choices):
                choices = autotune(graph, self.store, self._compile_trial)
            program = lower(graph, devices, excluded, saved_layouts, choices)
        with self.stage("scheduling"):
            program = self._schedule(program, devices)
        constants = {item: self._compile_branch(each) for item, each in program.constants.items()}
        program = replace(program, constants=constants)
        with self.stage("building"):
            # A missing NVRTC is no one kernel's fault, so it is met before any of them.
            targets = self._targets(devices)
            # Dynamo guards a forward graph's inputs. Hooks can hand a backward graph any strides.
            trusts_inputs = graph.role in ("inference", "forward")
            plan = make_plan(program, devices, targets, trusts_inputs, excluded, self._build_ahead)
        if self.dump:
            self.dump.write_plan(plan, targets)
        layouts = saved_layouts or _changed_layouts(graph, program)
        branches = (each.artifact for each in constants.values() if isinstance(each, Branch))
        cautions = sum((each.cautions for each in branches), program.cautions)
        interface = interface_of(graph)
        return Artifact(graph.role, graph.effects, interface, devices, plan, layouts, cautions)

    def load(self, artifact: Artifact) -> tuple[Run, GraphRecord]:
        return self.start_loading(artifact)()

    def start_loading(self, artifact: Artifact) -> Callable[[], tuple[Run, GraphRecord]]:
        """The kernels are built while the caller goes on. The function waits for them."""
        with self.stage("building"):
            return partial(self._load, artifact, start_building(artifact.plan, self.store))

    def _load(
        self, artifact: Artifact, wait: Callable[[], list[list[Built]]]
    ) -> tuple[Run, GraphRecord]:
        plan = artifact.plan
        with self.stage("building"):
            built = wait()
        constants, inner = dict(plan.host.constants), list[GraphRecord]()
        for item, branch in constants.items():
            if isinstance(branch, Branch):
                run, record = self.load(branch.artifact)
                constants[item] = branch.as_function(run)
                inner.append(record)
        plan = replace(plan, host=replace(plan.host, constants=constants))
        with self.stage("loading"):
            run = load(plan, built, self._targets(artifact.devices), self.settings.mode)
        units = [(plan.units[launch.unit], launch.origins) for launch in plan.launches]
        kernels = [KernelRecord(u.code.name, u.device, o, u.ir, u.code.source) for u, o in units]
        hits, seconds = sum(parts[0].cached for parts in built), dict(self.seconds)
        kernels += [kernel for each in inner for kernel in each.kernels]
        calls = sum((each.library_calls for each in inner), plan.library_calls)
        return run, GraphRecord(artifact.role, tuple(kernels), calls, hits, seconds)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage, and call whatever goes wrong in it a fault of that stage."""
        start = time.perf_counter()
        try:
            yield
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError.of(name, error) from error
        finally:
            self.seconds[name] += time.perf_counter() - start

    def _schedule(self, program: Program, devices: Devices) -> Program:
        dump, refusals = self.dump, list[str]()
        if dump:
            dump.write("lower.txt", program_text(program))
        transforms = passes(devices, refusals if dump else None)
        for number, (name, transform) in enumerate(transforms.items(), 1):
            program = transform(program)
            if dump:
                dump.write(f"{name}.txt", program_text(program))
            if (is_final := number == len(transforms)) or self.settings.strict:
                verify(program, name, is_final)
        if dump:
            dump.write("not_fused.txt", "".join(f"{line}\n" for line in refusals))
        return program

    def _compile_branch(self, constant: Any) -> Any:
        if not isinstance(constant, Region):
            return constant
        return Branch(replace(self, dump=None).compile(constant.graph), constant.returns_one)

    def _build_ahead(self, code: Code) -> None:
        jobs = [job for job in jobs_of(code) if job not in self._started]
        self._started.update(dict.fromkeys(jobs, start_all(jobs, self.store)))

    def _targets(self, devices: Devices) -> Targets:
        later = partial(build_now, self.store)
        return {n: TARGETS[d.kind].on(d, self.settings, later) for n, d in devices.items()}

    def _compile_trial(self, graph: Graph, choices: Mapping[str, bool]) -> Run:
        trial = Pipeline(self.settings, self.store)
        return trial.load(trial.compile(graph, choices=choices))[0]


def devices_in(graph: Graph) -> Devices:
    metas = leaves([node.meta for part in graph.parts for node in part.all_nodes])
    names = sorted({meta.device for meta in metas if isinstance(meta, Layout)})
    return {name: TARGETS[name.partition(":")[0]].describe(name) for name in names}


def _changed_layouts(graph: Graph, program: Program) -> SavedLayouts:
    """The order of dimensions of each saved tensor that does not have its traced strides."""
    changed = {}
    for position in program.free_outputs:
        node, view = graph.output.args[position], program.outputs[position]
        if isinstance(view, View) and not same_strides(view.sizes, view.strides, node.meta.strides):
            changed[node.name] = dimension_order(view.strides)
    return changed
