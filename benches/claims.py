"""Sets the gains that `run` reported beside those that were timed in the same round."""

import statistics
from typing import Any

from mixes import MIXES
from result import Interval, Result
from tables import print_table, spread

NARROW = 0.25
# A mix whose timed gain is below this on average has none.
NO_GAIN = 1.03


def interval(gain: dict[str, Any] | None) -> Interval | None:
    if not gain or gain.get("low") is None:
        return None
    return gain["low"], gain["ratio"], gain["high"]


def row(name: str, runs: list[tuple[Interval | None, float]], false: int) -> list[str]:
    given = [(claim, timed) for claim, timed in runs if claim]
    held = sum(low <= timed <= high for (low, _, high), timed in given)
    narrow = sum((high - low) / 2 < NARROW * ratio for (low, ratio, high), _ in given)
    return [name, *map(str, (len(runs), len(given), held, narrow, false))]


def report(results: dict[str, dict[str, list[Result]]]) -> None:
    for rival, field in (("linux", "over_linux"), ("serial", "over_serial")):
        rows, everything, all_false = [], [], 0
        for mix, by in results.items():
            # Each `run` speaks only of its own jobs.
            if any(job.arrival for job in MIXES[mix].jobs):
                continue
            rounds = zip(by.get("consolidator", []), by.get(rival, []), strict=False)
            runs = []
            for ours, theirs in rounds:
                claim, timed = getattr(ours, field), theirs.last / ours.last
                # A run that was stopped at its limit gives a lower bound, which can only refute.
                if not theirs.cut or (claim and timed > claim[2]):
                    runs.append((claim, timed))
            if not runs:
                continue
            times = [timed for _, timed in runs]
            claims = [claim for claim, _ in runs if claim]
            false = sum(low > 1 for low, _, _ in claims) if statistics.mean(times) < NO_GAIN else 0
            # A gain that only one round gave has no spread, and is left out.
            gains = ([ratio for _, ratio, _ in claims], times)
            cells = [spread(values, 2) if len(values) > 1 else "" for values in gains]
            rows.append([*row(mix, runs, false), *cells])
            everything += runs
            all_false += false
        heading = ["mix", "runs", "with a figure", "held", "within 25%", "false claims"]
        rows.append([*row("all", everything, all_false), "", ""])
        if everything:
            print_table(f"The reported gain over {rival}", [*heading, "reported", "timed"], rows)
