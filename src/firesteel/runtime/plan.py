"""A plan is all that running a program takes, as data: its launcher and its kernels' sources."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from firesteel.compat import private
from firesteel.diagnose.kernel_map import announce_launcher
from firesteel.ir.device import Devices
from firesteel.ir.origin import CompilerError, Origin
from firesteel.ir.printer import canonical_text
from firesteel.ir.program import Call, Kernel, Program
from firesteel.runtime.builds import Built, Job, KeyValueStore, build_all
from firesteel.runtime.launcher import Launcher, allocator_name, write_launcher
from firesteel.schedule.batching import batches_of
from firesteel.schedule.templates import Numbers, instances_of
from firesteel.targets import tensors
from firesteel.targets.target import Code, Launch, Run, Target

Targets = Mapping[str, Target]  # by the device's name
_OPS_IN_A_NAME = 4


@dataclass(frozen=True)
class Unit:
    """One kernel's code, which serves every launch with the same canonical text."""

    device: str
    ir: str
    code: Code


@dataclass(frozen=True)
class Plan:
    launcher: Launcher
    units: tuple[Unit, ...]
    launches: tuple[tuple[int, tuple[Origin, ...]], ...]  # in order: which unit, and for which ops
    bound: Mapping[str, tuple[int, Numbers]]  # by name: a template's unit, and its last arguments
    library_calls: tuple[Origin, ...]
    profiles: Mapping[str, Any]  # for each device, what its target needs to replay the program

    def origins_of(self, units: Sequence[int]) -> list[Origin]:
        return [origin for unit, origins in self.launches if unit in units for origin in origins]


def make_plan(program: Program, devices: Devices, targets: Targets, trusts_inputs: bool) -> Plan:
    batches = batches_of(program, devices)
    instances = instances_of([kernel for kernel in program.kernels if kernel not in batches])
    text_of = cache(canonical_text)
    numbers: dict[object, int] = {}
    units: list[Unit] = []
    names: dict[Kernel, str] = {}
    bound: dict[str, tuple[int, Numbers]] = {}
    launches = []
    for kernel in program.kernels:
        batch, instance = batches.get(kernel), instances.get(kernel)
        if batch and kernel is not batch.members[0]:
            continue
        shape = batch.template if batch else instance.template if instance else kernel
        # A template's symbols have bounds and hints that its text does not show.
        key = (text_of(shape), *shape.symbols, bool(batch))
        if key not in numbers:
            numbers[key] = len(units)
            code = _emit(shape, targets[kernel.device], bool(batch))
            units.append(Unit(kernel.device, text_of(shape), code))
        names[kernel] = f"KERNEL{numbers[key]}"
        if instance:
            names[kernel] += f"_{len(bound)}"
            bound[names[kernel]] = numbers[key], instance.numbers
        members = batch.members if batch else [kernel]
        launches.append((numbers[key], tuple(dict.fromkeys(o for k in members for o in k.origins))))
    return Plan(
        write_launcher(program, names, batches, trusts_inputs),
        tuple(units),
        tuple(launches),
        bound,
        tuple(step.origin for step in program.steps if isinstance(step, Call) and step.origin),
        {name: target.profile(program, trusts_inputs) for name, target in targets.items()},
    )


def _emit(kernel: Kernel, target: Target, is_batch: bool) -> Code:
    families = (
        re.sub(r"\W", "", o.op.removeprefix("aten.").partition(".")[0]) for o in kernel.origins
    )
    words = list(dict.fromkeys(family.strip("_") for family in families))[-_OPS_IN_A_NAME:]
    try:
        return target.emit(kernel, "_".join(["firesteel", *words]), is_batch)
    except Exception as error:
        raise CompilerError.of("building", error, kernel.origins) from error


def build_now(store: KeyValueStore, code: Code) -> bytes:
    (built,) = build_all([Job(code.builder, code.source, code.chip, code.toolchain)], store)
    if built.code is None:
        raise CompilerError("building", str(built.error))
    return built.code


def build(plan: Plan, store: KeyValueStore) -> list[list[Built]]:
    """For each unit, its own binary and then those of its helpers."""
    jobs = [
        [
            Job(code.builder, source, code.chip, code.toolchain)
            for source in (code.source, *code.helpers)
        ]
        for code in (unit.code for unit in plan.units)
    ]
    results = iter(build_all([job for parts in jobs for job in parts], store))
    built = [[next(results) for _ in parts] for parts in jobs]
    errors = {n: each.error for n, parts in enumerate(built) for each in parts if each.code is None}
    if errors:
        raise CompilerError("building", str(errors[min(errors)]), plan.origins_of(list(errors)))
    return built


def load(plan: Plan, built: Sequence[Sequence[Built]], targets: Targets, mode: str) -> Run:
    first_uses = dict(reversed(plan.launches))
    kernels = [_load(plan, n, each, targets, first_uses[n]) for n, each in enumerate(built)]
    namespace = {
        **plan.launcher.objects,
        **{f"KERNEL{n}": kernel for n, kernel in enumerate(kernels)},
        **{name: _bind(kernels[n], numbers) for name, (n, numbers) in plan.bound.items()},
        **{allocator_name(name): target.allocator() for name, target in targets.items()},
        "ALLOCATE_LARGE": tensors.allocate_large,
        "ALIAS": tensors.alias,
        "CONFORM": tensors.conform,
        "REINTERPRET": private.reinterpret,
        "REQUIRE_STORAGE": tensors.require_storage,
        "math": math,
        "torch": torch,
    }
    exec(compile(plan.launcher.source, announce_launcher(plan.launcher.source), "exec"), namespace)
    run = namespace.pop("run")  # without a cycle through its globals, it is freed at once
    for name, profile in plan.profiles.items():
        run = run if profile is None else targets[name].replaying(run, profile, mode)
    return run


def _bind(launch: Launch, numbers: Numbers) -> Launch:
    return lambda *arguments: launch(*arguments, *numbers)


def _load(
    plan: Plan, number: int, built: Sequence[Built], targets: Targets, origins: Sequence[Origin]
) -> Launch:
    unit, binaries = plan.units[number], [each.code or b"" for each in built]
    try:
        return targets[unit.device].load(unit.code, binaries, origins[-1] if origins else None)
    except Exception as error:
        raise CompilerError.of("loading", error, plan.origins_of([number])) from error
