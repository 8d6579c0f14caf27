"""Compile random products, convolutions and attention for the CPU, and compare with eager mode."""

import argparse
import sys

from sweeps import ledger
from sweeps.products.running import run


def main() -> int:
    parser = argparse.ArgumentParser("python -m sweeps.products", description=__doc__)
    ledger.add_options(parser, "products")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    ledger.prepare_process(options.threads)
    seeds = map(str, range(options.start, options.start + options.count)[options.shard])
    outcomes = ledger.sweep(list(seeds), lambda seed: run(int(seed)), options).values()
    print(ledger.tally(outcomes))
    return ledger.exit_status(outcomes)


if __name__ == "__main__":
    sys.exit(main())
