"""The outcome of each case, in a file, so that a sweep can be stopped, resumed and sharded."""

import argparse
import faulthandler
import gc
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

PASSED = "passed"
SKIPPED = "skipped"  # eager mode itself has no answer
CONTAINED = "contained"  # torch's front end fails, and `firesteel.compile` still matches eager
KNOWN = "known"  # a difference that `known.py` lists
NOT_CONTAINED = "not contained"
WRONG = "wrong"
ERROR = "error"
CRASHED = "crashed"
FAULTS = (NOT_CONTAINED, WRONG, ERROR, CRASHED)

_LONGEST_CASE_SECONDS = 600


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""
    samples: int = 1
    kernels: int = 0
    library_calls: list[str] = field(default_factory=list)


def error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def add_options(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ledger", type=Path, default=Path("build", f"{name}.jsonl"))
    parser.add_argument("--shard", type=_shard, default="1/1", help="such as 2/8")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--retry", action="store_true", help="run the failed cases again")


def _shard(text: str) -> slice:
    part, parts = map(int, text.split("/"))
    if not 1 <= part <= parts:
        raise argparse.ArgumentTypeError(f"there is no part {part} of {parts}")
    return slice(part - 1, None, parts)


def prepare_process(threads: int) -> None:
    faulthandler.enable()
    logging.disable(logging.ERROR)  # torch logs each failure that the ledger will hold
    torch.set_num_threads(threads)
    # Or eager's convolutions on a GPU keep 10 bits, and are no judge.
    torch._C._set_cudnn_allow_tf32(False)
    gc.freeze()  # or each full collection goes through all of torch


def read(ledger: Path) -> dict[str, Outcome]:
    lines = ledger.read_text().splitlines() if ledger.exists() else []
    return {case: Outcome(**fields) for case, fields in map(json.loads, lines)}


def _note(ledger: Path, case: str, outcome: Outcome | None) -> None:
    with ledger.open("a") as file:
        file.write(json.dumps([case, asdict(outcome or Outcome(CRASHED))]) + "\n")


def sweep(
    cases: Sequence[str], run: Callable[[str], Outcome], options: argparse.Namespace
) -> dict[str, Outcome]:
    """Run the cases that the ledger lacks, and return the outcomes of all of them."""
    options.ledger.parent.mkdir(parents=True, exist_ok=True)
    outcomes = read(options.ledger)
    for case in cases:
        if case in outcomes and not (options.retry and outcomes[case].status in FAULTS):
            continue
        _note(options.ledger, case, None)  # this stands if the process ends here
        faulthandler.dump_traceback_later(_LONGEST_CASE_SECONDS, exit=True)
        try:
            outcomes[case] = run(case)
        finally:
            faulthandler.cancel_dump_traceback_later()
        _note(options.ledger, case, outcomes[case])
        if outcomes[case].status in FAULTS:
            print(f"{case}: {outcomes[case].status}: {outcomes[case].detail}", flush=True)
    return {case: outcomes[case] for case in cases}


def tally(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def exit_status(outcomes: Iterable[Outcome]) -> int:
    return int(any(outcome.status in FAULTS for outcome in outcomes))
