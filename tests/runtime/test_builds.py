import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from firesteel.cache.store import Cache
from firesteel.runtime.builds import Built, Job, build_all, start_all
from firesteel.runtime.cores import cgroup_quotas
from firesteel.runtime.worker_main import Request
from firesteel.runtime.workers import Pool

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes in /proc")
BUILDER = "tests.runtime.toy_builder:build"
PID = "result = os.getpid()"
STALL = """
with open(target + ".new", "w") as file: file.write(str(os.getpid()))
os.rename(file.name, target)
time.sleep(600)
"""


def job(source, target=None, toolchain="1"):
    return Job(BUILDER, source, target, toolchain)


def run(pool, *sources, target=None):
    return pool.run({str(n): Request(BUILDER, each, target) for n, each in enumerate(sources)})


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def start(program, tmp_path):
    """Runs as a script without a `__main__` guard, which a worker must therefore not import."""
    script = tmp_path / "script.py"
    script.write_text(
        f"import os, sys, time\nsys.path.append({str(Path(__file__).parents[2])!r})\n"
        "from firesteel.runtime.workers import Pool, Request\npool = Pool(2)\n"
        f"def ask(source): return {{source: Request({BUILDER!r}, source, sys.argv[1])}}\n"
        "def run(source): return pool.run(ask(source))[0].code\n" + program
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, script, tmp_path / "pid"], text=True, **pipes)


def test_results_keep_their_order_and_come_from_the_cache_next_time(tmp_path):
    jobs = [job(f"result = 'x' * {count}") for count in (1, 300_000, 20, 1)]
    codes = [b"x" * count for count in (1, 300_000, 20, 1)]
    assert build_all(jobs, Cache(tmp_path)) == [Built(code, None, False) for code in codes]
    assert build_all(jobs, Cache(tmp_path)) == [Built(code, None, True) for code in codes]
    assert len(Cache(tmp_path).entries()) == 3


def test_another_target_or_toolchain_is_built_anew(tmp_path):
    jobs = [job("result = target", 1), job("result = target", 2), job("result = target", 2, "new")]
    built = [build_all([one], Cache(tmp_path))[0] for one in jobs]
    assert built == [Built(code, None, False) for code in (b"1", b"2", b"2")]


def test_a_failure_costs_one_job_and_is_remembered(tmp_path):
    crash = "print('out of registers', file=sys.stderr, flush=True); os.abort()"
    jobs = [
        job("print('noise')"),
        job(crash),
        job("raise ValueError('no such op')"),
        job("result = 4"),
    ]
    for cached in (False, True):
        first, crashed, raised, last = build_all(jobs, Cache(tmp_path))
        assert (first.code, crashed.code, last.code) == (b"None", None, b"4")
        assert crashed.error.splitlines()[1:] == ["out of registers"]
        assert raised.error == "ValueError: no such op"
        assert (crashed.cached, raised.cached) == (cached, cached)


@linux_only
@pytest.mark.parametrize(
    "source", ["os.kill(os.getpid(), 9)", "raise MemoryError", "import absent"]
)
def test_the_machines_failures_are_not_remembered(tmp_path, source):
    assert build_all([job(source)], Cache(tmp_path))[0].error
    assert Cache(tmp_path).entries() == []


@pytest.mark.parametrize(
    "source",
    [
        "raise RuntimeError('catastrophic error: out of memory')",
        "os.write(2, b'LLVM ERROR: out of memory'); os.abort()",
        "os.write(2, b'ptxas fatal : Memory allocation failure'); raise RuntimeError('aborted')",
    ],
)
def test_a_lack_of_memory_is_not_remembered_however_nvrtc_words_it(tmp_path, source):
    for _ in range(2):
        (built,) = build_all([job(source)], Cache(tmp_path))
        assert "memory" in built.error.lower() and not built.cached


def test_a_remembered_failure_is_tried_again_after_a_day(tmp_path, monkeypatch):
    jobs, tomorrow = [job("raise ValueError")], time.time() + 90_000
    build_all(jobs, Cache(tmp_path))
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert build_all(jobs, Cache(tmp_path)) == [Built(None, "ValueError", False)]


def test_a_worker_is_reused_and_imports_no_torch():
    pool = Pool(1, idle_seconds=5)
    pool.warm_up(BUILDER)
    assert run(pool, PID) == run(pool, PID)
    imports = "import firesteel.targets.cpu.build; result = 'torch' in sys.modules"
    assert run(pool, imports)[0].code == b"False"


