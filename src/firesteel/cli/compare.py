"""`firesteel compare`."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from firesteel.cli.program import (
    CONTEXT_SETTINGS,
    check_run_options,
    command_for,
    command_line,
    run_options,
    save_report,
)
from firesteel.compare import observations
from firesteel.compare.outcome import Outcome, outcome_of
from firesteel.compare.plan import Plan
from firesteel.compare.screen import function_lines, screen
from firesteel.diagnose.terminal import encodable, without_codes
from firesteel.launch.adapt import Adaptation
from firesteel.launch.runs import Input, run_until_stopped
from firesteel.reporting.measured import Measured
from firesteel.reporting.records import Records
from firesteel.reporting.spool import collect

DIFFERENT, UNKNOWN = 1, 3  # exit statuses
_WITH_STACKS = (
    "import os, sys; from firesteel.diagnose.stacks import exit_as, run_with_stacks; "
    "exit_as(run_with_stacks(sys.argv[2:], os.environ, full=sys.argv[1] == 'True'))"
)


class CannotCompare(Exception):
    pass


@click.command(context_settings=CONTEXT_SETTINGS)
@click.option(
    "--calls",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="Stop each run after this many calls of its main compiled function.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
@run_options
def compare(
    calls: int,
    as_json: bool,
    backend: str | None,
    verify: bool,
    strict: bool,
    report: Path | None,
    stacks: bool,
    full: bool,
    as_module: bool,
    program: tuple[str, ...],
) -> None:
    """Run a program uncompiled and compiled: is it the same, is it faster, and what would help?

    PROGRAM is as for `firesteel run`. The exit status is 1 if results differ, and 3 if that cannot
    be told.
    """
    check_run_options(report, stacks, full)
    command = command_for(program, as_module)
    if stacks:
        command = [sys.executable, "-c", _WITH_STACKS, str(full), *command]
    words = ["-m", *program] if as_module else list(program)
    _say(
        f"{command_line(words)} will run twice, uncompiled and then compiled, with all its "
        f"effects. Each run is stopped after {calls} call{'s' * (calls > 1)} of its main "
        "compiled function."
    )
    try:
        outcome, records, failure = _run_twice(command, Adaptation(backend, strict, verify), calls)
    except CannotCompare as error:
        outcome, records, failure = Outcome([], [], {}), None, str(error)

    chosen = ["--backend", backend] if backend else []
    narrowing = command_line(["firesteel", "minify", "--verify", *chosen, *words])
    if as_json:
        click.echo(json.dumps({**outcome.to_dict(), "error": failure}, indent=1))
    elif outcome.functions:
        text = "\n".join(map(without_codes, screen(outcome, narrowing)))
        click.echo(encodable(text, sys.stdout))
    if failure:
        _say(failure)
    verdicts = [each.verdict.same for each in outcome.functions]
    is_unknown = failure or None in verdicts[:1]
    if report and records:
        summary = function_lines(outcome, narrowing, len(verdicts))
        measured = Measured(summary, outcome.advice, outcome.spent, outcome.to_dict())
        is_unknown = not save_report(records, report, words, measured) or is_unknown
    sys.exit(DIFFERENT if False in verdicts else UNKNOWN if is_unknown else 0)


def _run_twice(
    command: Sequence[str], adaptation: Adaptation, calls: int
) -> tuple[Outcome, Records, str | None]:
    """With what went wrong in the compiled run, if anything."""
    with tempfile.TemporaryDirectory(prefix="firesteel-", ignore_cleanup_errors=True) as root:
        given = Input(Path(root, "input"))

        def run(plan: Plan, **more: Any) -> tuple[observations.Run, int]:
            _say("the compiled run" if plan.is_compiled else "the uncompiled run")
            Path(plan.folder).mkdir()
            environment = replace(adaptation, comparison=vars(plan), **more).environment()
            status = run_until_stopped(command, environment, Path(plan.folder), given)
            return observations.read(Path(plan.folder)), status

        eager, status = run(Plan(str(Path(root, "uncompiled")), calls))
        if status:
            raise CannotCompare(
                f"The program {_ending(status)} when it ran uncompiled, so that is no fault of a "
                "compiler's. Nothing was compared."
            )
        if not eager.calls:
            raise CannotCompare(
                "The program compiled nothing, so there is nothing to compare. Does it call "
                "torch.compile or firesteel.compile, and then what that returns?"
            )
        main = (eager.ending and eager.ending.main) or next(iter(eager.calls))
        last = eager.ending.last_call if eager.ending else eager.calls[main][-1].number
        was_stopped = bool(eager.ending and eager.ending.was_stopped)
        plan = Plan(str(Path(root, "compiled")), calls, True, main.key, last, was_stopped)
        (spool := Path(root, "spool")).mkdir()
        compiled, status = run(plan, spool=str(spool))
        records = collect(spool)
    is_own = any(graph.kernels or graph.library_calls for graph in records.graphs)
    failure = None
    if status:
        failure = f"The program {_ending(status)} when it was compiled, and not uncompiled."
    elif not (records.graphs or records.graph_breaks or records.fallbacks):
        failure = (
            "The program compiled nothing: its compiled functions ran no op that can be traced."
        )
    return outcome_of(eager, compiled, records, plan, is_own), records, failure


def _ending(status: int) -> str:
    return f"failed with status {status}" if status > 0 else f"died of signal {-status}"


def _say(news: str) -> None:
    click.echo(encodable(f"firesteel: {without_codes(news)}", sys.stderr), err=True)
