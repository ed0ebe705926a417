#!/usr/bin/env python3
"""Batches under a real Slurm on loopback: oversubscribed, gang-scheduled, and with consolidator.

Run it as root on an idle machine, with munge, slurmctld, slurmd and slurm-client installed.
"""

import argparse
import contextlib
import subprocess
import time

from batch import BINARY, CPUS, ROOT, Batch, TooSlow, batch, install
from mixes import MIXES, Mix
from rounds import interleave
from tables import print_table, spread

ROOM = "s/FORCE:4/FORCE:8/;s/State=UP/& Default=YES/"
# How each edits the shipped config. Five seconds is the shortest slice that Slurm allows.
STRATEGIES = {
    "consolidator": ROOM,
    "oversubscribed": ROOM,
    "Slurm's gang": f"{ROOM};s/^SelectType=.*/&\\nPreemptMode=GANG\\nSchedulerTimeSlice=5/",
}


def submit(running: Batch, mix: Mix, strategy: str) -> None:
    home = running.scratch / "slurm"
    running.env["SLURM_CONF"] = str(home / "slurm.conf")
    if strategy == "consolidator":
        running.start([str(BINARY), "daemon"])
        running.start([str(BINARY), "slurm-agent"])
    script = str(ROOT / "tests/support/slurm-cluster")
    cluster = running.start([script, str(home), str(BINARY), STRATEGIES[strategy]])
    while not (home / "ready").exists():
        if cluster.poll() is not None:
            raise SystemExit(f"Slurm did not start; try {script}")
        time.sleep(0.05)
    running.began = time.time()
    for job, command in zip(mix.jobs, running.commands, strict=True):
        width = 1 if job.program in ("narrow", "bursty") else len(CPUS)
        argv = ["sbatch", "-Q", "-w", "n1", "-n", str(width), "-o", "/dev/null", "--wrap", command]
        subprocess.run(argv, env=running.env, check=True)
    while None in running.finishes():
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mixes", nargs="+", choices=MIXES, default=["4-barrier", "barrier-narrow-bursty"])
    add("--seconds", type=float, default=20, help="how long each job takes alone")
    add("--repeats", type=int, default=3)
    add("--limit", type=float, default=10, help="stop a batch at this many times its serial time")
    options = parser.parse_args()
    rates, rows = install(), []

    def run(name: str, strategy: str) -> tuple[float, bool]:
        """Its seconds, and whether it was stopped."""
        mix = MIXES[name]
        limit = options.limit * options.seconds * len(mix.jobs)
        with batch(mix, options.seconds, rates, limit) as running:
            with contextlib.suppress(TooSlow):
                submit(running, mix, strategy)
            ends = running.finishes()
            return max(end or time.time() - running.began for end in ends), None in ends

    cases = dict.fromkeys(options.mixes, list(STRATEGIES))
    for name, by in interleave(options.repeats, cases, run).items():
        for strategy, rounds in by.items():
            seconds = [each[0] for each in rounds]
            ratios = [a / ours[0] for a, ours in zip(seconds, by["consolidator"], strict=True)]
            bound = ">" * any(each[1] for each in rounds)
            rows.append([name, strategy, bound + spread(seconds, 1), bound + spread(ratios, 2)])
    print_table("Time to the last finish", ["mix", "strategy", "seconds", "over ours"], rows)


if __name__ == "__main__":
    main()
