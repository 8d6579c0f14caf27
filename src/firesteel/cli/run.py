"""`firesteel run`."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from firesteel.cli.program import CONTEXT_SETTINGS, command_for, module_option, require_writable
from firesteel.diagnose.stacks import exit_as, forwarding_signals, run_with_stacks
from firesteel.launch.adapt import Adaptation
from firesteel.reporting.files import SUFFIXES, write_report
from firesteel.reporting.spool import collect


@click.command(context_settings=CONTEXT_SETTINGS)
@click.option(
    "--backend",
    metavar="NAME",
    help="Use this backend instead of Firesteel: a registered name, or module:function.",
)
@click.option("--verify", is_flag=True, help="Check each graph against eager on its first inputs.")
@click.option("--strict", is_flag=True, help="Raise at a compiler fault instead of falling back.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write what was compiled to a .json file or an .html page.",
)
@click.option("--stacks", is_flag=True, help="Print C++ and Python frames if the program crashes.")
@click.option("--full", is_flag=True, help="With --stacks, keep every frame.")
@module_option
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    backend: str | None,
    verify: bool,
    strict: bool,
    report: Path | None,
    stacks: bool,
    full: bool,
    as_module: bool,
    program: tuple[str, ...],
) -> None:
    """Run a program with Firesteel as its torch.compile.

    PROGRAM is a script, a command such as accelerate, or with -m a module, followed by its own
    arguments.
    """
    if full and not stacks:
        raise click.UsageError("--full needs --stacks.")
    command = command_for(program, as_module)
    adaptation = Adaptation(backend, strict, verify)
    if report is None:
        if not stacks and sys.platform != "win32":
            os.execve(command[0], command, adaptation.environment())
        exit_as(_supervise(command, adaptation.environment(), stacks, full))
        return

    if report.suffix.lower() not in SUFFIXES:
        raise click.BadParameter("the name must end in .json or .html", param_hint="--report")
    require_writable(report, "--report")
    with tempfile.TemporaryDirectory(prefix="firesteel-", ignore_cleanup_errors=True) as spool:
        status = _supervise(command, replace(adaptation, spool=spool).environment(), stacks, full)
        records = collect(Path(spool))
    try:
        write_report(records, report, shlex.join(["-m", *program] if as_module else program))
        click.echo(f"firesteel: wrote {report}", err=True)
    except OSError as error:
        click.echo(f"firesteel: cannot write {report}: {error.strerror}", err=True)
        status = status or 1
    exit_as(status)


def _supervise(
    command: Sequence[str], environment: Mapping[str, str], stacks: bool, full: bool
) -> int:
    if stacks:
        return run_with_stacks(command, environment, full=full)
    child = subprocess.Popen(command, env=environment, close_fds=False)
    with forwarding_signals(child.pid):
        return child.wait()
