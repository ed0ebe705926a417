"""Runs one batch of jobs, times each, and leaves no process behind."""

import contextlib
import ctypes
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from mixes import NESTED, Mix

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
PROGRAMS = TARGET / "bench"
BINARY = PROGRAMS / "consolidator"
OTHER_BINARY = PROGRAMS / "other-build"
CPUS = sorted(os.sched_getaffinity(0))
PR_SET_CHILD_SUBREAPER = 36


def install() -> dict[str, float]:
    """Builds and installs everything. Returns the units of work that each job does in a second."""
    subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=ROOT, check=True)
    subprocess.run([ROOT / "benches/prepare", PROGRAMS], check=True)
    BINARY.unlink(missing_ok=True)
    shutil.copy(TARGET / "release/consolidator", BINARY)
    # Orphans come to us, so that a batch which is cut short can be cleared away.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    saved = PROGRAMS / "rates.json"
    rates: dict[str, float] = json.loads(saved.read_text()) if saved.exists() else {}
    return rates


def rate(rates: dict[str, float], program: str) -> float:
    """Times a program the first time that it is needed."""
    if program not in rates:
        with tempfile.TemporaryDirectory() as scratch:
            began = time.monotonic()
            env = {**os.environ, "TMPDIR": scratch}
            env |= {"OMP_NUM_THREADS": "1"} if program in NESTED else {}
            subprocess.run([PROGRAMS / program, "40"], check=True, env=env)
            rates[program] = 40 / (time.monotonic() - began)
        (PROGRAMS / "rates.json").write_text(json.dumps(rates))
    return rates[program]


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def send(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class TooSlow(Exception):
    """The batch has reached its time limit."""


@dataclass
class Batch:
    """A mix about to be run. Each command notes the time at which it succeeded."""

    scratch: Path
    commands: list[str]
    arrivals: list[float]
    progress_files: list[str]
    env: dict[str, str]
    # What comes before each command line, to put it under the batch's quota.
    prefix: list[str]
    began: float = field(default_factory=time.time)
    summaries: list[Path] = field(default_factory=list)
    # What `auto` has printed.
    lines: list[str] = field(default_factory=list)

    def start(self, argv: list[str], stdin: int | IO[bytes] = subprocess.DEVNULL) -> "Child":
        quiet, argv = subprocess.DEVNULL, self.prefix + argv
        return subprocess.Popen(argv, env=self.env, stdin=stdin, stdout=quiet, stderr=quiet)

    def await_arrival(self, job: int) -> None:
        time.sleep(max(0.0, self.began + self.arrivals[job] - time.time()))

    def finishes(self) -> list[float | None]:
        stamps = (self.scratch / f"done{job}" for job in range(len(self.commands)))
        return [stamp.stat().st_mtime - self.began if stamp.exists() else None for stamp in stamps]

    def summary(self) -> dict[str, Any] | None:
        texts = [path.read_text() for path in self.summaries if path.exists()]
        return json.loads(texts[0]) if texts and texts[0] else None


Child = subprocess.Popen[bytes]


def too_slow(_number: int, _frame: object) -> None:
    raise TooSlow


@contextlib.contextmanager
def quota(wanted: bool) -> Iterator[list[str]]:
    """Gives the start of a command line that enters a new cgroup with half the CPUs' time."""
    if not wanted:
        yield []
        return
    old = Path("/sys/fs/cgroup/cpu")
    root, file = (old, "cpu.cfs_quota_us") if old.exists() else (old.parent, "cpu.max")
    cgroup = root / f"consolidator-bench-{os.getpid()}"
    cgroup.mkdir()
    try:
        (cgroup / file).write_text(str(len(CPUS) * 50_000))
        yield ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"]
    finally:
        cgroup.rmdir()


@contextlib.contextmanager
def batch(mix: Mix, seconds: float, rates: dict[str, float], limit: float) -> Iterator[Batch]:
    """Raises TooSlow in the caller after `limit` seconds."""
    with tempfile.TemporaryDirectory(prefix="bench") as name, quota(mix.quota) as enter:
        scratch = Path(name)
        commands, progress_files = [], []
        for index, job in enumerate(mix.jobs):
            units = round(seconds * job.length * rate(rates, job.program))
            progress = f"{scratch}/progress{index}"
            script = shlex.quote(str(PROGRAMS / job.program))
            run = f"PROGRESS_FILE={progress} {script} {units}"
            commands.append(f"{run} && :>{scratch}/done{index}")
            progress_files.append(progress if job.program == "chase" else "-")
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        env |= {"TMPDIR": name, "HOME": name, "XDG_CACHE_HOME": name}
        env |= {"CONSOLIDATOR_RUNTIME_DIR": f"{name}/runtime"}
        arrivals = [job.arrival * seconds for job in mix.jobs]
        running = Batch(scratch, commands, arrivals, progress_files, env, enter)
        signal.signal(signal.SIGALRM, too_slow)
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            if mix.hog:
                running.start(["sh", "-c", "while :; do :; done"])
            yield running
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            while left := descendants(os.getpid()):
                send(left, signal.SIGKILL)
                for pid in left:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(pid, 0)
            subprocess.run([BINARY, "restore"], env=env, check=False, capture_output=True)
