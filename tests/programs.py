"""Runs a whole program eagerly, and with Firesteel cold and warm, and compares what it returns."""

import contextlib
import functools
import logging
import uuid
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.api.process import JOURNAL
from firesteel.compat import patches, patching
from firesteel.compat.releases import RELEASE, Feature
from firesteel.contain.faults import FallbackWarning
from firesteel.semantics.rules import EagerRule

# In `needs`, for a correction that cannot be switched off by itself.
TORCH_ALONE = "all of Firesteel"


def assert_close(actual, expected, tolerance=1e-4):
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if torch.is_tensor(want):
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            assert got == want


def compare(program, faults=(), rules=(), needs=(), kernels=True, **arguments):
    """`program(compile)` returns whatever must match. This returns the report and the warnings.

    `faults` are the stages of the fallbacks that must occur; without any, compiling is strict.
    `rules` are all those that must fire. Each correction in `needs` is switched off in turn, and
    the program must then go wrong. `kernels=False` expects that none is generated.
    """
    arguments = {"strict": not faults, **arguments}
    expected = eagerly(program)
    is_ours = "backend" not in arguments
    is_stored = is_ours and Feature.WARM_START.is_on
    with empty_cache():
        starts = [start(program, **arguments) for _ in range(1 + is_stored)]
    for actual, report, warned, _events in starts:
        assert_close(actual, expected)
        assert stages(report) == list(faults) and len(warned) == len(faults)
        assert {firing["rule"] for firing in report["eager_by_design"]} == set(rules)
        assert bool(report["kernels" if is_ours else "graphs"]) == kernels
    if is_stored and not faults:
        (_, cold, _, stored), (_, warm, _, found) = starts
        roles = Counter(graph.role for graph in JOURNAL.snapshot().graphs)
        is_whole = roles["forward"] == roles["backward"]  # A graph is kept once both have run.
        if is_whole and stored["saved a frame"] and stored["saved a graph"]:
            assert found["loaded a frame"]
        assert found["loaded a graph"] >= stored["saved a graph"] and not found["saved a graph"]
        assert (warm["graphs"], warm["kernels"]) == (cold["graphs"], cold["kernels"])
    for correction in needs:
        _assert_needed(correction, program, expected, arguments)
    return starts[-1][1:3]


def eagerly(program):
    torch.manual_seed(0)
    return program(lambda function, **_: function)


def empty_cache():
    """Of whole graphs. Built kernels are still shared."""
    return torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)


def start(program, **arguments):
    """As in a new process: Dynamo has forgotten everything, and only the disk remembers."""
    firesteel.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught, cache_events() as events:
        warnings.simplefilter("always", FallbackWarning)  # Any other is still an error.
        actual = program(functools.partial(firesteel.compile, **arguments))
    return actual, firesteel.report().to_dict(), [str(each.message) for each in caught], events


@contextlib.contextmanager
def cache_events():
    events, logger = Counter(), logging.getLogger("firesteel.frontend.caching")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: events.update([record.getMessage()])
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield events
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def _assert_needed(correction, program, expected, arguments):
    rows = [patch for patch in patches.PATCHES if is_named(patch, correction)]
    if rows and not any(row.is_needed for row in rows):
        return
    with switched_off(correction), empty_cache():
        try:
            assert_close(start(program, **arguments)[0], expected)
        except Exception:
            return
    pytest.fail(f"torch {torch.__version__} gets this right without {correction}, so it is dead")


def is_named(patch, name):
    return patch.wrapper.endswith(f":{name}")


def switched_off(name):
    """A patch by its wrapper, a setting, a rule, or else a function by its dotted name."""
    if any(is_named(patch, name) for patch in patches.PATCHES):
        others = [patch for patch in patches.PATCHES if not is_named(patch, name)]
        return mock.patch.object(patching, "PATCHES", others)
    for scope, settings in patches.SETTINGS.items():
        if name in settings:
            others = {key: value for key, value in settings.items() if key != name}
            return mock.patch.dict(patches.SETTINGS, {scope: others})
    if name == TORCH_ALONE:
        return mock.patch.object(firesteel, "compile", _compile_with_torch_alone)
    if rule := EagerRule.__members__.get(name.upper()):
        assert rule.find
        return mock.patch.object(rule, "find", None)
    return mock.patch(f"firesteel.{name}", return_value=None)


def _compile_with_torch_alone(function, strict, **arguments):
    return torch.compile(function, backend="aot_eager", **arguments)


def matches_eager(program=None, **expectations):
    """Makes a test of a program, with the arguments of `compare`."""
    if program is None:
        return functools.partial(matches_eager, **expectations)

    def test():
        compare(program, **expectations)

    if expectations.get("kernels") is False:
        return pytest.mark.no_kernels("it is all left to eager mode, or to the library")(test)
    return test


def stages(report):
    return [fallback["stage"] for fallback in report["fallbacks"]]


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def until(release, *names):
    """For `needs`, `rules` or `faults`, where a later torch has mended its fault."""
    return list(names) if release >= RELEASE else []


def between(first, last, *names):
    """The same, where an earlier torch did not have the fault either."""
    return list(names) if first <= RELEASE <= (last or RELEASE) else []
