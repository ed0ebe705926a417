"""`fit` against what an expert would set, on nested, limited and uneven work."""

import argparse
from collections.abc import Callable

import finish
from batch import BINARY, Batch
from mixes import FIT_MIXES
from result import Result
from strategies import at_once, no_spin, one_thread, serial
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
    "fit": lambda batch: at_once(batch, lambda _job: [str(BINARY), "fit"]),
    "no-spin": no_spin,
    "serial": one_after_another,
    "joblib": joblib,
}
WITH_A_POOL = ("pool", "forked-openmp", "tail", "alternate")


def applies(mix: str, strategy: str) -> bool:
    if mix.startswith("alone-"):
        return strategy in ("linux", "fit")
    if strategy == "joblib":
        return mix in WITH_A_POOL
    return strategy != "serial" or not mix.startswith("quota-")


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    results: dict[str, dict[str, list[Result]]]
    results = {mix: {strategy: [] for strategy in STRATEGIES} for mix in options.cases}
    for repeat in range(options.repeats):
        for mix in options.cases:
            for name in list(STRATEGIES)[:: -1 if repeat % 2 else 1]:
                if applies(mix, name) and not (repeat and name in options.once):
                    result = finish.measure(FIT_MIXES[mix], STRATEGIES[name], options, rates)
                    results[mix][name].append(result)
                    finish.note(repeat, mix, name, result)
    rivals = tuple(name for name in STRATEGIES if name != "fit")
    rows = [
        [mix, *(finish.cell(by[name], "last") for name in STRATEGIES)]
        + [finish.ratio(by, names, "fit") for names in (("linux",), rivals)]
        for mix, by in results.items()
    ]
    heading = ["case", *STRATEGIES, "linux over fit", "best rival over fit"]
    print_table("Seconds to the last finish", heading, rows)
