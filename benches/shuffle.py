#!/usr/bin/env python3
"""What shuffling costs: one-thread jobs, more than there are CPUs, with it and on plain Linux.

The jobs run throughout, and a daemon comes and goes. Short rounds, with plain Linux on both sides
of each, cancel the drift of a shared machine. Run it as root.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from processes import cpu_seconds, started
from tables import print_table

ROOT = Path(__file__).resolve().parent.parent
# Longer than a new group's grace.
SETTLE = 0.8

# Each job's PID and the file that counts its work.
Jobs = dict[int, Path]


def rates(jobs: Jobs, seconds: float) -> list[float]:
    """The jobs' work and CPU time, a second."""

    def read() -> tuple[float, float, float]:
        work = sum(int(file.read_text()) for file in jobs.values())
        return time.monotonic(), work, sum(map(cpu_seconds, jobs))

    before = read()
    time.sleep(seconds)
    took, *done = (after - then for after, then in zip(read(), before, strict=True))
    return [amount / took for amount in done]


def shuffled(jobs: Jobs, scratch: Path, options: argparse.Namespace) -> list[float]:
    def ask(*arguments: str) -> bytes:
        return subprocess.check_output([options.binary, *arguments], stderr=subprocess.DEVNULL)

    with started(f"{options.binary} daemon --config {scratch}/config.toml", scratch / "daemon"):
        while not (scratch / "runtime/socket").exists():
            time.sleep(0.01)
        for pid, file in jobs.items():
            ask("register", file.name, "--pid", str(pid))
        time.sleep(SETTLE)
        measured = rates(jobs, options.seconds)
        if not any(group["paused_s"] for group in json.loads(ask("status", "--json"))["groups"]):
            raise SystemExit(f"nothing was shuffled: {(scratch / 'daemon').read_text()}")
    return measured


def losses(kib: int, scratch: Path, options: argparse.Namespace) -> list[str]:
    with ExitStack() as stack:
        jobs: Jobs = {}
        for number in range(2 * len(os.sched_getaffinity(0)) + 1):
            file = scratch / f"job{number}"
            command = f"env OMP_NUM_THREADS=1 {scratch}/chase {kib} {1 << 60} {file}"
            jobs[stack.enter_context(started(command, scratch / "log")).pid] = file
        time.sleep(SETTLE)
        rounds, before = [], rates(jobs, options.seconds)
        for _ in range(options.repeats):
            ours, after = shuffled(jobs, scratch, options), rates(jobs, options.seconds)
            sides = zip(ours, before, after, strict=True)
            rounds.append([100 * (1 - 2 * rate / (left + right)) for rate, left, right in sides])
            before = after
    return [
        f"{statistics.mean(lost):.2f} ±{2 * statistics.stdev(lost) / math.sqrt(len(lost)):.2f}"
        for lost in zip(*rounds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/consolidator"))
    parser.add_argument("--kib", type=int, nargs="+", default=[16, 1024], help="a job's data")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["CONSOLIDATOR_RUNTIME_DIR"] = str(scratch / "runtime")
        (scratch / "config.toml").write_text("[protect]\nshuffle = 'on'\n")
        source = ROOT / "benches/workloads/chase.c"
        subprocess.run(["gcc", "-O2", "-fopenmp", source, "-o", scratch / "chase"], check=True)
        rows = [[str(kib), *losses(kib, scratch, options)] for kib in options.kib]
    print_table("Lost, % ± two standard errors", ["KiB a job", "throughput", "CPU time"], rows)


if __name__ == "__main__":
    main()
