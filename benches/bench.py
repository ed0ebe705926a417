#!/usr/bin/env python3
"""Installs real programs and benchmarks consolidator on them. Run it on an idle machine."""

import argparse
import shutil

import bystanders
import finish
import fitting
import gangs
import meter
import overhead
import runner
import sampling
import starts
from batch import OTHER_BINARY, install
from mixes import FIT_MIXES, MIXES
from strategies import STRATEGIES

PARTS = {
    "finish": finish.main,
    "fit": fitting.main,
    "users": gangs.users,
    "bystanders": bystanders.throughput,
    "watching": bystanders.watching,
    "starts": starts.main,
    "sweep": runner.sweep,
    "trivial": runner.trivial,
    "piped": runner.piped,
    "crowd": runner.crowd,
    "urgent": runner.urgent,
    "meter": meter.main,
    "overhead": overhead.main,
    "sampling": sampling.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--seconds", type=float, default=20, help="how long each job takes alone (default 20)")
    add("--repeats", type=int, default=3, help="rounds of everything (default 3)")
    add("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    add("--cases", nargs="+", choices=FIT_MIXES, default=list(FIT_MIXES), help="for the part fit")
    add("--loads", nargs="+", metavar="TEXT", help="for the part overhead: only rows with this")
    usual = [name for name in STRATEGIES if name != "other-build"]
    add("--strategies", nargs="+", choices=usual, default=usual)
    add("--against", metavar="BINARY", help="also time this other build of consolidator")
    add(
        "--once",
        nargs="+",
        choices=[*STRATEGIES, "joblib"],
        default=[],
        help="only in the first round",
    )
    add("--limit", type=float, default=10, help="stop a batch at this many times its serial time")
    options = parser.parse_args()
    if min(options.seconds, options.repeats, options.limit) < 1:
        parser.error("--seconds, --repeats and --limit must each be at least 1")
    other = shutil.which(options.against) if options.against else None
    if options.against and not other:
        parser.error(f"--against: {options.against} is not a program")
    rates = install()
    if other:
        shutil.copy(other, OTHER_BINARY)
        options.strategies.append("other-build")
    for part in options.parts:
        PARTS[part](options, rates)


if __name__ == "__main__":
    main()
