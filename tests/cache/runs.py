"""Runs of small programs, each in its own process, forked from a server that has loaded torch."""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters

import firesteel
from firesteel.runtime import worker_main, workers

HUNG_SECONDS = 120


class Run(NamedTuple):
    compiled: list
    eager: list
    traced_nothing: bool


class Server:
    def __init__(self, cache, warning_filters):
        # Dynamo reads a GPU's random state, which a forked process cannot.
        variables = {"FIRESTEEL_CACHE_DIR": str(cache), "CUDA_VISIBLE_DEVICES": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.cache.runs", *warning_filters],
            cwd=Path(__file__).parents[2],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def run(self, folder, statement=""):
        """Imports the folder's `main`, executes the statement in it, and calls its `program`."""
        pickle.dump((folder, statement), self._process.stdin)
        self._process.stdin.flush()
        status = pickle.load(self._process.stdout)
        assert status == 0, (folder / "output").read_text()
        return Run(*pickle.loads((folder / "outcome").read_bytes()))

    def close(self):
        self._process.communicate()


def traced_nothing():
    return counters["stats"]["calls_captured"] == 0


def observe(program, inputs):
    """The result, and the gradient of each input that needs one."""
    result = program(*inputs)
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [result.detach(), *(torch.autograd.grad(result.sum(), leaves) if leaves else ())]


def run_here(folder, statement):
    os.environ["FIRESTEEL_CACHE_DIR"] = str(folder / "cache")
    sys.path[:0] = str(folder), str(folder / "site-packages")
    sys.dont_write_bytecode = True
    torch.manual_seed(0)
    main = importlib.import_module("main")
    exec(statement, vars(main))
    compiled = observe(firesteel.compile(main.program, strict=True), main.inputs())
    outcome = compiled, observe(main.program, main.inputs()), traced_nothing()
    (folder / "outcome").write_bytes(pickle.dumps(outcome))


def run_in_a_fork(folder, statement):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.alarm(HUNG_SECONDS)
        torch.set_num_threads(1)  # or autograd's threads would race to replace the parent's pool
        output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for line in sys.argv[1:]:
            warnings.filterwarnings(*line.split(":", 1))
        run_here(folder, statement)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def build_here(_pool, requests):
    """Starting a build worker would take longer than all the rest of a run."""
    return [worker_main.Outcome(worker_main._find(b)(*rest)) for b, *rest in requests.values()]


def warm_up():
    """An unrelated compile, which imports and sets up what every run would have to."""
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3), torch.nn.SiLU())
    compiled = firesteel.compile(lambda x: layers(x).cos(), strict=True)
    # With a CUDA build, autograd would start threads, and refuse to run in any fork.
    with torch.set_grad_enabled(not torch.backends.cuda.is_built()):
        compiled(torch.ones(5, 3))
    firesteel.reset()
    counters.clear()
    gc.freeze()  # or each fork's collector would copy the whole heap


def serve():
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    workers.Pool.run = build_here
    workers.Pool.start = workers.Pool.warm_up = lambda *_: None
    warm_up()
    while sys.stdin.buffer.peek(1):
        pickle.dump(run_in_a_fork(*pickle.load(sys.stdin.buffer)), replies)
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    serve()
