#!/usr/bin/env python3
"""How often `compare` and `auto --dry-run` are right, against timings that are made apart."""

import argparse
import json
import math
import random
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from batch import BINARY, PROGRAMS, TooSlow, batch, install
from mixes import SCORED, SCORED_FIT, Mix, together
from strategies import STRATEGIES
from tables import print_table

# Neither command has a way to start a job late.
CASES = {
    name: mix
    for name, mix in (SCORED | SCORED_FIT).items()
    if not any(job.arrival for job in mix.jobs)
}
NEAR = 1.05
# Plain Linux is seldom so slow in these that its runs are cut off.
REPEATED, REPEATS = ("everyday", "alone", "2-lammps", "three-gemm"), 10
# A run of the reference is cut short at this many times the best.
HOPELESS = 2.5
# A case loses much, or nothing, if plain Linux takes over or under these times the best.
LOSES, LOSES_NOTHING = 1.5, 1.05
DENY_PERF = [sys.executable, str(Path(__file__).with_name("deny_perf.py")), "--as-root"]


def compare(mix: Mix, seconds: float, rates: dict[str, float], *flags: str) -> Any:
    with batch(mix, seconds, rates, 3600) as running:
        jobs = [command.split(" && ")[0].split(maxsplit=1)[1] for command in running.commands]
        words = ["--batch", *jobs] if jobs[1:] else ["sh", "-c", jobs[0]]
        argv = [*running.prefix, str(BINARY), "compare", "--json", *flags, *words]
        return json.loads(subprocess.check_output(argv, env=running.env))


def compared(mix: Mix, seconds: float, rates: dict[str, float]) -> tuple[Any, list[float]]:
    """Gives the report, and each way's mean time when its line is typed, which may be infinite."""
    report = compare(mix, seconds, rates)
    ways = report["ways"]
    limit = HOPELESS * min(way["seconds"] or math.inf for way in ways)
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(4):
        for at in random.sample(range(len(ways)), len(ways)):
            if times[at] != [limit]:
                times[at].append(typed(mix, ways[at]["line"], rates, limit))
    return report, [math.inf if max(its) == limit else statistics.mean(its) for its in times]


def typed(mix: Mix, line: str, rates: dict[str, float], limit: float) -> float:
    try:
        with batch(mix, 1, rates, limit) as running:
            path = shlex.quote(str(PROGRAMS))
            running.start(["sh", "-c", f"PATH=$PATH:{path}; {line}"]).wait()
            return time.time() - running.began
    except TooSlow:
        return limit


def winners(options: argparse.Namespace, rates: dict[str, float]) -> None:
    rows, right, held, printed = [], 0, 0, 0
    for name in options.cases or list(CASES)[:: options.every]:
        report, times = compared(CASES[name], options.seconds, rates)
        names = [way["name"] for way in report["ways"]]
        over_best = times[names.index(report["winner"] or "plain")] / min(times)
        right += over_best <= NEAR
        for way, taken in zip(report["ways"], times, strict=True):
            if (gain := way["speedup"]) and min(times[0], taken) < math.inf:
                printed += 1
                held += (gain["low"] or 0) <= times[0] / taken <= (gain["high"] or math.inf)
        best = names[times.index(min(times))]
        figures = [f"{over_best:.2f}", f"{report['elapsed_s']:.0f}"]
        rows.append([name, report["winner"] or "none", best, *figures])
        print(rows[-1], times, report["ways"], file=sys.stderr)
    heading = ["case", "winner", "best when timed apart", "the advice's time over that", "seconds"]
    print_table("`compare` against four more rounds of each line that it gave", heading, rows)
    print(f"\nThe advice was within 5% of the best in {right} of {len(rows)} cases.", end=" ")
    print(f"Of {printed} intervals that it printed, {held} held the gain that was timed apart.")


def whole_runs(ways: list[Any]) -> list[float]:
    """None if any was cut off, since its time is then only a bound."""
    times = [taken for way in ways for taken in way["runs_s"]]
    return [] if any(way["cut_off"] for way in ways) else times


def intervals(_options: argparse.Namespace, rates: dict[str, float]) -> None:
    """Sets each interval against the runs of all the other comparisons of its case."""
    reports: dict[str, list[Any]] = {name: [] for name in REPEATED}
    for _ in range(REPEATS):
        for name in REPEATED:
            reports[name].append(compare(CASES[name], 0.3, rates, "--time=8s")["ways"])
    rows = []
    for name, all_ways in reports.items():
        held = []
        for ways in all_ways:
            others = [other for other in all_ways if other is not ways]
            times = [whole_runs([other[at] for other in others]) for at in range(len(ways))]
            for way, its in zip(ways, times, strict=True):
                if (gain := way["speedup"]) and its and times[0]:
                    timed = statistics.geometric_mean(times[0]) / statistics.geometric_mean(its)
                    held.append((gain["low"] or 0) <= timed <= (gain["high"] or math.inf))
        rows.append([name, str(REPEATS), str(len(held)), str(sum(held))])
    heading = ["case", "comparisons", "intervals", "held the others' gain"]
    print_table("Short comparisons, repeated", heading, rows)


