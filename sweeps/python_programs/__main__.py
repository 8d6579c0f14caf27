"""Compile random Python programs, and compare their results and side effects with eager mode."""

import argparse
import sys

from sweeps import ledger
from sweeps.python_programs.running import arguments_of, run, shrink


def main() -> int:
    parser = argparse.ArgumentParser("python -m sweeps.python_programs", description=__doc__)
    ledger.add_options(parser, "python_programs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000, help="how many seeds to run")
    parser.add_argument("--shrink", type=int, nargs="+", metavar="SEED", help="print a small case")
    options = parser.parse_args()
    if options.device != "cpu":
        print("These programs run on the CPU alone.")
        return 0
    ledger.prepare_process(options.threads)
    if options.shrink:
        for seed in options.shrink:
            program, outcome = shrink(seed)
            heading = f"# seed {seed}, {arguments_of(seed)}: {outcome.status}: {outcome.detail}"
            print(f"{heading}\n{program}\n", flush=True)
        return 0
    seeds = range(options.start, options.start + options.count)[options.shard]
    outcomes = ledger.sweep(list(map(str, seeds)), lambda seed: run(int(seed)), options).values()
    compiled = sum(outcome.kernels > 0 for outcome in outcomes)
    print(f"{ledger.tally(outcomes)}; {compiled} of {len(seeds)} ran a generated kernel")
    return ledger.exit_status(outcomes)


if __name__ == "__main__":
    sys.exit(main())
