"""A Python with a `._pth` file ignores PYTHONPATH. `make test-windows` runs all tests in one."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info < (3, 11), reason="it has another layout there"
)
ROOT = Path(__file__).parents[2]
IS_HOOKED = (
    "import sys; print('_AdaptAfterImport' in repr(sys.meta_path), sys.argv[1:], flush=True)"
)


@pytest.fixture
def embed(tmp_path):
    def embed(*more_lines):
        python = Path(shutil.copy(os.path.realpath(sys.executable), tmp_path / "python"))
        library, packages = map(sysconfig.get_path, ("stdlib", "purelib"))
        lines = [library, f"{library}/lib-dynload", packages, *more_lines]
        python.with_name("python._pth").write_text("\n".join(lines))
        where = [python, "-c", "import site; print(site.getsitepackages()[0])"]
        own = Path(subprocess.check_output(where, text=True).strip())
        assert own.is_relative_to(tmp_path)
        own.parent.mkdir(parents=True)
        own.symlink_to(packages)
        return python

    return embed


def run_with_a_child(python, *options):
    python.with_name("job.py").write_text(
        f"{IS_HOOKED}\nimport subprocess\nsubprocess.run([sys.executable, '-c', {IS_HOOKED!r}])"
    )
    command = [python, "-s", "-m", "firesteel", "run", *options, "*.png"]
    return subprocess.run(command, cwd=python.parent, capture_output=True, text=True)


def test_run_reaches_the_program_and_its_children(embed):
    done = run_with_a_child(embed("import site"), "job.py")
    assert (done.stdout, done.stderr) == ("True ['*.png']\nTrue []\n", "")


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
def test_without_site_it_reaches_the_program_and_says_that_it_cannot_reach_children(embed, program):
    done = run_with_a_child(embed(str(ROOT / "src"), "."), *program)
    assert done.stdout == "True ['*.png']\nFalse []\n"
    assert "processes that the program starts will keep torch.compile" in done.stderr


@pytest.mark.slow
def test_pip_builds_the_wheel_there(embed, tmp_path):
    pip = [embed("import site"), "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    subprocess.run(pip, check=True)
    assert list(tmp_path.glob("firesteel-*.whl"))
