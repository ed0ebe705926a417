"""What `fit` adds to the start of a process, and what idle fitted processes cost."""

import argparse
import json
import os
import subprocess
import time

from batch import BINARY, PROGRAMS, batch
from mixes import Mix
from processes import cpus_used
from tables import print_table, spread

STARTS = 500
PROGRAMS_STARTED = (["/bin/true"], [str(PROGRAMS / "stencil.bin"), "4", "1"])


def micros_to_run(argv: list[str], env: dict[str, str]) -> float:
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    began = time.monotonic()
    os.waitpid(os.posix_spawn(argv[0], argv, env, file_actions=quiet), 0)
    return (time.monotonic() - began) * 1e6


def added(argv: list[str], plain: dict[str, str], fitted: dict[str, str]) -> float:
    """The median difference over pairs of runs."""
    pairs = (micros_to_run(argv, fitted) - micros_to_run(argv, plain) for _ in range(STARTS))
    return sorted(pairs)[STARTS // 2]


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    rows = []
    with batch(Mix(()), 0, rates, 3600) as running:
        # A team that spins as it starts can wait for a whole time slice, which would hide the cost.
        plain = running.env | {"OMP_WAIT_POLICY": "passive"}
        settings = subprocess.check_output([BINARY, "fit", "--env", "--json"], env=plain)
        running.env = plain | json.loads(settings)
        residents: list[int] = []
        for count in (10, 100, 1000):
            while len(residents) < count:
                residents.append(running.start([str(PROGRAMS / "resident.bin")]).pid)
            time.sleep(4)
            rounds = range(options.repeats)
            idle = [cpus_used(residents, 1) / count * 1e6 for _ in rounds]
            costs = ([added(argv, plain, running.env) for _ in rounds] for argv in PROGRAMS_STARTED)
            rows.append([str(count), *(spread(cost, 0) for cost in costs), spread(idle, 1)])
    heading = ["idle fitted processes", "true", "an OpenMP program", "each idle one, a second"]
    print_table("Microseconds that fitting adds", heading, rows)