def test_jobs_run_side_by_side(tmp_path):
    meet = """
open(os.path.join(target, str(os.getpid())), "w").close()
while len(os.listdir(target)) < 2: time.sleep(0.01)
result = "met"
"""
    outcomes = run(Pool(2, idle_seconds=0.1, hang_seconds=60), meet, meet, target=str(tmp_path))
    assert [outcome.code for outcome in outcomes] == [b"met", b"met"]


def test_a_job_that_was_started_is_built_meanwhile_and_only_once(tmp_path):
    (runs := tmp_path / "runs").touch()
    jobs = [job("open(target, 'a').write('x'); result = 1", str(runs))]
    waits = [start_all(jobs, Cache(tmp_path / "cache")) for _ in range(2)]
    eventually(runs.read_text)
    assert [wait()[0].code for wait in waits] == [b"1", b"1"]
    assert runs.read_text() == "x"


def test_a_build_that_nobody_will_wait_for_is_forgotten():
    pool = Pool(1, idle_seconds=0.1)
    pool.start({"name": Request(BUILDER, "result = 1", None)})
    eventually(lambda: not pool._ahead)


def test_threads_get_their_own_results(tmp_path):
    def build(thread):
        jobs = [job(f"result = {thread}, {number}") for number in range(10)]
        return [built.code.decode() for built in build_all(jobs, Cache(tmp_path))]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(build, range(4)))
    assert results == [[str((thread, number)) for number in range(10)] for thread in range(4)]


def test_a_hang_costs_one_job():
    hang = "print('allocating', file=sys.stderr, flush=True); time.sleep(600)"
    hung, after = run(Pool(1, idle_seconds=0.1, hang_seconds=4), hang, "result = 1")
    assert hung.error == "the build did not finish in 4 s\nallocating"
    assert (hung.repeatable, after.code) == (False, b"1")


def test_a_worker_that_cannot_start_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    (outcome,) = run(Pool(1, idle_seconds=0.1), PID)
    assert "could not start" in outcome.error and not outcome.repeatable


def test_what_start_up_hooks_print_does_no_harm(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('welcome', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run(Pool(1, idle_seconds=0.1), "result = 1")[0].code == b"1"


@linux_only
def test_a_worker_that_was_killed_while_idle_costs_nothing():
    pool = Pool(1, idle_seconds=5)
    os.kill(int(run(pool, PID)[0].code), signal.SIGKILL)
    assert run(pool, "result = 1")[0].code == b"1"


@linux_only
def test_an_idle_worker_ends_and_another_starts_when_needed():
    pool = Pool(1, idle_seconds=0.1)
    pid = int(run(pool, PID)[0].code)
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    assert run(pool, "result = 1")[0].code == b"1"


@linux_only
def test_ctrl_c_stops_the_build_and_its_worker_and_the_pool_goes_on(tmp_path):
    program = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    run({STALL!r})
except KeyboardInterrupt:
    print(os.path.exists("/proc/" + open(sys.argv[1]).read()), run("result = 1"))
"""
    parent = start(program, tmp_path)
    eventually((tmp_path / "pid").exists)
    parent.send_signal(signal.SIGINT)
    assert parent.communicate(timeout=60) == ("False b'1'\n", "")


@linux_only
def test_a_fork_has_its_own_workers_and_keeps_none_of_a_dead_parent_alive(tmp_path):
    program = f"""
parents = run({PID!r})
if os.fork() == 0:
    print(run({PID!r}) not in (parents, None), flush=True)
    sys.stdin.read()
    os._exit(0)
run({STALL!r})
"""
    parent = start(program, tmp_path)
    assert parent.stdout.readline() == "True\n"
    eventually((tmp_path / "pid").exists)
    parent.kill()
    eventually(lambda: has_ended((tmp_path / "pid").read_text()))
    parent.communicate(timeout=60)


def test_container_limits_are_found_in_both_versions_of_cgroups(tmp_path):
    files = {
        "membership": "0::/pod/box\n4:cpu,cpuacct:/old\n",
        "cpu.max": "max 100000",
        "pod/cpu.max": "250000 100000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/old/cpu.cfs_quota_us": "50000",
        "cpu/old/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_quotas(tmp_path, tmp_path / "membership")) == [1, 3]
