"""`firesteel run`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from firesteel.cli.program import (
    CONTEXT_SETTINGS,
    check_run_options,
    command_for,
    run_options,
    save_report,
)
from firesteel.diagnose.stacks import exit_as, forwarding_signals, run_with_stacks
from firesteel.launch.adapt import Adaptation
from firesteel.reporting.spool import collect


@click.command(context_settings=CONTEXT_SETTINGS)
@run_options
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
    check_run_options(report, stacks, full)
    command = command_for(program, as_module)
    adaptation = Adaptation(backend, strict, verify)
    if report is None:
        if not stacks and sys.platform != "win32":
            os.execve(command[0], command, adaptation.environment())
        exit_as(_supervise(command, adaptation.environment(), stacks, full))
        return

    with tempfile.TemporaryDirectory(prefix="firesteel-", ignore_cleanup_errors=True) as spool:
        status = _supervise(command, replace(adaptation, spool=spool).environment(), stacks, full)
        records = collect(Path(spool))
    is_saved = save_report(records, report, ["-m", *program] if as_module else program)
    exit_as(status or int(not is_saved))


def _supervise(
    command: Sequence[str], environment: Mapping[str, str], stacks: bool, full: bool
) -> int:
    if stacks:
        return run_with_stacks(command, environment, full=full)
    child = subprocess.Popen(command, env=environment, close_fds=False)
    with forwarding_signals(child.pid):
        return child.wait()
