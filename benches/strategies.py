"""The ways to run a batch. Each returns when all of its jobs have ended."""

import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from batch import BINARY, CPUS, OTHER_BINARY, Batch, Child, descendants, send

BLIND_TURN = 0.1
NOBODY = 65534
# `nproc` obeys the first, so these narrow every job. LightGBM counts CPUs through loky.
WIDTHS = (
    "OMP_NUM_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
    "LLAMA_ARG_THREADS",
    "PJRT_NPROC",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "LOKY_MAX_CPU_COUNT",
)


def at_once(batch: Batch, prefix: Callable[[int], list[str]] = lambda _job: []) -> None:
    children = []
    for job, command in enumerate(batch.commands):
        batch.await_arrival(job)
        children.append(batch.start([*prefix(job), "sh", "-c", command]))
    for child in children:
        child.wait()


def serial(batch: Batch) -> None:
    for job, command in enumerate(batch.commands):
        batch.await_arrival(job)
        batch.start(["sh", "-c", command]).wait()


def blind(batch: Batch) -> None:
    """One job at a time, in turns of equal length."""
    waiting = list(range(len(batch.commands)))
    turns: list[Child] = []
    while waiting or turns:
        if waiting and (not turns or time.time() >= batch.began + batch.arrivals[waiting[0]]):
            batch.await_arrival(waiting[0])
            turns.insert(0, batch.start(["sh", "-c", batch.commands[waiting.pop(0)]]))
        child = turns.pop(0)
        send([child.pid, *descendants(child.pid)], signal.SIGCONT)
        time.sleep(BLIND_TURN)
        if child.poll() is None:
            if turns or (waiting and time.time() >= batch.began + batch.arrivals[waiting[0]]):
                send([child.pid, *descendants(child.pid)], signal.SIGSTOP)
            turns.append(child)


def xargs(batch: Batch) -> None:
    argv = ["xargs", "-d", "\n", "-n", "1", "-P", str(len(CPUS)), "sh", "-c"]
    child = batch.start(argv, stdin=subprocess.PIPE)
    assert child.stdin
    for job, command in enumerate(batch.commands):
        batch.await_arrival(job)
        child.stdin.write(command.encode() + b"\n")
        child.stdin.flush()
    child.communicate()


def no_spin(batch: Batch) -> None:
    """Each runtime is told to sleep or yield while it waits."""
    batch.env |= {
        "OMP_WAIT_POLICY": "passive",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OPENBLAS_THREAD_TIMEOUT": "4",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "10",
    }
    at_once(batch)


def one_thread(batch: Batch) -> None:
    batch.env |= dict.fromkeys(WIDTHS, "1") | {"OMPI_MCA_hwloc_base_binding_policy": "none"}
    at_once(batch)


def taskset(batch: Batch) -> None:
    """Disjoint sets of CPUs, which jobs share only if there are more jobs than CPUs."""
    batch.env["OMPI_MCA_hwloc_base_binding_policy"] = "none"
    sets = min(len(CPUS), len(batch.commands))
    at_once(batch, lambda job: ["taskset", "-c", ",".join(map(str, CPUS[job % sets :: sets]))])


def consolidator(
    batch: Batch, *flags: str, prefix: tuple[str, ...] = (), binary: Path = BINARY
) -> None:
    """One `run` for each time of arrival."""
    children = []
    for _, together in itertools.groupby(range(len(batch.commands)), batch.arrivals.__getitem__):
        jobs = list(together)
        batch.await_arrival(jobs[0])
        batch.summaries.append(batch.scratch / f"summary{jobs[0]}.json")
        argv = [*prefix, str(binary), "run", *flags, f"--summary={batch.summaries[-1]}"]
        argv += [f"--progress-file={batch.progress_files[job]}" for job in jobs]
        children.append(batch.start(argv + [batch.commands[job] for job in jobs]))
    for child in children:
        child.wait()


def fit(batch: Batch) -> None:
    at_once(batch, lambda _job: [str(BINARY), "fit"])


def fitted(batch: Batch) -> None:
    """`run --fit` for jobs that start together, and otherwise `fit` before each."""
    if len(batch.commands) > 1 and not any(batch.arrivals):
        consolidator(batch, "--fit")
    else:
        fit(batch)


def without_perf(batch: Batch) -> None:
    """As an ordinary user to whom perf is denied."""
    if os.geteuid() == 0:
        os.chown(batch.scratch, NOBODY, NOBODY)
    consolidator(batch, prefix=(sys.executable, str(Path(__file__).with_name("deny_perf.py"))))


STRATEGIES: dict[str, Callable[[Batch], None]] = {
    "linux": at_once,
    "serial": serial,
    "consolidator": consolidator,
    "run-fit": lambda batch: consolidator(batch, "--fit"),
    "fit": fit,
    "fitted": fitted,
    "other-build": lambda batch: consolidator(batch, binary=OTHER_BINARY),
    "blind": blind,
    "xargs": xargs,
    "linux-again": at_once,
    "no-perf": without_perf,
    "fair": lambda batch: consolidator(batch, "--order=fair"),
    "fifo": lambda batch: consolidator(batch, "--order=fifo"),
    "no-spin": no_spin,
    "one-thread": one_thread,
    "taskset": taskset,
}
EXPERTS = ("no-spin", "one-thread", "taskset")
