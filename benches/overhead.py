"""What the daemon and its guardian cost in steady state, and how late their switches come."""

import argparse
import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batch import BINARY, CPUS, Batch, batch
from mixes import Mix
from processes import cpus_used
from rounds import interleave
from tables import print_table, spread

FOREVER = 10**9
BARRIER = f"exec {BINARY} workload {len(CPUS)} {FOREVER}"
SHARING = "exec sysbench cpu --time=0 --events={} --threads={} run"
NARROW = SHARING.format(FOREVER, 1)
# By name: the commands, and the flags of `run`.
CASES: dict[str, tuple[list[str], list[str]]] = {
    "4 barrier and 12 one-thread jobs": ([BARRIER] * 4 + [NARROW] * 12, []),
    "the same, in equal turns": ([BARRIER] * 4 + [NARROW] * 12, ["--order=fair"]),
    "16 barrier jobs, signals": ([BARRIER] * 16, ["--gate=signal"]),
    "160 barrier jobs": ([BARRIER] * 160, []),
    "160 sharing jobs": ([NARROW] * 160, []),
    "16 sharing jobs, 2,000 threads": ([SHARING.format(FOREVER, 125)] * 16, []),
}
SETTLING = 120
PROBATION = 4


def status(running: Batch) -> dict[str, Any]:
    argv = [str(BINARY), "status", "--json"]
    answer = subprocess.run(argv, env=running.env, capture_output=True, check=False).stdout
    return dict(json.loads(answer or "{}"))


def resident_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


@dataclass(frozen=True)
class Cost:
    settled: float
    slots: int
    percent: float
    mib: float
    late_ms: float | None


def measure(name: str, seconds: float, rates: dict[str, float]) -> Cost:
    commands, flags = CASES[name]
    with batch(Mix(()), seconds, rates, 3 * SETTLING + seconds) as running:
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
        percent = 100 * cpus_used(pids, seconds)
        now, mib = status(running), sum(map(resident_mib, pids))
        return Cost(settled, len(now["schedule"]), percent, mib, now["switch_late_p99_ms"])


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    names = [name for name in CASES if any(word in name for word in options.loads or [""])]
    results = interleave(
        options.repeats, {"all": names}, lambda _case, name: measure(name, options.seconds, rates)
    )
    rows = []
    for name, costs in results["all"].items():
        late = [cost.late_ms for cost in costs if cost.late_ms]
        rows.append(
            [
                name,
                spread([cost.settled for cost in costs], 0),
                spread([cost.slots for cost in costs], 0),
                spread([cost.percent for cost in costs], 2),
                spread([cost.mib for cost in costs], 1),
                spread(late, 1) if late else "",
            ]
        )
    heading = ["groups", "settled by, s", "slots", "% of one CPU", "resident MiB", "late, p99 ms"]
    print_table("The daemon and its guardian", heading, rows)
