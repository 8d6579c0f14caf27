import json
import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest
from click.testing import CliRunner

from firesteel.cli.run import run

RUN = [sys.executable, "-m", "firesteel", "run"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
not_embedded = pytest.mark.skipif(sys.flags.ignore_environment, reason="it has a fixed path")


@pytest.fixture
def run_script(tmp_path):
    def run_script(source, *options, arguments=(), **environment):
        (tmp_path / "job.py").write_text(textwrap.dedent(source))
        program = ["job"] if "-m" in options else ["job.py"]
        command = [*RUN, *options, *program, *arguments]
        environment = os.environ | environment
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run_script


@pytest.mark.parametrize(
    "options", [(), pytest.param(("-m",), marks=not_embedded), ("--report", "r.html")]
)
def test_arguments_and_status_pass_through_and_torch_stays_unimported(run_script, options):
    arguments = ["--strict", "-m", "two words", "--", "--help", "*.py", "50%%", "%PATH%", "~"]
    source = "import sys; print(__name__, 'torch' in sys.modules, sys.argv[1:]); sys.exit(7)"
    done = run_script(source, *options, arguments=arguments)
    assert (done.returncode, done.stdout) == (7, f"__main__ False {arguments}\n")


@not_embedded
def test_the_users_own_sitecustomize_still_runs(run_script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('theirs')")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    assert run_script("print('job')", PYTHONPATH=path).stdout.count("theirs") == 2


IS_HOOKED = "import sys; print('_AdaptAfterImport' in repr(sys.meta_path))"


def test_an_isolated_child_is_reached(run_script):
    source = f"import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', {IS_HOOKED!r}])"
    assert run_script(source).stdout == "True\n"


def test_a_console_script_runs_in_this_python_with_its_own_arguments(tmp_path):
    (tmp_path / "pytest").mkdir()  # A folder of that name is no script.
    (tmp_path / "test_it.py").write_text(f"def test_it(): {IS_HOOKED}; assert 0")
    command = [*RUN, "pytest", "-qs", "test_it.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[0]) == (1, "True")


@posix_only
def test_another_pythons_command_says_that_it_keeps_torch_compile(tmp_path):
    (tmp_path / "torch.py").touch()
    venv.create(tmp_path / "other")
    (tmp_path / "tool").write_text(f"#!{tmp_path}/other/bin/python\nimport torch; print('ran')")
    (tmp_path / "tool").chmod(0o755)
    environment = {"PATH": str(tmp_path)}
    done = subprocess.run([*RUN, "tool"], env=environment, capture_output=True, text=True)
    assert done.stdout == "ran\n" and "other/bin/python keeps torch.compile" in done.stderr


@posix_only
@pytest.mark.parametrize("options", [(), ("--report", "r.json")])
def test_a_signal_reaches_the_program(tmp_path, options):
    source = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        time.sleep(0.2)
        print("ready", flush=True)
        time.sleep(60)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    with subprocess.Popen([*RUN, *options, "job.py"], cwd=tmp_path, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait() == 42


@pytest.mark.slow
def test_the_report_of_a_warm_start_has_the_graphs_from_the_cache(run_script, tmp_path):
    source = "import torch; torch.compile(lambda x: x.sin() + 1)(torch.ones(4))"
    for hits in (0, 1):
        run_script(source, "--report", "r.json", FIRESTEEL_CACHE_DIR=str(tmp_path / "cache"))
        report = json.loads((tmp_path / "r.json").read_text())
        assert (report["graphs"], report["kernels"], report["cache_hits"]) == (1, 1, hits)


@posix_only
def test_every_way_to_compile_is_redirected_and_the_report_survives_a_kill(run_script, tmp_path):
    source = """
        import os, signal, sys, torch
        from torch import compile

        x = torch.linspace(-1, 1, 6)
        layer = torch.nn.Linear(6, 2).requires_grad_(False)
        wrapped = compile(layer, mode="reduce-overhead")
        assert list(wrapped.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
        torch.testing.assert_close(wrapped(x), layer(x))

        class Doubler(torch.nn.Module):
            def forward(self, x):
                return x * 2

        doubler = Doubler()
        doubler.compile()
        assert doubler(x).equal(x * 2)

        @torch.compile(backend="inductor")
        def outer(x):
            return torch.compile(lambda x: x.abs())(x)

        assert outer(x).equal(x.abs())
        assert torch.cond(x.sum() < 1, torch.neg, torch.abs, (x,)).equal(-x)
        assert "torch._inductor.compile_fx" not in sys.modules
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = run_script(source, "--strict", "--report", "r.json")
    assert done.returncode == -signal.SIGKILL, done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["format_version"], report["graphs"], report["fallbacks"]) == (1, 3, [])
    assert [graph["role"] for graph in report["graph_details"]] == ["inference"] * 3


def test_a_child_process_gets_the_chosen_backend_with_containment(run_script, tmp_path):
    (tmp_path / "picky.py").write_text(
        "def backend(module, inputs):\n"
        "    assert '.cos()' not in module.code, 'no cosines'\n"
        "    return module\n"
    )
    (tmp_path / "rank.py").write_text(
        "import sys, torch\n"
        "sys.path.append('.')\n"  # An embedded Python does not look beside its script.
        "f = torch.compile(lambda x: (x * 0).cos() + 1, mode='max-autotune')\n"
        "print(f(torch.ones(1)).item())\n"
    )
    launcher = "import subprocess, sys; subprocess.run([sys.executable, 'rank.py'], check=True)"
    done = run_script(launcher, "--backend", "picky:backend", "--report", "r.json")
    assert (done.returncode, done.stdout) == (0, "2.0\n"), done.stderr
    [fallback] = json.loads((tmp_path / "r.json").read_text())["fallbacks"]
    assert (fallback["op"], fallback["line"]) == ("cos", 3)
    assert "no cosines" in fallback["error"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "no script 'missing.py'"),
        (["python", "job.py"], "Leave out the word python"),
        (["--report", __file__, __file__], "must end in .json or .html"),
        (["--report", "nowhere/r.json", __file__], "no folder 'nowhere'"),
        (["--full", __file__], "needs --stacks"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, complaint):
    outcome = CliRunner().invoke(run, arguments)
    assert outcome.exit_code == 2
    assert complaint in outcome.output
