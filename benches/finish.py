"""Time to finish: every strategy on every mix, interleaved and repeated."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable

import claims
from batch import CPUS, Batch, TooSlow, batch
from mixes import MIXES, Mix
from result import Result
from rounds import interleave
from strategies import EXPERTS, STRATEGIES
from tables import print_table, spread


def measure(
    mix: Mix,
    strategy: Callable[[Batch], None],
    options: argparse.Namespace,
    rates: dict[str, float],
) -> Result:
    limit = options.limit * options.seconds * sum(job.length for job in mix.jobs)
    with batch(mix, options.seconds, rates, limit) as running:
        cut = True
        with contextlib.suppress(TooSlow):
            strategy(running)
            cut = False
        finishes = running.finishes()
        if None in finishes and not cut:
            sys.exit(f"a job failed under {strategy.__name__}: {running.commands}")
        times = [limit if finish is None else finish for finish in finishes]
        summary = running.summary() or {}
    gains = (claims.interval(summary.get(key)) for key in ("gain", "gain_over_serial"))
    return Result(max(times), statistics.mean(times), cut, *gains)


def cell(results: list[Result], figure: str) -> str:
    values = [getattr(result, figure) for result in results]
    if not values:
        return ""
    bound = ">" if any(result.cut for result in results) else ""
    return bound + spread(values, 1)


def ratio(results: dict[str, list[Result]], rivals: tuple[str, ...], us: str) -> str:
    """The best rival's time over ours, round by round so that drift cancels."""

    def ratios(name: str) -> list[float]:
        rounds = zip(results[name], results[us], strict=False)
        return [theirs.last / ours.last for theirs, ours in rounds]

    present = [name for name in rivals if results.get(name)]
    if not present or not results.get(us):
        return ""
    best = min(present, key=lambda name: statistics.mean(ratios(name)))
    theirs, ours = (any(result.cut for result in results[name]) for name in (best, us))
    if theirs and ours:
        return "unknown"
    bound = ">" * theirs + "<" * ours
    return bound + spread(ratios(best), 2) + (f" {best}" if present[1:] else "")


def report(results: dict[str, dict[str, list[Result]]], strategies: list[str]) -> None:
    for figure in ("last", "mean"):
        rows = [
            [mix, *(cell(by.get(name, []), figure) for name in strategies)]
            for mix, by in results.items()
        ]
        print_table(f"Seconds to the {figure} finish", ["mix", *strategies], rows)
    rivals = {
        "plain Linux": ("linux",),
        "a loop or turns": ("serial", "blind", "xargs"),
        "the expert": EXPERTS,
        "no meter": ("no-perf",),
        "the other build": ("other-build",),
    }
    rivals = {title: names for title, names in rivals.items() if set(names) & set(strategies)}
    for us in [name for name in ("consolidator", "run-fit") if name in strategies]:
        rows = [
            [mix, *(ratio(by, names, us) for names in rivals.values())]
            for mix, by in results.items()
        ]
        print_table(f"Their last finish over that of `{us}`", ["mix", *rivals], rows)
    claims.report(results)


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    def differs_from_linux(strategy: str, jobs: int) -> bool:
        return jobs > {"xargs": len(CPUS), "serial": 1, "blind": 1}.get(strategy, 0)

    def run(mix: str, strategy: str) -> Result:
        return measure(MIXES[mix], STRATEGIES[strategy], options, rates)

    cases = {
        mix: [name for name in options.strategies if differs_from_linux(name, len(MIXES[mix].jobs))]
        for mix in options.mixes
    }
    report(interleave(options.repeats, cases, run, options.once), options.strategies)