def unhelped(_options: argparse.Namespace, rates: dict[str, float]) -> None:
    named = 0
    for _ in range(20):
        with batch(together("narrow"), 0.2, rates, 3600) as running:
            argv = [str(BINARY), "compare", "--json", "--time=10s", running.commands[0]]
            report = json.loads(subprocess.check_output(argv, env=running.env))
        named += report["winner"] is not None
    print(f"\nOn a one-thread job of 0.2 s, with `--time 10s`, {named} of 20 runs named a winner.")
    with batch(together("narrow"), 3, rates, 3600) as running:
        argv = [str(BINARY), "compare", "--json", running.commands[0]]
        longest = json.loads(subprocess.check_output(argv, env=running.env))["elapsed_s"]
    print(f"On the same job at 3 s, with no `--time`, one run took {longest:.0f} s.")


def loss(mix: Mix, seconds: float, rates: dict[str, float]) -> float:
    """Plain Linux's time over the best of one thread each, calm waits and a loop, once each."""

    def taken(strategy: str, limit: float) -> float:
        try:
            with batch(mix, seconds, rates, limit) as running:
                STRATEGIES[strategy](running)
                return limit if None in running.finishes() else time.time() - running.began
        except TooSlow:
            return limit

    best = taken("one-thread", 6 * seconds * sum(job.length for job in mix.jobs))
    best = taken("no-spin", best)
    best = taken("serial", best) if mix.jobs[1:] else best
    return taken("linux", 2 * best) / best


def flags(mix: Mix, rates: dict[str, float]) -> list[bool]:
    """Whether the dry run says that something spins: with perf, and without."""
    with batch(mix, 30, rates, 60) as running:
        starts = "".join(f"{command} & " for command in running.commands)
        parent = running.start(["sh", "-c", starts + "wait"])
        time.sleep(1.5)
        argv = [str(BINARY), "auto", "--dry-run", "--json", "--duration=1500ms"]
        argv.append(f"--below={parent.pid}")
        runs = [
            subprocess.Popen([*prefix, *argv], env=running.env, stdout=subprocess.PIPE)
            for prefix in ([], DENY_PERF)
        ]
        reports = [json.loads(run.communicate()[0]) for run in runs]
    print(
        [[(it["spinning"], it["runtime"]) for it in r["gangs"]] for r in reports], file=sys.stderr
    )
    return [report["spins"] is True for report in reports]


def dry_run(options: argparse.Namespace, rates: dict[str, float]) -> None:
    kinds: dict[str, dict[str, list[bool]]] = {"over 1.5": {}, "between": {}, "under 1.05": {}}
    for name in options.cases or CASES:
        # This warms the caches too.
        flagged_by = flags(CASES[name], rates)
        ratio = loss(CASES[name], options.seconds, rates)
        kind = "over 1.5" if ratio > LOSES else "under 1.05" if ratio < LOSES_NOTHING else "between"
        kinds[kind][name] = flagged_by
        print(f"{name}: {ratio:.2f}, {kinds[kind][name]}", file=sys.stderr)
    rows = []
    for kind, cases in kinds.items():
        row = [kind, str(len(cases))]
        for way in (0, 1):
            flagged = [name for name in cases if cases[name][way]]
            wrong = {"over 1.5": cases.keys() - flagged, "under 1.05": set(flagged)}.get(kind, ())
            row += [str(len(flagged)), ", ".join(sorted(wrong))]
        rows.append(row)
    heading = ["plain Linux's time over the best", "cases", "flagged", "wrong"]
    print_table("The dry run", [*heading, "flagged without perf", "wrong"], rows)


def main() -> None:
    parts = {"winners": winners, "intervals": intervals, "unhelped": unhelped, "dry-run": dry_run}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=parts)
    add("--cases", nargs="+", choices=CASES)
    add("--every", type=int, default=1, metavar="N", help="`winners` takes only each Nth case")
    add("--seconds", type=float, default=1, help="how long a job takes alone (default 1)")
    options, rates = parser.parse_args(), install()
    for part in options.parts:
        parts[part](options, rates)


if __name__ == "__main__":
    main()
