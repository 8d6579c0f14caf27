"""The part of a command line that names the user's program, how it runs, and its report."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from pathlib import Path

import click

from firesteel.launch import boot
from firesteel.launch.adapt import Adaptation
from firesteel.reporting.files import SUFFIXES, write_report
from firesteel.reporting.measured import Measured
from firesteel.reporting.records import Records

# Options after the script's name belong to the script.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}

module_option = click.option(
    "-m", "as_module", is_flag=True, help="PROGRAM is a module, as for python -m."
)

_RUN_OPTIONS = (
    click.option(
        "--backend",
        metavar="NAME",
        help="Use this backend instead of Firesteel: a registered name, or module:function.",
    ),
    click.option(
        "--verify", is_flag=True, help="Check each graph against eager on its first inputs."
    ),
    click.option(
        "--strict", is_flag=True, help="Raise at a compiler fault instead of falling back."
    ),
    click.option(
        "--report",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write what was compiled to a .json file or an .html page.",
    ),
    click.option(
        "--stacks", is_flag=True, help="Print C++ and Python frames if the program crashes."
    ),
    click.option("--full", is_flag=True, help="With --stacks, keep every frame."),
    module_option,
    click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED),
)

# ComfyUI's portable build is started with `-s`, to keep another Python's packages out.
_PYTHON = [sys.executable, *["-s"] * sys.flags.no_user_site]
_IS_HOOKED = "import sys; sys.exit(not any('_AdaptAfterImport' in repr(f) for f in sys.meta_path))"


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_RUN_OPTIONS):
        command = option(command)
    return command


def command_line(words: Sequence[str]) -> str:
    """As this system's shell takes it."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def command_for(program: Sequence[str], as_module: bool) -> list[str]:
    kind = boot.MODULE if as_module else _kind_of(program[0])
    if kind is None:
        return [_executable(program[0]), *program[1:]]
    if _starts_our_hook() and kind != boot.CONSOLE_SCRIPT:
        return [*_PYTHON, "-m" if as_module else "--", *program]
    return [*_PYTHON, *boot.arguments_for(kind), *program]


def _kind_of(name: str) -> str | None:
    """None for what this Python does not run."""
    if os.path.exists(name) and (not os.path.isdir(name) or Path(name, "__main__.py").exists()):
        return boot.SCRIPT
    return boot.CONSOLE_SCRIPT if entry_points(group=boot.CONSOLE_SCRIPT, name=name) else None


def _executable(name: str) -> str:
    """Such as another environment's console script, whose Python says so if it lacks Firesteel."""
    if Path(name).stem.startswith("python"):
        raise click.UsageError(f"There is no script {name!r}. Leave out the word python.")
    found = shutil.which(name)
    # Windows would hand a batch file's arguments to its shell.
    if found is None or found.lower().endswith((".bat", ".cmd")):
        raise click.UsageError(f"There is no script {name!r}, and no command of that name.")
    return found


def _starts_our_hook() -> bool:
    """If this Python does not, as an embedded one may not, this says so."""
    if not sys.flags.ignore_environment:
        return True
    trial = [*_PYTHON, "-c", _IS_HOOKED]
    if subprocess.call(trial, env=Adaptation().environment(), stdin=subprocess.DEVNULL) == 0:
        return True
    click.echo(
        "firesteel: processes that the program starts will keep torch.compile, because this Python "
        "ignores PYTHONPATH and has not loaded firesteel.pth. Install Firesteel in it with pip, "
        "and see that its ._pth file has the line `import site`.",
        err=True,
    )
    return False


def require_writable(path: Path, option: str) -> None:
    """Find out before the program runs, and not hours later."""
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {str(path.parent)!r}", param_hint=option)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.BadParameter(f"{str(path)!r} cannot be written", param_hint=option)


def check_run_options(report: Path | None, stacks: bool, full: bool) -> None:
    if full and not stacks:
        raise click.UsageError("--full needs --stacks.")
    if report is not None:
        if report.suffix.lower() not in SUFFIXES:
            raise click.BadParameter("the name must end in .json or .html", param_hint="--report")
        require_writable(report, "--report")


def save_report(
    records: Records, path: Path, words: Sequence[str], measured: Measured | None = None
) -> bool:
    """It says whether it could."""
    try:
        write_report(records, path, command_line(words), measured)
    except OSError as error:
        click.echo(f"firesteel: cannot write {path}: {error.strerror}", err=True)
        return False
    click.echo(f"firesteel: wrote {path}", err=True)
    return True
