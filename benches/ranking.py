#!/usr/bin/env python3
"""How well the score ranks every partition of some real programs, under each gate.

It runs all the mixes of `real-programs.toml`, with short jobs. Run it as root, on an idle machine.
"""

import argparse
import re
from typing import Any

from batch import install
from papers import cell, run, shipped
from tables import print_table

NAME = "real-programs"


def figures(mix: dict[str, Any]) -> list[str]:
    rows = [row for row in mix["rows"] if row["partition"] and row["score"]]
    truths = sorted((row["true_throughput"] for row in rows), key=lambda it: float(it["mean"]))
    top = max(rows, key=lambda row: float(row["score"]["mean"]))
    (ours,) = (row for row in mix["rows"] if row["strategy"] == "consolidator")
    throughputs = [truths[0], truths[-1], top["true_throughput"], ours["true_throughput"]]
    return [str(len(rows)), f"{mix['rank_correlation']:.2f}", *map(cell, throughputs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gates", nargs="+", default=["priority", "signal"])
    add("--repeats", type=int, default=3, choices=range(2, 100), metavar="N")
    add("--size", type=int, default=15, help="about the tenths of a second that a job takes alone")
    options = parser.parse_args()
    install()
    every_mix, rows = re.sub(r"(?m)^mixes = .*", "", shipped(NAME)), []
    for gate in options.gates:
        text = every_mix.replace("[[strategy]]\n", f'[[strategy]]\ngate = "{gate}"\n')
        digest = run(f"{NAME}-{gate}", text, options.repeats, ["--set", f"SIZE={options.size}"])
        rows += [[mix["name"], gate, *figures(mix)] for mix in digest["mixes"]]
    heading = ["mix", "gate", "partitions", "rank correlation", "worst", "best"]
    print_table("True throughput", [*heading, "top score's", "the search's"], sorted(rows))


if __name__ == "__main__":
    main()
