"""What a restart takes over from Dynamo's work in an earlier run, and what it checks first."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import firesteel
from firesteel.cache.frames import slot
from firesteel.cli.main import main
from firesteel.compat import patching
from tests.cache.runs import Server
from tests.programs import assert_close, eagerly, empty_cache, start, switched_off


def restart(program):
    """Gives the report and the cache's events."""
    with mock.patch.object(slot, "_RUN", uuid.uuid4().hex):
        actual, report, _, events = start(program, strict=True)
    assert_close(actual, eagerly(program))
    assert report["kernels"]
    return report, events


def scale(x):
    return x.sin() * 2


def with_sizes(*sizes):
    return lambda compile: list(map(compile(scale), map(torch.randn, sizes)))


def test_a_restart_goes_straight_to_the_symbolic_program():
    with empty_cache():
        assert restart(with_sizes(3, 4))[0]["graphs"] == 2
        report, events = restart(with_sizes(3, 4, 5))
    assert report["graphs"] == events["loaded a frame"] == 1 and not events["saved a frame"]


def test_also_where_it_has_to_trace_again():
    def in_double(compile):
        return list(map(compile(scale), [torch.randn(n).double() for n in (3, 4)]))

    with empty_cache():
        restart(with_sizes(3, 4))
        assert restart(in_double)[0]["graphs"] == 1
    with empty_cache(), switched_off("SizeMemory.update"):
        restart(with_sizes(3, 4))
        assert restart(in_double)[0]["graphs"] == 2


def test_a_reset_forgets_only_the_sizes_that_its_own_run_saw_change():
    def program(compile):
        list(map(compile(scale), [torch.randn(3, 2), torch.randn(3, 5)]))
        firesteel.reset()
        return list(map(compile(scale), [torch.randn(n, 2).double() for n in (3, 4)]))

    with empty_cache():
        restart(lambda compile: [compile(scale)(torch.randn(n, 2)) for n in (3, 4)])
        assert restart(program)[0]["graphs"] == 1


def with_a_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def test_a_function_that_torch_makes_in_a_factory_is_found_again():
    def program(compile):
        return compile(lambda x: torch.nn.functional.max_pool2d(x.sin(), 2))(torch.randn(1, 4, 4))

    with empty_cache():
        assert [restart(program)[1]["loaded a frame"] for _ in range(2)] == [0, 1]


def test_code_after_a_break_gets_its_closure():
    def program(compile):
        factor = torch.randn(3)
        return compile(lambda x: (x.sin(), torch._dynamo.graph_break())[0] * factor)(factor + 1)

    with empty_cache():
        assert [restart(program)[1]["loaded a frame"] for _ in range(2)] == [0, 2]


def test_the_first_attention_on_a_gpu_changes_nothing_that_a_frame_rests_on(gpu):
    program = """
import torch
from firesteel.capture.modes import attention_order
x = torch.ones(1, 1, 8, 64, dtype=torch.float16, device="cuda")
before = attention_order()
torch.nn.functional.scaled_dot_product_attention(x, x, x)
assert attention_order() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_graph_breaks_are_loaded_with_their_place_in_the_report():
    def program(compile):
        return compile(with_a_break)(torch.randn(3))

    with empty_cache():
        (cold, _), (warm, events) = restart(program), restart(program)
    assert events["loaded a frame"] == 2 and not events["saved a frame"]
    assert warm["graph_breaks"] == cold["graph_breaks"] != []


@pytest.mark.parametrize(
    "row",
    [
        "Witness.begin",
        "Witness.build_guards",
        "Witness.resume",
        "Witness.make_variable",
        "Witness.make_guard",
        "Witness.call_torch",
        "Witness.call_for_constant",
        "Witness.call_builtin",
    ],
)
def test_no_frame_is_kept_if_torch_has_moved_what_a_witness_watches(row, monkeypatch):
    def moved(patch):
        is_lost = patch.wrapper.endswith(f":{row}")
        return patch._replace(target="torch._dynamo:no_such_function(self)") if is_lost else patch

    monkeypatch.setattr(patching, "PATCHES", tuple(map(moved, patching.PATCHES)))
    monkeypatch.setattr(patching, "warn_of_missing", lambda *_: None)
    with empty_cache():
        _, events = restart(with_sizes(3))
    assert events["saved a graph"] and not events["saved a frame"]


@pytest.mark.parametrize("identify", [id, hash])
def test_no_address_is_taken_from_an_earlier_run(identify):
    things = []

    def program(compile):
        things.append(thing := torch.nn.Identity())
        result, address = compile(lambda x: (x.sin(), identify(thing)))(torch.randn(3))
        return result, address == identify(thing)

    with empty_cache():
        restart(program)
        restart(program)


PROGRAM = """
import torch
from torch import nn

class Block(nn.Linear):
    def forward(self, x): return x + super().forward(x.sin().cos()).tanh() * 2

blocks = nn.Sequential(*(Block(4, 4) for _ in range(3))).requires_grad_(False)
def inputs(): return [torch.ones(2, 4)]

def program(x):
    x = blocks(x)
    torch._dynamo.graph_break()
    return x.exp()
"""
WITH_EINOPS = """
import torch
from einops import rearrange

def inputs(): return [torch.ones(2, 4)]
def program(x): return rearrange(x.sin(), "a (b c) -> (a b) c", c=2) + 1
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_export_serves_a_program_in_another_folder_with_no_tracing(tmp_path, pytestconfig):
    def command(folder, action):
        words, cache = ["cache", action, str(tmp_path / "team.zip")], str(folder / "cache")
        assert CliRunner().invoke(main, words, env={"FIRESTEEL_CACHE_DIR": cache}).exit_code == 0

    server = partial(Server, tmp_path / "unused", pytestconfig.getini("filterwarnings"))
    with closing(server()) as laptop, closing(server()) as cluster:
        for text in (PROGRAM, WITH_EINOPS):
            here, there = tmp_path / "here", tmp_path / "there"
            for folder in (here, there):
                folder.mkdir()
                (folder / "main.py").write_text(text)
            assert not laptop.run(here).traced_nothing
            command(here, "export")
            shutil.rmtree(here)
            command(there, "import")
            deployed = cluster.run(there)
            assert_close(deployed.compiled, deployed.eager)
            assert deployed.traced_nothing
            shutil.rmtree(there)
