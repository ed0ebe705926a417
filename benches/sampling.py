"""What sampling costs the sampled job, beside `perf record` on the same event at the same rate."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from batch import BINARY, CPUS
from tables import print_table, spread

STRESSORS = {"cpu": ["--cpu-method", "sqrt"], "switch": [], "fork": []}
RATES = (100, 1000, 10_000)


def samplers(scratch: Path) -> dict[str, list[str]]:
    """What to put before the stressor's command."""
    found: dict[str, list[str]] = {"none": [], "none again": []}
    for rate in RATES:
        nanos = 10**9 // rate
        ours = [str(BINARY), "stat", f"--sample={nanos}ns", f"--output={scratch}/stat", "--"]
        found[f"ours, {rate} Hz"] = ours
        perf = ["perf", "record", "-q", "-B", "-N", "-e", "cpu-clock", "-c", str(nanos)]
        found[f"perf, {rate} Hz"] = [*perf, "-o", f"{scratch}/perf.data", "--"]
    # Two groups that contend, so that the daemon has something to sample for.
    found["the daemon, by default"] = []
    return found


def speed(name: str, prefix: list[str], stressor: str, seconds: float, scratch: Path) -> float:
    """Operations a second, of two copies that each fill the machine."""
    command = ["stress-ng", f"--{stressor}", str(len(CPUS)), *STRESSORS[stressor]]
    command += ["--timeout", str(round(seconds)), "--metrics-brief", "--yaml"]
    # The stamps leave the sampler's own start and end out of the time.
    copies = [f"date >stamp{n}a; {' '.join(command)} {n}.yaml; date >stamp{n}b" for n in (1, 2)]
    argv = [*prefix, "sh", "-c", f"({copies[0]}) & ({copies[1]}) & wait"]
    if name.startswith("the daemon"):
        argv = [str(BINARY), "run", "--gate=auto", *copies]
    subprocess.run(argv, check=True, capture_output=True, cwd=scratch)
    stamps = [path.stat().st_mtime for path in scratch.glob("stamp*")]
    reports = "".join((scratch / f"{n}.yaml").read_text() for n in (1, 2))
    return sum(map(int, re.findall(r"bogo-ops: (\d+)", reports))) / (max(stamps) - min(stamps))


def main(options: argparse.Namespace, _rates: dict[str, float]) -> None:
    with tempfile.TemporaryDirectory() as name:
        prefixes = samplers(Path(name))
        slowdowns: dict[str, dict[str, list[float]]]
        slowdowns = {sampler: {stressor: [] for stressor in STRESSORS} for sampler in prefixes}
        for repeat in range(options.repeats):
            for stressor in STRESSORS:
                order = list(prefixes)[:: -1 if repeat % 2 else 1]
                speeds = {
                    sampler: speed(
                        sampler, prefixes[sampler], stressor, options.seconds, Path(name)
                    )
                    for sampler in order
                }
                print(f"round {repeat + 1}, {stressor}: {speeds}", file=sys.stderr)
                for sampler, value in speeds.items():
                    slowdowns[sampler][stressor].append(100 * (speeds["none"] / value - 1))
    rows = [
        [sampler, *(spread(values, 1) for values in by.values())]
        for sampler, by in slowdowns.items()
        if sampler != "none"
    ]
    print_table("Percent slowdown", ["sampler", *STRESSORS], rows)
