"""Runs strategies in interleaved rounds, and drops a round during which the host's speed moved."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

# The control job's times before and after a round may differ by this factor.
DRIFT = 1.15
# A case may have this many rounds dropped. After that its rounds are kept, and counted as unsteady.
MOST_DROPPED = 1
CONTROL = [sys.executable, "-S", "-c", "sum(range(10**7))"]


def control() -> float:
    """Seconds for a fixed job on every CPU at once. It is the median of three."""

    def once() -> float:
        began = time.monotonic()
        pinned = (["taskset", "-c", str(cpu), *CONTROL] for cpu in os.sched_getaffinity(0))
        for job in list(map(subprocess.Popen, pinned)):
            job.wait()
        return time.monotonic() - began

    return statistics.median(once() for _ in range(3))


def interleave(
    repeats: int,
    cases: Mapping[str, Sequence[str]],
    measure: Callable[[str, str], T],
    once: Collection[str] = (),
) -> dict[str, dict[str, list[T]]]:
    """Gives the results by case, strategy and round. Strategies in `once` have a single round."""
    results: dict[str, dict[str, list[T]]]
    results = {case: {name: [] for name in names} for case, names in cases.items()}
    dropped, unsteady, after = dict.fromkeys(cases, 0), 0, control()
    for repeat in range(repeats):
        for case, names in cases.items():
            # Every other round runs backwards, so that drift favours no strategy.
            order = [n for n in names[:: -1 if repeat % 2 else 1] if not (repeat and n in once)]
            while True:
                before, figures = after, {name: measure(case, name) for name in order}
                after = control()
                moved = max(before, after) / min(before, after) > DRIFT
                print(f"round {repeat + 1}, {case}: {figures}", file=sys.stderr)
                print(f"the control took {before:.3f} s and then {after:.3f} s", file=sys.stderr)
                if not moved or dropped[case] == MOST_DROPPED:
                    break
                dropped[case] += 1
            unsteady += moved
            for name, figure in figures.items():
                results[case][name].append(figure)
    counts = f"{repeats * len(cases)} kept, {unsteady} of them unsteady"
    print(f"\nRounds of all cases: {counts}, and {sum(dropped.values())} dropped.")
    return results
