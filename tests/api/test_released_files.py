"""What version 1 of each format stored. The files were written by the first release."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import firesteel
from firesteel.cli.main import main
from firesteel.compat.releases import RELEASE

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("name", ["compiled_module", "torch_wrapper", "torch_wrapper_under_run"])
def test_a_pickled_model_loads_and_is_compiled(name, monkeypatch, tmp_path):
    if name != "compiled_module" and (RELEASE != (2, 13) or sys.platform == "win32"):
        pytest.skip(
            "torch's own wrapper holds Dynamo's objects, and a path, as 2.13 on Linux had them"
        )
    monkeypatch.chdir(tmp_path)  # One of them names its cache by a relative path.
    stored = torch.load(RELEASED / f"{name}.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])
    report = firesteel.report().to_dict()
    assert report["kernels"] and not report["fallbacks"] and "capture" in report["seconds"]


@pytest.mark.no_kernels("the module is never called")
def test_new_pickles_name_the_same_function():
    pickled = pickle.dumps(firesteel.compile(torch.nn.ReLU()), protocol=0)
    assert b"firesteel.frontend.module\nrestore" in pickled and b"firesteel.api" not in pickled


def test_a_saved_failure_shrinks_to_the_op_that_it_blames(monkeypatch, tmp_path):
    (tmp_path / "failures").mkdir()
    shutil.copy(RELEASED / "saved_failure.json", tmp_path / "failures")
    shutil.copy(RELEASED / "picky.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "firesteel", "minify"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Confirmed: exception: NotImplementedError: no erf here" in output
    script = (tmp_path / "repro.py").read_text()
    assert ".erf()" in script and ".sin()" not in script


def test_an_exported_cache_is_refused_with_the_reason():
    result = CliRunner().invoke(main, ["cache", "import", str(RELEASED / "cache_export.zip")])
    assert result.exit_code == 1
    assert "was built for another setup" in result.output and "Firesteel source" in result.output
