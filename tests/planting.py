"""Plants a fault in one stage of the compiler, wherever it meets certain ATen ops."""

from dataclasses import replace

from firesteel.driver import pipeline
from firesteel.lowering.lower import RULES
from firesteel.targets.cpu.target import CpuTarget

MARK = "; planted"


def holds(kernel, ops):
    return any(origin.op.split(".")[1] in ops for origin in kernel.origins)


def fail(*args, **kwargs):
    raise RuntimeError("planted")


def in_lowering(patch, ops):
    for op in ops:
        patch.setitem(RULES, op, fail)


def in_scheduling(patch, ops):
    """This one names no op, so that it has to be searched for."""
    passes = pipeline.passes

    def broken(program):
        return fail() if any(holds(kernel, ops) for kernel in program.kernels) else program

    patch.setattr(pipeline, "passes", lambda *given: {**passes(*given), "planted": broken})


def change_code(patch, ops, change):
    emit = CpuTarget.emit

    def broken(target, kernel, *rest):
        code = emit(target, kernel, *rest)
        return change(code) if holds(kernel, ops) else code

    patch.setattr(CpuTarget, "emit", broken)


def in_a_worker(patch, ops):
    source = "os.abort()"
    builder = "tests.runtime.toy_builder:build"
    change_code(patch, ops, lambda code: replace(code, builder=builder, source=source))


def mark(patch, ops):
    """The mark stays with a kernel in the cache, and does no harm until loading is changed."""
    change_code(patch, ops, lambda code: replace(code, source=f"{code.source}\n{MARK}"))


def change_loading(patch, ops, load_marked):
    mark(patch, ops)
    load = CpuTarget.load

    def broken(target, code, *rest):
        launch = load(target, code, *rest)
        return load_marked(launch) if code.source.endswith(MARK) else launch

    patch.setattr(CpuTarget, "load", broken)


def in_loading(patch, ops):
    change_loading(patch, ops, fail)


def in_launching(patch, ops):
    change_loading(patch, ops, lambda launch: fail)


def wrong_rule(patch, ops):
    for op in ops:
        rule = RULES[op]
        patch.setitem(RULES, op, lambda *args, rule=rule, **kwargs: rule(*args, **kwargs) * 1.01)


BY_STAGE = {
    "lowering": in_lowering,
    "scheduling": in_scheduling,
    "building": in_a_worker,
    "loading": in_loading,
    "launching": in_launching,
    "verify": wrong_rule,
}
