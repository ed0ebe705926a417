"""`fit` against what an expert would set, on nested, limited and uneven work."""

import argparse
from collections.abc import Callable

import finish
from batch import BINARY, OTHER_BINARY, Batch
from mixes import FIT_MIXES
from result import Result
from rounds import interleave
from strategies import at_once, consolidator, fit, no_spin, one_thread, serial
from tables import print_table


def one_after_another(batch: Batch) -> None:
    batch.env["WORKERS"] = "1"
    serial(batch)


def joblib(batch: Batch) -> None:
    batch.env["POOL"] = "joblib"
    at_once(batch)


STRATEGIES: dict[str, Callable[[Batch], None]] = {
    "linux": at_once,
    "one-thread": one_thread,
    "fit": fit,
    "no-spin": no_spin,
    "serial": one_after_another,
    "joblib": joblib,
    "run": consolidator,
}
WITH_A_POOL = ("pool", "forked-openmp", "tail", "alternate")
WITH_GANGS = ("pool", "pytest", "make")


def applies(mix: str, strategy: str) -> bool:
    if mix.startswith("alone-"):
        return strategy in ("linux", "fit")
    if strategy == "run":
        return mix in WITH_GANGS
    if strategy == "joblib":
        return mix in WITH_A_POOL
    return strategy != "serial" or not mix.startswith("quota-")


def against(options: argparse.Namespace, rates: dict[str, float]) -> None:
    """Only `fit`, of this build and of another."""
    builds = {"fit": BINARY, "other-build": OTHER_BINARY}

    def run(mix: str, name: str) -> Result:
        def strategy(batch: Batch) -> None:
            at_once(batch, lambda _job: [str(builds[name]), "fit"])

        return finish.measure(FIT_MIXES[mix], strategy, options, rates)

    results = interleave(options.repeats, {mix: list(builds) for mix in options.cases}, run)
    rows = [
        [
            mix,
            *(finish.cell(by[name], "last") for name in builds),
            finish.ratio(by, ("other-build",), "fit"),
        ]
        for mix, by in results.items()
    ]
    print_table("Seconds to the last finish", ["case", *builds, "its time over ours"], rows)


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    if options.against:
        against(options, rates)
        return

    def run(mix: str, name: str) -> Result:
        return finish.measure(FIT_MIXES[mix], STRATEGIES[name], options, rates)

    cases = {mix: [name for name in STRATEGIES if applies(mix, name)] for mix in options.cases}
    results = interleave(options.repeats, cases, run, options.once)
    rows = [
        [mix, *(finish.cell(by.get(name, []), "last") for name in STRATEGIES)]
        for mix, by in results.items()
    ]
    print_table("Seconds to the last finish", ["case", *STRATEGIES], rows)
    rivals = ("linux",), tuple(name for name in STRATEGIES if name not in ("fit", "run"))
    rows = [
        [
            mix,
            *(finish.ratio(by, names, "fit") for names in rivals),
            finish.ratio(by, rivals[0], "run"),
        ]
        for mix, by in results.items()
    ]
    heading = ["case", "`linux` over `fit`", "the best rival over `fit`", "`linux` over `run`"]
    print_table("Their time over ours", heading, rows)
