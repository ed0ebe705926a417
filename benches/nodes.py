#!/usr/bin/env python3
"""LAMMPS jobs that span two nodes of one CPU each, over TCP: under Slurm, and with skewed clocks.

Run it as root on an idle machine, with Slurm, munge, iproute2 and libfaketime installed.
"""

import argparse
import contextlib
import glob
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from batch import BINARY, PROGRAMS, ROOT, Batch, TooSlow, batch, descendants, install, rate
from mixes import Mix
from rounds import interleave
from slurm import ROOM, STRATEGIES
from tables import print_table, spread

NODES = ("n1", "n2")
EDITS = STRATEGIES | {"one after another": f"{ROOM};s/FORCE:8/NO/"}
MPI = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_pml": "ob1", "OMP_NUM_THREADS": "1"}
# The seconds within which the agents have found a job's tasks.
REGISTERED = 3
SKEWS_MS = (0, 1, 5, 20)
Rates = dict[str, float]


def lammps(seconds: float, rates: Rates) -> str:
    steps = round(seconds * rate(rates, "lammps") * 100)
    return f"lmp -in {PROGRAMS}/fluid.lmp -log none -var steps {steps}"


def start_daemon(running: Batch, enter: list[str], gate: str) -> None:
    config = running.scratch / "config.toml"
    config.write_text(f"trust_clock = true\ngate = '{gate}'\n")
    running.start([*enter, str(BINARY), "daemon", "--config", str(config)])


def start_cluster(running: Batch, strategy: str) -> Path:
    home, script = running.scratch / "slurm", ROOT / "tests/support/slurm-cluster"
    running.env |= MPI | {"APART": "1"}
    cluster = running.start([str(script), str(home), str(BINARY), EDITS[strategy]])
    while not (home / "ready").exists():
        if cluster.poll() is not None:
            raise SystemExit(f"Slurm did not start; try {script}")
        time.sleep(0.05)
    for node in NODES if strategy == "consolidator" else ():
        start_daemon(running, [f"{home}/on-{node}"], "priority")
        running.start([f"{home}/on-{node}", str(BINARY), "slurm-agent"])
    time.sleep(0.5)
    return home


def check_gates(running: Batch, home: Path) -> None:
    """Each node must have its jobs behind the gate that sends no signal."""
    for node in NODES:
        argv = [f"{home}/on-{node}", str(BINARY), "status", "--json"]
        groups = json.loads(subprocess.check_output(argv, env=running.env))["groups"]
        if {group["gate"] for group in groups} != {"priority"}:
            raise SystemExit(f"the jobs of {node} are not behind the priority gate: {groups}")


def under_slurm(
    jobs: list[tuple[float, str, str]], strategy: str, limit: float, rates: Rates
) -> list[float]:
    """A job is its arrival, options and command. Returns when each ended, or the limit."""
    with batch(Mix(()), 1, rates, 3600) as running:
        home = start_cluster(running, strategy)
        running.began, running.arrivals = time.time(), [job[0] for job in jobs]
        running.commands = [job[2] for job in jobs]
        for at, (_, options, command) in enumerate(jobs):
            running.await_arrival(at)
            argv = [f"{home}/on-ctl", "sbatch", "-Q", "-o", "/dev/null", *options.split(), "--wrap"]
            done = f"{command} && :>{running.scratch}/done{at}"
            subprocess.run([*argv, done], env=running.env, check=True)
        if strategy == "consolidator":
            time.sleep(REGISTERED)
            check_gates(running, home)
        while None in running.finishes() and time.time() < running.began + limit:
            time.sleep(0.2)
        return [end or limit for end in running.finishes()]


def slurm(options: argparse.Namespace, rates: Rates) -> None:
    wide = (0.0, "-N 2", f"srun --mpi=pmix {lammps(options.seconds, rates)}")

    def narrow(arrival: float, node: str, program: str, seconds: float) -> tuple[float, str, str]:
        return (
            arrival,
            f"-w {node}",
            f"{PROGRAMS}/{program} {round(seconds * rate(rates, program))}",
        )

    local = [
        narrow(0, node, program, options.seconds)
        for program in ("narrow", "bursty")
        for node in NODES
    ]
    late = options.seconds / 2
    mixes = {
        "2 LAMMPS": ([wide, wide], ["oversubscribed", "one after another"]),
        "mixed": ([wide, wide, *local, narrow(late, "n1", "narrow", 1)], ["Slurm's gang"]),
    }

    def limit(mix: str) -> float:
        return float(options.limit * options.seconds * (4 if mix == "mixed" else 2))

    def run(mix: str, strategy: str) -> list[float]:
        return under_slurm(mixes[mix][0], strategy, limit(mix), rates)

    cases = {mix: ["consolidator", *rivals] for mix, (_, rivals) in mixes.items()}
    rows = []
    for mix, by in interleave(options.repeats, cases, run).items():
        for strategy, rounds in by.items():
            ends = [max(each) for each in rounds]
            ratios = [end / max(ours) for end, ours in zip(ends, by["consolidator"], strict=True)]
            short = spread([each[-1] - late for each in rounds], 1) if mix == "mixed" else ""
            bound = ">" * (limit(mix) in ends)
            rows.append([mix, strategy, bound + spread(ends, 1), bound + spread(ratios, 2), short])
    heading = ["mix", "strategy", "seconds", "over ours", "the 1 s job, seconds"]
    print_table("Two nodes under Slurm", heading, rows)


