#!/usr/bin/env python3
"""What shuffling costs: one-thread jobs, more than there are CPUs, with it and on plain Linux."""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from tables import print_table

ROOT = Path(__file__).resolve().parent.parent


def measure(command: list[str]) -> tuple[float, float]:
    """The jobs' events a second, and their CPU time, which the host's speed does not sway."""
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rate = sum(map(float, re.findall(r"events per second: *([\d.]+)", output)))
    return rate, sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m([\d.]+)s", output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/consolidator"))
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    job = f"(sysbench cpu --threads=1 --time={options.seconds} run; times)"
    jobs = [job] * (2 * len(os.sched_getaffinity(0)) + 1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CONSOLIDATOR_RUNTIME_DIR"] = f"{scratch}/runtime"
        config = Path(scratch, "config.toml")
        config.write_text("[protect]\nshuffle = 'on'\n")
        linux = ["sh", "-c", " & ".join([*jobs, "wait"])]
        ours = [options.binary, "run", "--config", str(config), *jobs]
        # Plain Linux runs on both sides of each round, which cancels a steady drift.
        costs: dict[str, list[float]] = {"throughput": [], "CPU time": []}
        before = measure(linux)
        for _ in range(options.repeats):
            shuffled, after = measure(ours), measure(linux)
            for at, losses in enumerate(costs.values()):
                losses.append(100 * (1 - 2 * shuffled[at] / (before[at] + after[at])))
            before = after
    rows = [[name, *(f"{q:.1f}" for q in statistics.quantiles(costs[name]))] for name in costs]
    print_table("Lost, %", ["of", "lower quartile", "median", "upper quartile"], rows)


if __name__ == "__main__":
    main()
