#!/usr/bin/env python3
"""The scoreboard: consolidator against the best other way to run each batch, on an idle machine.

Each case's rival is picked in rounds of its own, so no lucky run both chooses and judges it.
The rest of the time goes on pairs of runs, in shuffled order, for whichever case is least certain.
"""

import argparse
import math
import random
import statistics
import sys
import time
from dataclasses import dataclass, field

from batch import TooSlow, batch, install, rate
from intervals import MOST_VALUES, Interval
from mixes import SCORED, SCORED_FIT
from strategies import STRATEGIES
from tables import print_table

# A loop comes first, since it never collapses, and so bounds how long the others may take.
RIVALS = ("serial", "no-spin", "one-thread", "taskset", "blind", "linux")
OURS = ("consolidator", "run-fit", "fit", "fitted", "no-perf")
CASES = SCORED | SCORED_FIT
# A rival that takes this many times as long as the best so far has lost, and is cut short.
LOST = 1.15
# In a pair, a run is cut short at this many times the rival's usual time, and counts as that long.
HOPELESS = 3
LEAST_PAIRS = 3
# A case has pairs enough once its ratio is known to within this factor.
EXACT = 1.02


@dataclass
class Case:
    name: str
    rival: str
    usual: float
    # The rival's seconds and ours.
    pairs: list[tuple[float, float]] = field(default_factory=list)

    def ratio(self) -> Interval:
        return Interval.of_ratios([theirs / ours for theirs, ours in self.pairs])


@dataclass
class Board:
    options: argparse.Namespace
    rates: dict[str, float]

    def seconds(self, case: str, strategy: str, limit: float) -> float:
        """Until the last job has succeeded. It is infinite if one fails, or the limit passes."""
        taken = math.inf
        try:
            with batch(CASES[case], self.options.seconds, self.rates, limit) as running:
                STRATEGIES[strategy](running)
                if None not in running.finishes():
                    taken = time.time() - running.began
        except TooSlow:
            pass
        print(f"{case}, {strategy}: {taken:.2f} s", file=sys.stderr)
        return taken

    def pick(self, case: str) -> Case:
        """Runs every rival once, and then once more those that are close."""
        for job in CASES[case].jobs:
            rate(self.rates, job.program)
        best = 2 * HOPELESS * self.options.seconds * sum(job.length for job in CASES[case].jobs)
        times: dict[str, list[float]] = {}
        for rival in (name for name in RIVALS if name in self.options.rivals):
            times[rival] = [self.seconds(case, rival, LOST * best)]
            best = min(best, *times[rival])
        close = [rival for rival, (first,) in times.items() if first <= math.sqrt(LOST) * best]
        if not close:
            sys.exit(f"no rival finished {case}")
        for rival in reversed(close if len(close) > 1 else []):
            times[rival].append(self.seconds(case, rival, HOPELESS * best))
        winner = min(close, key=lambda rival: statistics.mean(times[rival]))
        return Case(case, winner, best)

    def add_pair(self, case: Case) -> None:
        limit, order = HOPELESS * case.usual, random.sample([case.rival, self.options.ours], 2)
        taken = {name: min(limit, self.seconds(case.name, name, limit)) for name in order}
        case.pairs.append((taken[case.rival], taken[self.options.ours]))


def report(cases: list[Case], ours: str) -> None:
    rows = []
    for case in cases:
        times = (f"{statistics.median(side):.2f}" for side in zip(*case.pairs, strict=True))
        rows.append([case.name, case.rival, *times, str(len(case.pairs)), str(case.ratio())])
    heading = ["case", "best rival", "its seconds", "ours", "pairs", "its time over ours"]
    print_table(f"`{ours}` against the best rival, with 95% intervals", heading, rows)
    worst = min(cases, key=lambda case: case.ratio().middle)
    mean = Interval.geometric_mean([case.ratio() for case in cases])
    print(f"\nThe geometric mean is {mean}. The worst is {worst.name}, at {worst.ratio()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ours", choices=OURS, default=OURS[0], help="see docs/benchmarks.md")
    add("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    add("--cases", nargs="+", choices=CASES)
    add("--seconds", type=float, default=1.5, help="how long a job takes alone (default 1.5)")
    add("--minutes", type=float, default=15, help="add pairs until then (default 15)")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    board = Board(options, install())
    due = time.monotonic() + 60 * options.minutes
    usual = SCORED_FIT if options.ours == "fitted" else SCORED
    cases = [board.pick(name) for name in options.cases or usual]
    for _ in range(LEAST_PAIRS):
        for case in cases:
            board.add_pair(case)
    while time.monotonic() < due:
        unsure = [c for c in cases if c.ratio().factor > EXACT and len(c.pairs) < MOST_VALUES]
        if not unsure:
            break
        board.add_pair(max(unsure, key=lambda case: case.ratio().factor))
    report(cases, options.ours)


if __name__ == "__main__":
    main()
