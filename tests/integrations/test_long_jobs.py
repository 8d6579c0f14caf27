"""A long job does not grow, and an interrupted one leaves nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import firesteel
from tests.integrations import tiny

pytestmark = pytest.mark.slow

MEBIBYTE = 2**20


def footprint():
    import psutil

    gc.collect()
    process = psutil.Process()
    code = [area for area in process.memory_maps(grouped=False) if "x" in area.perms]
    return {
        "memory": process.memory_info().rss,
        "objects": len(gc.get_objects()),
        "files": process.num_fds(),
        "code": sum(area.size for area in code),
        "kernels": firesteel.report().to_dict()["kernels"],
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_ten_thousand_steps_over_two_hundred_shapes(compiles_cleanly):
    model = firesteel.compile(tiny.perceptron(), strict=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    shapes = [(rows, length, 8) for rows in range(2, 12) for length in range(20, 40)]

    def train(epochs):
        for shape in shapes * epochs:
            model(torch.randn(shape)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return footprint()

    early, late = train(epochs=5), train(epochs=45)
    assert late["memory"] - early["memory"] < 2 * MEBIBYTE
    assert late["objects"] - early["objects"] < 200
    assert late["files"] <= early["files"]
    assert late["code"] <= early["code"]  # That of earlier tests may be freed meanwhile.
    assert late["kernels"] == early["kernels"]


# Its builds never end, so the interrupt is sure to arrive during one.
ENDLESS_COMPILE = """
import sys, pytest, torch, firesteel
from dataclasses import replace
from tests import planting

source = f"open({sys.argv[1]!r}, 'w').close(); time.sleep(600)"
endless = {"builder": "tests.runtime.toy_builder:build", "source": source}
planting.change_code(pytest.MonkeyPatch(), ["sin"], lambda code: replace(code, **endless))
firesteel.compile(torch.sin)(torch.ones(3))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_during_a_build_ends_the_job_and_its_workers(tmp_path, pytestconfig):
    import psutil

    building = tmp_path / "building"
    job = subprocess.Popen(
        [sys.executable, "-c", ENDLESS_COMPILE, str(building)],
        cwd=pytestconfig.rootpath,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        while not building.exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.1)
        workers = psutil.Process(job.pid).children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        errors = job.communicate(timeout=60)[1]
    finally:
        job.kill()
    assert job.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in errors and "Firesteel" not in errors
    # One that builds while tracing goes on ends a moment after the job, as its pipe closes.
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert workers and not alive
