"""Compile PyTorch's OpInfo samples, and compare them with eager mode."""

import argparse
import re
import sys
from collections import defaultdict

from sweeps import ledger
from sweeps.conformance.running import is_generated_at_times, kind_of, run
from sweeps.conformance.samples import USUAL, VARIANTS, entries
from sweeps.ledger import Outcome


def main() -> int:
    parser = argparse.ArgumentParser("python -m sweeps.conformance", description=__doc__)
    ledger.add_options(parser, "conformance")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for entries' names")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--samples", type=int, help="the most for each case; all by default")
    parser.add_argument("--public", action="store_true", help="always go through Dynamo")
    options = parser.parse_args()
    ledger.prepare_process(options.threads)

    def sweep(names: list[str], variant: str) -> dict[str, Outcome]:
        return ledger.sweep(
            [f"{name}/{variant}" for name in names],
            lambda case: run(case, options.device, options.samples, options.public),
            options,
        )

    names = [name for name in entries() if options.only.search(name)][options.shard]
    outcomes = sweep(names, USUAL)
    generated = [name for name in names if is_generated_at_times(outcomes[f"{name}/{USUAL}"])]
    for variant in options.variants:
        outcomes.update(sweep(generated, variant) if variant != USUAL else {})
    _print_summary(outcomes)
    return ledger.exit_status(outcomes.values())


def _print_summary(outcomes: dict[str, Outcome]) -> None:
    rows = defaultdict(list)
    for case, outcome in outcomes.items():
        variant = case.split("/")[1]
        rows[f"{variant}, {kind_of(outcome)}" if variant == USUAL else variant].append(outcome)
        if outcome.status in (ledger.CONTAINED, ledger.NOT_CONTAINED):
            print(f"{case}: {outcome.status}: {outcome.detail[:120]}")
    for row, group in rows.items():
        print(f"{row}: {ledger.tally(group)}; {sum(each.samples for each in group)} samples")


if __name__ == "__main__":
    sys.exit(main())
