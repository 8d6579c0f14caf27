"""Compile random programs, and compare them with eager mode."""

import argparse
import sys

from sweeps import known, ledger
from sweeps.programs.running import FIRST_THEMED_SEED, run, shrink


def main() -> int:
    parser = argparse.ArgumentParser("python -m sweeps.programs", description=__doc__)
    ledger.add_options(parser, "programs")
    parser.add_argument("--start", type=int, default=FIRST_THEMED_SEED, help="the first seed")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--shrink", type=int, nargs="+", metavar="SEED", help="print a small case")
    options = parser.parse_args()
    ledger.prepare_process(options.threads)
    if options.shrink:
        for seed in options.shrink:
            program, outcome = shrink(seed, options.device)
            print(f"# seed {seed}: {outcome.status}: {outcome.detail}\n{program}\n", flush=True)
        return 0
    seeds = range(options.start, options.start + options.count)[options.shard]
    new = [str(seed) for seed in seeds if seed not in known.TENSOR_PROGRAMS]
    outcomes = ledger.sweep(new, lambda seed: run(int(seed), options.device), options).values()
    print(f"{ledger.tally(outcomes)}; {len(seeds) - len(new)} known differences were left out")
    return ledger.exit_status(outcomes)


if __name__ == "__main__":
    sys.exit(main())