def runs(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "T"


def skewed(skew_ms: int, seconds: float, rates: Rates) -> tuple[float, float]:
    """Returns how long two jobs take, and the part of one's turns in which both halves ran."""
    (faketime,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    with batch(Mix(()), 1, rates, 20 * seconds) as running, contextlib.suppress(TooSlow):
        running.env |= MPI | {
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_oob_tcp_if_include": "lo",
        }
        nodes = [
            f"taskset -c {at} env CONSOLIDATOR_RUNTIME_DIR={running.scratch}/{at}" for at in (0, 1)
        ]
        for at, node in enumerate(nodes):
            clock = f"LD_PRELOAD={faketime} FAKETIME=+{at * skew_ms / 1000} DONT_FAKE_MONOTONIC=1"
            # A stop shows in a process's state, which is how the turns are seen.
            start_daemon(running, f"{node} {clock}".split(), "signal")
        time.sleep(0.5)
        began, jobs = time.monotonic(), []
        for turn in (1, 2):
            rank = f"{BINARY} exec job{turn} --turn {turn}/2 -- {lammps(seconds, rates)}"
            ranks = " : ".join(f"-np 1 {node} {rank}" for node in nodes)
            jobs.append(running.start(f"mpirun --allow-run-as-root --bind-to none {ranks}".split()))
        time.sleep(1.5)
        names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in descendants(jobs[0].pid)}
        halves, looks = [pid for pid, name in names.items() if name == "lmp\n"], []
        with contextlib.suppress(OSError):
            while jobs[0].poll() is None:
                looks.append(sum(map(runs, halves)))
                time.sleep(random.uniform(0.005, 0.015))
        if any(job.wait() for job in jobs):
            raise SystemExit("LAMMPS failed")
        return time.monotonic() - began, looks.count(2) / (looks.count(2) + looks.count(1))
    raise SystemExit(f"LAMMPS did not finish at a skew of {skew_ms} ms")


def skews(options: argparse.Namespace, rates: Rates) -> None:
    def run(_case: str, ms: str) -> tuple[float, float]:
        return skewed(int(ms), options.seconds / 2, rates)

    by = interleave(options.repeats, {"skews": list(map(str, SKEWS_MS))}, run)["skews"]
    rows = []
    for ms, rounds in by.items():
        later = [100 * (each[0] / none[0] - 1) for each, none in zip(rounds, by["0"], strict=True)]
        together = spread([100 * each[1] for each in rounds], 1)
        rows.append([ms, together, "" if ms == "0" else spread(later, 0)])
    print_table("Two daemons, with --turn", ["skew, ms", "% of time together", "% later"], rows)


def derive(_options: argparse.Namespace, _rates: Rates) -> None:
    """The list is made up, and the time covers starting the program and reading the list."""
    draw, times = random.Random(1), []
    with tempfile.TemporaryDirectory() as name:
        nodes = (draw.sample(range(1000), (1, 1, 1, 2, 4)[job % 5]) for job in range(5000))
        lines = (
            f"{job}|N/A|RUNNING|1|NONE|n[{','.join(map(str, sorted(on)))}]|\n"
            for job, on in enumerate(nodes)
        )
        Path(name, "list").write_text("".join(lines))
        Path(name, "squeue").write_text(f"#!/bin/sh\nexec cat {name}/list\n")
        Path(name, "squeue").chmod(0o755)
        env = {**os.environ, "PATH": f"{name}:{os.environ['PATH']}"}
        for _ in range(10):
            began = time.monotonic()
            subprocess.run(
                [BINARY, "slurm-agent", "--show"], env=env, check=True, capture_output=True
            )
            times.append(1000 * (time.monotonic() - began))
    print_table(
        "Working out the turns", ["jobs", "nodes", "ms"], [["5000", "1000", spread(times, 0)]]
    )


def main() -> None:
    parts = {"slurm": slurm, "skews": skews, "derive": derive}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts))
    add("--seconds", type=float, default=20, help="about how long each job takes alone")
    add("--repeats", type=int, default=3)
    add("--limit", type=float, default=4, help="stop a batch at this many times its serial time")
    options = parser.parse_args()
    rates = install()
    for part in options.parts:
        parts[part](options, rates)


if __name__ == "__main__":
    main()
