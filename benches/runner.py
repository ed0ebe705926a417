"""`run` as the runner of a sweep, against a loop, xargs and GNU parallel."""

import argparse
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from batch import BINARY, CPUS, PROGRAMS, Batch, batch
from mixes import Mix, together
from rounds import interleave
from tables import print_table, spread

LIMIT = 900
TRAININGS = 12
CROWD = 500
CONSOLIDATOR = shlex.quote(str(BINARY))
PARALLEL = "parallel --will-cite"
# Each reads its jobs from standard input.
SWEEPERS = {
    "loop": "sh",
    "parallel, one thread each": f"OMP_NUM_THREADS=1 {PARALLEL} -j {len(CPUS)}",
    "run": f"{CONSOLIDATOR} run --file -",
    "run --fit": f"{CONSOLIDATOR} run --fit --file -",
}
LAUNCHERS = {
    "xargs": f"xargs -d '\\n' -n 1 -P {len(CPUS)} \"$SHELL\" -c",
    "parallel": f"PARALLEL_SHELL=$SHELL {PARALLEL}",
    "run": f"{CONSOLIDATOR} run --file -",
    "run, into a file": f"{CONSOLIDATOR} run --file - >$TMPDIR/output 2>&1",
}


def rounds(
    options: argparse.Namespace, names: list[str], measure: Callable[[str], list[float]]
) -> dict[str, list[list[float]]]:
    """Each strategy's figures, by round."""
    return interleave(options.repeats, {"all": names}, lambda _case, name: measure(name))["all"]


def cells(by_round: list[list[float]], decimals: int) -> list[str]:
    return [spread(list(figures), decimals) for figures in zip(*by_round, strict=True)]


def over(theirs: list[list[float]], ours: list[list[float]]) -> list[str]:
    pairs = zip(theirs, ours, strict=True)
    return cells([[a / b for a, b in zip(*pair, strict=True)] for pair in pairs], 2)


def feed(running: Batch, runner: str, lines: list[str]) -> float:
    """Seconds until the runner has run these lines."""
    (running.scratch / "jobs").write_text("\n".join(lines) + "\n")
    running.env["SHELL"] = "/bin/bash"
    with (running.scratch / "jobs").open("rb") as jobs:
        running.began = time.time()
        if running.start(["sh", "-c", runner], stdin=jobs).wait():
            sys.exit(f"a job failed under {runner}")
    return time.time() - running.began


def sweep(options: argparse.Namespace, rates: dict[str, float]) -> None:
    train = shlex.join([str(PROGRAMS / "venv/bin/python"), str(PROGRAMS / "train.py")])

    def measure(name: str) -> list[float]:
        with batch(Mix(()), 0, rates, LIMIT) as running:
            done = [running.scratch / f"done{job}" for job in range(TRAININGS)]
            lines = [f"{train} {(job + 1) / 1000} && :>{path}" for job, path in enumerate(done)]
            total = feed(running, SWEEPERS[name], lines)
            return [total, min(path.stat().st_mtime for path in done) - running.began]

    subprocess.run(f"{train} 0.001", shell=True, check=True, capture_output=True)
    results = rounds(options, list(SWEEPERS), measure)
    rows = [[name, *cells(figures, 1)] for name, figures in results.items()]
    for rival, us in (("loop", "run"), ("parallel, one thread each", "run --fit")):
        rows.append([f"{rival} over {us}", *over(results[rival], results[us])])
    print_table(f"Seconds for {TRAININGS} trainings", ["", "all", "the first"], rows)


def trivial(options: argparse.Namespace, rates: dict[str, float]) -> None:
    def measure(name: str) -> list[float]:
        # GNU parallel would take a minute over the larger batch.
        counts = [1000] if name == "parallel" else [1000, 10_000]
        with batch(Mix(()), 0, rates, LIMIT) as running:
            return [feed(running, LAUNCHERS[name], ["true"] * n) / n * 1e3 for n in counts]

    results = rounds(options, list(LAUNCHERS), measure)
    rows = {name: [name, *cells(figures, 2)] for name, figures in results.items()}
    rows["parallel"].append("not run")
    heading = ["", "of 1,000", "of 10,000"]
    print_table("Milliseconds for each trivial job", heading, list(rows.values()))


def piped(options: argparse.Namespace, rates: dict[str, float]) -> None:
    def measure(count: str) -> list[float]:
        with batch(Mix(()), 0, rates, LIMIT) as running:
            running.env["SHELL"] = "/bin/sh"
            child = running.start([str(BINARY), "run", "true {}"], stdin=subprocess.PIPE)
            assert child.stdin
            child.stdin.write(b"".join(b"%d\n" % number for number in range(int(count))))
            child.stdin.close()
            peak = 0.0
            while child.poll() is None:
                lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
                peak = max([peak, *(int(it.split()[1]) / 1024 for it in lines if "VmHWM" in it)])
                time.sleep(0.05)
            return [(time.time() - running.began) / int(count) * 1e3, peak]

    results = rounds(options, ["5000", "100000"], measure)
    rows = [[count, *cells(figures, 2)] for count, figures in results.items()]
    print_table("Trivial jobs from a pipe", ["jobs", "ms for each", "peak MiB of `run`"], rows)


def crowd(options: argparse.Namespace, rates: dict[str, float]) -> None:
    def measure(_name: str) -> list[float]:
        with batch(Mix(()), 0, rates, LIMIT) as running:
            marks = [running.scratch / f"began{job}" for job in range(CROWD)]
            jobs = [f":>{mark}; while :; do :; done" for mark in marks]
            child = running.start([str(BINARY), "run", *jobs])
            while not all(mark.exists() for mark in marks):
                time.sleep(0.5)
            starts = [mark.stat().st_mtime - running.began for mark in marks]
            began = time.time()
            child.send_signal(signal.SIGTERM)
            child.wait()
            return [min(starts), max(starts), time.time() - began]

    rows = [cells(rounds(options, ["run"], measure)["run"], 2)]
    heading = ["to the first start", "to the last start", "from SIGTERM to the end"]
    print_table(f"Seconds, with {CROWD} busy jobs at once", heading, rows)


def urgent(options: argparse.Namespace, rates: dict[str, float]) -> None:
    """A NumPy job that arrives while GROMACS is running."""
    flags = {"alone": None, "exec": [], "exec --urgent": ["--urgent"]}

    def measure(name: str) -> list[float]:
        with batch(together("numpy"), options.seconds, rates, LIMIT) as running:
            job, given = ["sh", "-c", running.commands[0]], flags[name]
            if given is not None:
                running.start([str(BINARY), "exec", "md", "--", f"{PROGRAMS}/gromacs", "100000"])
                time.sleep(1.5)
                job = [str(BINARY), "exec", "quick", *given, "--", *job]
            began = time.time()
            if running.start(job).wait():
                sys.exit(f"the job failed under {name}")
            return [time.time() - began]

    results = rounds(options, list(flags), measure)
    rows = [[n, *cells(by, 1), *over(by, results["alone"])] for n, by in results.items()]
    print_table("A NumPy job beside GROMACS", ["", "seconds", "over its time alone"], rows)
