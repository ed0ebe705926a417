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
from strategies import BASELINES, EXPERTS, STRATEGIES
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
    slots = summary.get("schedule", [])
    schedule = "/".join(",".join(slot) for slot in slots).replace("job", "")
    gains = (claims.interval(summary.get(key)) for key in ("gain", "gain_over_serial"))
    return Result(max(times), statistics.mean(times), min(times), cut, schedule, *gains)


def note(repeat: int, mix: str, strategy: str, result: Result) -> None:
    print(f"round {repeat + 1}, {mix}, {strategy}: {result}", file=sys.stderr)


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
    bound = ">" if any(result.cut for result in results[best]) else ""
    return bound + spread(ratios(best), 2) + (f" {best}" if rivals[1:] else "")


def report(results: dict[str, dict[str, list[Result]]], strategies: list[str]) -> None:
    for figure in ("last", "mean", "first"):
        rows = [[m, *(cell(by[s], figure) for s in strategies)] for m, by in results.items()]
        print_table(f"Seconds to the {figure} finish", ["mix", *strategies], rows)
    rivals = {
        "plain Linux": ("linux",),
        "best of serial and blind": ("serial", "blind"),
        "best baseline": BASELINES,
        "best expert": EXPERTS,
        "no meter": ("no-perf",),
        "other build": ("other-build",),
    }
    heading = ["mix", *rivals, "schedule"]
    for us in [name for name in ("consolidator", "run-fit") if name in strategies]:
        rows = []
        for mix, by in results.items():
            chosen = sorted({result.schedule for result in by[us]})
            rows.append(
                [mix, *(ratio(by, names, us) for names in rivals.values()), " or ".join(chosen)]
            )
        print_table(f"Their last finish over that of {us}", heading, rows)
    claims.report(results)


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    results: dict[str, dict[str, list[Result]]]
    results = {mix: {strategy: [] for strategy in options.strategies} for mix in options.mixes}
    try:
        for repeat in range(options.repeats):
            for mix in options.mixes:
                jobs = len(MIXES[mix].jobs)
                # Every other round runs backwards, so that drift favours no strategy.
                for strategy in options.strategies[:: -1 if repeat % 2 else 1]:
                    same_as_linux = (strategy == "xargs" and jobs <= len(CPUS)) or (
                        strategy in ("serial", "blind") and jobs == 1
                    )
                    if same_as_linux or (repeat and strategy in options.once):
                        continue
                    result = measure(MIXES[mix], STRATEGIES[strategy], options, rates)
                    results[mix][strategy].append(result)
                    note(repeat, mix, strategy, result)
    finally:
        report(results, options.strategies)
