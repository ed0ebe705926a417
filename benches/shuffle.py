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


def rate(command: list[str]) -> float:
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return sum(map(float, re.findall(r"events per second: *([\d.]+)", output)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/consolidator"))
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    job = f"sysbench cpu --threads=1 --time={options.seconds} run"
    jobs = [job] * (2 * len(os.sched_getaffinity(0)) + 1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CONSOLIDATOR_RUNTIME_DIR"] = f"{scratch}/runtime"
        config = Path(scratch, "config.toml")
        config.write_text("[protect]\nshuffle = 'on'\n")
        linux = ["sh", "-c", " & ".join([*jobs, "wait"])]
        ours = [options.binary, "run", "--config", str(config), *jobs]
        # Plain Linux runs on both sides of each round, which cancels a steady drift.
        costs, before = [], rate(linux)
        for _ in range(options.repeats):
            shuffled, after = rate(ours), rate(linux)
            costs.append(100 * (1 - 2 * shuffled / (before + after)))
            before = after
    row = [f"{value:.1f}" for value in statistics.quantiles(costs)]
    print_table("Throughput lost, %", ["lower quartile", "median", "upper quartile"], [row])


if __name__ == "__main__":
    main()
