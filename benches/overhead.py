"""What the daemon and its guardian cost in steady state, and how late their switches come."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from batch import BINARY, CPUS, Batch, batch
from mixes import Mix
from processes import cpu_seconds
from tables import print_table, spread

FOREVER = 10**9
BARRIER = f"exec {BINARY} workload {len(CPUS)} {FOREVER}"
SHARING = "exec sysbench cpu --time=0 --events={} --threads={} run"
# Name, groups, command, flags.
CASES = (
    ("16 barrier jobs, freezer", 16, BARRIER, ()),
    ("16 barrier jobs, signals", 16, BARRIER, ("--gate=signal",)),
    ("16 sharing jobs", 16, SHARING.format(FOREVER, 1), ()),
    ("160 barrier jobs, freezer", 160, BARRIER, ()),
    ("160 sharing jobs", 160, SHARING.format(FOREVER, 1), ()),
    ("16 sharing jobs, 2,000 threads", 16, SHARING.format(FOREVER, 125), ()),
)
SETTLING = 120
PROBATION = 4


def status(running: Batch) -> dict[str, Any]:
    argv = [str(BINARY), "status", "--json"]
    answer = subprocess.run(argv, env=running.env, capture_output=True, check=False).stdout
    return dict(json.loads(answer or "{}"))


def resident_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    rows = []
    for name, groups, command, flags in CASES:
        limit = 3 * SETTLING + options.seconds * options.repeats
        with batch(Mix(()), options.seconds, rates, limit) as running:
            # In a session of its own, so that where Linux shares by session we are not starved.
            running.start(["setsid", str(BINARY), "run", *flags, *[command] * groups])
            while time.time() < running.began + SETTLING:
                time.sleep(2)
                now = status(running)
                if now.get("phase") == "enforcing" and len(now["groups"]) == groups:
                    break
            pids = [now["daemon_pid"], now["guardian_pid"]]
            # A new schedule is measured without a break at first.
            time.sleep(PROBATION)
            percents = []
            for _ in range(options.repeats):
                before = sum(map(cpu_seconds, pids))
                time.sleep(options.seconds)
                percents.append(100 * (sum(map(cpu_seconds, pids)) - before) / options.seconds)
            now = status(running)
            late = now["switch_late_p99_ms"]
            row = [name, now["phase"], str(len(now["schedule"])), spread(percents, 2)]
            row += [f"{sum(map(resident_mib, pids)):.1f}", f"{late:.1f}" if late else ""]
            print(row, file=sys.stderr)
            rows.append(row)
    heading = ["groups", "phase", "slots", "% of one CPU", "resident MiB", "switch late, p99 ms"]
    print_table("The daemon and its guardian", heading, rows)
