import json
import os
import runpy
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import firesteel
from firesteel.cli.minify import minify
from firesteel.lowering.lower import RULES
from firesteel.minify import saved
from firesteel.minify.backends import backend_named
from firesteel.minify.case import Case, Step, TensorSpec
from firesteel.minify.trials import Trials

BACKENDS = """
import os, time, torch

def raises(module, inputs):
    if ".erf()" in module.code:
        raise RuntimeError(f"no erf among {len(module.graph.nodes)} nodes")
    if len(module.graph.nodes) < 100 and ".atan()" in module.code:
        raise ValueError("a decoy, which only smaller graphs meet")
    return module

def clamps(module, inputs):
    for node in module.graph.find_nodes(op="call_method", target="abs"):
        node.target, node.args = "clamp", (*node.args, -1e6, 1e4)
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.call_function(torch.abs, node.args[:1]))
    module.recompile()
    return module

def dies(module, inputs):
    if ".erf()" in module.code:
        os._exit(9)
    if ".cos()" in module.code:
        time.sleep(600)
    return module
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(BACKENDS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    yield
    sys.modules.pop("faulty", None)
    firesteel.reset()


def invoke(*arguments):
    return CliRunner().invoke(minify, arguments, catch_exceptions=False)


def ops_of(script):
    body = Path(script).read_text().partition("def function")[2].partition("return")[0]
    return [line.partition(".")[2] for line in body.splitlines() if " = " in line]


@pytest.mark.slow
def test_a_fault_among_500_ops_shrinks_to_one():
    source = """
        import torch

        @torch.compile
        def model(x):
            for layer in range(249):
                x = x.sin() * 0.5
                x = x.atan() if layer == 160 else x.erf() if layer == 170 else x
            return x

        model(torch.randn(48, 64, dtype=torch.float64))
        open("finished", "w")
    """
    Path("job.py").write_text(textwrap.dedent(source))
    outcome = invoke("--backend", "faulty:raises", "job.py")
    assert outcome.exit_code == 0, outcome.output
    assert "a graph of 500 ops" in outcome.output
    assert "Confirmed: exception: RuntimeError: no erf" in outcome.output
    assert ops_of("repro.py") == ["erf()"]
    assert "torch.randn(2, 2).to(torch.float64)" in Path("repro.py").read_text()
    assert "import firesteel" not in Path("repro.py").read_text()
    assert not os.path.exists("finished") and not os.path.exists("repro.values.pt")


def test_a_saved_wrong_result_keeps_only_the_values_that_matter():
    def model(x, weight):
        return (x * 2).abs() + weight.sin()

    compiled = firesteel.compile(model, backend="faulty:clamps", verify=True)
    with pytest.warns(UserWarning, match="firesteel minify\\s*$"):
        compiled(torch.full((30,), 1e5), torch.full((30,), 0.25))
    outcome = invoke("-o", "small.py")
    assert outcome.exit_code == 0, outcome.output
    assert "The values matter" in outcome.output
    assert ops_of("small.py") == ["abs()"]
    assert [value.tolist() for value in torch.load("small.values.pt").values()] == [[2e5, 2e5]]
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path("small.py")


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") or not shutil.which("g++"),
    reason="this fault is known in the Inductor of torch 2.13, which needs a C++ compiler",
)
def test_a_real_fault_of_inductor_is_contained_and_shrinks_to_the_same_error():
    layer = torch.nn.TransformerEncoderLayer(24, 2, 40, dropout=0.0, batch_first=True).eval()
    encode = firesteel.compile(lambda x: layer(x.transpose(1, 2)), backend="inductor")
    x = torch.randn(3, 24, 11, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), pytest.warns(UserWarning, match="AssertionError: expected size"):
        torch.testing.assert_close(encode(x), layer(x.transpose(1, 2)))
    outcome = invoke()
    assert "Confirmed: exception: AssertionError: expected size" in outcome.output
    [op] = ops_of("repro.py")
    assert op.startswith("_transformer_encoder_layer_fwd(")


def test_a_saved_exception_holds_no_values_and_must_recur(tmp_path):
    compiled = firesteel.compile(lambda x: x.erf() + 1, backend="faulty:raises")
    with pytest.warns(UserWarning):
        compiled(torch.ones(3))
    [path] = (tmp_path / "cache" / "failures").iterdir()
    path.write_text(path.read_text().replace("no erf among", "something else in"))
    outcome = invoke()
    assert outcome.exit_code == 1
    assert "now:   exception: RuntimeError: no erf" in outcome.output
    assert not os.path.exists("repro.py")


def test_a_strict_fault_in_backward_is_saved_at_both_levels(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "cos", lambda *args, **kwargs: 1 / 0)
    with torch.autocast("cpu", torch.bfloat16):
        y = firesteel.compile(lambda x: x.sin(), strict=True)(torch.ones(3, requires_grad=True))
    with pytest.raises(Exception, match="division by zero"):
        y.sum().backward()
    [path] = (tmp_path / "cache" / "failures").iterdir()
    failure = saved.load(path)
    assert "torch.ops.aten.cos.default(x)" in [step.code for step in failure.case.steps]
    assert [step.code for step in failure.captured.steps] == ["x.sin()"]
    assert failure.captured.backward
    assert failure.captured.contexts == ("torch.autocast('cpu', torch.bfloat16)",)


def one_op(code):
    step = Step("t0", code, ("x",), "tensor")
    inputs = (("x", TensorSpec((2,), (1,), "float32")),)
    return Case(inputs, (step,), ("t0",), backend_named("faulty:dies"))


def test_trials_go_on_after_a_crash_and_a_hang(tmp_path):
    trials = Trials(tmp_path)
    try:
        crash = trials.attempt(one_op("x.erf()"), 60)
        assert str(crash) == "crash: the process exited with status 9"
        assert trials.attempt(one_op("x.sin()"), 60) is None
        assert "invalid for input" in trials.attempt(one_op("x.view(3)"), 60).reason
        assert str(trials.attempt(one_op("x.cos()"), 3)) == "hang: stuck in dies"
    finally:
        trials.stop()


def test_only_the_newest_failures_are_kept(tmp_path):
    folder = tmp_path / "failures"
    failure = saved.Saved(one_op("x.sin()"))
    paths = [saved.save(failure, folder, None) for _ in range(saved.KEPT + 2)]
    saved.remove_old(folder)
    assert saved.listed(folder) == paths[2:]
    assert saved.load(paths[-1]) == failure


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No failure is saved"),
        (json.dumps({"format_version": 2}), "newer Firesteel, in format 2"),
        ('{"format_ver', "cannot be read"),
    ],
)
def test_a_missing_newer_or_damaged_failure_is_explained(tmp_path, text, complaint):
    folder = tmp_path / "cache" / "failures"
    folder.mkdir(parents=True)
    if text:
        (folder / "1.json").write_text(text)
    outcome = invoke()
    assert outcome.exit_code == 1
    assert complaint in outcome.output


def test_a_file_of_the_users_is_not_overwritten():
    Path("repro.py").write_text("print('mine')\n")
    assert "minify did not write it" in invoke("repro.py").output
    assert Path("repro.py").read_text() == "print('mine')\n"
