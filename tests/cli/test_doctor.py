import json
import sys

import torch
from click.testing import CliRunner

from firesteel.cli.main import main
from firesteel.compat.patches import PATCHES
from firesteel.diagnose.doctor import FINDING, as_lines, examine


def test_kernel_runs_where_inductor_has_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = CliRunner().invoke(main, ["doctor", "--json"])
    state = json.loads(result.output)
    assert (result.exit_code, state["problems"]) == (0, [])
    assert state["torch"] == torch.__version__
    assert state["kernels"]["cpu"] is True
    assert [row["target"] for row in state["patches"]] == [patch.name for patch in PATCHES]
    assert {row["state"] for row in state["patches"]} <= {"on", "not needed"}
    assert "  on         torch:SymInt.__floordiv__" in as_lines(state)
    assert "no-such-compiler" in state["inductor"][0]["problem"]
    assert state["inductor"][0]["remedy"]


def probe(*findings, then="pass"):
    output = "\n".join(FINDING + json.dumps(finding) for finding in findings)
    return [sys.executable, "-c", f"print({output!r}, flush=True); {then}"]


def test_each_problem_comes_with_its_remedy(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    gpu = {"device": "cuda:0", "name": "Tesla P40", "capability": [6, 1]}
    command = probe(
        {"name": "torch", "value": {"version": "2.9.1", "cuda": "12.8", "threads": 2}},
        {"name": "gpus", "value": [gpu]},
        {"name": "patches", "value": [{"target": "torch:f", "state": "off: this torch has no f"}]},
        {"name": "nvrtc", "error": "CudaUnavailable: NVRTC 12 was not found"},
        then="raise SystemExit('LLVM gave up')",
    )
    state = examine(command)
    assert (state["ok"], state["kernels"]) == (False, {"cpu": False, "cuda:0": False})
    shown = "\n".join(as_lines(state))
    assert "torch 2.9.1 is too old\n  Remedy: Install torch 2.10" in shown
    assert "Remedy: Set FIRESTEEL_CACHE_DIR" in shown
    assert "'firesteel[cuda]'" in shown
    assert "status 1. LLVM gave up" in shown
    assert "Tesla P40 is too old" in shown
    assert "off        torch:f" in shown and "A patch is off: this torch has no f" in shown
