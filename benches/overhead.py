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
NARROW = SHARING.format(FOREVER, 1)
# Name, commands, flags.
CASES = (
    ("4 barrier and 12 one-thread jobs", [BARRIER] * 4 + [NARROW] * 12, ()),
    ("the same, in equal turns", [BARRIER] * 4 + [NARROW] * 12, ("--order=fair",)),
    ("16 barrier jobs, signals", [BARRIER] * 16, ("--gate=signal",)),
    ("160 barrier jobs", [BARRIER] * 160, ()),
    ("160 sharing jobs", [NARROW] * 160, ()),
    ("16 sharing jobs, 2,000 threads", [SHARING.format(FOREVER, 125)] * 16, ()),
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
    for name, commands, flags in CASES:
        if options.loads and not any(word in name for word in options.loads):
            continue
        limit = 3 * SETTLING + options.seconds * options.repeats
        with batch(Mix(()), options.seconds, rates, limit) as running:
            # In a session of its own, so that where Linux shares by session we are not starved.
            running.start(["setsid", str(BINARY), "run", *flags, *commands])
            while time.time() < running.began + SETTLING:
                time.sleep(1)
                now = status(running)
                if now.get("phase") == "enforcing" and len(now["contending"]) == len(commands):
                    break
            settled = time.time() - running.began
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
            row = [name, f"{settled:.0f}", str(len(now["schedule"])), spread(percents, 2)]
            row += [f"{sum(map(resident_mib, pids)):.1f}", f"{late:.1f}" if late else ""]
            print(row, file=sys.stderr)
            rows.append(row)
    heading = ["groups", "settled by, s", "slots", "% of one CPU", "resident MiB", "late, p99 ms"]
    print_table("The daemon and its guardian", heading, rows)
